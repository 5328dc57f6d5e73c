"""The gate and its gradient in the epilogues of the Hopper GEMM."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.experts.kernels.epilogues import load_per_column, load_result_scales, update_group_amax
from backburn.experts.kernels.gate import GateConstants, evaluate_gate
from backburn.fp8.kernels.accumulator import (
    Fp8Destination,
    pack_fp8_words,
    store_fp8_subtile,
    store_transposed_fp8_subtile,
)
from backburn.matmul.groups import GROUP_BLOCK_ROWS
from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.deferred import get_16bit_subtile, unpack_subtile
from backburn.matmul.hopper.epilogue import (
    EpilogueContext,
    get_row_start,
    load_input_subtiles,
    split_subtiles,
    store_columns,
)
from backburn.primitives.hopper.wgmma import (
    WGMMA_M,
    deinterleave_columns,
    get_accumulator_layout,
    get_row_indices,
    make_accumulator,
    pack_16bit_pairs,
    scale_rows,
    sum_rows_per_lane,
    unpack_16bit_pairs,
)
from backburn.quantization.formats import E4M3, E5M2, FP8_MAX
from backburn.quantization.scale_kernels import compute_scale
from backburn.runtime.launch import Int64

_E4M3_MAX = gl.constexpr(FP8_MAX[E4M3])
_E5M2_MAX = gl.constexpr(FP8_MAX[E5M2])


class GateArguments(NamedTuple):
    group_scales: tuple
    bias: gl.tensor | None
    constants: GateConstants | None
    amaxes: gl.tensor | None  # [groups], of the hidden state


class Fp8Outputs(NamedTuple):
    """The operands of the later GEMMs, each of which may be None. The transposes are stacks of row blocks."""

    gradient: Fp8Destination | None
    gradient_t: Fp8Destination | None
    hidden_t: Fp8Destination | None  # without the routing weights
    gradient_bounds: gl.tensor  # [groups], the amaxes to cast for
    hidden_bounds: gl.tensor
    block_offsets: gl.tensor  # of all groups, even if the launch has only some


class GateBackwardArguments(NamedTuple):
    group_scales: tuple
    constants: GateConstants | None
    d_row_weight_partials: gl.tensor  # [column tiles, rows]
    row_count: Int64
    gradient_amaxes: gl.tensor | None = None  # [groups]
    hidden_amaxes: gl.tensor | None = None
    fp8_outputs: Fp8Outputs | None = None  # these replace the context's outputs


@gluon.jit
def _concatenate_columns(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.join(left, right).permute([0, 2, 1]).reshape([WGMMA_M, 2 * left.shape[1]])


@gluon.jit
def gate_forward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: GateArguments, gate: gl.constexpr
) -> gl.tuple:
    """Defer the pre-activation. Unless it is interleaved, the left half of the accumulator is the gate."""
    group_index = context.work_tile.group.group_index
    scales = load_result_scales(context, arguments.group_scales, context.row_inputs)
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    packed: gl.tuple = ()
    for index in gl.static_range(len(subtiles)):
        subtile = scale_rows(subtiles[index], scales)
        if arguments.bias is not None:
            if gate.interleaved:
                subtile += load_per_column(arguments.bias, group_index, subtile, context, index)
            else:
                subtile += load_per_column(arguments.bias, 2 * group_index + index // 2, subtile, context, index % 2)
        packed += (pack_16bit_pairs(subtile, context.outputs[0].dtype),)
    return packed


@gluon.jit
def gate_forward_step(
    subtiles: gl.tuple, context: EpilogueContext, arguments: GateArguments, gate: gl.constexpr, step: gl.constexpr
) -> None:
    """Store one subtile of the hidden state, which is the first output, or of the pre-activation's two parts."""
    dtype: gl.constexpr = context.outputs[0].dtype
    half: gl.constexpr = step // len(context.outputs)
    output_index: gl.constexpr = step % len(context.outputs)
    parts = (subtiles[2 * half], subtiles[2 * half + 1]) if gate.interleaved else (subtiles[half], subtiles[2 + half])
    column = context.work_tile.column_start // (2 if gate.interleaved else 1) + half * SUBTILE_WIDTH
    if output_index > 0:
        subtile = get_16bit_subtile(parts[output_index - 1], dtype)
        if gate.interleaved:
            column = 2 * column + (output_index - 1) * SUBTILE_WIDTH
    else:
        first = unpack_subtile(parts[0], dtype)
        second = unpack_subtile(parts[1], dtype)
        if gate.interleaved:
            first, second = deinterleave_columns(_concatenate_columns(first, second))
        subtile, _, _ = evaluate_gate(first, second, arguments.constants, gl.constexpr(gate.activation), dtype)
        if arguments.amaxes is not None:
            row_amaxes = gl.max(gl.abs(subtile), 1)  # this ignores NaN, which the elements themselves carry
        subtile = subtile.to(dtype)
    store_columns(context, subtile, output_index, column, step % 2)
    if output_index == 0 and arguments.amaxes is not None:
        update_group_amax(arguments.amaxes, gl.max(row_amaxes, 0), context, dtype)


@gluon.jit
def _split_interleaved(gate: gl.tensor, up: gl.tensor) -> gl.tuple:
    """Interleave two subtiles, and return the left and the right half of the result."""
    return gl.join(gate, up).reshape([WGMMA_M, 2, SUBTILE_WIDTH]).permute([0, 2, 1]).split()


@gluon.jit
def _load_gate_and_up(context: EpilogueContext, index: gl.tensor, interleaved: gl.constexpr) -> gl.tuple:
    if interleaved:
        zeros = make_accumulator(SUBTILE_WIDTH)
        layout: gl.constexpr = _split_interleaved(zeros, zeros)[0].type.layout
        left, right = load_input_subtiles(context, index, 2, layout)
        parts = deinterleave_columns(_concatenate_columns(left, right))
        return [gl.convert_layout(part, get_accumulator_layout(SUBTILE_WIDTH), assert_trivial=True) for part in parts]
    else:
        return load_input_subtiles(context, index, 2)


@gluon.jit
def _store_16bit_gradients(
    context: EpilogueContext, index: gl.tensor, subtiles: gl.tuple, interleaved: gl.constexpr
) -> None:
    """`subtiles` has the gradients of the gate and `up`, and the hidden state, which is optional among the outputs."""
    column = context.work_tile.column_start + index * SUBTILE_WIDTH
    if interleaved:
        subtiles = _split_interleaved(subtiles[0], subtiles[1]) + subtiles[2:]
        columns = 2 * column, 2 * column + SUBTILE_WIDTH, column
    else:
        columns = column, column, column
    for output_index in gl.static_range(len(context.outputs)):
        buffer_index = (index * len(context.outputs) + output_index) & 1
        store_columns(context, subtiles[output_index], output_index, columns[output_index], buffer_index)


@gluon.jit
def _store_fp8_gradients(
    context: EpilogueContext, index: gl.tensor, subtiles: gl.tuple, outputs: Fp8Outputs, block: gl.tensor
) -> None:
    """The rows past the end of the group are zeros, which fill the transposes' row block."""
    group = context.work_tile.group
    n = context.shape.n
    row = get_row_start(context)
    column = context.work_tile.column_start + index * SUBTILE_WIDTH
    block_extent = WGMMA_M, n - column
    row_in_block = row % GROUP_BLOCK_ROWS
    words = pack_fp8_words(subtiles[0], "e5m2"), pack_fp8_words(subtiles[1], "e5m2")
    if outputs.hidden_t is not None:
        origin = row_in_block, block * n + column
        store_transposed_fp8_subtile(outputs.hidden_t, pack_fp8_words(subtiles[2], "e4m3"), origin, block_extent)
    for part in gl.static_range(2):
        if outputs.gradient is not None:
            extent = group.row_count - row, n - column
            store_fp8_subtile(outputs.gradient, words[part], (group.row_start + row, part * n + column), extent)
        if outputs.gradient_t is not None:
            origin = row_in_block, (2 * block + part) * n + column
            store_transposed_fp8_subtile(outputs.gradient_t, words[part], origin, block_extent)


@gluon.jit
def gate_backward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: GateBackwardArguments, gate: gl.constexpr
) -> None:
    """The accumulator is the weighted hidden state's gradient, so it also gives that of the routing weights.

    The row inputs are the routing weights, followed by any scales.
    """
    group = context.work_tile.group
    dtype: gl.constexpr = context.inputs[0].dtype
    scales = load_result_scales(context, arguments.group_scales, context.row_inputs[1:])
    weights = context.row_inputs[0].to(gl.float32)
    # Triton 3.6 fails to compile `arguments.fp8_outputs is None` if that tuple contains None.
    has_16bit_outputs: gl.constexpr = len(context.outputs) > 0
    if has_16bit_outputs:
        gradient_scale = 1.0
        hidden_factors = weights
    else:
        gradient_scale = compute_scale(gl.load(arguments.fp8_outputs.gradient_bounds + group.group_index), _E5M2_MAX)  # type: ignore[union-attr]
        hidden_scale = compute_scale(gl.load(arguments.fp8_outputs.hidden_bounds + group.group_index), _E4M3_MAX)  # type: ignore[union-attr]
        hidden_factors = gl.zeros_like(weights) + hidden_scale
        first_block = gl.load(arguments.fp8_outputs.block_offsets + group.group_index)  # type: ignore[union-attr]
        block = (first_block + context.work_tile.row_start // GROUP_BLOCK_ROWS).to(gl.int64)
    gradient_factors = scales * gradient_scale * weights
    # In float32, the subtiles would leave too few registers for the loop. An unscaled FP8 product overflows float16.
    packed_dtype: gl.constexpr = gl.bfloat16 if len(arguments.group_scales) > 0 else dtype
    subtiles = [pack_16bit_pairs(subtile, packed_dtype) for subtile in split_subtiles(accumulator, SUBTILE_WIDTH)]
    lane_sums = gl.zeros_like(sum_rows_per_lane(make_accumulator(SUBTILE_WIDTH)))
    gradient_amaxes = gl.zeros_like(weights)
    hidden_amaxes = gl.zeros_like(weights)
    # Unrolled, this loop would overflow the instruction cache. Registers cannot be indexed, so the subtiles shift.
    for index in range(len(subtiles)):
        gates, ups = _load_gate_and_up(context, index, gl.constexpr(gate.interleaved))
        hidden, gate_derivative, up_derivative = evaluate_gate(
            gates, ups, arguments.constants, gl.constexpr(gate.activation), dtype
        )
        d_hidden = unpack_16bit_pairs(subtiles[0], packed_dtype)
        subtiles = subtiles[1:] + subtiles[-1:]
        lane_sums += sum_rows_per_lane(d_hidden * hidden)
        d_hidden = scale_rows(d_hidden, gradient_factors)
        results = d_hidden * gate_derivative, d_hidden * up_derivative, scale_rows(hidden, hidden_factors)
        gradient_amaxes = gl.maximum(gradient_amaxes, gl.max(gl.maximum(gl.abs(results[0]), gl.abs(results[1])), 1))
        hidden_amaxes = gl.maximum(hidden_amaxes, gl.max(gl.abs(results[2]), 1))
        if has_16bit_outputs:
            _store_16bit_gradients(
                context, index, [result.to(dtype) for result in results], gl.constexpr(gate.interleaved)
            )
        else:
            _store_fp8_gradients(context, index, results, arguments.fp8_outputs, block)

    rows = get_row_start(context) + get_row_indices(make_accumulator(SUBTILE_WIDTH))
    d_weights = gl.convert_layout(gl.sum(lane_sums, 1), rows.type.layout, assert_trivial=True) * scales
    partials = (
        arguments.d_row_weight_partials + context.work_tile.column_start // accumulator.shape[1] * arguments.row_count
    )
    gl.store(partials + group.row_start + rows, d_weights, mask=rows < group.row_count)
    if arguments.gradient_amaxes is not None:
        amax_dtype: gl.constexpr = dtype if has_16bit_outputs else gl.float32
        update_group_amax(arguments.gradient_amaxes, gl.max(gradient_amaxes, 0) / gradient_scale, context, amax_dtype)
    if arguments.hidden_amaxes is not None:
        update_group_amax(arguments.hidden_amaxes, gl.max(hidden_amaxes, 0), context, dtype)
