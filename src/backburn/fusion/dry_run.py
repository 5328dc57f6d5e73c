"""Find the patterns in a container by running a copy of it on the meta device.

Correctness does not depend on this, since every call is matched anew. The dry run provides the report, and keeps
deferred tensors away from code that would fail on them or gain nothing.
"""

import copy
import dis
import enum
import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from backburn.fusion.containers import run_deferred
from backburn.fusion.evaluator import DeferralError, Pattern
from backburn.fusion.expressions import Constant, make_constant
from backburn.fusion.graph import Graph
from backburn.fusion.leaves import LINEAR_TYPES
from backburn.fusion.subclass import SKIPPED_CHILDREN_ATTRIBUTE, get_forward_wrapper, get_stock_class, is_call_observed
from backburn.fusion.tensor_parallel import get_sharded_dim

_META = torch.device("meta")
_BATCH_SIZE = 3
_SEQLEN = 5
_DEFAULT_WIDTH = 8
_MAX_WIDTH_COUNT = 3
# These suggest an autograd.Function, a path for GPUs only, another grad mode, or a write with no version increment.
_UNSAFE_NAMES = frozenset({"apply", "cuda", "is_cuda", "no_grad", "set_grad_enabled", "data"})
_UNSAFE_BUILTINS = frozenset({"type", "id"})  # they tell a submodule from its proxy
_MAX_COPY_DEPTH = 4
_HOOK_ATTRIBUTES = [name for name in vars(Module()) if "hook" in name]


class DryRun(NamedTuple):
    patterns: frozenset[Pattern] = frozenset()
    failure: str | None = None
    overwrites_saved_tensor: bool = False
    layer_groups: tuple[tuple[str, ...], ...] = ()  # the names of the linear layers that run as one block


def find_patterns(module: Module, rotary_widths: Sequence[int]) -> DryRun:
    """`rotary_widths` are the candidates for the width of the tables in a `position_embeddings` argument."""
    if reason := _find_unsafe_name(get_stock_class(module)):
        return DryRun(failure=f"its forward uses {reason}, which may not work with deferred tensors")
    failure = None
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        for args, kwargs in _generate_arguments(module, rotary_widths):
            try:
                return _run_trial(_copy_to_meta(module), args, kwargs)
            except DeferralError as error:
                return DryRun(failure=f"it {error.action}")
            except Exception as error:  # the guessed arguments may be wrong in any way
                failure = failure or f"its arguments could not be guessed for a dry run ({type(error).__name__})"
    return DryRun(failure=failure)


def _run_trial(clone: Module, args: tuple, kwargs: dict[str, Any]) -> DryRun:
    graph = Graph(_META)
    saved_tensors: list[Constant] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.append(make_constant(x)), lambda _: args[0]):
        run_deferred(graph, clone, type(clone).forward, args, kwargs)
    if any(x.is_modified for x in saved_tensors):
        return DryRun(failure="it writes in place to a tensor that a kernel would save", overwrites_saved_tensor=True)
    names = {module: name for name, module in clone.named_modules()}
    layer_groups = tuple(tuple(names[layer] for layer in group) for group in graph.evaluator.layer_groups)
    return DryRun(frozenset(graph.evaluator.patterns), layer_groups=layer_groups)


def is_linear_layer(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or hasattr(module, "base_layer")  # PEFT's wrappers have that


def get_structure_key(module: Module) -> tuple:
    """Return a key that the identical layers of a model share."""
    shapes = tuple(x.shape for x in module._parameters.values() if x is not None)
    flags = tuple((name, value) for name, value in vars(module).items() if isinstance(value, (bool, str)))
    children = tuple((name, get_structure_key(child)) for name, child in module.named_children())
    return (
        type(module),
        shapes,
        flags,
        getattr(module, SKIPPED_CHILDREN_ATTRIBUTE, ()),
        is_call_observed(module),
        children,
    )


@functools.cache
def _find_unsafe_name(module_class: type[Module]) -> str | None:
    """Look for code that a dry run may not reach or not notice."""
    pending_names = ["forward"]
    visited_names = set(pending_names)
    while pending_names:
        method = inspect.unwrap(getattr(module_class, pending_names.pop()))
        if not inspect.isfunction(method):
            continue
        variables = inspect.getclosurevars(method)
        for name, value in {**variables.globals, **variables.nonlocals}.items():
            if type(value) in (list, dict) or hasattr(value, "cache_info"):  # it could keep a tensor of the dry run
                return repr(name)
        for instruction in dis.get_instructions(method):
            name = instruction.argval
            is_global = instruction.opname == "LOAD_GLOBAL"
            if not isinstance(name, str) or not (instruction.opcode in dis.hasname or name == "cuda"):
                continue
            if name in _UNSAFE_NAMES or "checkpoint" in name or (is_global and name in _UNSAFE_BUILTINS):
                return repr(name)
            if name not in visited_names and not hasattr(Module, name) and callable(getattr(module_class, name, None)):
                visited_names.add(name)
                pending_names.append(name)
    return None


def _get_dtype(module: Module) -> torch.dtype:
    return next((x.dtype for x in module.parameters() if x.is_floating_point()), torch.get_default_dtype())


def _find_input_widths(module: Module) -> list[int]:
    widths = []
    for submodule in module.modules():
        weight = getattr(submodule, "weight", None)
        if isinstance(in_features := getattr(submodule, "in_features", None), int):
            widths.append(in_features)
        elif isinstance(weight, Tensor) and weight.dim() > 0:
            widths.append(weight.shape[0])
    return list(dict.fromkeys(widths))[:_MAX_WIDTH_COUNT] or [_DEFAULT_WIDTH]


def _generate_arguments(module: Module, rotary_widths: Sequence[int]) -> Iterator[tuple[tuple, dict[str, Any]]]:
    """Yield guesses at the arguments of `forward`, by the conventions of transformers."""
    parameters = [*inspect.signature(get_stock_class(module).forward).parameters.values()][2:]
    named = {x.name: x for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
    required_names = [name for name, parameter in named.items() if parameter.default is parameter.empty]
    other_names = [name for name in required_names if "mask" not in name and not name.startswith("position_")]
    widths = _find_input_widths(module)

    def make_tensor(width: int, batch_size: int = _BATCH_SIZE) -> Tensor:
        return torch.empty(batch_size, _SEQLEN, width, dtype=_get_dtype(module), device=_META)

    other_widths = [None, *widths] if other_names else [None]
    table_widths = [*rotary_widths, None] if "position_embeddings" in named else [None]
    for other_width, width, table_width in itertools.product(other_widths, widths, table_widths):
        kwargs: dict[str, Any] = dict.fromkeys(required_names)
        if other_width is not None:
            kwargs |= {name: make_tensor(other_width) for name in other_names}
        if table_width is not None:
            kwargs["position_embeddings"] = make_tensor(table_width, 1), make_tensor(table_width, 1)
        if "position_ids" in named:
            kwargs["position_ids"] = torch.arange(_SEQLEN, device=_META)[None]
        yield (make_tensor(width).requires_grad_().clone(),), kwargs


def _copy_to_meta(module: Module, dtype: torch.dtype | None = None) -> Module:
    """Return a copy in training mode that shares no state with `module`, and that runs none of its hooks."""
    dtype = dtype or _get_dtype(module)
    sizes = [getattr(module, name, None) for name in ("in_features", "out_features")]
    is_linear = is_linear_layer(module) and all(isinstance(size, int) for size in sizes)
    clone: Module
    if is_linear:  # it may be quantized, sharded or wrapped by an adapter
        has_bias = getattr(module, "bias", None) is not None
        clone = torch.nn.Linear(*sizes, has_bias, device=_META, dtype=dtype)  # type: ignore[call-arg, arg-type, misc]
    else:
        clone = object.__new__(type(module))
        attributes = vars(clone)
        class_attributes = {name: x for name, x in vars(type(module)).items() if type(x) in (list, dict, set)}
        attributes |= {name: _copy_attribute(x) for name, x in (class_attributes | vars(module)).items()}
        attributes |= {name: value for name, value in vars(Module()).items() if name in _HOOK_ATTRIBUTES}
        attributes["training"] = True
        for name in "forward", "_compiled_call_impl":
            attributes.pop(name, None)
        copies = {child: _copy_child(child, dtype) for child in module.children()}
        attributes["_modules"] = {name: copies.get(child) for name, child in module._modules.items()}  # type: ignore[arg-type]
    if (is_call_observed(module) and get_sharded_dim(module) is None) or (
        is_linear and type(module) not in LINEAR_TYPES
    ):
        clone.register_forward_pre_hook(lambda *_: None)
    return clone


def _copy_child(child: Module, dtype: torch.dtype) -> Module:
    """A block that the meta device cannot run, such as a router with its experts, is assumed to keep the shape."""
    clone = _copy_to_meta(child, dtype)
    if clone._modules and not get_forward_wrapper(clone):
        vars(clone)["forward"] = functools.partial(_call_or_assume_shape, clone)
    return clone


def _call_or_assume_shape(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return type(module).forward(module, *args, **kwargs)
    except Exception:
        return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).clone()


def _copy_attribute(value: Any, depth: int = 0) -> Any:
    """Copy the containers and objects in which a `forward` could store a tensor. Tensors move to the meta device."""
    if isinstance(value, Tensor):
        tensor = torch.empty(value.shape, dtype=value.dtype, device=_META)
        return torch.nn.Parameter(tensor, value.requires_grad) if isinstance(value, torch.nn.Parameter) else tensor
    is_object = type(getattr(value, "__dict__", None)) is dict and not isinstance(value, (types.ModuleType, enum.Enum))
    if depth == _MAX_COPY_DEPTH or callable(value) or not (is_object or isinstance(value, (list, dict, set))):
        return value
    clone = copy.copy(value)
    if isinstance(clone, list):
        clone[:] = [_copy_attribute(x, depth + 1) for x in clone]
    elif clone is not value and not isinstance(clone, set):
        mapping = clone if isinstance(clone, dict) else vars(clone)
        mapping.update({key: _copy_attribute(x, depth + 1) for key, x in mapping.items()})
    return clone
