"""The rotary embedding's forward and backward operators, and their autograd registration."""

from torch import Tensor

from backburn.ops.rotary import reference
from backburn.ops.rotary.args import (
    GradientFlags,
    RotaryArgs,
    RotaryBackwardArgs,
    RotaryGradients,
    RotaryOptions,
    RotaryOutputs,
    RotarySavedState,
)
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import make_device_guard, should_use_triton
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like

MAX_KERNEL_HEAD_DIM = 2048  # the kernels hold a whole head in registers


def _should_use_kernels(options: RotaryOptions, q: Tensor | None, k: Tensor | None) -> bool:
    operands = [x for x in (q, k) if x is not None]
    is_supported = all(x.numel() > 0 and x.shape[-1] <= MAX_KERNEL_HEAD_DIM for x in operands)
    return should_use_triton(options.backend, operands[0].device, operands[0].dtype) and is_supported


def _allocate_outputs(args: RotaryArgs) -> RotaryOutputs:
    return RotaryOutputs(allocate_like(args.q), allocate_like(args.k))


def write_rotary(outputs: RotaryOutputs, args: RotaryArgs) -> None:
    """Write `outputs` without the dispatcher. They are contiguous, or are `args.q` and `args.k` themselves."""
    if _should_use_kernels(args.options, args.q, args.k):
        from backburn.ops.rotary import kernels  # deferred, so that the reference works without Triton

        with make_device_guard(args.cos):
            kernels.run_rotary(outputs, args)
    else:
        reference.run_rotary(outputs, args)


def _run_forward(args: RotaryArgs) -> RotaryOutputs:
    outputs = _allocate_outputs(args)
    write_rotary(outputs, args)
    return outputs


def _allocate_gradients(args: RotaryBackwardArgs) -> RotaryGradients:
    dy_q, dy_k, saved = args
    flags = saved.flags
    return RotaryGradients(
        dq=allocate_like(dy_q) if flags.needs_dq else None,
        dk=allocate_like(dy_k) if flags.needs_dk else None,
        d_q_weight=allocate_like(saved.q_weight) if flags.needs_d_q_weight and dy_q is not None else None,
        d_k_weight=allocate_like(saved.k_weight) if flags.needs_d_k_weight and dy_k is not None else None,
    )


def write_rotary_gradients(gradients: RotaryGradients, args: RotaryBackwardArgs, amax: Tensor | None = None) -> None:
    """Write `gradients` without the dispatcher. The float32 `amax` is updated in place with that of `dq` and `dk`."""
    if _should_use_kernels(args.saved.options, args.dy_q, args.dy_k):
        from backburn.ops.rotary import backward_kernels

        with make_device_guard(args.saved.cos):
            backward_kernels.run_rotary_backward(gradients, args, amax)
    else:
        reference.run_rotary_backward(gradients, args, amax)


def _run_backward(args: RotaryBackwardArgs) -> RotaryGradients:
    gradients = _allocate_gradients(args)
    write_rotary_gradients(gradients, args)
    return gradients


def _make_saved_state(args: RotaryArgs, outputs: RotaryOutputs) -> RotarySavedState:
    flags = GradientFlags(*(x is not None and x.requires_grad for x in (args.q, args.k, args.q_weight, args.k_weight)))
    saves_q = args.q_weight is not None and (flags.needs_dq or flags.needs_d_q_weight)
    saves_k = args.k_weight is not None and (flags.needs_dk or flags.needs_d_k_weight)
    return RotarySavedState(
        q=args.q if saves_q else None,
        k=args.k if saves_k else None,
        cos=args.cos,
        sin=args.sin,
        q_weight=args.q_weight if saves_q else None,
        k_weight=args.k_weight if saves_k else None,
        flags=flags,
        options=args.options,
    )


def _compute_gradients(saved: RotarySavedState, dy_q: Tensor | None, dy_k: Tensor | None) -> GradientsByName:
    flags = saved.flags
    dy_q = dy_q if flags.needs_dq or flags.needs_d_q_weight else None
    dy_k = dy_k if flags.needs_dk or flags.needs_d_k_weight else None
    if dy_q is None and dy_k is None:
        return {}
    dq, dk, d_q_weight, d_k_weight = call_backward_op(_backward_op, RotaryBackwardArgs(dy_q, dy_k, saved))
    return {"q": dq, "k": dk, "q_weight": d_q_weight, "k_weight": d_k_weight}


rotary_op = define_op("apply_rotary", RotaryArgs, RotaryOutputs, _run_forward, _allocate_outputs)
_backward_op = define_op(
    "apply_rotary_backward", RotaryBackwardArgs, RotaryGradients, _run_backward, _allocate_gradients
)
rotary_function = register_autograd(rotary_op, _make_saved_state, _compute_gradients)
