"""Fuse the head of a transformers model with its cross-entropy, in training calls that have labels.

The model's own `forward` runs. A pre-hook replaces the head's input by an object whose `__torch_function__` intercepts
`F.linear`, so the head returns `DeferredLogits`, and remains a plain `nn.Linear` for other libraries.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from backburn.fp8.recipes import Recipe
from backburn.fusion.subclass import has_global_hooks, wrap_forward
from backburn.interop.transformers import source
from backburn.interop.transformers.deferred_logits import DeferredLogits, DetachedLogitsError, defer_linear
from backburn.interop.transformers.sharded_head import defer_head_calls, get_unsharded_class, is_sharded_head
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES
from backburn.runtime.tensor_utils import get_autocast_dtype
from backburn.runtime.validation import FLOAT_DTYPES

_LOSS_NAMES = ("loss_function", "CrossEntropyLoss", "cross_entropy")
_NO_LOSS_REASON = "the model's forward does not call a cross-entropy"


class FusedLossSettings(NamedTuple):
    """An attribute of a converted model. Pickles refer to this class, so its path and fields must not change."""

    head_path: tuple[str, ...]
    labels_index: int | None  # None if `labels` is keyword-only
    recipe: Recipe | None
    criterion_modules: tuple[str, ...]  # the Python modules in which `forward` looks up `CrossEntropyLoss`


# `head` is the module that defers its logits in this thread, and `recipe` is the FP8 recipe of its loss.
_active_call = threading.local()


def fuse_loss(model: nn.Module, skipped: Collection[nn.Module], recipe: Recipe | None) -> dict[str, str | None]:
    """Return, for the name of each language-modeling head, None if it is fused with the loss, or else the reason."""
    report: dict[str, str | None] = {}
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and (head_path := _find_head_path(module)):
            head_name = ".".join((name, *head_path) if name else head_path)
            reason = _convert_model(module, head_path, skipped, recipe)
            if report.get(head_name, _NO_LOSS_REASON) == _NO_LOSS_REASON:  # an outer model may delegate the loss
                report[head_name] = reason
    return report


def _find_head_path(model: PreTrainedModel) -> tuple[str, ...] | None:
    if "labels" not in inspect.signature(type(model).forward).parameters:
        return None
    head = model.get_output_embeddings()
    return next((tuple(name.split(".")) for name, module in model.named_modules() if module is head and name), None)


def _convert_model(
    model: PreTrainedModel, head_path: tuple[str, ...], skipped: Collection[nn.Module], recipe: Recipe | None
) -> str | None:
    head = model.get_submodule(".".join(head_path))
    if head in skipped:
        return "it matches skip"
    if get_unsharded_class(head) is not nn.Linear:
        return f"its class {type(head).__name__} is not torch.nn.Linear"
    if source.bypasses_child(type(model.get_submodule(".".join(head_path[:-1]))), head_path[-1]):
        return "the model reads its weight instead of calling it"
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in type(model).__mro__ if "forward" in vars(base)]
    if not any(name in forward.__code__.co_names for forward in forwards for name in _LOSS_NAMES):
        return _NO_LOSS_REASON
    if "forward" in vars(model) and not hasattr(model, "_backburn_fused_loss"):
        return "the model's forward has been replaced"
    if not hasattr(model, "_backburn_fused_loss"):
        wrap_forward(model, _run_with_fused_loss)
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    positional_names = [x.name for x in parameters if x.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    labels_index = positional_names.index("labels") if "labels" in positional_names else None
    model._backburn_fused_loss = FusedLossSettings(head_path, labels_index, recipe, _find_criterion_modules(forwards))
    _register_head_hook(head)
    if is_sharded_head(_get_head(model, head_path), [_defer_head_input]):
        return None
    if not _is_plain_head(_get_head(model, head_path)):
        return "it has a hook or a replaced forward, which needs the logits"
    is_gathered = any(base.__name__ == "FSDPModule" for base in type(model).__mro__)  # before each `forward`
    if not is_gathered and not _has_plain_parameters(head):
        return f"its weight is a {type(head.weight).__name__} of {head.weight.dtype}"
    return None


def _find_criterion_modules(forwards: list[Callable[..., Any]]) -> tuple[str, ...]:
    names = {
        forward.__module__ if forward.__globals__.get("CrossEntropyLoss") is nn.CrossEntropyLoss else "torch.nn"
        for forward in forwards
        if "CrossEntropyLoss" in forward.__code__.co_names
    }
    return tuple(sorted(names))


def _register_head_hook(head: nn.Module) -> None:
    if _defer_head_input not in head._forward_pre_hooks.values():
        head.register_forward_pre_hook(_defer_head_input)


def _get_head(model: nn.Module, head_path: tuple[str, ...]) -> Any:
    """Return the head, or None if a global hook or a hook of one of its parents would receive its result."""
    if has_global_hooks():
        return None
    module: Any = model
    for name in head_path[:-1]:
        module = module._modules.get(name)
        if module is None or _is_output_observed(module):
            return None
    return module._modules.get(head_path[-1])


def _is_output_observed(module: nn.Module) -> bool:
    has_hook = bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
    return has_hook or "forward" in module.__dict__ or module._compiled_call_impl is not None


def _is_plain_head(head: Any) -> bool:
    if type(head) is not nn.Linear or _is_output_observed(head):
        return False
    return all(hook is _defer_head_input for hook in head._forward_pre_hooks.values())


def _has_plain_parameters(head: Any) -> bool:
    parameters = (head.weight,) if head.bias is None else (head.weight, head.bias)
    return all(type(x) in PLAIN_TENSOR_TYPES and x.dtype in FLOAT_DTYPES for x in parameters)


def _run_with_fused_loss(model: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The wrapper of the model's `forward`. Pickled models refer to it, so its path must not change."""
    # transformers creates instances of `type(model)` that were never converted, as in `from_pretrained`.
    settings = model.__dict__.get("_backburn_fused_loss")
    if settings is None or not model.training:
        return forward(model, *args, **kwargs)
    is_positional = settings.labels_index is not None and settings.labels_index < len(args)
    labels = args[settings.labels_index] if is_positional else kwargs.get("labels")
    if labels is None:
        return forward(model, *args, **kwargs)
    head = _get_head(model, settings.head_path)
    is_plain = _is_plain_head(head)
    if not is_plain and (torch.compiler.is_compiling() or not is_sharded_head(head, [_defer_head_input])):
        return forward(model, *args, **kwargs)
    if is_plain and not head._forward_pre_hooks and not torch.compiler.is_compiling():
        _register_head_hook(head)  # `resize_token_embeddings` replaces the head

    outer_head = getattr(_active_call, "head", None)
    outer_recipe = getattr(_active_call, "recipe", None)
    _active_call.head = head if is_plain else None
    _active_call.recipe = settings.recipe
    try:
        if torch.compiler.is_dynamo_compiling():
            return _resolve_logits(_trace_forward(model, forward, args, kwargs, settings.criterion_modules))
        with contextlib.nullcontext() if is_plain else defer_head_calls(head, settings.recipe):
            return _resolve_logits(forward(model, *args, **kwargs))
    except DetachedLogitsError:
        if any(isinstance(x, Cache) for x in (*args, *kwargs.values())):
            raise  # a second pass would append to the caller's cache again
        model._backburn_fused_loss = None  # this loss needs real logits, so later calls do not run twice
    finally:
        _active_call.head = outer_head
        _active_call.recipe = outer_recipe
    return forward(model, *args, **kwargs)


def _trace_forward(
    model: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], module_names: tuple[str, ...]
) -> Any:
    """Dynamo's special case for a `CrossEntropyLoss` that is constructed in traced code ignores `__torch_function__`.

    The assignments hide that class from it. They are only traced, and compiled code performs just the last of them.
    """
    modules: list[Any] = [sys.modules[name] for name in module_names]
    for module in modules:
        module.CrossEntropyLoss = _make_criterion
    try:
        return forward(model, *args, **kwargs)
    finally:
        for module in modules:
            module.CrossEntropyLoss = nn.modules.loss.CrossEntropyLoss


def _make_criterion(weight: Tensor | None = None, **options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return functools.partial(F.cross_entropy, weight=weight, **options)


def _defer_head_input(head: nn.Module, args: tuple) -> tuple | None:
    """The head's forward pre-hook. Pickled models refer to it, so its path must not change."""
    if getattr(_active_call, "head", None) is not head or len(args) != 1 or not _has_plain_parameters(head):
        return None
    x = args[0]
    if type(x) is not Tensor or x.is_meta or x.is_nested or get_autocast_dtype(x) != get_autocast_dtype(head.weight):
        return None
    return (_HeadInput(x, _active_call.recipe),)


class _HeadInput:
    """The argument of `nn.Linear.forward`, which passes it only to `F.linear`."""

    def __init__(self, x: Tensor, recipe: Recipe | None) -> None:
        self.x = x
        self.recipe = recipe

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> DeferredLogits:
        head_input, weight, bias = args
        return defer_linear(head_input.x, weight, bias, head_input.recipe)


def _resolve_logits(output: Any) -> Any:
    """Replace deferred logits by None if their loss was fused, and otherwise by a tensor."""
    if isinstance(output, DeferredLogits):
        return None if output.tape.is_loss_fused else output.materialize()
    if isinstance(output, ModelOutput):
        fields = {name: _resolve_logits(value) for name, value in output.items()}
        return type(output)(**fields)
    if type(output) is dict:
        return {name: _resolve_logits(value) for name, value in output.items()}
    if type(output) in (tuple, list):
        return type(output)([_resolve_logits(value) for value in output])
    return output
