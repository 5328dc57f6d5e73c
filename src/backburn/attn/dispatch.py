"""Select the backend of an attention call."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from backburn.attn.args import MAX_DECODE_QUERY_COUNT, AttentionArgs
from backburn.runtime.backends import (
    BackendName,
    Explanation,
    cache_selection,
    get_device_unsupported_reason,
    is_interpreted,
    select_backend,
)

# The shared memory that the portable kernels need for float32 with a head dimension above 256.
_LARGE_FLOAT32_HEAD_SHARED_BYTES = 160 * 1024


def _get_hopper_unsupported_reason(dtype: torch.dtype, head_dims: tuple[int, int], has_bias: bool) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return f"dtype must be float16 or bfloat16, got {dtype}"
    actual_head_dims = "q.shape[-1]={} and v.shape[-1]={}".format(*head_dims)
    if any(head_dim % 8 != 0 or head_dim > 256 for head_dim in head_dims):
        return f"head dimensions must be multiples of 8 up to 256, got {actual_head_dims}"
    if has_bias and max(head_dims) > 128:  # larger tiles leave no shared memory for the bias
        return f"bias requires head_dim <= 128, got {actual_head_dims}"
    return None


def _get_portable_unsupported_reason(
    device: torch.device, dtype: torch.dtype, head_dims: tuple[int, int]
) -> str | None:
    if dtype == torch.float64:
        return f"dtype must be float16, bfloat16 or float32, got {dtype}"
    if dtype == torch.bfloat16 and is_interpreted():
        return "Triton's interpreter cannot multiply bfloat16 matrices"
    if dtype == torch.float32 and max(head_dims) > 256 and device.type == "cuda" and not torch.version.hip:
        shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
        if shared_bytes < _LARGE_FLOAT32_HEAD_SHARED_BYTES:
            return (
                f"float32 with head_dim > 256 requires {_LARGE_FLOAT32_HEAD_SHARED_BYTES} bytes of shared memory, "
                f"and {device} has {shared_bytes}"
            )
    return None


def is_decoding_call(q: Tensor, k: Tensor, args: AttentionArgs) -> bool:
    """Return whether the decoding kernel supports a call's forward, and is faster than the kernels for training."""
    if q.shape[1] > MAX_DECODE_QUERY_COUNT or k.shape[1] <= q.shape[1] or args.is_varlen or args.seed is not None:
        return False
    # The query heads of a KV head share a tile, so they must share their block mask.
    return args.block_metadata is None or args.block_metadata.shape[1] in (1, k.shape[2])


def select_attention_backend(
    forced_backend: BackendName | None,
    device: torch.device,
    dtype: torch.dtype,
    head_dims: tuple[int, int],
    has_bias: bool,
    is_decoding: bool,
) -> Explanation:
    """Select the backend for inputs whose `head_dims` are those of `q` and `v`.

    The decoding kernel belongs to "portable", so forcing "hopper" selects the Gluon kernel even if `is_decoding`.
    """

    def get_unsupported_reason(name: BackendName) -> str | None:
        if reason := get_device_unsupported_reason(name, device):
            return reason
        if name == "hopper" and is_decoding and forced_backend is None:
            return "the portable decoding kernel serves few queries and KV caches"
        if name == "hopper":
            return _get_hopper_unsupported_reason(dtype, head_dims, has_bias)
        return _get_portable_unsupported_reason(device, dtype, head_dims)

    return select_backend(forced_backend, get_unsupported_reason)


@cache_selection
def import_backend_module(
    forced_backend: BackendName | None,
    device: torch.device,
    dtype: torch.dtype,
    head_dims: tuple[int, int],
    has_bias: bool,
    is_decoding: bool,
) -> ModuleType:
    """Return the module with the selected backend's `forward` and, unless `is_decoding`, its `backward`.

    The import is deferred so that the reference backend works without Triton.
    """
    name = select_attention_backend(forced_backend, device, dtype, head_dims, has_bias, is_decoding).backend
    package = "decode" if is_decoding and name == "portable" else name
    return importlib.import_module(f"backburn.attn.{package}.host")


@cache_selection
def should_use_cache_kernels(
    forced_backend: BackendName | None, device: torch.device, dtype: torch.dtype, head_dims: tuple[int, int]
) -> bool:
    """Select the backend of a KV-cache operator, whose Triton kernels act as both "hopper" and "portable"."""
    forced_backend = "portable" if forced_backend == "hopper" else forced_backend
    explanation = select_attention_backend(forced_backend, device, dtype, head_dims, has_bias=False, is_decoding=True)
    return explanation.backend != "reference"
