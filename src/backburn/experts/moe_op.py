"""The forward and backward operators of the mixture of experts, and their autograd registration."""

from types import ModuleType

import torch
from torch import Tensor

from backburn.experts.args import (
    ForwardAmaxes,
    GradientFlags,
    MoeArgs,
    MoeBackwardArgs,
    MoeGradients,
    MoeOutputs,
    MoeSavedState,
    Routing,
)
from backburn.experts.dispatch import allocate_weight_gradient, select_implementation
from backburn.matmul.layout import get_padded_width, is_column_major
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like

# In the order of `MoeGradients`.
_DIFFERENTIABLE_ARGUMENTS = "x", "gate_up_weight", "down_weight", "expert_weights", "gate_up_bias", "down_bias"


def _select_implementation(args: MoeArgs) -> ModuleType:
    return select_implementation(args, args.gate_up_weight, args.expert_indices)


def _allocate_outputs(args: MoeArgs) -> MoeOutputs:
    x = args.x
    expert_count, gate_up_width, _ = args.gate_up_weight.shape
    row_count = args.expert_indices.numel()
    amaxes_shape = len(ForwardAmaxes._fields), expert_count
    return MoeOutputs(
        x.new_empty(x.shape),
        x.new_empty(row_count, get_padded_width(gate_up_width, x.dtype)) if args.saves_preactivation else None,
        row_assignments=x.new_empty(row_count, dtype=torch.int64),
        assignment_rows=x.new_empty(args.expert_indices.shape, dtype=torch.int32),
        offsets=x.new_empty(expert_count, dtype=torch.int32),
        amaxes=x.new_zeros(amaxes_shape, dtype=torch.float32) if args.fp8_granularity == "tensor" else None,
    )


def _get_routing(outputs: MoeOutputs) -> Routing:
    return Routing(outputs.row_assignments, outputs.assignment_rows, outputs.offsets)


def _remove_padding(args: MoeArgs, preactivation: Tensor) -> Tensor:
    return preactivation[:, : args.gate_up_weight.shape[1]]


def _run_forward(args: MoeArgs) -> MoeOutputs:
    outputs = _allocate_outputs(args)
    preactivation = None if outputs.preactivation is None else _remove_padding(args, outputs.preactivation)
    with make_device_guard(args.x):
        implementation = _select_implementation(args)
        implementation.run_moe_forward(args, outputs.y, preactivation, _get_routing(outputs), outputs.amaxes)
    return outputs


def _allocate_gradients(backward_args: MoeBackwardArgs) -> MoeGradients:
    saved = backward_args.saved
    args = saved.args
    flags = saved.flags
    return MoeGradients(
        allocate_like(args.x) if flags.needs_dx else None,
        allocate_weight_gradient(args.gate_up_weight, saved.is_gate_up_weight_transposed)
        if flags.needs_d_gate_up_weight
        else None,
        allocate_weight_gradient(args.down_weight, saved.is_down_weight_transposed)
        if flags.needs_d_down_weight
        else None,
        allocate_like(args.expert_weights) if flags.needs_d_expert_weights else None,
        allocate_like(args.gate_up_bias) if flags.needs_d_gate_up_bias else None,
        allocate_like(args.down_bias) if flags.needs_d_down_bias else None,
    )


def _run_backward(backward_args: MoeBackwardArgs) -> MoeGradients:
    dy, saved = backward_args
    gradients = _allocate_gradients(backward_args)
    saved = saved._replace(preactivation=_remove_padding(saved.args, saved.preactivation))
    with make_device_guard(dy):
        _select_implementation(saved.args).run_moe_backward(saved, dy, gradients)
    return gradients


def _make_saved_state(args: MoeArgs, outputs: MoeOutputs) -> tuple:
    if outputs.preactivation is None:
        return args
    tensors = [getattr(args, name) for name in _DIFFERENTIABLE_ARGUMENTS]
    return MoeSavedState(
        args,
        outputs.preactivation,
        _get_routing(outputs),
        outputs.amaxes,
        GradientFlags(*[tensor is not None and tensor.requires_grad for tensor in tensors]),
        is_column_major(args.gate_up_weight),
        is_column_major(args.down_weight),
    )


def _compute_gradients(saved: MoeSavedState, dy: Tensor | None, *unused_gradients: None) -> GradientsByName:
    if dy is None:
        return {}
    gradients = call_backward_op(_backward_op, MoeBackwardArgs(dy, saved))
    return dict(zip(_DIFFERENTIABLE_ARGUMENTS, gradients, strict=True))


moe_op = define_op("moe", MoeArgs, MoeOutputs, _run_forward, _allocate_outputs)
_backward_op = define_op("moe_backward", MoeBackwardArgs, MoeGradients, _run_backward, _allocate_gradients)
moe_function = register_autograd(
    moe_op, _make_saved_state, _compute_gradients, non_differentiable_outputs=MoeOutputs._fields[1:]
)
