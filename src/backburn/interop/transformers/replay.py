"""Let `fusion.replay` trace the attention modules of transformers, with or without a dynamic KV cache."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from backburn.fusion.deferred import materialize
from backburn.fusion.replay import rules
from backburn.fusion.replay.reads import Proxy, get_proxy_state, get_variable
from backburn.fusion.subclass import is_call_observed
from backburn.fusion.tape import TensorMetadata, UntraceableError, call_operator
from backburn.interop.transformers.attention import compute_attention

# If the `kernels` package is installed, this wraps an attention module's `forward` to select that module's own RoPE.
_KERNEL_SELECTION_WRAPPER = (
    "use_kernelized_func.<locals>.decorator.<locals>.new_forward",
    frozenset({"_ACTIVE_KERNEL_FUNCS", "_kernel_funcs", "__func__", "forward", "get", "set", "reset"})
    | {"dict", "getattr", "id"},
)


def register_replay_rules() -> None:
    rules.transparent_functions.add(compute_attention)
    rules.getter_methods.update(("AttentionInterface.get_interface", "CompileableContextVar.get"))
    rules.method_wrappers[_KERNEL_SELECTION_WRAPPER] = _has_stock_kernels
    rules.index_attributes.add("layer_idx")
    rules.proxy_types[DynamicCache] = _CacheProxy


def _has_stock_kernels(module: torch.nn.Module) -> bool:
    """`kernels.kernelize` replaces the `forward` of these modules."""
    return not any(map(is_call_observed, vars(module)["_kernel_funcs"].values()))


class _CacheProxy(Proxy):
    """A replay reads everything before it runs anything. So traced code may update a cache once, and never read it."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # `isinstance` reads it
            return super().__getattribute__(name)
        if name != "update":
            raise UntraceableError(f"reads {name} of a cache")
        return functools.partial(_trace_update, self)

    __bool__ = __contains__ = __getitem__ = Proxy._raise_untraceable


def _trace_update(cache: _CacheProxy, key: Tensor, value: Tensor, layer_index: Proxy, *args: Any, **kwargs: Any) -> Any:
    tracker, variable = get_proxy_state(cache)
    if _update_cache in tracker.tape.constants.values():
        raise UntraceableError("updates a cache twice")
    template = f"{{1}}({{0}}, {get_variable(layer_index)})"
    if (contents := tracker.check(tracker.read(template, variable, _describe_layer))) is None:
        raise UntraceableError("updates a layer of a cache that does not simply append")
    cached_length, *cached_dtypes = contents
    key, value = materialize((key, value))
    dtypes = _get_first_dtypes(key.dtype, value.dtype)
    if cached_length and (*cached_dtypes,) != dtypes:
        raise UntraceableError("changes the dtype of a cache")
    like = tuple(
        TensorMetadata((*x.shape[:-2], cached_length + x.shape[-2], x.shape[-1]), dtype)
        for x, dtype in zip((key, value), dtypes, strict=True)
    )
    return call_operator(like, key.device, _update_cache, cache, key, value, layer_index, *args, **kwargs)


def _update_cache(cache: DynamicCache, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return cache.update(*args, **kwargs)


def _describe_layer(cache: DynamicCache, layer_index: int) -> tuple | None:
    """Return the length and dtypes of what a layer holds, or None unless an update returns that plus its arguments."""
    if layer_index >= len(cache.layers):
        return (0,) if cache.layer_class_to_replicate is DynamicLayer else None
    layer = cache.layers[layer_index]
    if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and not layer.is_initialized:
        return (0,)
    if type(layer) is DynamicLayer and (length := layer.get_seq_length()):
        return length, layer.keys.dtype, layer.values.dtype
    return None


@functools.cache
def _get_first_dtypes(key_dtype: torch.dtype, value_dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Return the dtypes of a layer after its first update. transformers 5.17 promotes the values to the keys' dtype."""
    key, value = (torch.zeros(1, 1, 1, 1, dtype=dtype, device="meta") for dtype in (key_dtype, value_dtype))
    return tuple(x.dtype for x in DynamicLayer().update(key, value))
