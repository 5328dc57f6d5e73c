"""The PyTorch backend of the norms."""

from torch import Tensor

from backburn.ops.dropout.reference import apply_dropout
from backburn.ops.norm.args import NormArgs, NormBackwardArgs, NormGradients, NormOutputs
from backburn.ops.reference_utils import sum_columns, upcast_for_accumulation, write_output
from backburn.runtime.tensor_utils import get_accumulation_dtype


def _get_effective_weight(weight: Tensor | None, zero_centered: bool) -> Tensor | int:
    if weight is None:
        return 1
    return upcast_for_accumulation(weight) + (1 if zero_centered else 0)


def run_norm(outputs: NormOutputs, args: NormArgs) -> None:
    h = args.x
    if args.residual is not None:
        x_dropped = apply_dropout(upcast_for_accumulation(args.x), args.seed, args.dropout_p)
        h = (x_dropped + args.residual).to(args.residual.dtype)
    h_upcast = h.to(get_accumulation_dtype(args.x))
    mean = h_upcast.mean(-1) if args.is_layer_norm else h_upcast.new_zeros(())
    centered = h_upcast - mean[..., None]
    rstd = (centered.square().mean(-1) + args.eps).rsqrt()
    y = centered * rstd[..., None] * _get_effective_weight(args.weight, args.zero_centered)
    write_output(outputs.y, y if args.bias is None else y + args.bias)
    write_output(outputs.h, h)
    write_output(outputs.mean, mean)
    write_output(outputs.rstd, rstd)


def run_norm_backward(gradients: NormGradients, args: NormBackwardArgs) -> None:
    rstd = args.rstd[..., None]
    dy = args.dy.to(rstd.dtype)
    h = args.h.to(rstd.dtype)
    column_count = h.shape[-1]
    x_hat = (h if args.mean is None else h - args.mean[..., None]) * rstd
    dx_hat = dy * _get_effective_weight(args.weight, args.zero_centered)
    dot_xhat_dxhat = (dx_hat * x_hat).sum(-1, keepdim=True)
    if args.d_rstd is not None:
        dot_xhat_dxhat = dot_xhat_dxhat + args.d_rstd[..., None] * rstd
    dx_hat_mean = 0 if args.mean is None else dx_hat.mean(-1, keepdim=True)
    dh = rstd * (dx_hat - x_hat * dot_xhat_dxhat / column_count - dx_hat_mean)
    if args.dh is not None:
        dh = dh + args.dh
    if args.d_mean is not None:
        dh = dh + args.d_mean[..., None] / column_count
    write_output(gradients.dh, dh)
    write_output(gradients.dx, apply_dropout(dh, args.seed, args.dropout_p))
    write_output(gradients.d_weight, sum_columns(dy * x_hat))
    write_output(gradients.d_bias, sum_columns(dy))
