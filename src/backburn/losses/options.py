"""The options that `cross_entropy` and `linear_cross_entropy` share, and their validation."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict, get_args

import torch

from backburn.runtime.validation import (
    INTEGER_DTYPES,
    normalize_float,
    normalize_int,
    validate_device,
    validate_shape,
    validate_tensor,
)

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(Reduction)


class LossKeywords(TypedDict, total=False):
    """The keyword arguments of both losses, other than `return_entropy`."""

    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float


class LossOptions(NamedTuple):
    """The validated options that define one token's loss."""

    ignore_index: int
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    # The size of the whole vocabulary, if the logits are one shard of it. See `cross_entropy.shard_statistics`.
    class_count: int | None = None


def normalize_loss_options(
    ignore_index: int, label_smoothing: float, logit_scale: float, softcap: float | None, z_loss: float
) -> LossOptions:
    ignore_index = normalize_int("ignore_index", ignore_index, "an int")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in an int64, got {ignore_index}")
    return LossOptions(
        ignore_index,
        normalize_float("label_smoothing", label_smoothing, 0, 1),
        normalize_float("logit_scale", logit_scale, -1e30, 1e30),
        None if softcap is None else normalize_float("softcap", softcap, 2.0**-40, 2.0**40, " or None"),
        normalize_float("z_loss", z_loss, 0, 1e30),
    )


def validate_reduction(reduction: object) -> None:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def validate_target(target: Any, expected_shape: Sequence[int], device: torch.device) -> None:
    """The operators validate the values of `target`, on the GPU with a device-side assertion."""
    validate_tensor("target", target, INTEGER_DTYPES, "an integer tensor of class indices")
    validate_shape("target", target, expected_shape)
    validate_device("target", target.device, device)


def validate_target_range(target: torch.Tensor, vocabulary_size: int, ignore_index: int) -> None:
    """Raise `ValueError` for an out-of-range value on the CPU. On a GPU, assert without synchronizing."""
    is_invalid = ((target < 0) | (target >= vocabulary_size)) & (target != ignore_index)
    if not target.is_cpu:
        torch._assert_async(~is_invalid.any(), "target must be ignore_index or from 0 to the vocabulary size - 1")
    elif is_invalid.any():
        raise ValueError(
            f"target must be ignore_index ({ignore_index}) or from 0 to {vocabulary_size - 1}, "
            f"got {target[is_invalid][0].item()}"
        )
