"""Select `bb.moe` in an existing model, for each module of experts that it can run."""

import copy
from collections.abc import Collection
from typing import Any

from torch import nn

from backburn.fp8.heuristics import is_fp8_faster
from backburn.fp8.recipes import Recipe
from backburn.fusion.subclass import ForwardWrapper, get_forward_wrapper, get_stock_class, wrap_forward
from backburn.interop.transformers.experts import (
    RECIPE_ATTRIBUTE,
    forward_experts,
    get_unsupported_reason,
    uses_experts_interface,
)
from backburn.interop.transformers.experts_llama4 import forward_llama4_block, is_llama4_block


def convert_experts(model: nn.Module, skipped: Collection[nn.Module]) -> dict[nn.Module, str | None]:
    """Return, for each module of experts, None if it now runs `bb.moe`, or else the reason."""
    reasons: dict[nn.Module, str | None] = {}
    for module in model.modules():
        if module in skipped or module in reasons:
            continue
        if uses_experts_interface(get_stock_class(module)):
            reasons[module] = get_unsupported_reason(module)
            if reasons[module] is None:
                _wrap_once(module, forward_experts)
                if "forward" in vars(module):  # expert parallelism keeps calling the stock class's `forward`
                    config: Any = copy.copy(module.config)
                    config._experts_implementation_internal = "backburn"
                    module.config = config
        elif is_llama4_block(module) and (experts := module.get_submodule("experts")) not in skipped:
            reasons[experts] = None
            _wrap_once(module, forward_llama4_block)
        elif type(module).__name__.endswith("Experts") and not any(isinstance(x, nn.Linear) for x in module.modules()):
            reasons[module] = "it does not use ExpertsInterface"
    return reasons


def enable_fp8(experts: Any, recipe: Recipe, requires_speedup: bool) -> bool:
    """Make converted experts run in FP8, unless they are too narrow for a required speedup. Return whether they do."""
    if requires_speedup and not is_fp8_faster(*experts.gate_up_proj.shape[1:]):
        return False
    setattr(experts, RECIPE_ATTRIBUTE, recipe)
    return True


def _wrap_once(module: nn.Module, wrapper: ForwardWrapper) -> None:
    if get_forward_wrapper(module) is not wrapper:
        wrap_forward(module, wrapper)
