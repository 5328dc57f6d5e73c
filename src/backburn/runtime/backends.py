"""The backends, their hardware requirements, and the selection of one for a call."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch

from backburn.runtime import torch_private
from backburn.runtime.recording import active_recordings, record_backend

BackendName = Literal["hopper", "portable", "reference"]
BACKEND_NAMES: tuple[BackendName, ...] = get_args(BackendName)  # fastest first on a GPU

# The stack is process-wide, like `sdpa_kernel`, because autograd recomputes GPU checkpoints on its own thread.
_forced_backends: list[BackendName] = []


@contextlib.contextmanager
def backend(name: BackendName) -> Iterator[None]:
    """Force "hopper", "portable" or "reference" for the calls in the block and for their backward passes.

    A call that the backend does not support raises `ValueError`.
    """
    if name not in BACKEND_NAMES:
        raise ValueError(f"name must be one of {', '.join(map(repr, BACKEND_NAMES))}, got {name!r}")
    _forced_backends.append(name)
    try:
        yield
    finally:
        # Blocks on different threads may exit in any order, so remove the last entry with this name.
        distance_from_end = _forced_backends[::-1].index(name)
        del _forced_backends[-1 - distance_from_end]


def get_forced_backend() -> BackendName | None:
    """Return the backend of the innermost `backend` block, or None outside any block."""
    return _forced_backends[-1] if _forced_backends else None


@functools.cache
def is_interpreted() -> bool:
    """Return whether Triton interprets kernels on the CPU, as it does under TRITON_INTERPRET=1."""
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def get_device_unsupported_reason(name: BackendName, device: torch.device) -> str | None:
    """Return why the backend `name` cannot run on `device`, or None if it can."""
    if name == "reference":
        return None
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if is_interpreted() and device.type in ("cpu", "cuda"):
        return "Gluon kernels cannot run under TRITON_INTERPRET=1" if name == "hopper" else None
    if device.type != "cuda":
        return f"the tensors must be on an NVIDIA or AMD GPU, got {device}"
    capability = torch.cuda.get_device_capability(device)
    device_name = torch.cuda.get_device_name(device)
    if name == "hopper" and (torch.version.hip or capability != (9, 0)):
        return f"the GPU must be an H100 or H200, and {device} is {device_name}"
    if not torch.version.hip and capability < (8, 0):
        return f"the GPU must have compute capability 8.0 or later, and {device} is {device_name}"
    return None


@dataclass(frozen=True)
class Explanation:
    """The backend that runs a call, and the reason why each faster backend does not."""

    backend: BackendName
    passed_over: dict[BackendName, str]

    def __str__(self) -> str:
        return "\n".join([self.backend, *(f"  not {name}: {reason}" for name, reason in self.passed_over.items())])


class Fallback(NamedTuple):
    """The backend that an operator uses if it does not launch the kernels of the selected one, and the reason."""

    backend: BackendName
    reason: str


_REFERENCE_FALLBACK = Fallback("reference", "an input is empty, or its size is outside the range of the kernels")
CUBLAS_FALLBACK = Fallback("portable", "cuBLAS is faster for a GEMM of this size")


def cache_selection[ResultT](function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Cache a function that calls `select_backend`, except while `record_calls` needs to see each selection."""
    cached_function = functools.cache(function)
    return functools.wraps(function)(lambda *values: (function if active_recordings else cached_function)(*values))


def select_backend(
    forced_backend: BackendName | None,
    get_unsupported_reason: Callable[[BackendName], str | None],
    fallback: Fallback = _REFERENCE_FALLBACK,
) -> Explanation:
    """Select `forced_backend` if it is set, and otherwise the fastest backend that supports the call.

    `get_unsupported_reason` is called for the kernel backends only, since the reference supports every call.
    `fallback` only affects what `record_calls` reports.
    """
    explanation = _explain_selection(forced_backend, get_unsupported_reason)
    slowest_backend = max(explanation.backend, fallback.backend, key=BACKEND_NAMES.index)
    reasons = {explanation.backend: fallback.reason, **explanation.passed_over}
    record_backend(slowest_backend, reasons)
    return explanation


def _explain_selection(
    forced_backend: BackendName | None, get_unsupported_reason: Callable[[BackendName], str | None]
) -> Explanation:
    passed_over: dict[BackendName, str] = {}
    for name in BACKEND_NAMES[:-1]:
        reason = get_unsupported_reason(name)
        if name == forced_backend:
            if reason:
                raise ValueError(f"backend {name!r} does not support these arguments: {reason}")
            return Explanation(name, passed_over)
        if reason:
            passed_over[name] = reason
        elif forced_backend:
            passed_over[name] = f"{forced_backend} is forced"
        elif is_interpreted():
            passed_over[name] = "Triton's interpreter is slower than the reference"
        else:
            return Explanation(name, passed_over)
    return Explanation("reference", passed_over)


@cache_selection
def should_use_triton(forced_backend: BackendName | None, device: torch.device, dtype: torch.dtype) -> bool:
    """Select the backend of an operator whose one Triton implementation acts as both "hopper" and "portable"."""
    reason = get_device_unsupported_reason("portable", device)
    if reason is None and dtype == torch.float64:
        reason = f"the kernels do not support {dtype}"
    explanation = _explain_selection(forced_backend, lambda _: reason)
    # Only Gluon kernels are recorded as "hopper", so this operator has no such backend to pass over.
    record_backend("reference", {"portable": explanation.passed_over.get("portable", _REFERENCE_FALLBACK.reason)})
    return explanation.backend != "reference"


def make_device_guard(x: torch.Tensor) -> contextlib.AbstractContextManager:
    """Return a context in which the device of `x` is current, since kernels are launched on the current device."""
    guard_type = torch_private.DeviceGuard or torch.cuda.device  # the public class takes longer to parse its argument
    return guard_type(x.get_device() if x.is_cuda else -1)
