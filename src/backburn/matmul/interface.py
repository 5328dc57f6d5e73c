"""`bb.gemm` and the validation of its arguments."""

import torch
from torch import Tensor

from backburn.matmul.cublas import GemmOperand, run_gemm
from backburn.matmul.op import compute_gemm
from backburn.quantization.formats import (
    BLOCKWISE_GRANULARITIES,
    E4M3,
    E5M2,
    HIGH_PRECISION_DTYPES,
    Quantized,
    flatten_to_matrix,
    get_matrix_shape,
    get_scale_shape,
    validate_granularity,
    validate_high_precision_tensor,
)
from backburn.runtime.validation import (
    validate_bool,
    validate_device,
    validate_min_dims,
    validate_output,
    validate_shape,
    validate_tensor,
)


@torch.no_grad()
def gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return `a @ b.T + bias`, accumulated in float32. No gradient is recorded.

    Args:
        a: `[..., K]`, either a float16 or bfloat16 tensor, or a `Quantized`.
        b: `[N, K]`, of the same type as `a`. Two `Quantized` operands may differ in granularity and format.
        bias: `[N]`.
        out: The tensor to write the result to.
        accumulate: Add the result to `out`.
        out_dtype: Defaults to the dtype of `out`. Without `out`, it defaults to the dtype of 16-bit operands, and to
            bfloat16 for FP8 operands.
    """
    _validate_operands(a, b)
    a_data, b_data = _get_data(a), _get_data(b)
    out_shape = *a_data.shape[:-1], b_data.shape[0]
    validate_bool("accumulate", accumulate)
    if out_dtype is not None and out_dtype not in HIGH_PRECISION_DTYPES:
        raise ValueError(f"out_dtype must be float16, bfloat16 or float32, got {out_dtype!r}")
    if out is not None:
        allowed_dtypes = HIGH_PRECISION_DTYPES if out_dtype is None else (out_dtype,)
        validate_output("out", out, allowed_dtypes, out_shape, a_data.device)
    elif accumulate:
        raise ValueError("accumulate=True requires out, got out=None")
    if bias is not None:
        validate_high_precision_tensor("bias", bias)
        validate_device("bias", bias.device, a_data.device)
        validate_shape("bias", bias, out_shape[-1:])

    is_fp8 = isinstance(a, Quantized)
    a, b = _reshape_operand(a), _reshape_operand(b)
    if out is None:
        default_dtype = torch.bfloat16 if is_fp8 else a_data.dtype
        return compute_gemm(a, b, bias, out_shape, out_dtype or default_dtype)
    # cuBLAS can accumulate an FP8 GEMM into its output, but PyTorch does not expose that.
    can_write_in_place = out.is_contiguous() and not (accumulate and is_fp8)
    if can_write_in_place and not torch.compiler.is_compiling() and not _shares_memory(out, a_data, b_data, bias):
        run_gemm(out, a, b, bias, accumulate=accumulate)
        return out
    if accumulate:
        return out.add_(compute_gemm(a, b, bias, out_shape, torch.float32))
    return out.copy_(compute_gemm(a, b, bias, out_shape, out.dtype))


def _validate_operands(a: GemmOperand, b: GemmOperand) -> None:
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        _validate_quantized("a", a)
        _validate_quantized("b", b)
        is_blockwise = a.granularity in BLOCKWISE_GRANULARITIES or b.granularity in BLOCKWISE_GRANULARITIES
        max_e5m2_count = 0 if is_blockwise else 1
        if (a.data.dtype, b.data.dtype).count(E5M2) > max_e5m2_count:
            raise TypeError(
                f"at most one operand may be E5M2, and neither with block scales, got a in {a.data.dtype} with "
                f"granularity={a.granularity!r} and b in {b.data.dtype} with granularity={b.granularity!r}"
            )
    else:
        for name, x in (("a", a), ("b", b)):
            description = "a float16 or bfloat16 tensor, unless both operands are Quantized"
            validate_tensor(name, x, (torch.float16, torch.bfloat16), description)
    a_data, b_data = _get_data(a), _get_data(b)
    if not isinstance(a, Quantized) and a_data.dtype != b_data.dtype:
        raise TypeError(f"a and b must have the same dtype, got {a_data.dtype} and {b_data.dtype}")
    validate_min_dims("a", a_data, 1)
    if b_data.dim() != 2 or b_data.shape[1] != a_data.shape[-1]:
        raise ValueError(f"b must have shape (N, {a_data.shape[-1]}) to match a, got {tuple(b_data.shape)}")
    validate_device("b", b_data.device, a_data.device)


def _validate_quantized(name: str, x: Quantized) -> None:
    """Validate the fields of `x`, since callers may construct a `Quantized` themselves."""
    validate_tensor(f"{name}.data", x.data, (E4M3, E5M2), "a float8_e4m3fn or float8_e5m2 tensor")
    validate_tensor(f"{name}.scale_inv", x.scale_inv, (torch.float32,), "a float32 tensor")
    validate_device(f"{name}.scale_inv", x.scale_inv.device, x.data.device)
    validate_granularity(f"{name}.granularity", x.granularity)
    validate_shape(f"{name}.scale_inv", x.scale_inv, get_scale_shape(x.granularity, *get_matrix_shape(x.data.shape)))


def _get_data(x: GemmOperand) -> Tensor:
    return x.data if isinstance(x, Quantized) else x


def _reshape_operand(x: GemmOperand) -> GemmOperand:
    if isinstance(x, Quantized):
        return Quantized(flatten_to_matrix(x.data), x.scale_inv, x.granularity)
    return flatten_to_matrix(x)


def _shares_memory(out: Tensor, *inputs: Tensor | None) -> bool:
    return any(x is not None and x.untyped_storage() is out.untyped_storage() for x in inputs)
