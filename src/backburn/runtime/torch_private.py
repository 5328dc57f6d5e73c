"""The private PyTorch names on which the eager fast path and replay depend.

If a PyTorch release drops one of them, `MISSING_NAMES` lists it, every call goes through the dispatcher, and nothing is
replayed. The results are the same. Only `dispatch_below_autograd` and the base class `TorchDispatchMode` are required.
"""

import functools
from typing import Any

import torch
import torch.utils._python_dispatch

MISSING_NAMES: list[str] = []


def _resolve_name(path: str) -> Any:
    """Return the attribute of `torch` at the dotted `path`, or None after adding `path` to `MISSING_NAMES`."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING_NAMES.append(path)
        return None


TensorGuards = _resolve_name("_C._dynamo.guards.TensorGuards")
DeviceGuard = _resolve_name("cuda._DeviceGuard")
DisableAutocast = _resolve_name("_C._DisableAutocast")
count_dispatch_modes = _resolve_name("_C._len_torch_dispatch_stack")
get_current_dispatch_mode = _resolve_name("utils._python_dispatch._get_current_dispatch_mode")
get_fp32_precision = _resolve_name("_C._get_fp32_precision_getter")
get_included_dispatch_keys = _resolve_name("_C._dispatch_tls_local_include_set")
is_any_autocast_enabled = _resolve_name("_C._is_any_autocast_enabled")
is_graph_retained = _resolve_name("_C._autograd._get_current_graph_task_keep_graph")
is_zero_tensor = _resolve_name("Tensor._is_zerotensor")
pop_dispatch_mode_temporarily = _resolve_name("utils._python_dispatch._pop_mode_temporarily")
# These are the allocators of the programs that `torch.compile` generates. They bypass the dispatcher.
EMPTY_STRIDED_BY_DEVICE_TYPE = {
    "cpu": _resolve_name("_C._dynamo.guards._empty_strided_cpu"),
    "cuda": _resolve_name("_C._dynamo.guards._empty_strided_cuda"),
}
# These exist only in GPU builds. The public functions are slower, since they check that CUDA is initialized.
get_current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
get_current_cuda_stream = getattr(torch._C, "_cuda_getCurrentRawStream", torch.cuda.current_stream)

_DispatchKey = _resolve_name("_C.DispatchKey")
_DispatchKeySet = _resolve_name("_C.DispatchKeySet")
_resolve_name("_C._FunctionBase.maybe_clear_saved_tensors")
_resolve_name("autograd.forward_ad._current_level")

# The thread-local dispatch keys when no mode, transform, tracer or inference mode is active.
DEFAULT_DISPATCH_KEYS = (
    None if MISSING_NAMES else _DispatchKeySet(_DispatchKey.BackendSelect).add(_DispatchKey.ADInplaceOrView).raw_repr()
)


def is_forward_ad_enabled() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def dispatch_below_autograd() -> Any:
    """Return a context in which operators skip their autograd kernels. `torch.library` uses the same one."""
    return torch._C._AutoDispatchBelowAutograd()
