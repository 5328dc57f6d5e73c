"""GEMMs on cuBLAS, through PyTorch. On the CPU, FP8 operands are dequantized and multiplied in float32.

cuBLAS accepts FP8 operands only with aligned addresses, with sizes that are multiples of 16, and with a few pairs of
scale layouts. This module pads, copies and repeats whatever else it receives.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType

from backburn.primitives.alignment import is_aligned
from backburn.quantization.formats import (
    BLOCKWISE_GRANULARITIES,
    E5M2,
    Granularity,
    Quantized,
    expand_scales_to_rows,
    flatten_to_matrix,
    get_scale_shape,
    validate_fp8_support,
)
from backburn.runtime.tensor_utils import cdiv

FP8_SIZE_MULTIPLE = 16  # of both dimensions of an FP8 operand
_SCALING_TYPES = {
    "tensor": [ScalingType.TensorWise.value],
    "row": [ScalingType.RowWise.value],
    "block": [ScalingType.BlockWise1x128.value],
    "square": [ScalingType.BlockWise128x128.value],
}

type GemmOperand = Tensor | Quantized


def run_gemm(
    out: Tensor,
    a: GemmOperand,
    b: GemmOperand,
    bias: Tensor | None,
    *,
    use_fast_accumulation: bool = False,
    accumulate: bool = False,
) -> None:
    """Write `a @ b.T + bias` to the row-major `out`. The matrices `a` and `b` may have extra rows of padding.

    `accumulate` adds the result to `out`, and requires 16-bit operands.
    """
    out = flatten_to_matrix(out)
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        validate_fp8_support(out.device)
        if out.is_cuda and out.numel() and a.data.shape[1]:
            _run_scaled_gemm(out, a, b, bias, use_fast_accumulation)
            return
    a, b = (x.dequantize() if isinstance(x, Quantized) else x for x in (a, b))
    _run_high_precision_gemm(out, a[: len(out)], b[: out.shape[1]], bias, accumulate)


def _run_high_precision_gemm(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    is_mixed_precision = out.dtype != a.dtype
    # The only mixed-precision GEMM in PyTorch has a float32 output on a GPU.
    if is_mixed_precision and not (out.is_cuda and out.dtype == torch.float32):
        accumulator = out.float()
        if not out.is_cuda:
            a, b = a.float(), b.float()
        _run_high_precision_gemm(accumulator, a, b, bias, accumulate)
        out.copy_(accumulator)
        return
    optional_out_dtype: tuple = (out.dtype,) if is_mixed_precision else ()
    if bias is None and not accumulate:
        torch.mm(a, b.T, *optional_out_dtype, out=out)
    elif accumulate or is_mixed_precision:
        if bias is not None and accumulate:
            out.add_(bias)
        elif bias is not None:
            out.copy_(bias)
        torch.addmm(out, a, b.T, *optional_out_dtype, out=out)
    elif bias is not None:
        torch.addmm(bias.to(out.dtype), a, b.T, out=out)


def _run_scaled_gemm(out: Tensor, a: Quantized, b: Quantized, bias: Tensor | None, use_fast_accumulation: bool) -> None:
    a, b = _pad_operand(a), _pad_operand(b)
    if a.granularity != b.granularity or a.granularity == "square":
        a, b = _match_granularities(a, b)
    row_count, column_count = out.shape
    is_blockwise = a.granularity in BLOCKWISE_GRANULARITIES
    is_rowwise = a.granularity == "row"
    if not is_blockwise and len(a.data) != row_count:  # only block scales need the rows of `a` padded
        a = Quantized(a.data[:row_count], a.scale_inv[:row_count] if is_rowwise else a.scale_inv, a.granularity)
    requires_cublas = out.dtype == torch.float32 or b.data.dtype == E5M2
    if is_rowwise and requires_cublas and not _has_cublas_row_scaling(out.device):
        _run_gemm_then_scale_rows(out, a, b, bias, use_fast_accumulation)
        return
    if is_rowwise and out.dtype == torch.float16 and bias is None:
        # torch 2.11's CUTLASS kernel takes its output type from the bias, and writes bfloat16 bits if there is none.
        # The cuBLAS version that is loaded at run time can select that kernel on any GPU, so this is unconditional.
        bias = out.new_zeros(len(b.data))
    padded_shape = len(a.data), len(b.data)
    writes_in_place = padded_shape == (row_count, column_count) and out.is_contiguous() and is_aligned(out)
    padded_out = out if writes_in_place else out.new_empty(padded_shape)
    fused_bias = None if bias is None or out.dtype == torch.float32 else _pad_and_align(bias.to(out.dtype), len(b.data))
    # The empty lists are the swizzle modes of the scales, and the empty tuple selects the default contraction.
    torch._scaled_mm_v2(
        a.data, b.data.T,
        [_convert_scale_layout(a, is_operand_b=False)], _SCALING_TYPES[a.granularity], [],
        [_convert_scale_layout(b, is_operand_b=True)], _SCALING_TYPES[b.granularity], [],
        fused_bias, out.dtype, (), use_fast_accumulation and not is_blockwise, out=padded_out,
    )  # fmt: skip
    if not writes_in_place:
        out.copy_(padded_out[:row_count, :column_count])
    if bias is not None and fused_bias is None:
        out.add_(bias)


def _run_gemm_then_scale_rows(
    out: Tensor, a: Quantized, b: Quantized, bias: Tensor | None, use_fast_accumulation: bool
) -> None:
    """Run the GEMM with per-tensor scales of 1, then apply the row scales and `bias` in float32."""
    accumulator = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    unit_scale = accumulator.new_ones(())
    unscaled_a, unscaled_b = Quantized(a.data, unit_scale), Quantized(b.data, unit_scale)
    _run_scaled_gemm(accumulator, unscaled_a, unscaled_b, bias=None, use_fast_accumulation=use_fast_accumulation)
    accumulator.mul_(a.scale_inv).mul_(b.scale_inv[: out.shape[1]].T)
    if bias is not None:
        accumulator.add_(bias)
    if accumulator is not out:
        out.copy_(accumulator)


@functools.cache
def _has_cublas_row_scaling(device: torch.device) -> bool:
    """Return whether PyTorch runs row scales on cuBLAS. Its CUTLASS kernel rejects a float32 output and an E5M2 `b`."""
    cuda_version = tuple(map(int, str(torch.version.cuda).split(".")))
    major_capability, _ = torch.cuda.get_device_capability(device)
    return major_capability == 9 and cuda_version >= (12, 9)


def _pad_and_align(x: Tensor, *shape: int) -> Tensor:
    """Return `x` contiguous, aligned, and padded with zeros to `shape`. It is copied only if necessary."""
    if x.shape == shape and x.is_contiguous() and is_aligned(x):
        return x
    padded = x.new_zeros(shape)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def _pad_operand(x: Quantized) -> Quantized:
    row_count, column_count = (cdiv(size, FP8_SIZE_MULTIPLE) * FP8_SIZE_MULTIPLE for size in x.data.shape)
    scale_inv = x.scale_inv
    if row_count != len(x.data) and x.granularity in ("row", "block"):
        scale_inv = F.pad(scale_inv, (0, 0, 0, row_count - len(scale_inv)))
    return Quantized(_pad_and_align(x.data, row_count, column_count), scale_inv, x.granularity)


def _match_granularities(a: Quantized, b: Quantized) -> tuple[Quantized, Quantized]:
    """Return `a` and `b` in a pair of granularities that cuBLAS supports."""
    if a.granularity not in BLOCKWISE_GRANULARITIES and b.granularity not in BLOCKWISE_GRANULARITIES:
        return _refine_granularity(a, "row"), _refine_granularity(b, "row")
    return _refine_granularity(a, "block"), b if b.granularity == "square" else _refine_granularity(b, "block")


def _refine_granularity(x: Quantized, granularity: Granularity) -> Quantized:
    """Return `x` with its scales repeated for the smaller groups of `granularity`."""
    scale_inv = expand_scales_to_rows(x.scale_inv, x.granularity, len(x.data))
    return Quantized(x.data, scale_inv.expand(get_scale_shape(granularity, *x.data.shape)), granularity)


def _convert_scale_layout(x: Quantized, is_operand_b: bool) -> Tensor:
    """Return the inverse scales of `x` with the shape, strides and alignment that `torch._scaled_mm_v2` requires."""
    scale_inv = x.scale_inv
    if x.granularity == "tensor":
        return _pad_and_align(scale_inv)
    row_count, column_count = scale_inv.shape
    if x.granularity == "row":
        return _pad_and_align(scale_inv, row_count, 1).view((1, row_count) if is_operand_b else (row_count, 1))
    if x.granularity == "block":
        column_major = _pad_and_align(scale_inv.T, column_count, row_count)
        return column_major.as_strided((row_count, column_count), (1, row_count))
    column_count = cdiv(column_count, 4) * 4  # without this padding, cuBLAS returns wrong results and no error
    return _pad_and_align(scale_inv, row_count, column_count).as_strided((column_count, row_count), (1, column_count))
