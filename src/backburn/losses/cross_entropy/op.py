"""The cross-entropy operators. The forward saves the logits and a few statistics for each row."""

from torch import Tensor

from backburn.losses.cross_entropy import rows
from backburn.losses.cross_entropy.args import (
    STAT_COUNT,
    CrossEntropyArgs,
    CrossEntropyBackwardArgs,
    CrossEntropyOutputs,
    CrossEntropySavedState,
    RowLosses,
)
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like, get_accumulation_dtype


def _flatten_rows(logits: Tensor) -> Tensor:
    return logits.reshape(-1, logits.shape[-1])


def _allocate_outputs(args: CrossEntropyArgs) -> CrossEntropyOutputs:
    def allocate_output(*shape: int) -> Tensor:
        return args.logits.new_empty(shape, dtype=get_accumulation_dtype(args.logits))

    return CrossEntropyOutputs(
        allocate_output(*args.target.shape) if args.reduction == "none" else allocate_output(),
        allocate_output(*args.target.shape) if args.returns_entropy else None,
        allocate_output() if args.reduction == "mean" else None,
        allocate_output(args.target.numel(), STAT_COUNT),
    )


def _run_forward(args: CrossEntropyArgs) -> CrossEntropyOutputs:
    outputs = _allocate_outputs(args)
    target = args.target.reshape(-1)
    row_losses = RowLosses(
        outputs.loss.view(-1) if args.reduction == "none" else outputs.loss.new_empty(len(target)),
        None if outputs.entropy is None else outputs.entropy.view(-1),
        outputs.stats,
    )
    with make_device_guard(args.logits):
        rows.compute_row_losses(row_losses, _flatten_rows(args.logits), target, args.options, args.backend)
        if args.reduction != "none":
            ignore_index = args.options.ignore_index
            rows.reduce_row_losses(outputs.loss, outputs.divisor, row_losses.loss, target, ignore_index, args.backend)
    return outputs


def _allocate_gradient(backward_args: CrossEntropyBackwardArgs) -> Tensor:
    return allocate_like(backward_args.saved.args.logits)


def _run_backward(backward_args: CrossEntropyBackwardArgs) -> Tensor:
    d_loss, d_entropy, (args, divisor, stats) = backward_args
    d_logits = _allocate_gradient(backward_args)
    with make_device_guard(args.logits):
        rows.compute_logit_gradients(
            _flatten_rows(d_logits),
            _flatten_rows(args.logits),
            args.target.reshape(-1),
            stats.contiguous(),
            rows.get_loss_gradient(d_loss, divisor, args.logits).expand(args.target.shape).reshape(-1),
            None if d_entropy is None else d_entropy.reshape(-1),
            args.options,
            args.backend,
        )
    return d_logits


def _make_saved_state(args: CrossEntropyArgs, outputs: CrossEntropyOutputs) -> CrossEntropySavedState:
    return CrossEntropySavedState(args, outputs.divisor, outputs.stats)


def _compute_gradients(
    saved: CrossEntropySavedState, d_loss: Tensor | None, d_entropy: Tensor | None, *unused_gradients: None
) -> GradientsByName:
    return {"logits": call_backward_op(_backward_op, CrossEntropyBackwardArgs(d_loss, d_entropy, saved))}


cross_entropy_op = define_op("cross_entropy", CrossEntropyArgs, CrossEntropyOutputs, _run_forward, _allocate_outputs)
_backward_op = define_op("cross_entropy_backward", CrossEntropyBackwardArgs, Tensor, _run_backward, _allocate_gradient)
cross_entropy_function = register_autograd(
    cross_entropy_op, _make_saved_state, _compute_gradients, non_differentiable_outputs=("divisor", "stats")
)
