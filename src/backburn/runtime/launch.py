"""Launch Triton and Gluon kernels with low CPU overhead, and without recompiling when sizes change.

Triton recompiles a kernel when an integer argument becomes 1 or a multiple of 16, and its dispatch takes longer than a
small attention call. So each argument is reduced here to a specialization key, which holds everything that the machine
code may depend on. Kernels are compiled from the keys alone, so a cached kernel is valid for every call with its keys.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import triton
from triton.language import target_info
from triton.runtime import KernelInterface

from backburn.runtime.backends import is_interpreted
from backburn.runtime.recording import active_recordings, record_backend
from backburn.runtime.replay.tracer import get_active_tracer
from backburn.runtime.triton_private import Launcher

IS_INTERPRETED = is_interpreted()


@triton.constexpr_function
def has_ptx() -> bool:
    """Return whether the kernel that is being compiled may use inline PTX."""
    return not IS_INTERPRETED and target_info.is_cuda()


def get_register_limit_options(max_registers: int | None) -> dict[str, int]:
    """Return the compiler options that limit a thread to `max_registers`. Only NVIDIA's compiler has that option."""
    return {"maxnreg": max_registers} if max_registers and has_ptx() else {}


class Int64(int):
    """An integer that the kernel receives in 64 bits. A plain int must fit in 32 bits."""


class StridedTensor(NamedTuple):
    """A tensor with its strides. Only these arguments are specialized on alignment, which allows vectorized loads."""

    pointer: Any
    strides: Any


def make_strided_tensor(tensor: torch.Tensor) -> StridedTensor:
    return StridedTensor(tensor, tensor.stride())


@dataclass(frozen=True)
class KernelConfig:
    """The base class of a kernel's compile-time constants, which the kernel takes as its last argument."""

    def get_compiler_options(self) -> dict[str, int]:
        return {}


@dataclass(frozen=True)
class DeviceAssertConfig(KernelConfig):
    """The configuration of a kernel that calls `tl.device_assert`, which Triton compiles only in debug mode."""

    def get_compiler_options(self) -> dict[str, int]:
        return {"debug": True, "sanitize_overflow": False}


@dataclass(frozen=True)
class FakePointer:
    """Replaces a tensor during compilation."""

    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else 1

    def ptr_range(self) -> int:
        return 2**63  # keeps AMD's backend from assuming 32-bit offsets


# Triton specializes on none of these values.
_FAKE_SCALARS = {int: 3, Int64: 2**32 + 3, float: 0.5, type(None): None}


def _get_tuple_key(arguments: tuple) -> tuple:
    """Return the type of the tuple, followed by the specialization key of each element."""
    keys = [key if (key := type(x)) in _FAKE_SCALARS else _select_key_function(key)(x) for x in arguments]  # type: ignore[arg-type]
    return type(arguments), *keys


def _get_fake_stride(stride: int) -> int:
    """Return a representative of the class of `stride`: 1, a 64-bit multiple of 16, or any other 64-bit value."""
    if stride == 1:
        return 1
    return 2**32 if stride % 16 == 0 else 2**32 + 1


def _get_strided_tensor_key(argument: StridedTensor) -> tuple:
    tensor, strides = argument
    key = StridedTensor, tensor.dtype, tensor.data_ptr() % 16 == 0
    return (*key, *map(_get_fake_stride, strides)) if strides else key


@functools.cache
def _select_key_function(argument_type: type) -> Callable[[Any], Any]:
    """Return the function that computes the specialization key of an argument that is no scalar.

    A class can define its own key with a property `specialization_key`, a tuple that starts with the class, and a
    static method `make_fake_argument` that takes the rest of that tuple. TMA descriptors do so.
    """
    if argument_type is StridedTensor:
        return _get_strided_tensor_key
    if issubclass(argument_type, torch.Tensor):
        return attrgetter("dtype")
    if issubclass(argument_type, KernelInterface):  # a device function for the kernel to call
        return lambda function: function
    return attrgetter("specialization_key") if hasattr(argument_type, "make_fake_argument") else _get_tuple_key


def _make_fake_argument(key: Any) -> Any:
    """Return an argument with the specialization key `key`, from which Triton can infer nothing more."""
    if key in _FAKE_SCALARS:
        return _FAKE_SCALARS[key]
    if isinstance(key, torch.dtype):
        return FakePointer(key, is_aligned=False)
    if isinstance(key, KernelInterface):
        return key
    argument_type, *element_keys = key
    if argument_type is StridedTensor:
        dtype, is_aligned, *strides = element_keys
        return StridedTensor(FakePointer(dtype, is_aligned), tuple(strides))
    if hasattr(argument_type, "make_fake_argument"):
        return argument_type.make_fake_argument(*element_keys)
    return tuple.__new__(argument_type, map(_make_fake_argument, element_keys))


@functools.cache
def _compile_kernel(kernel: KernelInterface, device_index: int, key: tuple, config: KernelConfig) -> Launcher:
    options = {"enable_fp_fusion": True, **config.get_compiler_options()}  # fusion is off by default from Triton 3.10
    return Launcher(kernel.run(*_make_fake_argument(key), config, grid=None, warmup=True, **options), device_index)


class DeviceLimits(NamedTuple):
    sm_count: int
    shared_memory_bytes: int  # the maximum for one CTA


@functools.cache
def _query_device_limits(device_index: int) -> DeviceLimits:
    properties = triton.runtime.driver.active.utils.get_device_properties(device_index)
    return DeviceLimits(properties["multiprocessor_count"], properties["max_shared_mem"])


def get_device_limits() -> DeviceLimits:
    """Return the limits of the current device."""
    if IS_INTERPRETED:
        return DeviceLimits(sm_count=1, shared_memory_bytes=2**20)
    return _query_device_limits(triton.runtime.driver.active.get_current_device())


def bind_kernel(kernel: KernelInterface, grid_size: int, config: KernelConfig, arguments: tuple) -> Callable[..., None]:
    """Return a function that launches `kernel`, given arguments with the same specialization keys, and `config`."""
    if IS_INTERPRETED:
        return kernel[(grid_size,)]
    device_index = triton.runtime.driver.active.get_current_device()
    launcher = _compile_kernel(kernel, device_index, _get_tuple_key(arguments), config)
    return functools.partial(launcher.launch, grid_size)


def launch_kernel(kernel: KernelInterface, grid_size: int, config: KernelConfig, *arguments: Any) -> None:
    """Launch `kernel(*arguments, config)` with `grid_size` CTAs on the current device and stream."""
    launch = bind_kernel(kernel, grid_size, config, arguments)
    if active_recordings:
        record_backend("hopper" if not IS_INTERPRETED and kernel.is_gluon() else "portable")
    if tracer := get_active_tracer():
        tracer.trace_launch(launch, (*arguments, config), passes_addresses=not IS_INTERPRETED)
    else:
        launch(*arguments, config)
