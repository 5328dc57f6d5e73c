"""The kernels that cast to FP8, one tile per CTA, into a row-wise output and a transposed output.

`amax_kernel` runs first if a per-tensor or per-row scale must be computed. Both kernels take a prologue, a device
function that computes the values of a tile, so the same pair casts a tensor and every fused operator. A prologue
returns a tuple of one or two *segments*, which are zero out of bounds. Two segments, such as the gradients of a gate
and of `up`, are concatenated along the columns of the output.

One launch runs several *jobs*, such as the casts of a layer's input and weight, each on its own range of CTAs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from backburn.ops.activation.kernels import ActivationConfig
from backburn.ops.norm.kernels import AffineParams, apply_affine
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import Matrix, MatrixShape, Tile, load_per_row, load_tile, make_tile, store_tile
from backburn.quantization.formats import SCALE_BLOCK_SIZE, Granularity
from backburn.quantization.scale_kernels import (
    bitcast_to_float,
    compute_scale,
    get_abs_bits,
    is_positive_finite,
    update_amax,
)
from backburn.runtime.launch import Int64, KernelConfig, StridedTensor, get_register_limit_options

_SCALE_BLOCK_SIZE = tl.constexpr(SCALE_BLOCK_SIZE)


@dataclass(frozen=True)
class CastKernelConfig(ActivationConfig):
    granularity: Granularity = "tensor"
    transposed_vector_size: int = 1  # the vector size of the transposed output, which divides the padded row count
    max_registers: int | None = None  # for each thread
    includes_amax_pass: bool = False  # whether each CTA of `cast_kernel` first reads all tiles for a per-tensor amax

    def get_compiler_options(self) -> dict[str, int]:
        return super().get_compiler_options() | get_register_limit_options(self.max_registers)


@dataclass(frozen=True)
class JobConfigs(KernelConfig):
    """The configuration of each job of a launch. All jobs run with the first one's compiler options."""

    jobs: tuple[CastKernelConfig, ...]

    def get_compiler_options(self) -> dict[str, int]:
        return self.jobs[0].get_compiler_options()


@triton.constexpr_function
def _get_job_config(config: JobConfigs, index: int) -> CastKernelConfig:
    return config.jobs[index]


class NormInput(NamedTuple):
    """The operands of `compute_norm_tile`."""

    x: Matrix
    mean: tl.tensor | None
    rstd: tl.tensor
    affine: AffineParams


class MatrixPart(NamedTuple):
    """An operand of `load_concatenated_tile`: a matrix, and its position in the concatenation."""

    matrix: Matrix
    shape: MatrixShape
    row_start: Int64
    vector_start: int


class ScaleParams(NamedTuple):
    fp8_max: float
    scale: tl.tensor | None  # a provided per-tensor scale
    amax: tl.tensor | None  # `amax_kernel` writes it: one element, or one for each row and then for each column
    running_amax: tl.tensor | None
    tensor_role: int  # the index into `scale` and `running_amax`


class Fp8Output(NamedTuple):
    data: Matrix
    scale_inv: tl.tensor
    scale_strides: tuple[Int64, ...]


class OutputShape(NamedTuple):
    """The padded shape of the output, and the tiles that cover one segment of it."""

    vectors_per_column: Int64  # in units of `transposed_vector_size`
    vectors_per_row: int
    tiles_per_row: int
    tile_count: int

    @property
    def row_block_count(self) -> int:
        return self.tile_count // self.tiles_per_row


class Job(NamedTuple):
    """The arguments of one cast. The last three may be None, and `amax_kernel` does not use them."""

    operands: tl.tuple  # of the prologue
    scale_params: ScaleParams
    shape: MatrixShape
    output_shape: OutputShape
    cta_count: int
    rowwise: Fp8Output | None = None
    transposed: Fp8Output | None = None
    column_partials: StridedTensor | None = None  # has a row for each row block


# Prologues. `compute_activation_tiles` is another.


@triton.jit
def load_input_tile(x: Matrix, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    return (load_tile(x, tile, config),)


@triton.jit
def load_concatenated_tile(parts: tl.tuple, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """A tile may span several parts, so each is loaded with its own mask."""
    elements = tl.zeros(tile.in_bounds.shape, tl.float32)
    for index in tl.static_range(len(parts)):
        part = parts[index]
        rows = tile.rows - part.row_start
        columns = tile.columns - part.vector_start * config.vector_size
        has_row = (rows >= 0) & (rows < part.shape.row_count)
        has_column = (columns >= 0) & (columns < part.shape.vectors_per_row * config.vector_size)
        elements += load_tile(part.matrix, Tile(rows, columns, has_row & has_column, tile.column_start), config)
    return (elements,)


@triton.jit
def compute_norm_tile(norm: NormInput, tile: Tile, shape: MatrixShape, config: tl.constexpr) -> tl.tuple:
    """Normalize a tile with the statistics that `norm_kernel` has stored."""
    centered = load_tile(norm.x, tile, config) - load_per_row(norm.mean, tile, shape)
    x_hat = centered * load_per_row(norm.rstd, tile, shape)
    return (tl.where(tile.in_bounds, apply_affine(x_hat, norm.affine, tile, shape, config), 0.0),)


@triton.jit
def _make_output_tile(
    tile: Tile,
    segment_index: tl.constexpr,
    segment_count: tl.constexpr,
    shape: MatrixShape,
    output_shape: OutputShape,
    config: tl.constexpr,
) -> Tile:
    """Return the tile of the output that one segment of the input `tile` maps to. The last segment has the padding."""
    column_offset = segment_index * shape.vectors_per_row * config.vector_size
    vector_stop = output_shape.vectors_per_row if segment_index == segment_count - 1 else shape.vectors_per_row
    columns = tile.columns + column_offset
    is_row_in_bounds = tile.rows < output_shape.vectors_per_column * config.transposed_vector_size
    in_bounds = is_row_in_bounds & (columns < vector_stop * config.vector_size)
    return Tile(tile.rows, columns, in_bounds, tile.column_start + column_offset)


@triton.jit
def _get_axis_indices(tile: Tile, axis: tl.constexpr, output_shape: OutputShape, config: tl.constexpr) -> tl.tuple:
    """Return the indices that remain after a reduction along `axis`: the rows for 1, and the columns for 0.

    The other two results are which of them are in bounds, and their offsets in `ScaleParams.amax`.
    """
    row_count = output_shape.vectors_per_column * config.transposed_vector_size
    if axis == 1:
        return tile.rows, tile.rows < row_count, tile.rows
    else:
        return tile.columns, tile.columns < output_shape.vectors_per_row * config.vector_size, row_count + tile.columns


@triton.jit
def _accumulate_amax(
    PROLOGUE_FN: tl.constexpr, job: Job, first_index: tl.tensor, index_step: tl.tensor, config: tl.constexpr
) -> None:
    """Accumulate every `index_step`-th tile into `scale_params.amax`. A valid delayed scale skips all tiles."""
    scale_params = job.scale_params
    shape = job.shape
    output_shape = job.output_shape
    tile_count = output_shape.tile_count
    max_bits = tl.zeros(make_tile(0, 0, shape, config).in_bounds.shape, tl.int32)
    if scale_params.scale is not None:
        tile_count = tl.where(is_positive_finite(tl.load(scale_params.scale + scale_params.tensor_role)), 0, tile_count)
    # The tiles are read in reverse order. The previous kernel most likely left the last ones in L2, and this kernel
    # then leaves the first ones there for `cast_kernel`.
    for reverse_index in range(first_index, tile_count, index_step):
        tile_index = tile_count - 1 - reverse_index
        row_block = tile_index // output_shape.tiles_per_row
        tile = make_tile(row_block, tile_index % output_shape.tiles_per_row * config.block_columns, shape, config)
        segments = PROLOGUE_FN(job.operands, tile, shape, config)
        for segment_index in tl.static_range(len(segments)):
            output_tile = _make_output_tile(tile, segment_index, len(segments), shape, output_shape, config)
            abs_bits = get_abs_bits(segments[segment_index])
            max_bits = tl.maximum(max_bits, abs_bits)
            if config.granularity == "row":
                for axis in tl.static_range(2):
                    _, in_bounds, amax_offsets = _get_axis_indices(output_tile, axis, output_shape, config)
                    update_amax(scale_params.amax + amax_offsets, tl.max(abs_bits, axis, keep_dims=True), in_bounds)
    if config.granularity == "tensor":
        update_amax(scale_params.amax, tl.max(max_bits), tile_count > 0)


@triton.jit
def amax_kernel(prologues: tl.tuple, jobs: tl.tuple, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    cta_index = tl.program_id(0)
    for index in tl.static_range(len(config.jobs)):
        if (cta_index >= 0) & (cta_index < jobs[index].cta_count):
            cta_count = jobs[index].cta_count
            _accumulate_amax(prologues[index], jobs[index], cta_index, cta_count, _get_job_config(config, index))
        cta_index -= jobs[index].cta_count


@triton.jit
def _resolve_tensor_scale(output: Fp8Output, scale_params: ScaleParams, cta_index: tl.tensor) -> tl.tensor:
    """Return the per-tensor scale, either provided or computed from the amax. The first CTA stores its inverse."""
    scale = 0.0 if scale_params.scale is None else tl.load(scale_params.scale + scale_params.tensor_role)
    if scale_params.amax is not None:
        current_scale = compute_scale(tl.load(scale_params.amax), scale_params.fp8_max)
        if scale_params.scale is None:
            scale = current_scale
        else:
            scale = tl.where(is_positive_finite(scale), scale, current_scale)
    if cta_index == 0:
        tl.store(output.scale_inv, tl.div_rn(1.0, scale))
    return scale


@triton.jit
def _compute_block_amaxes(elements: tl.tensor, axis: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """Return the amax of each block along `axis`, or of the square. Larger groups use `amax_kernel` instead."""
    if config.granularity == "block":
        return bitcast_to_float(tl.max(get_abs_bits(elements), axis, keep_dims=True))
    else:
        return bitcast_to_float(tl.max(get_abs_bits(elements))) if config.granularity == "square" else 0.0


@triton.jit
def _resolve_scales(
    block_amaxes: tl.tensor,
    tile: Tile,
    axis: tl.constexpr,
    output: Fp8Output,
    job: Job,
    cta_index: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """Return the scales of `tile` for the output whose rows run along `axis`, and store their inverses."""
    fp8_max = job.scale_params.fp8_max
    tile_start = cta_index // job.output_shape.tiles_per_row * config.block_rows, tile.column_start
    output_rows, in_bounds, amax_offsets = _get_axis_indices(tile, axis, job.output_shape, config)
    if config.granularity == "tensor":
        scales = _resolve_tensor_scale(output, job.scale_params, cta_index)
    elif config.granularity == "row":
        scales = compute_scale(tl.load(job.scale_params.amax + amax_offsets, in_bounds, 0.0), fp8_max)
        if tile_start[axis] == 0:
            tl.store(output.scale_inv + output_rows, tl.div_rn(1.0, scales), in_bounds)
    else:
        scales = compute_scale(block_amaxes, fp8_max)
        scale_column = output.scale_inv + tile_start[axis] // _SCALE_BLOCK_SIZE * output.scale_strides[1]
        if config.granularity == "block":
            tl.store(scale_column + output_rows, tl.div_rn(1.0, scales), in_bounds)
        else:
            pointer = scale_column + tile_start[1 - axis] // _SCALE_BLOCK_SIZE * output.scale_strides[0]
            tl.store(pointer, tl.div_rn(1.0, scales))
    return scales


@triton.jit
def replace_inf_with_nan(elements: tl.tensor) -> tl.tensor:
    """The conversion to FP8 saturates even an infinity, which would hide an overflow, but it preserves NaN."""
    return elements + elements * 0.0


@triton.jit
def _convert_to_fp8(elements: tl.tensor, scales: tl.tensor, output: Fp8Output) -> tl.tensor:
    return (elements * scales).to(output.data.base.pointer.dtype.element_ty)


@triton.jit
def _cast_tile(PROLOGUE_FN: tl.constexpr, job: Job, cta_index: tl.tensor, config: tl.constexpr) -> None:
    if config.includes_amax_pass:
        _accumulate_amax(PROLOGUE_FN, job, 0, 1, config)
        tl.debug_barrier()  # one thread updates the amax, and all threads load it
    shape = job.shape
    output_shape = job.output_shape
    row_block = cta_index // output_shape.tiles_per_row
    tile = make_tile(row_block, cta_index % output_shape.tiles_per_row * config.block_columns, shape, config)
    segments = PROLOGUE_FN(job.operands, tile, shape, config)
    for segment_index in tl.static_range(len(segments)):
        elements = segments[segment_index]
        output_tile = _make_output_tile(tile, segment_index, len(segments), shape, output_shape, config)
        if job.column_partials is not None:
            segment_columns = shape.vectors_per_row * config.vector_size
            partials_offset = (row_block.to(tl.int64) * len(segments) + segment_index) * segment_columns
            partial_pointers = job.column_partials.pointer + partials_offset + tile.columns
            tl.store(partial_pointers, tl.sum(elements, 0, keep_dims=True), tile.columns < segment_columns)
        if job.scale_params.running_amax is not None:
            update_amax(job.scale_params.running_amax + job.scale_params.tensor_role, tl.max(get_abs_bits(elements)))
        # Both are computed before either is used, so that the absolute values need not stay in registers.
        row_amaxes = _compute_block_amaxes(elements, 1, config)
        column_amaxes = _compute_block_amaxes(elements, 0, config)
        elements = replace_inf_with_nan(elements)
        if job.rowwise is not None:
            scales = _resolve_scales(row_amaxes, output_tile, 1, job.rowwise, job, cta_index, config)
            store_tile(job.rowwise.data, output_tile, _convert_to_fp8(elements, scales, job.rowwise), config)
        if job.transposed is not None:
            scales = _resolve_scales(column_amaxes, output_tile, 0, job.transposed, job, cta_index, config)
            row_offsets = output_tile.columns * job.transposed.data.stride_in_vectors * config.transposed_vector_size
            pointers = job.transposed.data.base.pointer + row_offsets + output_tile.rows
            tl.store(pointers, _convert_to_fp8(elements, scales, job.transposed), output_tile.in_bounds)


@triton.jit
def cast_kernel(prologues: tl.tuple, jobs: tl.tuple, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    cta_index = tl.program_id(0)
    for index in tl.static_range(len(config.jobs)):
        if (cta_index >= 0) & (cta_index < jobs[index].cta_count):
            _cast_tile(prologues[index], jobs[index], cta_index, _get_job_config(config, index))
        cta_index -= jobs[index].cta_count


# Epilogues for `norm_kernel`, which replace its store of the normalized rows.


@triton.jit
def update_amax_epilogue(amax: tl.tensor, tile: Tile, elements: tl.tensor, config: tl.constexpr) -> None:
    if amax is not None:
        update_amax(amax, tl.max(tl.where(tile.in_bounds, get_abs_bits(elements), 0)))


@triton.jit
def cast_epilogue(epilogue_args: tl.tuple, tile: Tile, elements: tl.tensor, config: tl.constexpr) -> None:
    output, scale_params = epilogue_args
    scale = _resolve_tensor_scale(output, scale_params, tl.program_id(0))
    store_tile(output.data, tile, _convert_to_fp8(replace_inf_with_nan(elements), scale, output), config)
    if scale_params.running_amax is not None:
        update_amax_epilogue(scale_params.running_amax + scale_params.tensor_role, tile, elements, config)
