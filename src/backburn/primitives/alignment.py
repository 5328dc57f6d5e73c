"""The alignment that TMA and cuBLAS's fastest kernels require."""

from collections.abc import Sequence

from torch import Tensor

ALIGNMENT_BYTES = 16


def is_aligned(tensor: Tensor, outer_strides: Sequence[int] = ()) -> bool:
    """Return whether the address of `tensor` and each of `outer_strides`, in elements, is a multiple of 16 bytes."""
    address_bits = tensor.data_ptr()
    for stride in outer_strides:
        address_bits |= stride * tensor.itemsize
    return address_bits % ALIGNMENT_BYTES == 0
