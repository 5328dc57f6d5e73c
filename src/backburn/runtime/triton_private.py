"""Launch a compiled kernel through Triton's private launcher interface.

Triton encodes every TMA descriptor again for each launch, which for attention takes several times as long as the launch
itself. Tensor addresses recur, so the encodings are cached here. If a Triton release drops the private encoder,
Triton's own launch path encodes the descriptors.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.compiler import CompiledKernel

_CACHED_ENCODING_COUNT = 512  # for each descriptor parameter, which covers the layers of a deep model

type _DescriptorEncoder = Callable[[int, tuple, tuple], Any]


def _make_triton_descriptor(address: int, shape: tuple, strides: tuple) -> SimpleNamespace:
    """Return an object with the attributes of a `TensorDescriptor` that Triton's launcher reads."""
    base = SimpleNamespace(data_ptr=lambda: address)
    return SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)


def _get_private_encoder() -> Callable | None:
    from triton.backends.nvidia import driver

    return getattr(driver, "make_tensordesc_arg", None)


def _make_cached_encoder(encode: Callable, descriptor_metadata: dict) -> _DescriptorEncoder:
    unused_arguments = [None] * (encode.__code__.co_argcount - 2)  # Triton 3.8 added a parameter

    @functools.lru_cache(_CACHED_ENCODING_COUNT)
    def encode_descriptor(address: int, shape: tuple, strides: tuple) -> tuple:
        return tuple(encode(_make_triton_descriptor(address, shape, strides), descriptor_metadata, *unused_arguments))

    return encode_descriptor


def _declare_encoded_descriptors(kernel: CompiledKernel, descriptor_indices: list[int]) -> CompiledKernel:
    """Return a copy of `kernel` whose signature has, in place of each descriptor, the parameters of its encoding."""
    parameters = list(kernel.src.signature.items())
    for index, descriptor_metadata in zip(descriptor_indices, kernel.metadata.tensordesc_meta, strict=True):
        dim_count = len(descriptor_metadata["block_size"])
        parameters[index] = parameters[index][0], ("nvTmaDesc", *["i32"] * dim_count, *["i64"] * dim_count)
    kernel = copy.copy(kernel)
    kernel.metadata = kernel.metadata._replace(tensordesc_meta=None)
    kernel.src = copy.copy(kernel.src)
    kernel.src.signature = dict(parameters)
    return kernel


class Launcher:
    """Launches one compiled kernel.

    A descriptor argument is a tuple of the tensor or its address, the shape, the strides and the block.
    """

    def __init__(self, kernel: CompiledKernel, device_index: int) -> None:
        parameter_types = enumerate(kernel.src.signature.values())
        descriptor_indices = [index for index, name in parameter_types if str(name).startswith("tensordesc")]
        encoders: list[_DescriptorEncoder] = [_make_triton_descriptor] * len(descriptor_indices)
        if descriptor_indices and (encode := _get_private_encoder()):
            encoders = [_make_cached_encoder(encode, metadata) for metadata in kernel.metadata.tensordesc_meta]
            kernel = _declare_encoded_descriptors(kernel, descriptor_indices)
        self.encoders = list(zip(descriptor_indices, encoders, strict=True))
        self.kernel = kernel
        self.run_kernel = kernel.run
        self.get_stream = functools.partial(triton.runtime.driver.active.get_current_stream, device_index)

    def launch(self, grid_size: int, *arguments: Any) -> None:
        kernel = self.kernel
        values = [*arguments]
        for index, encode in self.encoders:
            base, shape, strides, _ = values[index]
            values[index] = encode(base if type(base) is int else base.data_ptr(), shape, strides)
        enter_hook = triton.knobs.runtime.launch_enter_hook
        if getattr(enter_hook, "calls", enter_hook):  # a profiler is attached, and needs Triton's launch metadata
            kernel[grid_size, 1, 1](*values)
        else:
            stream = self.get_stream()
            self.run_kernel(grid_size, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *values)
