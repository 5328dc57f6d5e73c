"""Prove that a module computes a norm or an activation, by comparing its formula with theirs."""

import collections
import itertools
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from backburn.blocks.interface import NormParams
from backburn.fusion import formula
from backburn.fusion.formula import SymbolicModule, SymbolicTensor, UnprovenError, X, describe_attribute, make_symbolic
from backburn.fusion.subclass import get_stock_class
from backburn.ops.activation.args import ActivationFunction
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES
from backburn.runtime.tensor_utils import get_autocast_state
from backburn.runtime.validation import FLOAT_DTYPES

_MAX_PROOFS_PER_KEY = 16
_CONSTANT_DIGIT_COUNT = 7  # models write constants such as sqrt(2 / pi) to about float32's precision
_ACTIVATIONS: dict[ActivationFunction, sympy.Expr] = {
    "silu": formula.make_silu(X),
    "gelu": formula.make_gelu(X),
    "gelu_tanh": formula.make_gelu(X, "tanh"),
}


class ProvenNorm(NamedTuple):
    weight_name: str | None
    bias_name: str | None
    eps: float
    is_layer_norm: bool
    zero_centered: bool
    out_dtype: torch.dtype

    def get_params(self, module: Module) -> NormParams | None:
        """Return None for a tensor subclass, such as a weight that is still sharded."""
        weight = getattr(module, self.weight_name) if self.weight_name else None
        bias = getattr(module, self.bias_name) if self.bias_name else None
        if not all(x is None or type(x) in PLAIN_TENSOR_TYPES for x in (weight, bias)):
            return None
        return NormParams(weight, bias, self.eps, self.is_layer_norm, self.zero_centered)


class ProvenActivation(NamedTuple):
    function: ActivationFunction
    out_dtype: torch.dtype


class Unproven(NamedTuple):
    reason: str


type Proof = ProvenNorm | ProvenActivation | Unproven

# Each proof comes with the descriptions of the attributes that it depends on, so modules of one class share it.
_proofs: dict[tuple, collections.deque[tuple[dict[str, object], Proof]]] = collections.defaultdict(
    lambda: collections.deque(maxlen=_MAX_PROOFS_PER_KEY)
)


def prove_module(module: Module, width: int, dtype: torch.dtype, device: torch.device) -> Proof:
    """Return what `module` computes now, under the current autocast state, for any input of shape `[..., width]`."""
    _, proof = find_guarded_proof(module, width, dtype, device)
    return proof


def find_guarded_proof(
    module: Module, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[dict[str, object], Proof]:
    """Like `prove_module`, but first return the description of each attribute that the proof depends on."""
    cached_proofs = _proofs[type(module), width, dtype, device, get_autocast_state(device.type)]
    for guards, proof in tuple(cached_proofs):
        if {name: describe_attribute(module, name) for name in guards} == guards:
            return guards, proof
    guards = {}
    # A dispatch mode, such as selective checkpointing's, must see the same operators with and without a cached proof.
    with _disable_current_modes(), torch.enable_grad():
        proof = _derive_proof(module, torch.ones(1, width, dtype=dtype, device=device), guards)
    cached_proofs.appendleft((guards, proof))
    return guards, proof


def _derive_proof(module: Module, example: Tensor, guards: dict[str, object]) -> Proof:
    exact_dtypes = {example.dtype, torch.float32, torch.float64}

    def make_vector(name: str, value: Tensor) -> Tensor:
        if value.shape != example.shape[1:] or value.dtype not in FLOAT_DTYPES:
            raise UnprovenError(f"uses {name}, which is not a floating-point vector of the input's width")
        exact_dtypes.add(value.dtype)
        return make_symbolic(example[0].to(value.dtype), sympy.Dummy(name, dummy_index=0), exact_dtypes)

    try:
        symbolic_module = SymbolicModule(module, guards, make_vector)
        output = get_stock_class(module).forward(symbolic_module, make_symbolic(example, X, exact_dtypes))
    except UnprovenError as error:
        return Unproven(f"it {error}")
    except Exception as error:  # the module may need other arguments
        return Unproven(f"it is no function of one tensor ({type(error).__name__})")
    if isinstance(output, SymbolicTensor) and (proof := _match_norm(output) or _match_activation(output)):
        return proof
    return Unproven("its formula is not that of a known norm or activation")


def _match_norm(output: SymbolicTensor) -> ProvenNorm | None:
    vectors = [None, *(output.formula.free_symbols - {X})]
    sums = [x for x in output.formula.atoms(sympy.Add) if x.has(formula.mean)]
    eps_values = {x.as_coeff_Add()[0] for x in sums}
    for weight, bias, eps, is_layer_norm, zero_centered in itertools.product(
        vectors, vectors, eps_values, (False, True), (False, True)
    ):
        is_supported = eps >= 0 and (weight is not None or not zero_centered) and (bias is None or is_layer_norm)
        if not is_supported:
            continue
        if output.formula == formula.make_norm(X, 1 + weight if zero_centered else weight, bias, eps, is_layer_norm):
            weight_name, bias_name = (None if x is None else x.name for x in (weight, bias))
            return ProvenNorm(weight_name, bias_name, float(eps), is_layer_norm, zero_centered, output.dtype)
    return None


def _match_activation(output: SymbolicTensor) -> ProvenActivation | None:
    name = match_activation(output.formula)
    return None if name is None else ProvenActivation(name, output.dtype)


def match_activation(function_of_x: sympy.Expr) -> ActivationFunction | None:
    def make_canonical(expression: sympy.Expr) -> str:
        return str(sympy.nfloat(sympy.expand(expression), _CONSTANT_DIGIT_COUNT))

    actual = make_canonical(function_of_x)
    return next((name for name, expected in _ACTIVATIONS.items() if make_canonical(expected) == actual), None)
