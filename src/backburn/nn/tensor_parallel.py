"""Recognize how `parallelize_module` or transformers' `tp_plan` has wrapped a linear layer.

Both keep their settings only in closures. Whatever is not recognized here counts as an arbitrary hook.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Module

_TORCH_HOOK_MODULE = "torch.distributed.tensor._api"
_TORCH_STYLE_MODULE = "torch.distributed.tensor.parallel.style"
_TRANSFORMERS_MODULE = "transformers.distributed.tensor_parallel"


class ParallelStyle(NamedTuple):
    """The conversions around a layer's `forward`. Its output is a plain tensor."""

    name: str  # of the style's class, such as "ColwiseParallel"
    input_placement: Any
    output_placement: Any
    hooks: tuple[Callable[..., Any], ...]  # the hooks or the replaced `forward` that implement it


def _get_cell(function: object, name: str) -> types.CellType | None:
    if not isinstance(function, types.FunctionType) or name not in function.__code__.co_freevars:
        return None
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]


def _get_closure_variable(function: object, name: str) -> Any:
    cell = _get_cell(function, name)
    return None if cell is None else cell.cell_contents


def has_tp_plan_forward(layer: Module) -> bool:
    """Return whether the `forward` of `layer` is transformers' wrapper of that of its class."""
    forward = vars(layer).get("forward")
    if getattr(forward, "__module__", None) != _TRANSFORMERS_MODULE:
        return False
    return _get_closure_variable(forward, "original_forward") == types.MethodType(type(layer).forward, layer)


def set_layer_class(layer: Module, layer_class: type[Module]) -> None:
    """Change the class of `layer`. transformers' wrapper would otherwise keep calling the old class's `forward`."""
    cell = _get_cell(vars(layer)["forward"], "original_forward") if has_tp_plan_forward(layer) else None
    layer.__class__ = layer_class
    if cell is not None:
        cell.cell_contents = types.MethodType(layer_class.forward, layer)


def get_parallel_style(layer: Module) -> ParallelStyle | None:
    if has_tp_plan_forward(layer):
        forward = vars(layer)["forward"]
        style = _get_closure_variable(forward, "self")
        if type(style).__module__ != _TRANSFORMERS_MODULE or not hasattr(style, "output_layouts"):
            return None
        has_plain_output = style.use_local_output and not hasattr(layer, "_hf_quantized_needs_local_tp")
        parallel_style = ParallelStyle(type(style).__name__, style.input_layouts, style.output_layouts, (forward,))
        return parallel_style if has_plain_output else None
    pre_hook, prepare_input = _find_torch_hook(layer._forward_pre_hooks, "input_fn")
    hook, prepare_output = _find_torch_hook(layer._forward_hooks, "output_fn")
    if prepare_input is None or prepare_output is None:
        return None
    name = prepare_input.func.__qualname__.partition(".")[0]
    if name not in ("ColwiseParallel", "RowwiseParallel"):
        return None
    input_placements, _ = prepare_input.args
    output_placements, has_plain_output = prepare_output.args
    style = ParallelStyle(name, input_placements[0], output_placements[0], (pre_hook, hook))
    return style if has_plain_output else None


def _find_torch_hook(hooks: dict[int, Any], variable_name: str) -> tuple[Any, Any]:
    """Return a hook of `distribute_module`, and the `functools.partial` of a style's method that it calls."""
    for hook in hooks.values():
        if getattr(hook, "__module__", None) == _TORCH_HOOK_MODULE:
            prepare = _get_closure_variable(hook, variable_name)
            if getattr(getattr(prepare, "func", None), "__module__", None) == _TORCH_STYLE_MODULE:
                return hook, prepare
    return None, None


def get_call_hooks(layer: Module) -> list[Callable[..., Any]]:
    """Return everything but its class's `forward` that a call of `layer` runs, other than global hooks."""
    attributes = vars(layer)
    names = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    replacements = attributes.get("forward"), attributes.get("_compiled_call_impl")
    return [hook for name in names for hook in attributes[name].values()] + [x for x in replacements if x is not None]
