"""Prove that a method of a module computes one of the gates of `bb.moe` from a packed pre-activation."""

import collections
import functools
import operator
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes

from backburn.experts.args import GateOptions
from backburn.fusion import formula
from backburn.fusion.formula import SymbolicModule, SymbolicTensor, UnprovenError, X, describe_attribute, make_symbolic
from backburn.fusion.proofs import Unproven, match_activation
from backburn.fusion.subclass import get_stock_class, is_call_observed

_UP = sympy.Symbol("up")  # `X` is the gate
_MAX_PROOFS_PER_KEY = 16


class GateProof(NamedTuple):
    """`result` holds for every module of one class whose attributes at the dotted paths have these descriptions."""

    result: GateOptions | Unproven
    guards: dict[str, object]


_proofs: dict[tuple, collections.deque[GateProof]] = collections.defaultdict(
    lambda: collections.deque(maxlen=_MAX_PROOFS_PER_KEY)
)


def prove_gate(module: Module, method_name: str) -> GateProof:
    cached_proofs = _proofs[type(module), method_name]
    for proof in tuple(cached_proofs):
        if all(_describe_path(module, path) == description for path, description in proof.guards.items()):
            return proof
    guards: dict[str, object] = {}
    # A dispatch mode, such as selective checkpointing's, must see the same operators with and without a cached proof.
    with _disable_current_modes(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        cached_proofs.appendleft(GateProof(_derive_gate(module, method_name, guards), guards))
    return cached_proofs[0]


def _describe_path(module: Module, path: str) -> object:
    """A submodule precedes its own attributes in the guards, so the path exists if the earlier guards hold."""
    parent_path, _, name = path.rpartition(".")
    parent = operator.attrgetter(parent_path)(module) if parent_path else module
    child = getattr(parent, name, None)
    return (type(child), is_call_observed(child)) if isinstance(child, Module) else describe_attribute(parent, name)


def _reject_tensor(name: str, value: Tensor) -> Tensor:
    raise UnprovenError(f"depends on the tensor {name}")


class _SymbolicParent(SymbolicModule):
    """A `SymbolicModule` that may call its submodules. It records its guards by their paths from `root`."""

    def __init__(self, module: Module, root: Module, prefix: str, guards: dict[str, object]) -> None:
        super().__init__(module, {}, _reject_tensor)
        vars(self).update(_root=root, _prefix=prefix, _path_guards=guards)

    def __getattr__(self, name: str) -> Any:
        path = self._prefix + name
        self._path_guards[path] = _describe_path(self._root, path)
        child = getattr(self._module, name, None)
        if not isinstance(child, Module):
            return super().__getattr__(name)
        if is_call_observed(child) or type(child).__call__ is not Module.__call__:
            raise UnprovenError(f"calls {name}, which is hooked")
        symbolic_child = _SymbolicParent(child, self._root, f"{path}.", self._path_guards)
        return functools.partial(get_stock_class(child).forward, symbolic_child)


class _PackedPreactivation:
    """Stands for a `[rows, 2 * width]` tensor, which can only be split into the gate and `up`."""

    def __init__(self) -> None:
        self.interleaved_flags: set[bool] = set()  # one for each kind of split that was used
        example = torch.ones(1, 8, dtype=torch.float32, device="cpu")
        self.parts = tuple(make_symbolic(example, symbol, {torch.float32, torch.float64}) for symbol in (X, _UP))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[SymbolicTensor, ...]:
        if (chunks, dim) != (2, -1):
            raise UnprovenError("splits its input in an unknown way")
        self.interleaved_flags.add(False)
        return self.parts

    def __getitem__(self, index: object) -> SymbolicTensor:
        match index:
            case (first, slice(start=None | 0 | 1 as start, stop=None, step=2)) if first is ...:
                self.interleaved_flags.add(True)
                return self.parts[start or 0]
        raise UnprovenError("splits its input in an unknown way")


def _derive_gate(module: Module, method_name: str, guards: dict[str, object]) -> GateOptions | Unproven:
    preactivation = _PackedPreactivation()
    try:
        output = getattr(_SymbolicParent(module, module, "", guards), method_name)(preactivation)
    except UnprovenError as error:
        return Unproven(f"its gate {error}")
    except Exception as error:  # the method may use anything of a real tensor
        return Unproven(f"its gate raises {type(error).__name__} for a symbolic input")
    if isinstance(output, SymbolicTensor) and len(preactivation.interleaved_flags) == 1:
        (interleaved,) = preactivation.interleaved_flags
        if options := _match_gate(output.formula, interleaved):
            return options
    return Unproven("its gate has an unknown formula")


def _match_gate(expression: sympy.Expr, interleaved: bool) -> GateOptions | None:
    limit = next((clamp.args[2] for clamp in expression.atoms(formula.clamp)), None)
    gate = X if limit is None else formula.clamp(X, -sympy.oo, limit)
    up = _UP if limit is None else formula.clamp(_UP, -limit, limit)
    clamped_gate, clamped_up = sympy.Dummy(), sympy.Dummy()
    expression = expression.xreplace({gate: clamped_gate, up: clamped_up})
    if expression.free_symbols != {clamped_gate, clamped_up} or expression.has(formula.clamp):
        return None
    if limit is not None and not (limit.is_Rational and limit >= 0):
        return None
    gate_factor, up_factor = expression.xreplace({clamped_gate: X}).as_independent(clamped_up, as_Add=False)
    up_offset = up_factor - clamped_up
    alphas = [-exponential.args[0] / X for exponential in gate_factor.atoms(sympy.exp)]
    alpha = next((alpha for alpha in alphas if alpha.is_Rational and alpha > 0), sympy.S.One)
    activation = match_activation(gate_factor.xreplace({X: X / alpha}) * alpha)
    if activation is None or not up_offset.is_Rational:
        return None
    return GateOptions(activation, float(alpha), None if limit is None else float(limit), float(up_offset), interleaved)
