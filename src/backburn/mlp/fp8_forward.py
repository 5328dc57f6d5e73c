"""The gate and up projections in FP8 with per-tensor scales, whose epilogue casts the hidden.

A per-tensor scale needs the amax of the whole result, which an epilogue cannot know. So a first launch measures it on a
sample of the tokens. The main launch casts for a multiple of that, and records the true amax. A last launch casts again
if the prediction was too low or left too many elements subnormal, and otherwise exits at once. The result depends only
on the call's own data, and never saturates.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.fp8.kernels.epilogue import OperandScales, load_result_scale
from backburn.fp8.linear import allocate_operand
from backburn.fp8.recipes import INPUT
from backburn.matmul.hopper.config import BLOCK_M, BLOCK_N, SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, get_row_start, split_subtiles
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.mlp.args import HiddenAmaxes
from backburn.mlp.fp8_recast import E4M3_MAX, HIDDEN_HEADROOM, recast_hidden
from backburn.ops.activation.args import ActivationFunction
from backburn.primitives.activation import evaluate_activation
from backburn.primitives.hopper.epilogue import issue_tma_store
from backburn.primitives.hopper.wgmma import WGMMA_M, deinterleave_columns
from backburn.quantization.formats import Quantized
from backburn.quantization.scale_kernels import compute_scale, get_abs_bits, update_amax


class _EpilogueArguments(NamedTuple):
    scales: OperandScales
    amax: Tensor  # receives the amax of the hidden
    sample_amax: Tensor


@gluon.jit
def _pack_e4m3_pairs(tile: gl.tensor) -> gl.tensor:
    even, odd = deinterleave_columns(tile)
    asm: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(asm, "=h,f,f", [even, odd], gl.int16, is_pure=True, pack=1)


@gluon.jit
def quantizing_forward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: _EpilogueArguments, activation: gl.constexpr
) -> None:
    """Store the gate and `up`, and the hidden in E4M3. Outputs share a dtype, so the third holds pairs of elements."""
    dtype: gl.constexpr = context.outputs[0].dtype
    hidden_scale = compute_scale(gl.load(arguments.sample_amax) * HIDDEN_HEADROOM, E4M3_MAX)
    subtiles = split_subtiles(accumulator * load_result_scale(arguments.scales), SUBTILE_WIDTH)
    packed: gl.tuple = ()
    row_amaxes: gl.tuple = ()
    for index in gl.static_range(2):
        gate = subtiles[index]
        up = subtiles[2 + index]
        coords = get_row_start(context), context.work_tile.column_start + index * SUBTILE_WIDTH
        # The previous tile's last store has the same staging buffer as this tile's first.
        issue_tma_store(gate, context.staging_buffers.index(0), context.outputs[0], coords, index)
        value, _ = evaluate_activation(gate, activation, dtype)
        hidden = value * up
        issue_tma_store(up, context.staging_buffers.index(1), context.outputs[1], coords, 1)
        packed += (_pack_e4m3_pairs(hidden * hidden_scale),)
        row_amaxes += (gl.max(gl.abs(hidden), 1),)  # this ignores NaN, which the elements themselves carry
    pairs = gl.join(packed[0], packed[1]).permute([0, 2, 1]).reshape([WGMMA_M, SUBTILE_WIDTH])
    pair_coords = get_row_start(context), context.work_tile.column_start // 2
    issue_tma_store(pairs.to(dtype, bitcast=True), context.staging_buffers.index(0), context.outputs[2], pair_coords, 1)
    update_amax(arguments.amax, get_abs_bits(gl.max(gl.maximum(row_amaxes[0], row_amaxes[1]), 0)))


def sample_tokens(matrix: Tensor, token_count: int) -> Tensor:
    """Return one block of evenly spaced rows. With the usual lengths they include each sequence's first token."""
    return matrix[: token_count : max(1, token_count // BLOCK_M.value)][: BLOCK_M.value]


def compute_hidden(
    preactivation: Tensor, x: Quantized, weight: Quantized, amaxes: HiddenAmaxes, activation: ActivationFunction
) -> Quantized:
    """Fill the packed `preactivation` and the zeroed `amaxes`, and return the input of the down projection."""
    token_count, packed_size = preactivation.shape
    gate_weight, up_weight = weight.data.chunk(2)
    scales = OperandScales(x.scale_inv, weight.scale_inv)
    hidden = allocate_operand(preactivation, token_count, packed_size // 2, "tensor", INPUT)
    outputs = *preactivation.chunk(2, 1), hidden.data.view(preactivation.dtype)
    # The sample runs on the same compiled kernel, and the main launch overwrites its outputs.
    for rows, arguments in (
        (sample_tokens(x.data, token_count), _EpilogueArguments(scales, amax=amaxes.sampled, sample_amax=amaxes.exact)),
        (x.data, _EpilogueArguments(scales, amax=amaxes.exact, sample_amax=amaxes.sampled)),
    ):
        problem = GemmProblem([(rows, gate_weight)], paired_b=up_weight, block_n=BLOCK_N.value)
        launch_gemm(problem, Epilogue(quantizing_forward_epilogue, outputs, arguments=arguments, constant=activation))
    recast_hidden(hidden, preactivation, amaxes.exact, amaxes.sampled, activation)
    return hidden
