"""The down projection's input gradient in FP8, whose epilogue casts the operands of all later GEMMs of the MLP.

`mlp.fp8_forward` describes how the scale is predicted. The gradient is never stored in 16 bits, so a failed prediction
repeats the GEMM, in a launch that normally has no rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.fp8.kernels.accumulator import (
    Fp8Destination,
    make_fp8_destination,
    pack_fp8_words,
    store_fp8_subtile,
    store_transposed_fp8_subtile,
)
from backburn.fp8.kernels.epilogue import OperandScales, load_result_scale
from backburn.matmul.hopper.config import BLOCK_N, NARROW_BLOCK_N, SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, get_row_start, load_input_subtiles, split_subtiles
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.mlp.args import BackwardCasts
from backburn.mlp.fp8_forward import sample_tokens
from backburn.mlp.fp8_recast import E4M3_MAX
from backburn.ops.activation.args import ActivationFunction
from backburn.primitives.activation import evaluate_activation
from backburn.primitives.hopper.wgmma import WGMMA_M, get_accumulator_layout, pack_16bit_pairs, unpack_16bit_pairs
from backburn.quantization.formats import E5M2, FP8_MAX, Quantized
from backburn.quantization.scale_kernels import compute_scale, get_abs_bits, update_amax

_E5M2_MAX = gl.constexpr(FP8_MAX[E5M2])
# A prediction that holds leaves at most 8 of E5M2's 32 binades unused.
_GRADIENT_HEADROOM = 256.0
_ALL_ROWS = gl.constexpr(2**31 - 1)
_LAUNCH_COUNT = 3  # the sample, the main launch and the retry


class _EpilogueArguments(NamedTuple):
    scales: OperandScales
    amax: Tensor  # receives the amax of the gradient
    # The gradient is cast for an amax of `headroom` times `earlier_amax`. If it reaches that, the next launch runs.
    earlier_amax: Tensor
    headroom: float
    next_row_count: Tensor
    hidden_amax: Tensor
    gradient: Fp8Destination | None = None
    gradient_t: Fp8Destination | None = None
    hidden_t: Fp8Destination | None = None


@gluon.jit
def _store_scale_inv(destination: Fp8Destination, amax: gl.tensor, fp8_max: gl.constexpr) -> None:
    """The conversion saturates an infinity, so an infinite `amax` makes the inverse scale NaN instead."""
    gl.store(destination.scale_inv, gl.div_rn(1.0, compute_scale(amax, fp8_max)) + amax * 0.0)


@gluon.jit
def quantizing_backward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: _EpilogueArguments, activation: gl.constexpr
) -> None:
    """Store the gradients of the gate and `up` in E5M2, and the recomputed hidden in E4M3. The inputs are those two."""
    shape = context.shape
    row_start = get_row_start(context)
    predicted_amax = gl.load(arguments.earlier_amax) * arguments.headroom
    hidden_amax = gl.load(arguments.hidden_amax)
    gradient_scale = compute_scale(predicted_amax, _E5M2_MAX)
    hidden_scale = compute_scale(hidden_amax, E4M3_MAX)
    accumulator_scale = load_result_scale(arguments.scales) * gradient_scale
    # In float32, the subtiles would leave too few registers for the loop.
    subtiles = [pack_16bit_pairs(subtile, gl.bfloat16) for subtile in split_subtiles(accumulator, SUBTILE_WIDTH)]
    row_amaxes = gl.zeros([WGMMA_M], gl.float32, gl.SliceLayout(1, get_accumulator_layout(SUBTILE_WIDTH)))
    # Unrolled, this loop would overflow the instruction cache. Registers cannot be indexed, so the subtiles shift.
    for index in range(len(subtiles)):
        gate, up = load_input_subtiles(context, index, 2)
        value, derivative = evaluate_activation(gate, activation, context.inputs[0].dtype)
        d_hidden = unpack_16bit_pairs(subtiles[0], gl.bfloat16) * accumulator_scale
        subtiles = subtiles[1:] + subtiles[-1:]
        d_gate = d_hidden * up * derivative
        d_up = d_hidden * value
        row_amaxes = gl.maximum(row_amaxes, gl.max(gl.maximum(gl.abs(d_gate), gl.abs(d_up)), 1))
        d_gate_words = pack_fp8_words(d_gate, "e5m2")
        d_up_words = pack_fp8_words(d_up, "e5m2")
        hidden_words = pack_fp8_words(value * up * hidden_scale, "e4m3")
        column_start = context.work_tile.column_start + index * SUBTILE_WIDTH
        gate_origin = row_start, column_start
        up_origin = row_start, shape.n + column_start
        extent = shape.m - row_start, shape.n - column_start
        if arguments.gradient is not None:
            store_fp8_subtile(arguments.gradient, d_gate_words, gate_origin, extent)
            store_fp8_subtile(arguments.gradient, d_up_words, up_origin, extent)
        if arguments.gradient_t is not None:
            store_transposed_fp8_subtile(arguments.gradient_t, d_gate_words, gate_origin, extent)
            store_transposed_fp8_subtile(arguments.gradient_t, d_up_words, up_origin, extent)
        if arguments.hidden_t is not None:
            store_transposed_fp8_subtile(arguments.hidden_t, hidden_words, gate_origin, extent)

    amax = gl.max(row_amaxes, 0) / gradient_scale
    update_amax(arguments.amax, get_abs_bits(amax))
    gl.store(arguments.next_row_count, _ALL_ROWS, mask=amax >= predicted_amax)
    if row_start == 0 and context.work_tile.column_start == 0:
        if arguments.gradient is not None:
            _store_scale_inv(arguments.gradient, predicted_amax, _E5M2_MAX)
        if arguments.gradient_t is not None:
            _store_scale_inv(arguments.gradient_t, predicted_amax, _E5M2_MAX)
        if arguments.hidden_t is not None:
            _store_scale_inv(arguments.hidden_t, hidden_amax, E4M3_MAX)


def cast_preactivation_gradient(
    outputs: BackwardCasts,
    dy: Quantized,
    down_weight_t: Quantized,
    preactivation: Tensor,
    hidden_amax: Tensor,
    workspace: Tensor,
    activation: ActivationFunction,
) -> None:
    """Write `outputs`. `workspace` holds `BACKWARD_WORKSPACE_SIZE` float32 zeros."""
    sample_amax, exact_amax, retry_amax = workspace[:_LAUNCH_COUNT].split(1)
    main_row_count, retry_row_count, unused_row_count = workspace[_LAUNCH_COUNT:].view(torch.int32).split(1)
    scales = OperandScales(dy.scale_inv, down_weight_t.scale_inv)

    def launch(problem: GemmProblem, inputs: Tensor, arguments: _EpilogueArguments) -> None:
        launch_gemm(problem, Epilogue(quantizing_backward_epilogue, (), inputs.chunk(2, 1), arguments, activation))

    # `exact_amax` is still 0, so the sample always enables the main launch. That can then use the retry's kernel.
    arguments = _EpilogueArguments(
        scales, amax=sample_amax, earlier_amax=exact_amax, headroom=1.0, next_row_count=main_row_count,
        hidden_amax=hidden_amax,
    )  # fmt: skip
    token_count = len(preactivation)
    problem = GemmProblem([(sample_tokens(dy.data, token_count), down_weight_t.data)], block_n=NARROW_BLOCK_N.value)
    launch(problem, sample_tokens(preactivation, token_count), arguments)

    gradient, gradient_t, hidden_t = (None if x is None else make_fp8_destination(x.data, x.scale_inv) for x in outputs)
    arguments = arguments._replace(gradient=gradient, gradient_t=gradient_t, hidden_t=hidden_t)
    problem = GemmProblem([(dy.data, down_weight_t.data)], block_n=BLOCK_N.value)
    main_arguments = arguments._replace(
        amax=exact_amax, earlier_amax=sample_amax, headroom=_GRADIENT_HEADROOM, next_row_count=retry_row_count
    )
    launch(problem._replace(device_m=main_row_count), preactivation, main_arguments)
    retry_arguments = arguments._replace(
        amax=retry_amax, earlier_amax=exact_amax, headroom=1.0, next_row_count=unused_row_count
    )
    launch(problem._replace(device_m=retry_row_count), preactivation, retry_arguments)
