"""FP8 quantization computed from its definition, one scale group at a time. It shares no code with the package."""

import itertools

import torch

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
_UNBOUNDED = 2**40
SCALE_GROUP_SHAPES = {
    "tensor": (_UNBOUNDED, _UNBOUNDED),
    "row": (1, _UNBOUNDED),
    "block": (1, 128),
    "square": (128, 128),
}


def cast_saturating(x, scale, dtype):
    fp8_max = torch.finfo(dtype).max
    return (x.float() * scale).clamp(-fp8_max, fp8_max).to(dtype)


def quantize_reference(x, dtype, granularity):
    """Return the FP8 data of the matrix `x`, and the inverse scale of each element."""
    x = x.float()
    group_rows, group_columns = SCALE_GROUP_SHAPES[granularity]
    rows_per_iteration = max(group_rows, 128)  # groups of one row are processed together
    amaxes = torch.empty_like(x)
    for row, column in itertools.product(range(0, len(x), rows_per_iteration), range(0, x.shape[1], group_columns)):
        region = slice(row, row + rows_per_iteration), slice(column, column + group_columns)
        amaxes[region] = x[region].abs().amax(1 if group_rows == 1 else (0, 1), keepdim=True)
    scales = torch.where(amaxes > 0, torch.full_like(x, torch.finfo(dtype).max) / amaxes, 1)
    return cast_saturating(x, scales, dtype), 1 / scales


def round_to_fp8(x, dtype, granularity):
    """Return the float32 values that the matrix `x` has after quantization."""
    data, scale_inv = quantize_reference(x, dtype, granularity)
    return data.float() * scale_inv


def has_same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def assert_cast_close(actual, expected, dtype, granularity):
    """Require the `Quantized` `actual` and its transpose to be within half an FP8 ulp of `expected`.

    The tolerance also covers the error of the float32 arithmetic before the cast.
    """
    expected = expected.reshape(-1, expected.shape[-1]).double()
    finfo = torch.finfo(dtype)
    pairs = [(actual, expected)] if actual.data_t is None else [(actual, expected), (actual.T, expected.T)]
    for quantized, matrix in pairs:
        _, scale_inv = quantize_reference(matrix, dtype, granularity)
        half_ulp = finfo.eps / 2 * matrix.abs().maximum(finfo.smallest_normal * scale_inv)
        error = (quantized.dequantize().view(matrix.shape) - matrix).abs()
        assert quantized.data.dtype == dtype
        assert (error <= half_ulp + 2**-18 * matrix.abs().max()).all()


def assert_gemm_close(actual, a, b, addend=0.0):
    """Require `actual` to be close to `a @ b.T + addend`, where `a` and `b` hold the operands' exact values.

    The FP8 tensor cores of an H100 accumulate with 14 bits, relative to the largest term.
    """
    a, b = a.double(), b.double()
    expected = a @ b.T + addend
    rounding_error = torch.finfo(actual.dtype).eps * (expected.abs() + abs(addend))
    accumulation_error = 2.0 ** (-10 if actual.is_cuda else -20) * (a.abs() @ b.abs().T)
    assert actual.shape == expected.shape
    assert ((actual - expected).abs() <= rounding_error + accumulation_error).all()
