"""The kernel arguments and the per-tile functions that both passes share. `config` describes the tile.

A tile's elements are `Pairs`, whatever the pairing in memory, so only the loads and stores depend on `interleaved`.
Every load has the shape of the tile, even that of a table or a weight. All values then have one register layout, and
no conversion passes through shared memory. Loads return the dtype in memory, because converting a value waits for its
load, which would delay the next one.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.rotary.args import RotaryOptions
from backburn.ops.rotary.config import RotaryConfig
from backburn.primitives.row_tile import make_contiguous_arg, sum_rows
from backburn.quantization.scale_kernels import get_abs_bits, update_amax
from backburn.runtime.launch import Int64, StridedTensor


class HeadTensor(NamedTuple):
    """The kernel argument for a `[batch, tokens, heads, channels]` tensor."""

    base: StridedTensor  # has only the channel stride, so that the kernel is specialized on whether it is 1
    # In vectors if the channel stride is 1, and otherwise in elements.
    batch_stride: Int64
    token_stride: Int64
    head_stride: Int64


class Tables(NamedTuple):
    cos: HeadTensor
    sin: HeadTensor
    sin_sign: float  # -1 for the transposed rotation, which the backward pass applies


class NormParams(NamedTuple):
    weight: StridedTensor
    weight_offset: float  # 1 for a zero-centered weight, and otherwise 0
    eps: float


class TokenShape(NamedTuple):
    token_count: Int64  # of the whole batch
    seqlen: Int64


class Rows(NamedTuple):
    """The indices of the rows of one tile. Each field is `[block_rows, 1]`."""

    batch_index: tl.tensor
    token_index: tl.tensor  # within the sequence
    head_index: tl.tensor
    in_bounds: tl.tensor


class Pairs(NamedTuple):
    """The two channels of each pair. Each field is `[block_rows, block_columns]`."""

    first: tl.tensor
    second: tl.tensor


class Rotation(NamedTuple):
    cos: Pairs
    sin: Pairs
    sin_sign: tl.tensor


def make_head_tensor(x: Tensor, vector_size: int) -> HeadTensor:
    """Return the kernel argument for `x`, whose batch dimension may be missing or broadcast."""
    if x.dim() == 3:
        x = x[None]
    unit = vector_size if x.stride(-1) == 1 else 1
    strides = [Int64(x.stride(dim) // unit if x.shape[dim] > 1 else 0) for dim in range(3)]
    return HeadTensor(StridedTensor(x, (x.stride(-1),)), *strides)


def make_tables(cos: Tensor, sin: Tensor, config: RotaryConfig, *, is_transposed: bool) -> Tables:
    return Tables(
        make_head_tensor(cos.unsqueeze(-2), config.table_vector_size),
        make_head_tensor(sin.unsqueeze(-2), config.table_vector_size),
        sin_sign=-1.0 if is_transposed else 1.0,
    )


def make_norm_params(weight: Tensor | None, options: RotaryOptions) -> NormParams | None:
    if weight is None:
        return None
    return NormParams(make_contiguous_arg(weight), 1.0 if options.zero_centered else 0.0, options.eps)


def make_token_shape(x: Tensor) -> TokenShape:
    return TokenShape(Int64(x.shape[:-2].numel()), Int64(x.shape[-3]))


@triton.jit
def make_rows(token_block: tl.tensor, shape: TokenShape, config: tl.constexpr) -> Rows:
    """Return the rows of the first head block of `token_block`."""
    row_index = tl.arange(0, config.block_rows)[:, None]
    token_index = tl.cast(token_block, tl.int64) * config.block_tokens + row_index // config.block_heads
    batch_index = token_index // shape.seqlen
    in_bounds = token_index < shape.token_count
    return Rows(batch_index, token_index - batch_index * shape.seqlen, row_index % config.block_heads, in_bounds)


@triton.jit
def advance_heads(rows: Rows, head_block: tl.tensor, head_count: tl.constexpr, config: tl.constexpr) -> Rows:
    """Return the rows of `head_block`, given those of the first head block."""
    head_index = rows.head_index + head_block * config.block_heads
    return Rows(rows.batch_index, rows.token_index, head_index, rows.in_bounds & (head_index < head_count))


@triton.jit
def _get_row_pointers(x: HeadTensor, rows: Rows, vector_size: tl.constexpr) -> tl.tensor:
    offsets = rows.batch_index * x.batch_stride + rows.token_index * x.token_stride
    offsets += rows.head_index.to(tl.int64) * x.head_stride
    return x.base.pointer + offsets * (vector_size if x.base.strides[0] == 1 else 1)


@triton.jit
def _get_split_channels(config: tl.constexpr) -> tl.tuple:
    """Return the first and the second channel of each column, and whether each exists, for the half-split pairing."""
    columns = tl.arange(0, config.block_columns)[None, :]
    first = columns
    second = columns + config.rotated_pair_count
    if config.unrotated_pair_count > 0:
        is_rotated = columns < config.rotated_pair_count
        first += tl.where(is_rotated, 0, config.rotated_pair_count)
        second += tl.where(is_rotated, 0, config.unrotated_pair_count)
        # Triton 3.9 cannot infer that the selection keeps each vector contiguous and aligned.
        vector_size: tl.constexpr = config.vector_size
        first = tl.max_contiguous(tl.multiple_of(first, (1, vector_size)), (1, vector_size))
        second = tl.max_contiguous(tl.multiple_of(second, (1, vector_size)), (1, vector_size))
    has_first = columns < config.rotated_pair_count + config.unrotated_pair_count
    has_second = columns < config.head_dim - config.rotated_pair_count - config.unrotated_pair_count
    return first, second, has_first, has_second


@triton.jit
def _load_channels(
    row_pointers: tl.tensor, channels: tl.tensor, channel_stride: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(row_pointers + channels.to(tl.int64) * channel_stride, mask=mask, other=0.0)


@triton.jit
def _load_interleaved(
    row_pointers: tl.tensor,
    channel_stride: tl.tensor,
    row_mask: tl.tensor,
    channel_count: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    channels = tl.arange(0, 2 * config.block_columns)[None, :]
    elements = _load_channels(row_pointers, channels, channel_stride, row_mask & (channels < channel_count))
    return tl.split(tl.reshape(elements, config.block_rows, config.block_columns, 2))


@triton.jit
def _load_pairs(row_pointers: tl.tensor, channel_stride: tl.tensor, row_mask: tl.tensor, config: tl.constexpr) -> Pairs:
    if config.interleaved:
        first, second = _load_interleaved(row_pointers, channel_stride, row_mask, config.head_dim, config)
    else:
        first_channels, second_channels, has_first, has_second = _get_split_channels(config)
        first = _load_channels(row_pointers, first_channels, channel_stride, row_mask & has_first)
        second = _load_channels(row_pointers, second_channels, channel_stride, row_mask & has_second)
    return Pairs(first, second)


@triton.jit
def upcast_pairs(pairs: tl.tuple) -> Pairs:
    return Pairs(pairs[0].to(tl.float32), pairs[1].to(tl.float32))


@triton.jit
def store_pairs(row_pointers: tl.tensor, pairs: Pairs, row_mask: tl.tensor, config: tl.constexpr) -> None:
    """Store `pairs` in rows whose channels are contiguous."""
    if config.interleaved:
        channels = tl.arange(0, 2 * config.block_columns)[None, :]
        elements = tl.interleave(pairs.first, pairs.second)
        tl.store(row_pointers + channels, elements, mask=row_mask & (channels < config.head_dim))
    else:
        first_channels, second_channels, has_first, has_second = _get_split_channels(config)
        tl.store(row_pointers + first_channels, pairs.first, mask=row_mask & has_first)
        tl.store(row_pointers + second_channels, pairs.second, mask=row_mask & has_second)


@triton.jit
def load_head_blocks(
    x: HeadTensor,
    rows: Rows,
    first_block: tl.tensor,
    block_count: tl.constexpr,
    head_count: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    """Load `block_count` consecutive head blocks, each for `upcast_pairs`. Out-of-bounds elements are 0.

    The compiler cannot move a load before a store that may alias it, so the loads are grouped here to overlap them.
    """
    blocks = ()
    for index in tl.static_range(block_count):
        block_rows = advance_heads(rows, first_block + index, head_count, config)
        row_pointers = _get_row_pointers(x, block_rows, config.vector_size)
        pairs = _load_pairs(row_pointers, x.base.strides[0], block_rows.in_bounds, config)
        blocks += (pairs,)  # type: ignore[assignment]
    return blocks


@triton.jit
def store_head_block(x: HeadTensor, rows: Rows, pairs: Pairs, config: tl.constexpr) -> None:
    store_pairs(_get_row_pointers(x, rows, config.vector_size), pairs, rows.in_bounds, config)


@triton.jit
def make_row_amaxes(config: tl.constexpr) -> tl.tensor:
    """Return the initial value for `update_row_amaxes`. The compiler removes the updates if nothing uses them."""
    return tl.full((config.block_rows, 1), 0.0, tl.float32)


@triton.jit
def update_row_amaxes(row_amaxes: tl.tensor, pairs: Pairs) -> tl.tensor:
    magnitudes = tl.maximum(tl.abs(pairs.first), tl.abs(pairs.second))
    return tl.maximum(row_amaxes, tl.max(magnitudes, 1, keep_dims=True))


@triton.jit
def store_amax(amax_pointer: tl.tensor, row_amaxes: tl.tensor) -> None:
    if amax_pointer is not None:
        update_amax(amax_pointer, get_abs_bits(tl.max(row_amaxes)))


@triton.jit
def load_weight(norm: NormParams, rows: Rows, config: tl.constexpr) -> Pairs:
    """Load the weight into every row."""
    return _load_pairs(norm.weight.pointer + tl.zeros_like(rows.head_index), 1, rows.in_bounds, config)


@triton.jit
def apply_weight(pairs: Pairs, weight: Pairs, weight_offset: tl.tensor) -> Pairs:
    first, second = upcast_pairs(weight)
    return Pairs(pairs.first * (first + weight_offset), pairs.second * (second + weight_offset))


@triton.jit
def _load_table(table: HeadTensor, rows: Rows, config: tl.constexpr) -> Pairs:
    """Load the table's entries for the two channels of each pair."""
    row_pointers = _get_row_pointers(table, rows, config.table_vector_size)
    stride = table.base.strides[0]
    if config.has_channel_tables and config.interleaved:
        first, second = _load_interleaved(row_pointers, stride, rows.in_bounds, 2 * config.rotated_pair_count, config)
    else:
        columns = tl.arange(0, config.block_columns)[None, :]
        mask = rows.in_bounds & (columns < config.rotated_pair_count)
        first = _load_channels(row_pointers, columns, stride, mask)
        second = first
        if config.has_channel_tables:
            second = _load_channels(row_pointers, columns + config.rotated_pair_count, stride, mask)
    return Pairs(first, second)


@triton.jit
def load_rotation(tables: Tables, rows: Rows, config: tl.constexpr) -> Rotation:
    return Rotation(_load_table(tables.cos, rows, config), _load_table(tables.sin, rows, config), tables.sin_sign)


@triton.jit
def rotate_pairs(pairs: Pairs, rotation: Rotation, config: tl.constexpr) -> Pairs:
    sin = rotation.sin
    if config.has_channel_tables:
        # Transposing a pair's 2 x 2 matrix exchanges its off-diagonal entries.
        is_transposed = rotation.sin_sign < 0
        sin = Pairs(tl.where(is_transposed, sin.second, sin.first), tl.where(is_transposed, sin.first, sin.second))
    first_cos, second_cos = upcast_pairs(rotation.cos)
    first_sin, second_sin = upcast_pairs(sin)
    first = pairs.first * first_cos - pairs.second * (first_sin * rotation.sin_sign)
    second = pairs.second * second_cos + pairs.first * (second_sin * rotation.sin_sign)
    if config.unrotated_pair_count > 0:
        # A rotation by the angle 0 would lose the sign of a zero, and turn the partner of an infinity into NaN.
        is_rotated = tl.arange(0, config.block_columns)[None, :] < config.rotated_pair_count
        first = tl.where(is_rotated, first, pairs.first)
        second = tl.where(is_rotated, second, pairs.second)
    return Pairs(first, second)


@triton.jit
def compute_mean_product(left: Pairs, right: Pairs, config: tl.constexpr) -> tl.tensor:
    """Return the mean of `left * right` over the channels of each row, as `[block_rows, 1]`."""
    return sum_rows(left.first * right.first + left.second * right.second) * (1 / config.head_dim)


@triton.jit
def normalize_rows(x: Pairs, rows: Rows, eps: tl.tensor, dtype: tl.constexpr, config: tl.constexpr) -> tl.tuple:
    """Return `x_hat = x * rstd` and `rstd`, with the accuracy that results in `dtype` require."""
    # With `eps` 0, an out-of-bounds row would otherwise add NaN to the weight's gradient.
    mean_square = tl.where(rows.in_bounds, compute_mean_product(x, x, config) + eps, 1.0)
    rstd = tl.div_rn(1.0, tl.sqrt_rn(mean_square)) if dtype == tl.float32 else tl.rsqrt(mean_square)
    return Pairs(x.first * rstd, x.second * rstd), rstd
