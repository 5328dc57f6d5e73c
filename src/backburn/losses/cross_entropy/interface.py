"""The public cross-entropy."""

from typing import Literal, Unpack, overload

from torch import Tensor

from backburn.losses.cross_entropy.args import CrossEntropyArgs
from backburn.losses.cross_entropy.op import cross_entropy_function, cross_entropy_op
from backburn.losses.options import LossKeywords, Reduction, normalize_loss_options, validate_reduction, validate_target
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.sharding import has_dtensor
from backburn.runtime.validation import MAX_LENGTH, validate_bool, validate_float_tensor


@overload
def cross_entropy(
    logits: Tensor, target: Tensor, *, return_entropy: Literal[False] = False, **options: Unpack[LossKeywords]
) -> Tensor: ...
@overload
def cross_entropy(
    logits: Tensor, target: Tensor, *, return_entropy: Literal[True], **options: Unpack[LossKeywords]
) -> tuple[Tensor, Tensor]: ...
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the cross-entropy of `z = logit_scale * logits` in float32, or in float64 for float64 logits.

    Args:
        logits: `[..., vocabulary size]`. Unlike in `F.cross_entropy`, the classes are always the last dimension.
        target: An integer tensor of class indices, with the leading dimensions of `logits`.
        ignore_index: A token with this target has a loss and a gradient of 0, even if its logits are NaN.
        reduction: "mean" divides the sum by the number of tokens that are not ignored, and gives 0 if there are none.
            "none" returns each token's loss.
        label_smoothing: The weight of the uniform distribution in the target, from 0 to 1.
        softcap: Replace `z` by `softcap * tanh(z / softcap)`.
        z_loss: Add `z_loss * logsumexp(z) ** 2` to each token's loss.
        return_entropy: Also return the differentiable entropy of each token's `softmax(z)`, or 0 if it is ignored.
    """
    options = ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, return_entropy
    if has_dtensor(logits, target):
        from backburn.losses.cross_entropy.sharding import apply_sharded_cross_entropy  # DTensor is slow to import

        return apply_sharded_cross_entropy(_make_args, logits, target, *options)
    outputs = _run_cross_entropy(logits, target, *options)
    return outputs.loss if outputs.entropy is None else (outputs.loss, outputs.entropy)


def _make_args(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    return_entropy: bool,
) -> CrossEntropyArgs:
    options = normalize_loss_options(ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    validate_reduction(reduction)
    validate_bool("return_entropy", return_entropy)
    validate_float_tensor("logits", logits, min_dims=1)
    if not 1 <= logits.shape[-1] <= MAX_LENGTH:
        raise ValueError(f"logits must have from 1 to 2**29 classes, got shape {tuple(logits.shape)}")
    validate_target(target, logits.shape[:-1], logits.device)
    return CrossEntropyArgs(logits, target.long(), options, reduction, return_entropy, get_forced_backend())


_run_cross_entropy = make_fast_path(cross_entropy_op, cross_entropy_function, _make_args)
