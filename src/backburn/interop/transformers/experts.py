"""Run the experts of a transformers model with `bb.moe`.

`use_experts_implementation` declares a module's function: its flags give the layout of the weights, and `_apply_gate`
is the gate. That gate is proven from its formula. Any other module keeps its own `forward`.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from backburn.experts.args import GateOptions
from backburn.experts.interface import moe
from backburn.fp8.recipes import Recipe
from backburn.fusion.subclass import is_transformed
from backburn.interop.transformers.stored_proof import get_proof
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES
from backburn.runtime.tensor_utils import get_autocast_dtype
from backburn.runtime.validation import FLOAT_DTYPES

RECIPE_ATTRIBUTE = "_backburn_fp8_recipe"  # pickled modules have it
# These compute the declared function. Another implementation may not, or may store the weights in its own format.
_STOCK_IMPLEMENTATIONS = None, "eager", "auto", "batched_mm", "grouped_mm", "sonicmoe", "backburn"


def compute_experts(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The function that `experts_implementation="backburn"` selects."""
    output = _try_moe(module, hidden_states, top_k_index, top_k_weights)
    if isinstance(output, Tensor):
        return output
    if not torch.compiler.is_compiling():
        warnings.warn(f"{type(module).__name__} runs its own forward, since {output}", stacklevel=2)
    return _get_eager_forward(type(module))(module, hidden_states, top_k_index, top_k_weights)


def forward_experts(module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The `ForwardWrapper` of experts that `optimize_model` converted. Pickled modules refer to it by its path."""
    names = ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]
    if len(args) <= 3 and kwargs.keys() == set(names):
        output = _try_moe(module, *args, *[kwargs[name] for name in names])
        if isinstance(output, Tensor):
            return output
    return forward(module, *args, **kwargs)


def _get_eager_forward(module_class: type[nn.Module]) -> Callable[..., Tensor]:
    """Return the `forward` that `use_experts_implementation` has wrapped, in `module_class` or a base class."""
    decorated_class = next(x for x in module_class.__mro__ if _get_closure_variable(x, "original_forward"))
    return _get_closure_variable(decorated_class, "original_forward")


def _get_closure_variable(module_class: type, name: str) -> Any:
    forward = getattr(module_class, "forward", None)
    if not inspect.isfunction(forward) or name not in forward.__code__.co_freevars or forward.__closure__ is None:
        return None
    return forward.__closure__[forward.__code__.co_freevars.index(name)].cell_contents


def uses_experts_interface(module_class: type[nn.Module]) -> bool:
    return _get_closure_variable(module_class, "experts_interface") is ALL_EXPERTS_FUNCTIONS


def get_unsupported_reason(module: Any) -> str | None:
    implementation = module.config._experts_implementation
    if implementation not in _STOCK_IMPLEMENTATIONS:
        return f"its implementation is {implementation!r}"
    gate = get_proof(module, _prove_experts)
    return gate if isinstance(gate, str) else None


def _prove_experts(module: Any) -> tuple[tuple | str, Iterable[str]]:
    """The `Prover` whose result is the fields of `GateOptions`, or the reason why there are none."""
    from backburn.fusion.gates import prove_gate  # deferred, since it imports SymPy

    if not module.has_gate:
        return "it has no gate", ()
    if getattr(module, "has_post_expert_norm", False):
        return "it normalizes the output of each expert", ()
    result, guards = prove_gate(module, "_apply_gate")
    return tuple(result) if isinstance(result, GateOptions) else result.reason, guards


def prove_experts_after(method_name: str, implementation: str) -> None:
    """Make a method of `PreTrainedModel` prove the experts that use `implementation`, before any compiled call."""
    method = getattr(PreTrainedModel, method_name)

    @functools.wraps(method)
    def call_and_prove(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
        method(self, *args, **kwargs)
        for module in self.modules():
            if uses_experts_interface(type(module)) and module.config._experts_implementation == implementation:
                get_proof(module, _prove_experts)

    setattr(PreTrainedModel, method_name, call_and_prove)


def are_plain_operands(x: Tensor, *parameters: Tensor) -> bool:
    """`bb.moe` takes no tensor subclass, and has no rule for function transforms or forward-mode derivatives."""
    return (torch.compiler.is_compiling() or not is_transformed()) and all(
        type(tensor) in PLAIN_TENSOR_TYPES
        and tensor.dtype in FLOAT_DTYPES
        and get_autocast_dtype(tensor) == get_autocast_dtype(x)
        for tensor in (x, *parameters)
    )


def _try_moe(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | str:
    """Return the output of `module`, or the reason why `bb.moe` cannot compute it."""
    gate = get_proof(module, _prove_experts)
    if isinstance(gate, str):
        return gate
    weights = [module.gate_up_proj, module.down_proj]
    biases = [module.gate_up_proj_bias, module.down_proj_bias] if module.has_bias else []
    if not are_plain_operands(hidden_states, *weights, *biases):
        return "its input and its parameters are not plain tensors of one floating-point dtype"
    gate_up_weight, down_weight = [weight.mT for weight in weights] if module.is_transposed else weights
    activation, alpha, limit, up_offset, interleaved = gate
    recipe: Recipe | None = getattr(module, RECIPE_ATTRIBUTE, None)
    output = moe(
        hidden_states,
        gate_up_weight,
        down_weight,
        top_k_index,
        top_k_weights,
        gate_up_bias=biases[0] if biases else None,
        down_bias=biases[1] if biases else None,
        activation=activation,
        interleaved=interleaved,
        limit=limit,
        alpha=alpha,
        up_offset=up_offset,
        fp8=recipe,
    )
    return output.to(hidden_states.dtype)
