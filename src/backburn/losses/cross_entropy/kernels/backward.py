"""The backward kernel, which reads each logit once and writes its gradient once. A CTA processes one tile of a row."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.losses.cross_entropy.args import STAT_COUNT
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
from backburn.losses.cross_entropy.kernels.scores import (
    LN_2,
    MIN_EXPONENT,
    LossParams,
    compute_scores,
    make_loss_params,
)
from backburn.losses.options import LossOptions
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.runtime.launch import get_register_limit_options, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_MAX_REGISTERS = 64  # a CTA loads only once, so it takes many resident CTAs to keep enough loads in flight
_STAT_COUNT = tl.constexpr(STAT_COUNT)


@dataclass(frozen=True)
class _BackwardConfig(TileConfig):
    has_softcap: bool
    has_entropy: bool
    has_same_alignment: bool  # whether each row of the logits is aligned like that row of their gradient

    def get_compiler_options(self) -> dict[str, int]:
        return {**super().get_compiler_options(), **get_register_limit_options(_MAX_REGISTERS)}


class RowInputs(NamedTuple):
    targets: RowValues
    stats: Tensor
    d_loss: RowValues
    d_entropy: RowValues | None


class Coefficients(NamedTuple):
    """Before the softcap's derivative, a gradient is `exp2(exponent) * (slope * exponent + factor) + constant`."""

    max_score: tl.tensor
    slope: tl.tensor
    factor: tl.tensor
    constant: tl.tensor
    target_gradient: tl.tensor  # replaces that formula at the target


@triton.jit
def _load_coefficients(inputs: RowInputs, row: tl.tensor, parameters: LossParams) -> Coefficients:
    """This has no branch, across which the compiler would keep the whole tile in float32 registers."""
    stats = inputs.stats + row * _STAT_COUNT
    max_score = tl.load(stats)
    target_exponent = (tl.load(stats + 1) - max_score) * parameters.score_scale_log2
    target_exponential = tl.exp2(target_exponent)
    other_sum = tl.load(stats + 2)
    row_sum = other_sum + target_exponential
    lse = max_score * parameters.score_scale + tl.log(row_sum)
    d_loss = tl.load(inputs.d_loss.pointer + row * inputs.d_loss.stride) * parameters.logit_scale
    softmax_factor = d_loss / row_sum
    # These are the contributions of the z-loss and the entropy, which treat the target like any other entry.
    factor = softmax_factor * (lse * parameters.z_loss * 2)
    slope = tl.zeros([], tl.float32)
    if inputs.d_entropy is not None:
        d_entropy = tl.load(inputs.d_entropy.pointer + row * inputs.d_entropy.stride) * parameters.logit_scale
        slope = -d_entropy * LN_2 / row_sum
        factor -= slope * tl.load(stats + 3)
    smoothing_gradient = d_loss * parameters.label_smoothing
    constant = -smoothing_gradient / parameters.class_count
    # `p - 1` is formed from the sum of the other entries, so that it does not cancel.
    target_gradient = (smoothing_gradient + constant) - softmax_factor * other_sum
    target_gradient += target_exponential * (slope * tl.maximum(target_exponent, MIN_EXPONENT) + factor)
    return Coefficients(max_score, slope, factor + softmax_factor, constant, target_gradient)


@triton.jit
def _compute_gradients(
    logits: tl.tensor, is_target: tl.tensor, coefficients: Coefficients, parameters: LossParams, config: tl.constexpr
) -> tl.tensor:
    scores = compute_scores(logits, parameters, config)
    exponents = (scores - coefficients.max_score) * parameters.score_scale_log2
    factors = coefficients.factor
    if config.has_entropy:
        factors = tl.maximum(exponents, MIN_EXPONENT) * coefficients.slope + coefficients.factor
    gradients = tl.where(is_target, coefficients.target_gradient, tl.exp2(exponents) * factors + coefficients.constant)
    if config.has_softcap:
        gradients *= 1 - scores * scores
    return gradients


@triton.jit
def logit_gradients_kernel(
    d_logits: RowMatrix,
    logits: RowMatrix,
    inputs: RowInputs,
    tiles_per_row: tl.tensor,
    parameters: LossParams,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    row = (tl.program_id(0) // tiles_per_row).to(tl.int64)
    tile_vector = tl.program_id(0) % tiles_per_row * config.block_vectors
    tile_start = tile_vector * config.vector_size
    body = get_row_body(d_logits, row, parameters.vocabulary_size, config)
    offsets = get_tile_offsets(config)
    in_bounds = tl.arange(0, config.block_vectors)[:, None] < body.vector_count - tile_vector
    output_pointers = get_body_pointer(d_logits, row, config) + tile_start + offsets
    # The first CTA of a row also processes its edges.
    edge_columns = get_edge_columns(body, config)
    is_edge_in_bounds = edge_columns < tl.where(tile_vector == 0, parameters.vocabulary_size, 0)
    edge_output_pointers = get_row_pointer(d_logits, row) + edge_columns
    target = tl.load(inputs.targets.pointer + row * inputs.targets.stride)
    if target == parameters.ignore_index:
        tl.store(output_pointers, 0.0, in_bounds)
        tl.store(edge_output_pointers, 0.0, is_edge_in_bounds)
    else:
        if config.has_same_alignment:
            body_pointer = get_body_pointer(logits, row, config)
        else:
            body_pointer = get_row_pointer(logits, row) + body.first_column
        tile = tl.load(body_pointer + tile_start + offsets, in_bounds)
        edges = tl.load(get_row_pointer(logits, row) + edge_columns, is_edge_in_bounds)
        coefficients = _load_coefficients(inputs, row, parameters)
        is_target = offsets == target.to(tl.int32) - body.first_column - tile_start
        tl.store(output_pointers, _compute_gradients(tile, is_target, coefficients, parameters, config), in_bounds)
        edge_gradients = _compute_gradients(edges, edge_columns == target, coefficients, parameters, config)
        tl.store(edge_output_pointers, edge_gradients, is_edge_in_bounds)


def compute_logit_gradients(
    d_logits: Tensor,
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    d_loss: Tensor,
    d_entropy: Tensor | None,
    options: LossOptions,
) -> None:
    row_count, vocabulary_size = logits.shape
    vector_size, block_vectors, num_warps = select_tile(logits)
    output_matrix = make_row_matrix(d_logits)
    input_matrix = make_row_matrix(logits)
    config = _BackwardConfig(
        vector_size,
        block_vectors,
        num_warps,
        has_softcap=options.softcap is not None,
        has_entropy=d_entropy is not None,
        has_same_alignment=row_count == 1 or (output_matrix.row_stride - input_matrix.row_stride) % vector_size == 0,
    )
    entropy_values = None if d_entropy is None else make_row_values(d_entropy)
    inputs = RowInputs(make_row_values(target), stats, make_row_values(d_loss), entropy_values)
    tiles_per_row = cdiv(vocabulary_size, block_vectors * vector_size)
    arguments = output_matrix, input_matrix, inputs, tiles_per_row, make_loss_params(vocabulary_size, options)
    launch_kernel(logit_gradients_kernel, row_count * tiles_per_row, config, *arguments)
