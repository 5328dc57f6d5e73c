"""Both passes of `grouped_gemm` and `moe` as sequences of kernels. `experts.reference` has the same four functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from backburn.experts.args import (
    ForwardAmaxes,
    GroupedGemmArgs,
    GroupedGemmGradients,
    MoeArgs,
    MoeGradients,
    MoeSavedState,
    Routing,
)
from backburn.experts.kernels import gate
from backburn.experts.kernels.gradient_scales import InputAmaxes
from backburn.experts.kernels.operands import GateBackwardInputs, GateGradients, OperandPair
from backburn.experts.kernels.permute import combine_rows
from backburn.experts.kernels.reductions import sum_groups, sum_routing_gradient, zero_ungrouped_rows
from backburn.experts.kernels.routing import compute_routing
from backburn.experts.kernels.steps import GroupedSteps, MoeSteps
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT
from backburn.matmul.groups import GROUP_BLOCK_ROWS
from backburn.primitives.row_tile import reshape_to_matrix
from backburn.quantization.formats import E4M3, E5M2


def run_grouped_gemm_forward(args: GroupedGemmArgs, y: Tensor) -> None:
    steps = GroupedSteps(args, args.offsets, len(args.x))
    steps.multiply_rows(steps.prepare_rows(args.x, INPUT), steps.prepare_weight(args.weight), out=y)
    zero_ungrouped_rows(y, steps.groups)


def run_grouped_gemm_backward(args: GroupedGemmArgs, dy: Tensor, gradients: GroupedGemmGradients) -> None:
    dx, d_weight = gradients
    steps = GroupedSteps(args, args.offsets, len(args.x))
    d_outputs = steps.prepare_rows(dy, GRAD_OUTPUT, dx is not None, d_weight is not None)
    if dx is not None:
        steps.multiply_rows(d_outputs, steps.prepare_weight(args.weight.mT), out=dx)
        zero_ungrouped_rows(dx, steps.groups)
    if d_weight is not None:
        inputs = steps.prepare_rows(args.x, INPUT, needs_rowwise=False, needs_transposed=True)
        steps.compute_weight_gradient(d_weight, d_outputs, inputs)


def _split_amaxes(amaxes: Tensor | None) -> ForwardAmaxes:
    return ForwardAmaxes() if amaxes is None else ForwardAmaxes(*amaxes)


def _compute_hidden(steps: MoeSteps, args: MoeArgs, preactivation: Tensor | None, amaxes: ForwardAmaxes) -> OperandPair:
    weight = steps.prepare_weight(args.gate_up_weight, amaxes.gate_up_weight)
    inputs = steps.prepare_tokens(args.x, INPUT, amaxes.x)
    hidden = steps.allocate_rows(args.down_weight.shape[2])
    if steps.fuses_gate:
        operands = inputs.rowwise, weight, args.gate_up_bias
        steps.gemms.compute_hidden(hidden, preactivation, amaxes.hidden, *operands, steps.groups, args.gate)
        return steps.prepare_rows(hidden, INPUT, amaxes=amaxes.hidden)
    preactivation = steps.multiply_rows(inputs, weight, args.gate_up_bias, out=preactivation)
    gate.apply_gate(hidden, preactivation, steps.groups, args.gate)
    return steps.prepare_rows(hidden, INPUT)


def run_moe_forward(
    args: MoeArgs, y: Tensor, preactivation: Tensor | None, routing: Routing, amaxes: Tensor | None
) -> None:
    compute_routing(args.expert_indices, routing)
    steps = MoeSteps(args, routing)
    forward_amaxes = _split_amaxes(amaxes)
    hidden = _compute_hidden(steps, args, preactivation, forward_amaxes)
    down_weight = steps.prepare_weight(args.down_weight, forward_amaxes.down_weight)
    outputs = steps.multiply_rows(hidden, down_weight, args.down_bias)
    combine_rows(y, outputs, routing.assignment_rows, args.expert_weights)


def _compute_routing_gradient(d_expert_weights: Tensor, partials: Tensor, saved: MoeSavedState, dy: Tensor) -> None:
    args = saved.args
    bias_terms = None
    if args.down_bias is not None:
        expert_count = len(args.down_bias)
        products = torch.mm(dy, args.down_bias.T, out=dy.new_empty(len(dy), expert_count))
        bias_terms = products.gather(1, args.expert_indices.long().clamp(0, expert_count - 1)).contiguous()
    sum_routing_gradient(d_expert_weights, partials, bias_terms, saved.routing.assignment_rows)


class _GateOperands(NamedTuple):
    """What the later steps of the backward need from the gate's gradient."""

    d_preactivation: OperandPair
    hidden: OperandPair
    d_row_weight_partials: Tensor


def _run_gate_backward(steps: MoeSteps, inputs: GateBackwardInputs, gradients: MoeGradients) -> _GateOperands:
    """Store 16-bit results, and cast them afterwards in FP8. The hidden state includes the routing weights."""
    gate_up_width = inputs.preactivation.shape[1]
    weighted_hidden = None if gradients.d_down_weight is None else steps.allocate_rows(gate_up_width // 2)
    results = GateGradients(steps.allocate_rows(gate_up_width), weighted_hidden)
    gradient_amaxes = None
    hidden_amaxes = None
    if steps.fuses_gate:
        gradient_amaxes = steps.allocate_amaxes()
        hidden_amaxes = steps.allocate_amaxes()
        partials = steps.gemms.compute_gate_gradients(results, (gradient_amaxes, hidden_amaxes), inputs, steps.groups)
    else:
        d_hidden = steps.multiply_rows(OperandPair(inputs.dy, None), inputs.down_weight_t)
        operands = d_hidden, reshape_to_matrix(inputs.preactivation), inputs.row_weights
        partials = gate.compute_gate_gradients(results, *operands, steps.groups, inputs.options)
        del d_hidden, operands
    if gradients.d_gate_up_bias is not None:
        sum_groups(gradients.d_gate_up_bias, results.d_preactivation, steps.groups)
    hidden = OperandPair(None, None)
    if weighted_hidden is not None:
        hidden = steps.prepare_rows(
            weighted_hidden, INPUT, needs_rowwise=False, needs_transposed=True, amaxes=hidden_amaxes
        )
    needed_forms = gradients.dx is not None, gradients.d_gate_up_weight is not None
    d_preactivation = steps.prepare_rows(results.d_preactivation, GRAD_OUTPUT, *needed_forms, gradient_amaxes)
    return _GateOperands(d_preactivation, hidden, partials)


def _run_fp8_gate_backward(
    steps: MoeSteps, inputs: GateBackwardInputs, gradients: MoeGradients, amaxes: InputAmaxes
) -> _GateOperands:
    """Cast the results in the GEMM's epilogue. The hidden state excludes the routing weights, so its amax is known."""
    row_count, width = inputs.preactivation.shape
    block_count = len(steps.groups.block_groups)
    specifications = (  # the gradient whose GEMM reads each output, and that output's shape and dtype
        (gradients.dx, (row_count, width), E5M2),
        (gradients.d_gate_up_weight, (block_count, width, GROUP_BLOCK_ROWS.value), E5M2),
        (gradients.d_down_weight, (block_count, width // 2, GROUP_BLOCK_ROWS.value), E4M3),
    )
    outputs = [
        None if gradient is None else gradient.new_empty(shape, dtype=dtype)
        for gradient, shape, dtype in specifications
    ]
    operands, partials = steps.gemms.compute_fp8_gate_gradients(outputs, amaxes, inputs, steps.groups)
    return _GateOperands(OperandPair(*operands[:2]), OperandPair(None, operands[2]), partials)


def _run_down_backward(
    steps: MoeSteps, saved: MoeSavedState, dy: Tensor, gradients: MoeGradients, amaxes: ForwardAmaxes
) -> OperandPair:
    """Fill the gradients of the down projection, the biases and the routing, and return the pre-activation's."""
    args = saved.args
    row_weights = args.expert_weights.take(saved.routing.row_assignments)
    if gradients.d_down_bias is not None:
        sum_groups(gradients.d_down_bias, reshape_to_matrix(dy), steps.groups, steps.row_tokens, row_weights)
    weight_t = steps.prepare_weight(args.down_weight.mT, amaxes.down_weight, are_bounds_known=True)
    dy_amaxes = steps.allocate_amaxes()
    dy_weights = row_weights if steps.fuses_gradient_casts else None
    d_outputs = steps.prepare_tokens(dy, GRAD_OUTPUT, dy_amaxes, gradients.d_down_weight, dy_weights)
    assert d_outputs.rowwise is not None
    inputs = GateBackwardInputs(d_outputs.rowwise, weight_t, saved.preactivation, row_weights, args.gate)
    if steps.fuses_gradient_casts:
        input_amaxes = InputAmaxes._make([dy_amaxes, amaxes.down_weight, amaxes.hidden])
        operands = _run_fp8_gate_backward(steps, inputs, gradients, input_amaxes)
    else:
        operands = _run_gate_backward(steps, inputs, gradients)
    if gradients.d_expert_weights is not None:
        _compute_routing_gradient(gradients.d_expert_weights, operands.d_row_weight_partials, saved, dy)
    if gradients.d_down_weight is not None:
        steps.compute_weight_gradient(gradients.d_down_weight, d_outputs, operands.hidden)
    return operands.d_preactivation


def run_moe_backward(saved: MoeSavedState, dy: Tensor, gradients: MoeGradients) -> None:
    args = saved.args
    steps = MoeSteps(args, saved.routing)
    amaxes = _split_amaxes(saved.amaxes)
    d_outputs = _run_down_backward(steps, saved, dy, gradients, amaxes)
    if gradients.d_gate_up_weight is not None:
        steps.compute_weight_gradient(gradients.d_gate_up_weight, d_outputs, steps.prepare_transposed_inputs(amaxes.x))
    if gradients.dx is not None:
        weight_t = steps.prepare_weight(args.gate_up_weight.mT, amaxes.gate_up_weight, are_bounds_known=True)
        combine_rows(gradients.dx, steps.multiply_rows(d_outputs, weight_t), saved.routing.assignment_rows)
