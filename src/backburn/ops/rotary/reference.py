"""The PyTorch backend of the rotary embedding."""

import torch
from torch import Tensor

from backburn.ops.norm import reference as norm_reference
from backburn.ops.norm.args import NormArgs, NormBackwardArgs, NormGradients, NormOutputs
from backburn.ops.reference_utils import upcast_for_accumulation, write_output
from backburn.ops.rotary.args import (
    RotaryArgs,
    RotaryBackwardArgs,
    RotaryGradients,
    RotaryOptions,
    RotaryOutputs,
    get_rotated_pair_count,
)


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, options: RotaryOptions, *, is_transposed: bool) -> Tensor:
    """Return `x` times the rotation matrix or its transpose, in the accumulation dtype of `x`."""
    x = upcast_for_accumulation(x)
    cos = cos.to(x.dtype).unsqueeze(-2)
    sin = sin.to(x.dtype).unsqueeze(-2)
    if cos.dim() > x.dim():  # packed tokens have no batch dimension
        cos = cos[0]
        sin = sin[0]
    pair_count = get_rotated_pair_count(cos, options)
    first = slice(0, 2 * pair_count, 2) if options.interleaved else slice(0, pair_count)
    second = slice(1, 2 * pair_count, 2) if options.interleaved else slice(pair_count, 2 * pair_count)
    first_columns, second_columns = (first, second) if options.has_channel_tables else (slice(None), slice(None))
    first_sin = -sin[..., second_columns] if is_transposed else sin[..., first_columns]
    second_sin = -sin[..., first_columns] if is_transposed else sin[..., second_columns]
    y = x.clone(memory_format=torch.contiguous_format)
    y[..., first] = x[..., first] * cos[..., first_columns] - x[..., second] * first_sin
    y[..., second] = x[..., second] * cos[..., second_columns] + x[..., first] * second_sin
    return y


def _apply_rms_norm(x: Tensor, weight: Tensor, options: RotaryOptions) -> NormOutputs:
    """Return the RMSNorm of `x` in its accumulation dtype, so that the result is not rounded before the rotation."""
    x = upcast_for_accumulation(x)
    outputs = NormOutputs(y=torch.empty_like(x), h=None, mean=None, rstd=x.new_empty(x.shape[:-1]))
    args = NormArgs(
        x=x,
        residual=None,
        weight=weight,
        bias=None,
        seed=None,
        dropout_p=0.0,
        eps=options.eps,
        is_layer_norm=False,
        zero_centered=options.zero_centered,
    )
    norm_reference.run_norm(outputs, args)
    return outputs


def run_rotary(outputs: RotaryOutputs, args: RotaryArgs) -> None:
    for y, x, weight in (outputs.y_q, args.q, args.q_weight), (outputs.y_k, args.k, args.k_weight):
        if y is None or x is None:
            continue
        normalized = x if weight is None else _apply_rms_norm(x, weight, args.options).y
        y.copy_(_rotate_pairs(normalized, args.cos, args.sin, args.options, is_transposed=False))


def run_rotary_backward(gradients: RotaryGradients, args: RotaryBackwardArgs, amax: Tensor | None) -> None:
    saved = args.saved
    for dx, d_weight, dy, x, weight in (
        (gradients.dq, gradients.d_q_weight, args.dy_q, saved.q, saved.q_weight),
        (gradients.dk, gradients.d_k_weight, args.dy_k, saved.k, saved.k_weight),
    ):
        if dy is None:
            continue
        d_normalized = _rotate_pairs(dy, saved.cos, saved.sin, saved.options, is_transposed=True)
        if x is None or weight is None:
            write_output(dx, d_normalized)
            continue
        norm_args = NormBackwardArgs(
            dy=d_normalized,
            h=x,
            weight=weight,
            bias=None,
            seed=None,
            mean=None,
            rstd=_apply_rms_norm(x, weight, saved.options).rstd,
            dh=None,
            d_mean=None,
            d_rstd=None,
            dropout_p=0.0,
            zero_centered=saved.options.zero_centered,
        )
        dh = torch.empty_like(x) if dx is None else dx
        norm_reference.run_norm_backward(NormGradients(dh, dx=None, d_weight=d_weight, d_bias=None), norm_args)
    for dx in gradients.dq, gradients.dk:
        if amax is not None and dx is not None and dx.numel():
            amax.copy_(amax.maximum(dx.abs().amax()))
