"""Launch a kernel through Triton and through `launch_kernel`, and print the parameters that a mock driver receives.

The output is three pairs of lines, each with Triton's parameters first. The name that a launch hook receives and the
parameters of that launch follow.
"""

import ctypes
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from backburn.attn.hopper.descriptors import make_tile_descriptor
from backburn.primitives.hopper.tma import TmaDescriptor
from backburn.runtime.launch import Int64, KernelConfig, launch_kernel
from backburn.runtime.replay.cache import trace_call
from tests.utils import mock_cuda

_DESCRIPTOR_BYTES = [128, 4, 4, 4, 4, 8, 8, 8, 8]  # the encoded tensor map, its shape and its strides
_PARAMETER_BYTES = [*_DESCRIPTOR_BYTES, 8, 8, *_DESCRIPTOR_BYTES, 4]


class PointerAndCount(NamedTuple):
    pointer: torch.Tensor
    count: int


@gluon.jit
def idle_kernel(first_descriptor, named_tuple, none_argument, second_descriptor, scalar, config: tl.constexpr):
    pass


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))
def print_parameters(parameters):
    print(b"".join(ctypes.string_at(parameters[index], size) for index, size in enumerate(_PARAMETER_BYTES)).hex())


def make_arguments(tensor):
    return (
        make_tile_descriptor(tensor, row_count=64, column_count=64, is_varlen=False),
        PointerAndCount(tensor[1], Int64(2**40 + 1)),
        None,
        make_tile_descriptor(tensor[1:], row_count=8, column_count=64, is_varlen=False),
        0.5,
    )


def launch_with_backburn(tensor):
    launch_kernel(idle_kernel, 1, KernelConfig(), *make_arguments(tensor))


def convert_to_triton_argument(argument):
    if type(argument) is not TmaDescriptor:
        return argument
    base, shape, strides, block = argument
    layout = TmaDescriptor.make_fake_argument(base.dtype, block).layout
    return TensorDescriptor(base, list(shape), list(strides), list(block.shape), layout)


def launch_with_triton(tensor):
    idle_kernel[(1,)](*map(convert_to_triton_argument, make_arguments(tensor)), KernelConfig())


def main():
    on_launch = ctypes.c_void_p.in_dll(mock_cuda.install(), "on_launch")
    on_launch.value = ctypes.cast(print_parameters, ctypes.c_void_p).value
    tensor, other_tensor = torch.empty(2, 3, 70, 2, 64, dtype=torch.bfloat16)

    launch_with_triton(tensor)
    _, replay = trace_call(launch_with_backburn, (tensor,))

    launch_with_triton(other_tensor)  # another address
    replay(other_tensor)

    launch_with_triton(tensor[:, :50])  # the first address with another shape
    launch_with_backburn(tensor[:, :50])

    triton.knobs.runtime.launch_enter_hook.add(lambda metadata: print(metadata.get()["name"]))
    replay(tensor)


if __name__ == "__main__":
    main()
