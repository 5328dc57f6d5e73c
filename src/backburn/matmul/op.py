"""The operator `backburn::gemm`, for both 16-bit and FP8 operands."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.matmul.cublas import GemmOperand, run_gemm
from backburn.quantization.formats import Granularity, Quantized
from backburn.runtime.library import define_op


class GemmArgs(NamedTuple):
    """The arguments of `a @ b.T + bias`. The scales of 16-bit operands are None."""

    a: Tensor
    a_scale_inv: Tensor | None
    a_granularity: Granularity
    b: Tensor
    b_scale_inv: Tensor | None
    b_granularity: Granularity
    bias: Tensor | None
    out_shape: Sequence[int]  # excludes any padding rows of the operands
    out_dtype: torch.dtype


def compute_gemm(
    a: GemmOperand, b: GemmOperand, bias: Tensor | None, out_shape: Sequence[int], out_dtype: torch.dtype
) -> Tensor:
    """Return `a @ b.T + bias` for the matrices `a` and `b`, through the dispatcher."""
    return gemm_op(GemmArgs(*_flatten_operand(a), *_flatten_operand(b), bias, out_shape, out_dtype))


def _flatten_operand(x: GemmOperand) -> tuple[Tensor, Tensor | None, Granularity]:
    return (x.data, x.scale_inv, x.granularity) if isinstance(x, Quantized) else (x, None, "tensor")


def _unflatten_operand(data: Tensor, scale_inv: Tensor | None, granularity: Granularity) -> GemmOperand:
    return data if scale_inv is None else Quantized(data, scale_inv, granularity)


def _allocate_output(args: GemmArgs) -> Tensor:
    return args.a.new_empty(args.out_shape, dtype=args.out_dtype)


def _compute_output(args: GemmArgs) -> Tensor:
    a = _unflatten_operand(args.a, args.a_scale_inv, args.a_granularity)
    b = _unflatten_operand(args.b, args.b_scale_inv, args.b_granularity)
    out = _allocate_output(args)
    run_gemm(out, a, b, args.bias)
    return out


gemm_op = define_op("gemm", GemmArgs, Tensor, _compute_output, _allocate_output)
