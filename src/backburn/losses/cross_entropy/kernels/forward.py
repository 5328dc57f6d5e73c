"""The forward kernels, which read the logits once.

The first kernel sums the body of each row, in as many splits as it takes to occupy the GPU. The second combines the
splits, and adds the row's edges and its target. The target is left out of the sums until then, because the sum of the
other entries gives `1 - p` without cancellation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.losses.cross_entropy.args import STAT_COUNT, RowLosses
from backburn.losses.cross_entropy.kernels.layout import (
    RowMatrix,
    RowValues,
    TileConfig,
    get_body_pointer,
    get_edge_columns,
    get_row_body,
    get_row_pointer,
    get_tile_offsets,
    make_row_matrix,
    make_row_values,
    select_tile,
)
from backburn.losses.cross_entropy.kernels.partial_sums import (
    PartialSums,
    accumulate_scores,
    combine_sums,
    load_sums,
    make_empty_sums,
    rescale_sums,
    store_sums,
)
from backburn.losses.cross_entropy.kernels.scores import (
    LN_2,
    MIN_EXPONENT,
    LossParams,
    compute_scores,
    make_loss_params,
)
from backburn.losses.options import LossOptions
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.runtime.launch import DeviceAssertConfig, Int64, get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_MIN_CTAS_PER_SM = 64  # several waves, so that a partial last wave costs little
_MAX_SPLIT_COUNT = tl.constexpr(32)
_BLOCK_ROWS = tl.constexpr(16)  # of the second kernel
_FIELD_COUNT = tl.constexpr(len(PartialSums._fields))
_STAT_COUNT = tl.constexpr(STAT_COUNT)


@dataclass(frozen=True)
class _SplitConfig(TileConfig):
    has_softcap: bool
    has_label_smoothing: bool
    has_entropy: bool


@dataclass(frozen=True)
class _CombineConfig(_SplitConfig):
    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), **DeviceAssertConfig().get_compiler_options(), "num_warps": 4}


class Splits(NamedTuple):
    partial_sums: Tensor  # [rows, splits, fields of `PartialSums`]
    split_count: int
    vectors_per_split: int


@triton.jit
def sum_splits_kernel(
    splits: Splits, logits: RowMatrix, targets: RowValues, parameters: LossParams, config: tl.constexpr
) -> None:
    wait_for_grid_dependency()
    row = (tl.program_id(0) // splits.split_count).to(tl.int64)
    target = tl.load(targets.pointer + row * targets.stride)
    if target != parameters.ignore_index:
        body = get_row_body(logits, row, parameters.vocabulary_size, config)
        body_pointer = get_body_pointer(logits, row, config)
        target_offset = target.to(tl.int32) - body.first_column
        first_vector = tl.program_id(0) % splits.split_count * splits.vectors_per_split
        end_vector = tl.minimum(first_vector + splits.vectors_per_split, body.vector_count)
        offsets = get_tile_offsets(config)
        # Each vector of the tile has its own sums, so the threads do not communicate inside the loop.
        sums = make_empty_sums(config.block_vectors)
        for tile_vector in range(first_vector, end_vector, config.block_vectors):
            tile_start = tile_vector * config.vector_size
            in_bounds = tl.arange(0, config.block_vectors)[:, None] < end_vector - tile_vector
            scores = compute_scores(tl.load(body_pointer + tile_start + offsets, in_bounds), parameters, config)
            is_included = in_bounds & (offsets != target_offset - tile_start)
            sums = accumulate_scores(sums, scores, is_included, parameters, config)
        pointer = splits.partial_sums + tl.program_id(0).to(tl.int64) * _FIELD_COUNT
        store_sums(pointer, combine_sums(sums, parameters, config), config)


@triton.jit
def _compute_log_sum(target_exponential: tl.tensor, other_sum: tl.tensor) -> tl.tensor:
    """Return the logarithm of the sum. Where the target is the maximum, this is an accurate `log1p(other_sum)`."""
    total = target_exponential + other_sum
    rounding_error = tl.where(target_exponential == 1, other_sum - (total - 1), 0.0)
    return tl.log(total) + rounding_error / total


@triton.jit
def combine_splits_kernel(
    outputs: RowLosses,
    splits: Splits,
    logits: RowMatrix,
    targets: RowValues,
    row_count: tl.tensor,
    parameters: LossParams,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    rows = tl.program_id(0).to(tl.int64) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)
    in_bounds = rows < row_count
    target = tl.load(targets.pointer + rows * targets.stride, in_bounds, other=parameters.ignore_index)
    is_valid = target != parameters.ignore_index
    is_in_range = (target >= 0) & (target < parameters.vocabulary_size)
    tl.device_assert(is_in_range | ~is_valid, "target must be ignore_index or from 0 to the vocabulary size - 1")
    row_pointers = get_row_pointer(logits, rows)
    target_score = compute_scores(tl.load(row_pointers + target, is_valid & is_in_range, other=0.0), parameters, config)

    split_indices = tl.arange(0, _MAX_SPLIT_COUNT)[None, :]
    split_pointers = splits.partial_sums + (rows[:, None] * splits.split_count + split_indices) * _FIELD_COUNT
    split_sums = load_sums(split_pointers, is_valid[:, None] & (split_indices < splits.split_count), config)
    others = combine_sums(split_sums, parameters, config)
    columns = get_edge_columns(get_row_body(logits, rows[:, None], parameters.vocabulary_size, config), config)
    is_included = is_valid[:, None] & (columns < parameters.vocabulary_size) & (columns != target[:, None])
    edge_scores = compute_scores(tl.load(row_pointers[:, None] + columns, is_included, other=0.0), parameters, config)
    others = accumulate_scores(others, edge_scores, is_included, parameters, config)
    others = rescale_sums(others, tl.maximum(others.max_score, target_score), parameters, config)

    target_offset = target_score - others.max_score
    target_exponent = target_offset * parameters.score_scale_log2
    target_exponential = tl.exp2(target_exponent)
    other_sum = others.exponential_sum
    log_sum = _compute_log_sum(target_exponential, other_sum)
    loss = log_sum - target_offset * parameters.score_scale
    if config.has_label_smoothing:
        uniform_loss = log_sum - (others.exponent_sum + target_exponent) / parameters.vocabulary_size * LN_2
        loss = loss * (1 - parameters.label_smoothing) + uniform_loss * parameters.label_smoothing
    if parameters.z_loss != 0:
        lse = others.max_score * parameters.score_scale + log_sum
        loss += lse * parameters.z_loss * lse
    tl.store(outputs.loss + rows, tl.where(is_valid, loss, 0.0), in_bounds)
    mean_exponent = tl.zeros([_BLOCK_ROWS], tl.float32)
    if config.has_entropy:
        weighted_sum = others.weighted_exponent_sum + target_exponential * tl.maximum(target_exponent, MIN_EXPONENT)
        mean_exponent = weighted_sum / (other_sum + target_exponential)
        tl.store(outputs.entropy + rows, tl.where(is_valid, log_sum - mean_exponent * LN_2, 0.0), in_bounds)
    stats = (others.max_score, target_score, other_sum, mean_exponent)
    for index in tl.static_range(_STAT_COUNT):
        tl.store(outputs.stats + rows * _STAT_COUNT + index, tl.where(is_valid, stats[index], 0.0), in_bounds)


def _make_splits(stats: Tensor, vocabulary_size: int, config: TileConfig) -> Splits:
    row_count = len(stats)
    tile_count = cdiv(vocabulary_size, config.block_vectors * config.vector_size)
    max_split_count = min(cdiv(get_device_limits().sm_count * _MIN_CTAS_PER_SM, row_count), _MAX_SPLIT_COUNT.value)
    tiles_per_split = cdiv(tile_count, max_split_count)
    split_count = cdiv(tile_count, tiles_per_split)
    partial_sums = stats.new_empty(row_count, split_count, _FIELD_COUNT.value)
    return Splits(partial_sums, split_count, tiles_per_split * config.block_vectors)


def compute_row_losses(outputs: RowLosses, logits: Tensor, target: Tensor, options: LossOptions) -> None:
    row_count, vocabulary_size = logits.shape
    fields = (
        *select_tile(logits),
        options.softcap is not None,
        options.label_smoothing != 0,
        outputs.entropy is not None,
    )
    config = _SplitConfig(*fields)
    parameters = make_loss_params(vocabulary_size, options)
    splits = _make_splits(outputs.stats, vocabulary_size, config)
    inputs = splits, make_row_matrix(logits), make_row_values(target)
    launch_kernel(sum_splits_kernel, row_count * splits.split_count, config, *inputs, parameters)
    grid_size = cdiv(row_count, _BLOCK_ROWS.value)
    launch_kernel(
        combine_splits_kernel, grid_size, _CombineConfig(*fields), outputs, *inputs, Int64(row_count), parameters
    )
