"""Run the `forward` of a module with submodules, such as a decoder layer, with deferred evaluation.

The module's own code runs, with real shapes and real control flow, so nothing about it is assumed. Only its calls to
submodules are intercepted. A plain linear layer, norm, activation or dropout returns a deferred tensor, a converted
container joins the graph, and any other submodule is called as usual with evaluated arguments.
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from backburn.fusion.deferred import call_opaque, defer, materialize, materialize_survivors
from backburn.fusion.evaluator import DeferralError
from backburn.fusion.expressions import is_plain_tensor
from backburn.fusion.graph import Graph
from backburn.fusion.leaves import record_leaf
from backburn.fusion.replay.cache import find_replay
from backburn.fusion.subclass import (
    SKIPPED_CHILDREN_ATTRIBUTE,
    get_forward_wrapper,
    get_stock_class,
    is_call_observed,
    is_transformed,
)
from backburn.fusion.tensor_parallel import call_sharded_layer

# The other attention implementations of transformers pass Q, K and V to an autograd.Function.
_DEFERRABLE_ATTENTION = "backburn", "sdpa", "eager", None


def forward_container(module: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The `ForwardWrapper` of a container. Pickled modules refer to it by its path."""
    # Inference tensors have no version counter, so an in-place write to a deferred operand would go unnoticed.
    if is_transformed() or torch.is_inference_mode_enabled():
        return forward(module, *args, **kwargs)
    x = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    if not is_plain_tensor(x) or not _has_deferrable_attention(module):
        return forward(module, *args, **kwargs)
    if replay := find_replay(module, forward, args, kwargs, x, _can_inline):
        return replay()
    return run_deferred(Graph(x.device), module, forward, args, kwargs)


def run_deferred(graph: Graph, module: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    try:
        outputs = materialize(forward(_make_view(module, graph), *args, **kwargs))
        materialize_survivors(graph)
    finally:
        graph.close()
    if any(parameter.is_modified for parameter in graph.parameters):
        raise DeferralError("writes in place to the parameters of a layer that it calls")
    return outputs


def _make_view(module: Module, graph: Graph) -> Module:
    module_class: type = type(module)
    view = object.__new__(_make_view_class(module_class))
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_backburn_graph", graph)
    return view


@functools.cache
def _make_view_class(module_class: type[Module]) -> type[Module]:
    """A view shares the attributes of a module, but returns each submodule as a `_ChildCall`."""

    def __getattr__(self: Module, name: str) -> Any:
        attributes = vars(self)
        child = attributes["_modules"].get(name)
        if child is None:
            return module_class.__getattr__(self, name)
        is_skipped = name in attributes.get(SKIPPED_CHILDREN_ATTRIBUTE, ())
        return _get_proxy(child, self._backburn_graph, may_defer=not is_skipped)  # type: ignore[arg-type]

    namespace = {"__slots__": ("_backburn_graph",), "__getattr__": __getattr__, "__module__": module_class.__module__}
    return type(module_class)(module_class.__name__, (module_class,), namespace)  # type: ignore[misc]


@functools.cache
def _selects_attention(module_class: type[Module]) -> bool:
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return code is not None and "_attn_implementation" in code.co_names


def _has_deferrable_attention(module: Module) -> bool:
    if not _selects_attention(type(module)):  # type: ignore[arg-type]
        return True
    return getattr(getattr(module, "config", None), "_attn_implementation", None) in _DEFERRABLE_ATTENTION


class _ChildCall:
    """A proxy of a submodule, which decides how to run each call to it."""

    __slots__ = "_child", "_graph", "_may_defer"
    _child: Any
    _graph: Graph
    _may_defer: bool

    def __init__(self, child: Module, graph: Graph, may_defer: bool) -> None:
        object.__setattr__(self, "_child", child)
        object.__setattr__(self, "_graph", graph)
        object.__setattr__(self, "_may_defer", may_defer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        child, graph = self._child, self._graph
        if self._may_defer and graph.can_defer() and not is_call_observed(child):
            if _can_inline(child):
                return get_stock_class(child).forward(_make_view(child, graph), *args, **kwargs)
            if len(args) == 1 and not kwargs and (value := record_leaf(graph, child, args[0])):
                return defer(graph, value)
        elif self._may_defer and not kwargs and (output := call_sharded_layer(graph, child, args)) is not None:
            return output
        return call_opaque(graph, child, *args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._child)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._child, name)
        if isinstance(self._child, torch.nn.ModuleDict) and name in ("values", "items"):
            return getattr({key: self[key] for key in self}, name)
        if isinstance(value, types.MethodType):
            return functools.partial(call_opaque, self._graph, value)
        return self._wrap(value)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._child, name, materialize(value))

    def __getitem__(self, key: object) -> Any:
        return self._wrap(self._child[key])

    def __iter__(self) -> Iterator[Any]:
        return map(self._wrap, self._child)

    def __contains__(self, key: object) -> bool:
        return key in self._child

    def __len__(self) -> int:
        return len(self._child)

    def __bool__(self) -> bool:
        return bool(self._child)

    def _wrap(self, value: object) -> Any:
        return _get_proxy(value, self._graph, may_defer=False) if isinstance(value, Module) else value


def _get_proxy(child: Module, graph: Graph, may_defer: bool) -> _ChildCall:
    if (proxy := graph.proxies.get(child)) is None:
        proxy = _ChildCall(child, graph, may_defer)
        if graph.is_open:
            graph.proxies[child] = proxy
    return proxy


def _can_inline(child: Module) -> bool:
    """transformers checkpoints a layer in its class's `__call__`, or in the outermost class's `forward`."""
    return (
        get_forward_wrapper(child) is forward_container
        and type(child).__call__ is Module.__call__
        and not vars(child).get("gradient_checkpointing")
        and _has_deferrable_attention(child)
    )
