"""Scale a gradient and convert it to its input's dtype. PyTorch's mixed-dtype kernel takes twice as long."""

import triton
import triton.language as tl
from torch import Tensor

from backburn.runtime.launch import Int64, KernelConfig, StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_BLOCK_SIZE = tl.constexpr(2048)


@triton.jit
def scale_kernel(
    out: StridedTensor, unscaled: StridedTensor, scale: tl.tensor, element_count: tl.tensor, config: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * _BLOCK_SIZE
    offsets = start + tl.arange(0, _BLOCK_SIZE)
    if start + _BLOCK_SIZE <= element_count:  # only accesses without a mask are vectorized
        tl.store(out.pointer + offsets, tl.load(unscaled.pointer + offsets) * tl.load(scale))
    else:
        in_bounds = offsets < element_count
        tl.store(out.pointer + offsets, tl.load(unscaled.pointer + offsets, in_bounds) * tl.load(scale), in_bounds)


def scale_gradient(out: Tensor, unscaled: Tensor, scale: Tensor) -> None:
    """Store `unscaled * scale` in the contiguous `out`. `scale` is a scalar."""
    arguments = StridedTensor(out, ()), StridedTensor(unscaled.contiguous(), ()), scale, Int64(out.numel())
    launch_kernel(scale_kernel, cdiv(out.numel(), _BLOCK_SIZE.value), KernelConfig(), *arguments)
