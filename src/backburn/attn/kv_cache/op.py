"""The operators that attend over a KV cache and append to one. Neither has a gradient."""

import importlib
from types import ModuleType
from typing import Annotated, NamedTuple

from torch import Tensor

from backburn.attn.args import AttentionTensors, ForwardArgs, ForwardOutputs, KvCacheLayout
from backburn.attn.dispatch import should_use_cache_kernels
from backburn.attn.op import allocate_outputs, make_args_contiguous
from backburn.attn.reference import kv_cache as reference_backend
from backburn.runtime.backends import BackendName, make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.schema import MUTATED
from backburn.runtime.tensor_utils import allocate_like


class CacheAttentionArgs(NamedTuple):
    """The arguments of `torch.ops.backburn.attention_with_kv_cache`."""

    forward_args: ForwardArgs  # its `k` and `v` are the caches
    layout: KvCacheLayout


class AppendArgs(NamedTuple):
    """The arguments of `torch.ops.backburn.append_to_kv_cache`, which returns the new lengths."""

    k_cache: Annotated[Tensor, MUTATED]
    v_cache: Annotated[Tensor, MUTATED]
    k: Tensor
    v: Tensor
    layout: KvCacheLayout
    backend: BackendName | None


def _prepare_backend(
    backend: BackendName | None, caches: tuple[Tensor, Tensor], layout: KvCacheLayout, appended_count: int = 0
) -> ModuleType:
    """Return the module with `forward` and `append`, and validate the values of `layout` unless its kernels do."""
    k_cache, v_cache = caches
    uses_kernels = should_use_cache_kernels(
        backend, k_cache.device, k_cache.dtype, (k_cache.shape[3], v_cache.shape[3])
    )
    if not uses_kernels or k_cache.is_cpu:
        reference_backend.validate_layout_values(k_cache, layout, appended_count)
    # The import is deferred so that the reference works without Triton.
    return importlib.import_module("backburn.attn.decode.host") if uses_kernels else reference_backend


def _run_cache_attention(args: CacheAttentionArgs) -> ForwardOutputs:
    q, k_cache, v_cache, attention_args, backend = args.forward_args
    backend_module = _prepare_backend(backend, (k_cache, v_cache), args.layout)
    outputs = allocate_outputs(args.forward_args)
    if q.numel():
        tensors = AttentionTensors(q, k_cache, v_cache, outputs.out, outputs.stats)
        with make_device_guard(q):
            backend_module.forward(tensors, outputs.lse, make_args_contiguous(attention_args), args.layout)
    return outputs


def _run_append(args: AppendArgs) -> Tensor:
    k_cache, v_cache, k, v, layout, backend = args
    backend_module = _prepare_backend(backend, (k_cache, v_cache), layout, appended_count=k.shape[1])
    if not k.numel():
        return layout.seqlens + k.shape[1]
    new_seqlens = allocate_like(layout.seqlens)
    with make_device_guard(k):
        backend_module.append(k_cache, v_cache, k, v, layout, new_seqlens)
    return new_seqlens


cache_attention_op = define_op(
    "attention_with_kv_cache",
    CacheAttentionArgs,
    ForwardOutputs,
    _run_cache_attention,
    lambda args: allocate_outputs(args.forward_args),
)
append_op = define_op("append_to_kv_cache", AppendArgs, Tensor, _run_append, lambda x: allocate_like(x.layout.seqlens))
