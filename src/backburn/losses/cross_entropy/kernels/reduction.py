"""The sum or mean of the rows' losses, in one launch where PyTorch takes six."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from backburn.losses.cross_entropy.kernels.layout import RowValues, make_row_values
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.runtime.launch import Int64, launch_kernel

_BLOCK_ROWS = tl.constexpr(8192)


@dataclass(frozen=True)
class _ReduceConfig(PdlConfig):
    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), "num_warps": 16}


@triton.jit
def reduce_losses_kernel(
    loss: tl.tensor,
    divisor: tl.tensor,
    row_losses: tl.tensor,
    targets: RowValues,
    row_count: tl.tensor,
    ignore_index: tl.tensor,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    sums = tl.zeros([_BLOCK_ROWS], tl.float32)
    valid_counts = tl.zeros([_BLOCK_ROWS], tl.int32)
    for first_row in range(0, row_count, _BLOCK_ROWS):
        rows = first_row + tl.arange(0, _BLOCK_ROWS)
        sums += tl.load(row_losses + rows, rows < row_count, other=0.0)
        if divisor is not None:
            target = tl.load(targets.pointer + rows * targets.stride, rows < row_count, other=ignore_index)
            valid_counts += (target != ignore_index).to(tl.int32)
    total = tl.sum(sums, 0)
    if divisor is not None:
        valid_count = tl.maximum(tl.sum(valid_counts, 0), 1).to(tl.float32)
        tl.store(divisor, valid_count)
        total = tl.div_rn(total, valid_count)
    tl.store(loss, total)


def reduce_row_losses(
    loss: Tensor, divisor: Tensor | None, row_losses: Tensor, target: Tensor, ignore_index: int
) -> None:
    arguments = loss, divisor, row_losses, make_row_values(target), len(row_losses), Int64(ignore_index)
    launch_kernel(reduce_losses_kernel, 1, _ReduceConfig(), *arguments)
