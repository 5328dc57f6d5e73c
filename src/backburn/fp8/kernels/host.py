"""The host code of a cast: it selects the prologue and the tile shape, and launches the kernels."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from torch import Tensor
from triton.runtime import KernelInterface

from backburn.fp8.cast_args import (
    CastInputs,
    CastOutputs,
    PendingCast,
    make_activation_backward_args,
    split_activation_gradients,
)
from backburn.fp8.kernels.cast import (
    CastKernelConfig,
    Fp8Output,
    Job,
    JobConfigs,
    MatrixPart,
    NormInput,
    OutputShape,
    ScaleParams,
    amax_kernel,
    cast_epilogue,
    cast_kernel,
    compute_norm_tile,
    load_concatenated_tile,
    load_input_tile,
    update_amax_epilogue,
)
from backburn.ops.activation.args import ActivationFunction, split_gate_up
from backburn.ops.activation.kernels import ActivationOperands, compute_activation_tiles, run_activation_backward
from backburn.ops.dropout.kernels import make_dropout_params
from backburn.ops.norm.kernels import make_affine_params, norm_kernel, select_norm_config
from backburn.primitives.column_reduce import allocate_partials, reduce_partials
from backburn.primitives.row_tile import (
    MAX_VECTOR_SIZE,
    Matrix,
    MatrixShape,
    RowTileConfig,
    TileHeuristic,
    get_vector_size,
    make_contiguous_arg,
    make_matrix_arg,
    make_matrix_args,
    make_matrix_shape,
    reshape_to_matrix,
    select_tile_config,
)
from backburn.quantization.formats import (
    BLOCKWISE_GRANULARITIES,
    FP8_MAX,
    SCALE_BLOCK_SIZE,
    Granularity,
    get_matrix_shape,
)
from backburn.runtime.launch import Int64, get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv


class _TileShape(NamedTuple):
    block_rows: int
    block_columns: int
    num_warps: int


# The tile shapes were tuned on an H100. A cast that only reads and writes along rows uses this heuristic.
_ROWWISE_HEURISTIC = TileHeuristic(
    min_tile_elements=2048, elements_per_thread=8, max_covered_columns=512, split_block_columns=512
)
# With one input matrix, a thread needs two vectors to keep as many loads in flight.
_SINGLE_MATRIX_HEURISTIC = _ROWWISE_HEURISTIC._replace(min_tile_elements=4096, elements_per_thread=16)
# Other casts need many rows per tile. These shapes are for a prologue that reads one, two or three matrices.
_TILE_SHAPES = {
    "tensor": (_TileShape(64, 64, 4), _TileShape(32, 128, 8), _TileShape(32, 128, 8)),
    "row": (_TileShape(128, 64, 4), _TileShape(64, 64, 4), _TileShape(64, 64, 8)),
    **dict.fromkeys(BLOCKWISE_GRANULARITIES, (_TileShape(SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE, 8),) * 3),
}
# A thread loads the statistics of 16 rows for a norm's transposed output, so it should use them for more columns.
_NORM_TILE_SHAPE = _TileShape(64, 128, 4)
# If the rows of the transposed output are not aligned, longer contiguous stores leave fewer sectors partly written.
_UNALIGNED_TILE_SHAPE = _TileShape(128, 64, 8)
_MAX_TRANSPOSED_VECTOR_SIZE = 16
_AMAX_CTAS_PER_SM = 16
# Up to this many tiles, repeating the amax pass in each CTA of the cast takes less time than one more launch.
_MAX_TILES_FOR_INCLUDED_AMAX = 4
# A job after the first runs with the first one's warp and register counts. A larger one loses more than a launch costs.
_MAX_CTAS_FOR_SHARED_LAUNCH = 8192


class _PrologueCall(NamedTuple):
    """`CastInputs` as the kernels take them: a prologue with its operands."""

    prologue: KernelInterface
    operands: Matrix | NormInput | ActivationOperands | tuple[MatrixPart, ...]
    activation: ActivationFunction | None
    matrix_count: int  # the number of matrices that the prologue reads
    shape: MatrixShape  # of one segment
    vector_size: int
    addends: tuple[Matrix, Matrix] | None = None  # if set, the norm's kernel writes their sum to `operands.x`

    @property
    def column_count(self) -> int:
        return self.shape.vectors_per_row * self.vector_size


class _JobCall(NamedTuple):
    prologue: KernelInterface
    job: Job
    config: CastKernelConfig


class _CastPlan(NamedTuple):
    """The jobs that remain of a cast, and the matrices that they write."""

    amax_call: _JobCall | None
    cast_call: _JobCall | None
    data: Tensor | None
    data_t: Tensor | None


def run_casts(casts: Sequence[PendingCast]) -> None:
    plans = [_start_cast(cast) for cast in casts]
    _launch_jobs(amax_kernel, [plan.amax_call for plan in plans if plan.amax_call is not None])
    _launch_jobs(cast_kernel, [plan.cast_call for plan in plans if plan.cast_call is not None])
    for (outputs, *_), plan in zip(casts, plans, strict=True):
        if plan.cast_call is not None:
            job = plan.cast_call.job
            reduce_partials(job.output_shape.row_block_count, (job.column_partials, outputs.column_sum))
        _copy_back(outputs.data, plan.data)
        _copy_back(outputs.data_t, plan.data_t)


def _launch_jobs(kernel: KernelInterface, calls: list[_JobCall]) -> None:
    """Launch the jobs with per-tensor scales together. The tiles of the others each have their own register limit."""
    is_small = all(call.job.cta_count <= _MAX_CTAS_FOR_SHARED_LAUNCH for call in calls[1:])
    shares_launch = calls and is_small and all(call.config.granularity == "tensor" for call in calls)
    for group in [calls] if shares_launch else [[call] for call in calls]:
        prologues, jobs, configs = zip(*group, strict=True)
        launch_kernel(kernel, sum(job.cta_count for job in jobs), JobConfigs(configs), prologues, jobs)


def _start_cast(cast: PendingCast) -> _CastPlan:
    """Launch the kernels that must precede the amax pass, and return the remaining work."""
    outputs, inputs, config, running_amax = cast
    row_count, column_count = get_matrix_shape(inputs.shape)
    has_two_segments = inputs.dy is not None and (inputs.is_gate_up_packed or inputs.up is not None)
    if has_two_segments and config.granularity in BLOCKWISE_GRANULARITIES and column_count // 2 % SCALE_BLOCK_SIZE:
        inputs = _materialize_gradients(inputs)  # a scale block would span both segments
    data = reshape_to_matrix(outputs.data)
    data_t = reshape_to_matrix(outputs.data_t)
    padded_row_count, padded_column_count = config.get_padded_shape((row_count, column_count))
    transposed_vector_size = _get_transposed_vector_size(data_t, padded_row_count)
    if inputs.second_part is None:
        prologue_call = _make_cast_input(inputs, outputs, data)
    else:
        prologue_call = _make_concatenated_input(inputs, data)
    prologue, operands, _, _, shape, vector_size, _ = prologue_call
    rowwise = _make_fp8_output(data, outputs.scale_inv, vector_size)
    transposed = _make_fp8_output(data_t, outputs.scale_inv_t, transposed_vector_size)
    amax = config.known_amax if outputs.amax is None else outputs.amax
    scale_params = ScaleParams(FP8_MAX[config.dtype], config.scale, amax, running_amax, config.tensor_role)
    needs_amax_kernel = outputs.amax is not None
    has_column_access = data_t is not None or outputs.column_sum is not None

    def select_launch(has_column_access: bool) -> tuple[CastKernelConfig, OutputShape]:
        kernel_config = _select_config(
            prologue_call.activation,
            prologue_call.matrix_count,
            inputs.norm is not None,
            prologue_call.column_count,
            vector_size,
            config.granularity,
            transposed_vector_size,
            has_column_access,
            is_transposed_unaligned=data_t is not None and transposed_vector_size < _MAX_TRANSPOSED_VECTOR_SIZE,
        )
        padding_columns = padded_column_count - column_count
        tiles_per_row = cdiv(prologue_call.column_count + padding_columns, kernel_config.block_columns)
        return kernel_config, OutputShape(
            vectors_per_column=Int64(padded_row_count // transposed_vector_size),
            vectors_per_row=padded_column_count // vector_size,
            tiles_per_row=tiles_per_row,
            tile_count=cdiv(padded_row_count, kernel_config.block_rows) * tiles_per_row,
        )

    # The norm's own kernel computes the statistics. Its epilogue also does as much of the cast as it can.
    if inputs.norm is not None:
        if config.granularity != "tensor":
            _launch_norm(prologue_call, inputs.eps, update_amax_epilogue, epilogue_args=None)
        elif needs_amax_kernel or has_column_access or config.size_multiple > 1:
            _launch_norm(prologue_call, inputs.eps, update_amax_epilogue, outputs.amax)
            needs_amax_kernel = False
        else:
            _launch_norm(prologue_call, inputs.eps, cast_epilogue, (rowwise, scale_params))
            return _CastPlan(None, None, data, data_t)
    kernel_config, output_shape = select_launch(has_column_access)
    needs_cast_kernel = data is not None or has_column_access
    is_small = output_shape.tile_count <= _MAX_TILES_FOR_INCLUDED_AMAX
    amax_call = cast_call = None
    if needs_amax_kernel and needs_cast_kernel and is_small and config.granularity == "tensor":
        kernel_config = replace(kernel_config, includes_amax_pass=True)
    elif needs_amax_kernel:
        amax_config, amax_shape = select_launch(has_column_access=False)
        cta_count = min(amax_shape.tile_count, _AMAX_CTAS_PER_SM * get_device_limits().sm_count)
        amax_call = _JobCall(prologue, Job(operands, scale_params, shape, amax_shape, cta_count), amax_config)
    if needs_cast_kernel:
        partials = allocate_partials(outputs.column_sum, output_shape.row_block_count)
        job = Job(operands, scale_params, shape, output_shape, output_shape.tile_count, rowwise, transposed, partials)
        cast_call = _JobCall(prologue, job, kernel_config)
    return _CastPlan(amax_call, cast_call, data, data_t)


@functools.lru_cache(maxsize=1024)
def _select_config(
    activation: ActivationFunction | None,
    matrix_count: int,
    has_norm: bool,
    column_count: int,
    vector_size: int,
    granularity: Granularity,
    transposed_vector_size: int,
    has_column_access: bool,
    is_transposed_unaligned: bool,
) -> CastKernelConfig:
    """`has_column_access` is True if the kernel stores a transposed output or sums the columns."""
    if has_column_access or granularity != "tensor":
        tile_shape = _TILE_SHAPES[granularity][matrix_count - 1]
        if is_transposed_unaligned and granularity == "tensor" and matrix_count == 1:
            tile_shape = _UNALIGNED_TILE_SHAPE
        elif has_norm and granularity == "tensor" and vector_size == MAX_VECTOR_SIZE:
            tile_shape = _NORM_TILE_SHAPE
        block_rows, block_columns, num_warps = tile_shape
        tile_config = RowTileConfig(block_rows, block_columns, vector_size, covers_row=False, num_warps=num_warps)
    else:
        heuristic = _SINGLE_MATRIX_HEURISTIC if matrix_count == 1 else _ROWWISE_HEURISTIC
        tile_config = select_tile_config(column_count, vector_size, heuristic)
    # With 128 registers per thread, a second CTA on the SM loads while the first computes. A third input matrix, or
    # narrow memory accesses, would spill under that limit.
    has_full_vectors = vector_size == MAX_VECTOR_SIZE and not is_transposed_unaligned
    can_limit_registers = granularity in BLOCKWISE_GRANULARITIES and matrix_count < 3 and has_full_vectors
    return CastKernelConfig(
        **asdict(tile_config),
        function=activation or "",
        granularity=granularity,
        transposed_vector_size=transposed_vector_size,
        max_registers=128 if can_limit_registers else None,
    )


def _get_transposed_vector_size(data_t: Tensor | None, padded_row_count: int) -> int:
    """Return the largest power of two up to 16 that divides both the row length and the row stride of `data_t`."""
    if data_t is None:
        return 1
    bits = _MAX_TRANSPOSED_VECTOR_SIZE | padded_row_count | data_t.stride(0)
    return bits & -bits


def _make_cast_input(inputs: CastInputs, outputs: CastOutputs, data: Tensor | None) -> _PrologueCall:
    """Select the prologue for `inputs`, and the largest vector size that its matrices and the output `data` allow."""
    gate_tensor, up_tensor = split_gate_up(inputs.x, inputs.up, inputs.is_gate_up_packed)
    x_matrix = reshape_to_matrix(gate_tensor if inputs.residual is None else outputs.h)
    assert x_matrix is not None
    addends = [] if inputs.residual is None else [reshape_to_matrix(inputs.x), reshape_to_matrix(inputs.residual)]
    optional_matrices = reshape_to_matrix(up_tensor), reshape_to_matrix(inputs.dy)
    row_count, column_count = x_matrix.shape
    vector_size = get_vector_size(column_count, x_matrix, *optional_matrices, *addends, data)
    x = make_matrix_arg(vector_size, x_matrix)
    operands: Matrix | NormInput | ActivationOperands
    if inputs.norm is not None:
        prologue = compute_norm_tile
        affine = make_affine_params(inputs.weight, inputs.bias, inputs.zero_centered)
        operands = NormInput(x, outputs.mean, outputs.rstd, affine)
    elif inputs.activation is not None:
        prologue = compute_activation_tiles
        up, dy = make_matrix_args(vector_size, *optional_matrices)
        operands = ActivationOperands(x, up, dy, make_contiguous_arg(inputs.bias))
    else:
        prologue = load_input_tile
        operands = x
    matrix_count = 1 + sum(matrix is not None for matrix in optional_matrices)
    shape = make_matrix_shape(row_count, column_count, vector_size)
    addend_args = make_matrix_args(vector_size, *addends) or None
    return _PrologueCall(prologue, operands, inputs.activation, matrix_count, shape, vector_size, addend_args)


def _make_concatenated_input(inputs: CastInputs, data: Tensor | None) -> _PrologueCall:
    matrices = [reshape_to_matrix(part) for part in inputs.parts]
    vector_size = min(get_vector_size(matrix.shape[1], matrix, data) for matrix in matrices)
    starts = [0, 0]
    parts = []
    for matrix in matrices:
        part_shape = make_matrix_shape(matrix.shape[0], matrix.shape[1], vector_size)
        part_start = Int64(starts[0]), starts[1] // vector_size
        parts.append(MatrixPart(make_matrix_arg(vector_size, matrix), part_shape, *part_start))
        starts[inputs.concatenation_dim] += matrix.shape[inputs.concatenation_dim]
    row_count, column_count = inputs.shape
    shape = make_matrix_shape(row_count, column_count, vector_size)
    return _PrologueCall(load_concatenated_tile, tuple(parts), None, 1, shape, vector_size)


def _make_fp8_output(data: Tensor | None, scale_inv: Tensor | None, vector_size: int) -> Fp8Output | None:
    if data is None or scale_inv is None:
        return None
    return Fp8Output(make_matrix_arg(vector_size, data), scale_inv, tuple(map(Int64, scale_inv.stride())))


def _launch_norm(prologue_call: _PrologueCall, eps: float, epilogue: KernelInterface, epilogue_args: object) -> None:
    """Store the statistics of each row, and pass the normalized tiles to `epilogue` with `epilogue_args`."""
    assert isinstance(prologue_call.operands, NormInput)
    x, mean, rstd, affine = prologue_call.operands
    shape = prologue_call.shape
    residual = h = None
    if prologue_call.addends is not None:
        h = x
        x, residual = prologue_call.addends
    config = select_norm_config(prologue_call.column_count, prologue_call.vector_size, has_residual=h is not None)
    dropout = make_dropout_params(seed=None, dropout_p=0.0)
    arguments = epilogue, epilogue_args, x, residual, h, mean, rstd, affine, dropout, eps, shape
    launch_kernel(norm_kernel, cdiv(shape.row_count, config.block_rows), config, *arguments)


def _materialize_gradients(inputs: CastInputs) -> CastInputs:
    """Store the gradients of a gated activation in the dtype of `inputs.x`, and return them as an unfused input."""
    gradients = inputs.x.new_empty(inputs.shape)
    run_activation_backward(split_activation_gradients(gradients, inputs), make_activation_backward_args(inputs))
    return CastInputs(gradients)


def _copy_back(output: Tensor | None, matrix: Tensor | None) -> None:
    """Copy `matrix` to `output` if `reshape_to_matrix` returned a copy, as it may for a caller's strided tensor."""
    if output is not None and matrix is not None and output.data_ptr() != matrix.data_ptr():
        output.copy_(matrix.view(output.shape))
