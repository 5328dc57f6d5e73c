"""The grouped GEMM's forward and backward operators, and their autograd registration."""

from torch import Tensor

from backburn.experts.args import GroupedGemmArgs, GroupedGemmBackwardArgs, GroupedGemmGradients, GroupedGemmSavedState
from backburn.experts.dispatch import allocate_weight_gradient, select_implementation
from backburn.matmul.layout import is_column_major
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like


def _allocate_output(args: GroupedGemmArgs) -> Tensor:
    return args.x.new_empty(args.x.shape[0], args.weight.shape[1])


def _run_forward(args: GroupedGemmArgs) -> Tensor:
    y = _allocate_output(args)
    with make_device_guard(y):
        select_implementation(args, args.weight).run_grouped_gemm_forward(args, y)
    return y


def _allocate_gradients(backward_args: GroupedGemmBackwardArgs) -> GroupedGemmGradients:
    args, needs_dx, needs_d_weight, is_weight_transposed = backward_args.saved
    return GroupedGemmGradients(
        allocate_like(args.x) if needs_dx else None,
        allocate_weight_gradient(args.weight, is_weight_transposed) if needs_d_weight else None,
    )


def _run_backward(backward_args: GroupedGemmBackwardArgs) -> GroupedGemmGradients:
    args = backward_args.saved.args
    gradients = _allocate_gradients(backward_args)
    with make_device_guard(args.x):
        implementation = select_implementation(args, args.weight)
        implementation.run_grouped_gemm_backward(args, backward_args.dy, gradients)
    return gradients


def _make_saved_state(args: GroupedGemmArgs, y: Tensor) -> GroupedGemmSavedState:
    return GroupedGemmSavedState(args, args.x.requires_grad, args.weight.requires_grad, is_column_major(args.weight))


def _compute_gradients(saved: GroupedGemmSavedState, dy: Tensor | None) -> GradientsByName:
    if dy is None:
        return {}
    dx, d_weight = call_backward_op(_backward_op, GroupedGemmBackwardArgs(dy, saved))
    return {"x": dx, "weight": d_weight}


grouped_gemm_op = define_op("grouped_gemm", GroupedGemmArgs, Tensor, _run_forward, _allocate_output)
_backward_op = define_op(
    "grouped_gemm_backward", GroupedGemmBackwardArgs, GroupedGemmGradients, _run_backward, _allocate_gradients
)
grouped_gemm_function = register_autograd(grouped_gemm_op, _make_saved_state, _compute_gradients)
