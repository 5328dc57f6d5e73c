"""The public linear cross-entropy."""

import math
from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from backburn.fp8.recipes import Recipe, resolve_fp8_argument
from backburn.losses.linear.args import LinearLossArgs
from backburn.losses.linear.op import linear_loss_function, linear_loss_op
from backburn.losses.options import LossKeywords, Reduction, normalize_loss_options, validate_reduction, validate_target
from backburn.quantization.formats import Granularity, validate_high_precision_tensor
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.sharding import has_dtensor
from backburn.runtime.tensor_utils import apply_autocast
from backburn.runtime.validation import validate_bool, validate_float_tensor, validate_matmul_operands, validate_shape


@overload
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    fp8: Recipe | Literal[True] | None = None,
    return_entropy: Literal[False] = False,
    **options: Unpack[LossKeywords],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    fp8: Recipe | Literal[True] | None = None,
    return_entropy: Literal[True],
    **options: Unpack[LossKeywords],
) -> tuple[Tensor, Tensor]: ...
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    fp8: Recipe | Literal[True] | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `cross_entropy(x @ weight.T + bias, target, ...)` without holding the logits of all tokens at once.

    The other keyword arguments are those of `cross_entropy`. Autocast applies as it does to `F.linear`.

    Args:
        x: `[..., hidden size]`. The rows of ignored tokens may hold any values, including NaN.
        weight: `[vocabulary size, hidden size]`.
        target: An integer tensor with the leading dimensions of `x`.
        bias: `[vocabulary size]`.
        fp8: True or a recipe other than `DelayedScaling`, to run the GEMMs of both passes in FP8.
    """
    recipe = resolve_fp8_argument(fp8)
    fp8_granularity = None if recipe is None else recipe.granularity
    options = fp8_granularity, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss, return_entropy
    if has_dtensor(x, weight, target, bias):
        from backburn.losses.linear.sharding import apply_sharded_linear_loss  # DTensor is slow to import

        return apply_sharded_linear_loss(_make_args, x, weight, target, bias, *options)
    outputs = _run_linear_loss(x, weight, target, bias, *options)
    loss = outputs.loss.view(target.shape) if reduction == "none" else outputs.loss
    return loss if outputs.entropy is None else (loss, outputs.entropy.view(target.shape))


def _make_args(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    fp8_granularity: Granularity | None,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    return_entropy: bool,
) -> LinearLossArgs:
    options = normalize_loss_options(ignore_index, label_smoothing, logit_scale, softcap, z_loss)
    validate_reduction(reduction)
    validate_bool("return_entropy", return_entropy)
    validate_float_tensor("x", x, min_dims=1)
    validate_matmul_operands(x, {"weight": weight}, bias)
    if fp8_granularity is not None:
        validate_high_precision_tensor("x", x)
    vocabulary_size = weight.shape[0]
    if vocabulary_size == 0:
        raise ValueError(f"weight must have at least one row, got shape {tuple(weight.shape)}")
    validate_shape("weight", weight, (vocabulary_size, x.shape[-1]))
    if bias is not None:
        validate_shape("bias", bias, (vocabulary_size,))
    validate_target(target, x.shape[:-1], x.device)
    token_count = math.prod(x.shape[:-1])
    is_grad_enabled = torch.is_grad_enabled()
    return LinearLossArgs(
        apply_autocast(x if x.dim() == 2 else x.reshape(token_count, x.shape[-1])),
        apply_autocast(weight),
        None if bias is None else apply_autocast(bias),
        target.reshape(token_count).long(),
        options,
        reduction,
        return_entropy,
        fp8_granularity if x.numel() else None,  # without a product, there is nothing to cast
        needs_dx=is_grad_enabled and x.requires_grad,
        needs_d_weight=is_grad_enabled and weight.requires_grad,
        needs_d_bias=is_grad_enabled and bias is not None and bias.requires_grad,
        backend=get_forced_backend(),
    )


_run_linear_loss = make_fast_path(linear_loss_op, linear_loss_function, _make_args)
