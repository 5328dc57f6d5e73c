"""Softmax over the last dimension, with a fused scale, mask and causal mask."""

import functools
import numbers
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.ops.define import define_rowwise_op
from backburn.ops.softmax import reference
from backburn.ops.softmax.args import SoftmaxArgs, SoftmaxBackwardArgs
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.tensor_utils import allocate_like
from backburn.runtime.validation import (
    normalize_float,
    validate_bool,
    validate_device,
    validate_float_tensor,
    validate_tensor,
)

_KERNEL_MODULE = "backburn.ops.softmax.kernels"


def _reject_positional_dim[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Reject an integer as the second positional argument, while still allowing `scale=-1`.

    That argument is `dim` in `torch.softmax`, so the usual `softmax(x, -1)` would silently compute `softmax(-x)` here.
    """

    @functools.wraps(function)
    def validate_and_call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if len(args) > 1 and isinstance(args[1], (numbers.Integral, torch.SymInt)):
            raise TypeError(
                f"softmax always runs over the last dimension, and its second argument is a float scale, got {args[1]}"
            )
        return function(*args, **kwargs)

    return validate_and_call


@_reject_positional_dim
def softmax(x: Tensor, scale: float = 1.0, *, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """Return `softmax(scale * x)` over the last dimension. A row that is fully masked or all `-inf` gives zeros.

    Args:
        mask: A bool tensor that is broadcastable to `x`, and True where an element is kept.
        causal: Apply a causal mask to the last two dimensions, aligned to the bottom-right corner. The masked parts of
            `x` and of the output gradient are never read.
    """
    return _run_softmax(x, mask, scale, causal)


def _validate_mask(mask: Tensor, x: Tensor) -> None:
    validate_tensor("mask", mask, (torch.bool,), "a bool tensor")
    size_pairs = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.dim() > x.dim() or any(mask_size != 1 and mask_size != x_size for mask_size, x_size in size_pairs):
        raise ValueError(f"mask must be broadcastable to {tuple(x.shape)}, got shape {tuple(mask.shape)}")
    validate_device("mask", mask.device, x.device)


def _make_args(x: Tensor, mask: Tensor | None, scale: float, causal: bool) -> SoftmaxArgs:
    validate_bool("causal", causal)
    validate_float_tensor("x", x, min_dims=2 if causal else 1)
    if mask is not None:
        _validate_mask(mask, x)
    return SoftmaxArgs(x, mask, normalize_float("scale", scale, -1e38, 1e38), causal, get_forced_backend())


def _allocate_output(args: SoftmaxArgs) -> Tensor:
    return allocate_like(args.x)


def _allocate_gradient(args: SoftmaxBackwardArgs) -> Tensor:
    return allocate_like(args.dy)


class _SavedState(NamedTuple):
    y: Tensor
    scale: float
    causal: bool
    backend: BackendName | None


def _make_saved_state(args: SoftmaxArgs, y: Tensor) -> _SavedState:
    return _SavedState(y, args.scale, args.causal, args.backend)


def _compute_gradients(saved: _SavedState, dy: Tensor | None) -> GradientsByName:
    return {} if dy is None else {"x": call_backward_op(_softmax_backward_op, SoftmaxBackwardArgs(dy, *saved))}


_softmax_op = define_rowwise_op(
    "softmax", SoftmaxArgs, Tensor, _allocate_output, reference=reference.run_softmax, kernel_module=_KERNEL_MODULE
)
_softmax_backward_op = define_rowwise_op(
    "softmax_backward",
    SoftmaxBackwardArgs,
    Tensor,
    _allocate_gradient,
    reference=reference.run_softmax_backward,
    kernel_module=_KERNEL_MODULE,
)
_softmax_function = register_autograd(_softmax_op, _make_saved_state, _compute_gradients)
_run_softmax = make_fast_path(_softmax_op, _softmax_function, _make_args)
