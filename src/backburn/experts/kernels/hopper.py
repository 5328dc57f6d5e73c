"""The grouped GEMMs on the Hopper GEMM, with the gather in its loads and the gate in its epilogues."""

from dataclasses import dataclass

import torch
from torch import Tensor

from backburn.experts.args import GateOptions
from backburn.experts.kernels.epilogues import StoreArguments, grouped_store_epilogue
from backburn.experts.kernels.gate import GateConstants, make_gate_constants
from backburn.experts.kernels.gate_epilogues import (
    Fp8Outputs,
    GateArguments,
    GateBackwardArguments,
    gate_backward_epilogue,
    gate_forward_epilogue,
    gate_forward_step,
)
from backburn.experts.kernels.gradient_scales import InputAmaxes, correct_bounds, predict_bounds
from backburn.experts.kernels.operands import GateBackwardInputs, GateGradients, Operand
from backburn.fp8.kernels.accumulator import make_fp8_destination
from backburn.matmul.groups import RowGroups, select_row_groups
from backburn.matmul.hopper.config import BLOCK_N, SUBTILE_WIDTH
from backburn.matmul.hopper.deferred import store_subtile_step
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.matmul.layout import align_rows, allocate_aligned_like, has_aligned_rows
from backburn.ops.activation.args import ActivationFunction
from backburn.runtime.launch import Int64
from backburn.runtime.tensor_utils import cdiv

_SUBTILE_COUNT = BLOCK_N.value // SUBTILE_WIDTH.value
_PROMOTION_INTERVAL = 16  # in K blocks, so the tensor cores sum at most 2,048 products of a gradient


@dataclass(frozen=True)
class _GateConstant:
    activation: ActivationFunction
    interleaved: bool


def _get_group_scales(*operands: Operand) -> tuple:
    return tuple(operand.scale_inv for operand in operands if operand.granularity == "tensor")


def _get_row_scales(operand: Operand) -> Tensor | None:
    return operand.scale_inv if operand.granularity == "row" else None


def _get_row_inputs(operand: Operand) -> tuple:
    return (operand.scale_inv,) if operand.granularity == "row" else ()


def _get_gate_constants(options: GateOptions) -> GateConstants | None:
    return None if options.is_plain else make_gate_constants(options)


def _split_preactivation(matrix: Tensor, options: GateOptions) -> tuple[Tensor, ...]:
    """Return the two matrices that TMA accesses. The epilogues select the columns of an interleaved one."""
    return (matrix, matrix) if options.interleaved else matrix.chunk(2, 1)


def _make_row_problem(a: Operand, b: Tensor, groups: RowGroups) -> GemmProblem:
    return GemmProblem(
        [(align_rows(a.data), b)],
        m_groups=groups,
        a_indices=a.row_tokens,
        promotion_interval=_PROMOTION_INTERVAL if a.is_gradient else None,
        block_n=BLOCK_N.value,
    )


def _store_product(out: Tensor, problem: GemmProblem, arguments: StoreArguments, row_inputs: tuple = ()) -> None:
    aligned_out = out if has_aligned_rows(out) else allocate_aligned_like(out)
    epilogue = Epilogue(
        grouped_store_epilogue,
        [aligned_out],
        arguments=arguments,
        row_inputs=row_inputs,
        step_function=store_subtile_step,
        step_count=_SUBTILE_COUNT,
    )
    launch_gemm(problem, epilogue)
    if aligned_out is not out:
        out.copy_(aligned_out)


def multiply_rows(out: Tensor, a: Operand, b: Operand, groups: RowGroups, bias: Tensor | None = None) -> None:
    arguments = StoreArguments(
        _get_group_scales(a, b), None, _get_row_scales(b), None if bias is None else bias.contiguous()
    )
    _store_product(out, _make_row_problem(a, b.data, groups), arguments, _get_row_inputs(a))


def multiply_transposed_rows(out: Tensor, a: Operand, b: Operand, groups: RowGroups) -> None:
    assert b.row_tokens is None, "the GEMM gathers only its first operand"
    is_fp8 = a.scale_inv is not None
    problem = GemmProblem(
        [(a.data, b.data) if is_fp8 else (align_rows(a.data.T).T, align_rows(b.data.T).T)],
        k_groups=groups,
        a_indices=a.row_tokens,
        promotion_interval=_PROMOTION_INTERVAL if is_fp8 else None,
        block_n=BLOCK_N.value,
    )
    _store_product(out, problem, StoreArguments(_get_group_scales(a, b), _get_row_scales(a), _get_row_scales(b), None))


def compute_hidden(
    hidden: Tensor,
    preactivation: Tensor | None,
    amaxes: Tensor | None,
    x: Operand,
    gate_up_weight: Operand,
    bias: Tensor | None,
    groups: RowGroups,
    options: GateOptions,
) -> None:
    """Fill `hidden`, and unless they are None, `preactivation` and the zeroed `amaxes` of `hidden`."""
    if options.interleaved:
        problem = _make_row_problem(x, gate_up_weight.data, groups)
    else:
        gate_weight, up_weight = gate_up_weight.data.chunk(2, 1)
        problem = _make_row_problem(x, gate_weight, groups)._replace(paired_b=up_weight)
    outputs = [hidden, *(() if preactivation is None else _split_preactivation(preactivation, options))]
    bias = None if bias is None else bias.contiguous()
    epilogue = Epilogue(
        gate_forward_epilogue,
        outputs,
        arguments=GateArguments(_get_group_scales(x, gate_up_weight), bias, _get_gate_constants(options), amaxes),
        constant=_GateConstant(options.activation, options.interleaved),
        row_inputs=_get_row_inputs(x),
        step_function=gate_forward_step,
        step_count=len(outputs) * _SUBTILE_COUNT // 2,
    )
    launch_gemm(problem, epilogue)


def _make_backward_arguments(inputs: GateBackwardInputs) -> GateBackwardArguments:
    row_count, gate_up_width = inputs.preactivation.shape
    partials = inputs.preactivation.new_empty(cdiv(gate_up_width // 2, BLOCK_N.value), row_count, dtype=torch.float32)
    group_scales = _get_group_scales(inputs.dy, inputs.down_weight_t)
    return GateBackwardArguments(group_scales, _get_gate_constants(inputs.options), partials, Int64(row_count))


def _launch_gate_backward(
    outputs: list[Tensor], inputs: GateBackwardInputs, arguments: GateBackwardArguments, groups: RowGroups
) -> None:
    options = inputs.options
    epilogue = Epilogue(
        gate_backward_epilogue,
        outputs,
        _split_preactivation(inputs.preactivation, options),
        arguments,
        _GateConstant(options.activation, options.interleaved),
        row_inputs=(inputs.row_weights, *_get_row_inputs(inputs.dy)),
        has_interleaved_inputs=options.interleaved,
    )
    # As in the dense MLP, this epilogue leaves no registers for a promotion.
    problem = _make_row_problem(inputs.dy, inputs.down_weight_t.data, groups)._replace(promotion_interval=None)
    launch_gemm(problem, epilogue)


def compute_gate_gradients(
    gradients: GateGradients, amaxes: tuple[Tensor | None, Tensor | None], inputs: GateBackwardInputs, groups: RowGroups
) -> Tensor:
    """Fill `gradients` and their zeroed `amaxes`, each of which may be None.

    Return partial sums of the routing weights' gradient, as float32 `[column tiles, rows]`.
    """
    outputs = list(_split_preactivation(gradients.d_preactivation, inputs.options))
    if gradients.weighted_hidden is not None:
        outputs.append(gradients.weighted_hidden)
    arguments = _make_backward_arguments(inputs)._replace(gradient_amaxes=amaxes[0], hidden_amaxes=amaxes[1])
    _launch_gate_backward(outputs, inputs, arguments, groups)
    return arguments.d_row_weight_partials


def compute_fp8_gate_gradients(
    outputs: list[Tensor | None],
    amaxes: InputAmaxes,
    inputs: GateBackwardInputs,
    groups: RowGroups,
) -> tuple[list[Operand | None], Tensor]:
    """Fill the contiguous FP8 `outputs`: the pre-activation's gradient, its transpose and the hidden state's transpose.

    Return them as operands, and the partial sums of `compute_gate_gradients`.
    """
    scales = predict_bounds(amaxes, inputs.dy.data.shape[1])
    pairs = list(zip(outputs, (scales.scale_inv, scales.scale_inv, scales.hidden_scale_inv), strict=True))
    destinations = [None if x is None else make_fp8_destination(x.flatten(0, -2), scale) for x, scale in pairs]
    fp8_outputs = Fp8Outputs._make([*destinations, scales.bounds, amaxes.hidden, groups.block_offsets])
    arguments = _make_backward_arguments(inputs)._replace(gradient_amaxes=scales.amaxes, fp8_outputs=fp8_outputs)
    _launch_gate_backward([], inputs, arguments, groups)
    correct_bounds(scales)
    # Only the GPU knows which predictions failed, so this launch is unconditional and usually has no tiles.
    _launch_gate_backward([], inputs, arguments, select_row_groups(groups, scales.needs_retry))
    operands = [None if x is None else Operand(x, scale, "tensor", is_gradient=True) for x, scale in pairs]
    return operands, arguments.d_row_weight_partials
