"""The PyTorch backend of the functions in `rows`. Its statistics are in nats."""

import torch
from torch import Tensor

from backburn.losses.cross_entropy.args import RowLosses
from backburn.losses.options import LossOptions
from backburn.ops.reference_utils import upcast_for_accumulation


def _transform_logits(logits: Tensor, options: LossOptions) -> Tensor:
    z = upcast_for_accumulation(logits) * options.logit_scale
    return z if options.softcap is None else torch.tanh(z / options.softcap) * options.softcap


def _get_target_columns(target: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return each row's target, with 0 for ignored rows, and whether the row is ignored. Both are `[rows, 1]`."""
    is_ignored = target[:, None] == options.ignore_index
    return target[:, None].masked_fill(is_ignored, 0), is_ignored


def _multiply_probabilities(probabilities: Tensor, factors: Tensor) -> Tensor:
    """Return the product, which is 0 for a logit of -inf."""
    return (probabilities * factors).masked_fill_(probabilities == 0, 0)


def compute_row_losses(outputs: RowLosses, logits: Tensor, target: Tensor, options: LossOptions) -> None:
    target_columns, is_ignored = _get_target_columns(target, options)
    z = _transform_logits(logits, options)
    row_max = z.amax(1, keepdim=True)
    offsets = z - row_max
    target_offset = offsets.gather(1, target_columns)
    other_sum = offsets.exp().scatter_(1, target_columns, 0).sum(1, keepdim=True)
    log_sum = torch.log1p(other_sum + target_offset.expm1())
    loss = log_sum - target_offset
    if options.label_smoothing:
        uniform_loss = log_sum - offsets.mean(1, keepdim=True)
        loss = (1 - options.label_smoothing) * loss + options.label_smoothing * uniform_loss
    if options.z_loss:
        loss += options.z_loss * (row_max + log_sum).square()
    outputs.loss.copy_(loss.masked_fill_(is_ignored, 0)[:, 0])
    mean_offset = torch.zeros_like(loss)
    if outputs.entropy is not None:
        probabilities = offsets.exp() / (other_sum + target_offset.exp())
        mean_offset = _multiply_probabilities(probabilities, offsets).sum(1, keepdim=True)
        outputs.entropy.copy_((log_sum - mean_offset).masked_fill_(is_ignored, 0)[:, 0])
    stats = torch.cat([row_max, target_offset, other_sum, mean_offset], 1)
    outputs.stats.copy_(stats.masked_fill_(is_ignored, 0))


def compute_logit_gradients(
    d_logits: Tensor,
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    d_loss: Tensor,
    d_entropy: Tensor | None,
    options: LossOptions,
) -> None:
    target_columns, is_ignored = _get_target_columns(target, options)
    row_max, target_offset, other_sum, mean_offset = stats.split(1, dim=1)
    row_sum = other_sum + target_offset.exp()
    z = _transform_logits(logits, options)
    offsets = z - row_max
    probabilities = offsets.exp() / row_sum
    # At the target, `p - 1` is formed from the sum of the other entries, so that it does not cancel.
    is_target = torch.arange(logits.shape[1], device=logits.device) == target_columns
    dz = torch.where(is_target, options.label_smoothing - other_sum / row_sum, probabilities)
    dz -= options.label_smoothing / (options.class_count or logits.shape[1])
    if options.z_loss:
        dz += probabilities * (2 * options.z_loss * (row_max + row_sum.log()))
    dz *= d_loss[:, None]
    if d_entropy is not None:
        dz -= _multiply_probabilities(probabilities, offsets - mean_offset) * d_entropy[:, None]
    if options.softcap is not None:
        dz *= 1 - (z / options.softcap).square()
    d_logits.copy_((dz * options.logit_scale).masked_fill_(is_ignored, 0))


def reduce_row_losses(
    loss: Tensor, divisor: Tensor | None, row_losses: Tensor, target: Tensor, ignore_index: int
) -> None:
    torch.sum(row_losses, 0, out=loss)
    if divisor is not None:
        divisor.copy_((target != ignore_index).sum().clamp_(min=1))
        loss.div_(divisor)
