"""The PyTorch backend of `grouped_gemm` and `moe`, which is their specification. It reads the offsets on the host."""

import itertools

import torch
from torch import Tensor

from backburn.experts.args import (
    GateOptions,
    GroupedGemmArgs,
    GroupedGemmGradients,
    MoeArgs,
    MoeGradients,
    MoeSavedState,
    Routing,
)
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT, WEIGHT, get_fp8_dtype, get_tensor_granularity
from backburn.fp8.reference import round_to_fp8
from backburn.ops.activation.args import ActivationBackwardArgs, ActivationGradients
from backburn.ops.activation.reference import run_activation_backward
from backburn.ops.reference_utils import upcast_for_accumulation, write_output
from backburn.quantization.formats import Granularity


def _get_groups(offsets: Tensor, row_count: int) -> list[slice]:
    if row_count == 0 and offsets.is_cuda:  # a rank that receives no rows must not synchronize
        return [slice(0, 0)] * len(offsets)
    bounds = [0, *offsets.tolist()]
    if bounds != sorted(bounds) or bounds[-1] > row_count:
        raise ValueError(
            f"offsets must not decrease, and must stay from 0 to the row count {row_count}, got {bounds[1:]}"
        )
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _round_operand(matrix: Tensor, tensor_role: int, granularity: Granularity | None) -> Tensor:
    """Return one group's operand in the accumulation dtype, with the rounding of its cast to FP8 if it has one."""
    matrix = upcast_for_accumulation(matrix)
    if granularity is None or matrix.numel() == 0:
        return matrix
    return round_to_fp8(
        matrix, get_fp8_dtype(granularity, tensor_role), get_tensor_granularity(granularity, tensor_role)
    )


def _multiply(a: Tensor, a_role: int, b: Tensor, b_role: int, granularity: Granularity | None) -> Tensor:
    """Return `a @ b.T`."""
    a = _round_operand(a, a_role, granularity)
    b = _round_operand(b, b_role, granularity)
    return torch.mm(a, b.T, out=a.new_empty(len(a), len(b)))  # autocast does not apply with `out`


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, granularity: Granularity | None) -> Tensor:
    product = _multiply(x, INPUT, weight, WEIGHT, granularity)
    return product if bias is None else product + bias


def _compute_input_gradient(dy: Tensor, weight: Tensor, granularity: Granularity | None) -> Tensor:
    return _multiply(dy, GRAD_OUTPUT, weight.T, WEIGHT, granularity)


def _compute_weight_gradient(dy: Tensor, x: Tensor, granularity: Granularity | None) -> Tensor:
    return _multiply(dy.T, GRAD_OUTPUT, x.T, INPUT, granularity)


def run_grouped_gemm_forward(args: GroupedGemmArgs, y: Tensor) -> None:
    y.zero_()
    for weight, rows in zip(args.weight, _get_groups(args.offsets, len(y)), strict=True):
        y[rows] = _project(args.x[rows], weight, None, args.fp8_granularity)


def run_grouped_gemm_backward(args: GroupedGemmArgs, dy: Tensor, gradients: GroupedGemmGradients) -> None:
    dx, d_weight = gradients
    if dx is not None:
        dx.zero_()
    for index, rows in enumerate(_get_groups(args.offsets, len(dy))):
        if dx is not None:
            dx[rows] = _compute_input_gradient(dy[rows], args.weight[index], args.fp8_granularity)
        if d_weight is not None:
            d_weight[index] = _compute_weight_gradient(dy[rows], args.x[rows], args.fp8_granularity)


def _compute_routing(expert_indices: Tensor, routing: Routing) -> None:
    expert_count = len(routing.offsets)
    experts = expert_indices.flatten().long()
    if len(experts) and (min_index := experts.min()) < 0:
        raise ValueError(f"expert_indices must not be negative, got {min_index.item()}")
    sorted_experts, row_assignments = experts.sort(stable=True)
    routing.row_assignments.copy_(row_assignments)
    routing.assignment_rows.view(-1).copy_(torch.where(experts < expert_count, row_assignments.argsort(), -1))
    routing.offsets.copy_(
        torch.searchsorted(sorted_experts, torch.arange(expert_count, device=experts.device), right=True)
    )


def _evaluate_gate(preactivation: Tensor, d_hidden: Tensor | None, options: GateOptions) -> tuple[Tensor, Tensor]:
    """Return the hidden state, and the gradient of `preactivation` for `d_hidden`, which defaults to zeros."""
    preactivation = upcast_for_accumulation(preactivation)
    d_preactivation = torch.empty_like(preactivation)
    width = preactivation.shape[1] // 2
    gate_columns, up_columns = (
        (slice(0, None, 2), slice(1, None, 2)) if options.interleaved else (slice(0, width), slice(width, None))
    )
    gate = preactivation[:, gate_columns]
    up = preactivation[:, up_columns]
    limit = torch.inf if options.limit is None else options.limit
    scaled_gate = gate.clamp(max=limit) * options.alpha
    up_factor = (up.clamp(-limit, limit) + options.up_offset) / options.alpha
    d_scaled_gate, d_up_factor, hidden = (torch.empty_like(gate) for _ in range(3))
    run_activation_backward(
        ActivationGradients(d_scaled_gate, d_up_factor, None, hidden),
        ActivationBackwardArgs(
            torch.zeros_like(gate) if d_hidden is None else d_hidden,
            scaled_gate, up_factor, None, options.activation, False, None, recomputes_output=True,
        ),
    )  # fmt: skip
    d_preactivation[:, gate_columns] = torch.where(gate > limit, 0, d_scaled_gate * options.alpha)
    d_preactivation[:, up_columns] = torch.where(up.abs() > limit, 0, d_up_factor / options.alpha)
    return hidden, d_preactivation


def _select_expert(parameter: Tensor | None, expert: int) -> Tensor | None:
    return None if parameter is None else parameter[expert]


def _allocate_assignment_results(args: MoeArgs, *shape: int) -> Tensor:
    return upcast_for_accumulation(args.x.new_zeros(args.expert_indices.numel(), *shape))


def _sum_assignments(results: Tensor, args: MoeArgs) -> Tensor:
    return results.view(*args.expert_indices.shape, results.shape[1]).sum(1)


def run_moe_forward(
    args: MoeArgs, y: Tensor, preactivation: Tensor | None, routing: Routing, amaxes: Tensor | None
) -> None:
    """`amaxes` stays 0, because this backward computes its own."""
    _compute_routing(args.expert_indices, routing)
    results = _allocate_assignment_results(args, y.shape[1])
    for expert, rows in enumerate(_get_groups(routing.offsets, len(results))):
        assignments = routing.row_assignments[rows]
        x = args.x[assignments // max(args.expert_indices.shape[1], 1)]
        gate_up = _project(
            x, args.gate_up_weight[expert], _select_expert(args.gate_up_bias, expert), args.fp8_granularity
        )
        if preactivation is not None:
            preactivation[rows] = gate_up
        hidden, _ = _evaluate_gate(gate_up, None, args.gate)
        output = _project(
            hidden, args.down_weight[expert], _select_expert(args.down_bias, expert), args.fp8_granularity
        )
        results[assignments] = output * args.expert_weights.flatten()[assignments, None].to(output.dtype)
    y.copy_(_sum_assignments(results, args))


def run_moe_backward(saved: MoeSavedState, dy: Tensor, gradients: MoeGradients) -> None:
    args = saved.args
    d_inputs = _allocate_assignment_results(args, dy.shape[1])
    d_expert_weights = _allocate_assignment_results(args)
    for expert, rows in enumerate(_get_groups(saved.routing.offsets, len(d_inputs))):
        assignments = saved.routing.row_assignments[rows]
        tokens = assignments // max(args.expert_indices.shape[1], 1)
        d_output = upcast_for_accumulation(dy[tokens])
        weights = args.expert_weights.flatten()[assignments, None].to(d_output.dtype)
        unweighted_d_hidden = _compute_input_gradient(d_output, args.down_weight[expert], args.fp8_granularity)
        hidden, d_gate_up = _evaluate_gate(saved.preactivation[rows], unweighted_d_hidden * weights, args.gate)
        d_expert_weights[assignments] = (unweighted_d_hidden * hidden).sum(1)
        if args.down_bias is not None:
            d_expert_weights[assignments] += (d_output * args.down_bias[expert]).sum(1)
        if gradients.dx is not None:
            d_inputs[assignments] = _compute_input_gradient(
                d_gate_up, args.gate_up_weight[expert], args.fp8_granularity
            )
        if gradients.d_gate_up_weight is not None:
            gradients.d_gate_up_weight[expert] = _compute_weight_gradient(
                d_gate_up, args.x[tokens], args.fp8_granularity
            )
        if gradients.d_down_weight is not None:
            gradients.d_down_weight[expert] = _compute_weight_gradient(d_output, hidden * weights, args.fp8_granularity)
        write_output(_select_expert(gradients.d_gate_up_bias, expert), d_gate_up.sum(0))
        write_output(_select_expert(gradients.d_down_bias, expert), (d_output * weights).sum(0))
    write_output(gradients.dx, _sum_assignments(d_inputs, args))
    write_output(gradients.d_expert_weights, d_expert_weights.view(args.expert_indices.shape))
