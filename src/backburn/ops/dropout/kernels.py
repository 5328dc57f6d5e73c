"""The Triton kernel for dropout, and the device function that fuses dropout into the norms.

One Philox call decides `ELEMENTS_PER_PHILOX_CALL` consecutive elements. The flat index of an element therefore splits
into a Philox offset and an element index within that call.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.dropout.args import DropoutArgs, DropoutOutputs
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.primitives.row_tile import MatrixShape, Tile, make_contiguous_arg
from backburn.random.kernels import is_element_kept
from backburn.random.spec import ELEMENTS_PER_PHILOX_CALL, get_dropout_scale, get_element_threshold
from backburn.runtime.launch import Int64, StridedTensor, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_PHILOX_ELEMENTS = tl.constexpr(ELEMENTS_PER_PHILOX_CALL)
_BLOCK_SIZE = tl.constexpr(2048)
_TAIL_BLOCK_SIZE = tl.constexpr(128)


class DropoutParams(NamedTuple):
    seed: tl.tensor  # a pointer, or None to disable dropout
    threshold: int
    scale: float
    # The last two fields are None unless `seed` comes from `make_shard_seed`.
    run_count: int | None  # the number of (run, gap) pairs in the seed
    splits_philox_calls: int | None  # 1 if the shard's boundaries divide the elements of a Philox call


def make_dropout_params(seed: Tensor | None, dropout_p: float) -> DropoutParams:
    run_count = None
    splits_philox_calls = None
    if seed is not None and seed.dim() > 0:
        run_count = len(seed) // 2 - 1
        splits_philox_calls = 1 if seed.dim() == 2 else None
    threshold = get_element_threshold(dropout_p)
    return DropoutParams(seed, threshold, get_dropout_scale(dropout_p), run_count, splits_philox_calls)


@triton.jit
def _get_global_indices(local_indices: tl.tensor, dropout: DropoutParams, unit: tl.constexpr) -> tl.tensor:
    """Convert flat indices in a shard to indices in the global tensor. Both count groups of `unit` elements.

    A shard's seed tensor is `[seed, first_index, run, gap, run, gap, ...]`: the shard skips `gap` elements of the
    global tensor after every `run` of its own.
    """
    global_indices = local_indices + tl.load(dropout.seed + 1) // unit
    for run_index in tl.range(dropout.run_count, num_stages=1):
        run_pointer = dropout.seed + 2 + 2 * run_index
        completed_runs = local_indices // (tl.load(run_pointer) // unit)
        gap = tl.load(run_pointer + 1) // unit
        global_indices += completed_runs * gap
    return global_indices


@triton.jit
def _compute_keep_mask(dropout: DropoutParams, philox_offsets: tl.tensor, element_indices: tl.tensor) -> tl.tensor:
    if dropout.splits_philox_calls is not None:
        global_indices = _get_global_indices(philox_offsets * _PHILOX_ELEMENTS + element_indices, dropout, unit=1)
        philox_offsets = global_indices // _PHILOX_ELEMENTS
        element_indices = (global_indices % _PHILOX_ELEMENTS).to(tl.int32)
    elif dropout.run_count is not None:
        philox_offsets = _get_global_indices(philox_offsets, dropout, unit=_PHILOX_ELEMENTS)
    return is_element_kept(dropout.seed, dropout.threshold, philox_offsets, element_indices)


@triton.jit
def apply_dropout(
    elements: tl.tensor, tile: Tile, dropout: DropoutParams, shape: MatrixShape, config: tl.constexpr
) -> tl.tensor:
    """Return the tile `elements` after dropout, or unchanged if `dropout.seed` is None."""
    if dropout.seed is not None:
        if config.vector_size == _PHILOX_ELEMENTS:
            first_offsets = tile.rows * shape.vectors_per_row + tile.column_start // _PHILOX_ELEMENTS
            philox_offsets = first_offsets + tl.arange(0, config.block_columns // _PHILOX_ELEMENTS)[None, :]
            keep_mask = _compute_keep_mask(
                dropout, philox_offsets[:, :, None], tl.arange(0, _PHILOX_ELEMENTS)[None, None, :]
            )
        else:
            # A row can start in the middle of a Philox call, so each element makes its own call.
            indices = tile.rows * (shape.vectors_per_row * config.vector_size) + tile.columns
            keep_mask = _compute_keep_mask(
                dropout, indices // _PHILOX_ELEMENTS, (indices % _PHILOX_ELEMENTS).to(tl.int32)
            )
        elements = tl.where(keep_mask.reshape(elements.shape), elements * dropout.scale, 0.0)
    return elements


@triton.jit
def _process_block(
    tensors: tl.tuple, start: tl.tensor, in_bounds: tl.tensor, dropout: DropoutParams, block_size: tl.constexpr
) -> None:
    """Apply dropout to `block_size` elements from `start`. `in_bounds` is None for a full block."""
    x, input_mask, y, output_mask = tensors
    offsets = tl.arange(0, block_size)
    elements = tl.load(x.pointer + start + offsets, mask=in_bounds).to(tl.float32)
    if dropout.seed is None:
        keep_mask = tl.load(input_mask.pointer + start + offsets, mask=in_bounds) != 0
    else:
        philox_offsets = start // _PHILOX_ELEMENTS + tl.arange(0, block_size // _PHILOX_ELEMENTS)[:, None]
        element_indices = tl.arange(0, _PHILOX_ELEMENTS)[None, :]
        keep_mask = _compute_keep_mask(dropout, philox_offsets, element_indices).reshape(block_size)
    tl.store(y.pointer + start + offsets, tl.where(keep_mask, elements * dropout.scale, 0.0), mask=in_bounds)
    if output_mask is not None:
        tl.store(output_mask.pointer + start + offsets, keep_mask, mask=in_bounds)


@triton.jit
def dropout_kernel(
    x: StridedTensor,
    input_mask: StridedTensor,
    y: StridedTensor,
    output_mask: StridedTensor,
    element_count: tl.tensor,
    dropout: DropoutParams,
    config: tl.constexpr,
) -> None:
    """Full blocks need no bounds check, so they are vectorized for any `element_count`.

    The last CTAs process the remainder in smaller, masked blocks.
    """
    wait_for_grid_dependency()
    block_index = tl.program_id(0).to(tl.int64)
    full_block_count = element_count // _BLOCK_SIZE
    if block_index < full_block_count:
        _process_block((x, input_mask, y, output_mask), block_index * _BLOCK_SIZE, None, dropout, _BLOCK_SIZE)
    else:
        start = full_block_count * _BLOCK_SIZE + (block_index - full_block_count) * _TAIL_BLOCK_SIZE
        in_bounds = start + tl.arange(0, _TAIL_BLOCK_SIZE) < element_count
        _process_block((x, input_mask, y, output_mask), start, in_bounds, dropout, _TAIL_BLOCK_SIZE)


def _make_mask_arg(mask: Tensor | None) -> StridedTensor | None:
    return None if mask is None else make_contiguous_arg(mask.view(torch.uint8))


def run_dropout(outputs: DropoutOutputs, args: DropoutArgs) -> None:
    element_count = args.x.numel()
    full_block_count, remainder = divmod(element_count, _BLOCK_SIZE.value)
    launch_kernel(
        dropout_kernel,
        full_block_count + cdiv(remainder, _TAIL_BLOCK_SIZE.value),
        PdlConfig(),
        make_contiguous_arg(args.x),
        _make_mask_arg(args.mask),
        make_contiguous_arg(outputs.y),
        _make_mask_arg(outputs.mask),
        Int64(element_count),
        make_dropout_params(args.seed, args.dropout_p)._replace(scale=args.scale),
    )
