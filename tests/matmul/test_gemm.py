"""`bb.gemm` with 16-bit and FP8 operands."""

import itertools

import pytest
import torch
from torch.nn.functional import ScalingType

import backburn as bb
from backburn.matmul import cublas
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, E5M2, SCALE_GROUP_SHAPES, assert_gemm_close

each_out_dtype = pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
each_fp8_dtype_pair = pytest.mark.parametrize("fp8_dtypes", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)], ids=str)


def make_operand(row_count, column_count, granularity=None, dtype=E4M3):
    """Return a `Quantized`, or a bfloat16 matrix if `granularity` is None. Its rows and columns vary in magnitude."""
    x = randn(row_count, column_count, dtype=torch.float32)
    x = x * (0.5 * randn(row_count, 1)).exp() * (0.5 * randn(column_count)).exp()
    with bb.backend("reference"):
        return x.bfloat16() if granularity is None else bb.fp8.quantize(x, dtype, granularity=granularity)


def assert_matches_operands(actual, a, b, addend=0.0):
    assert_gemm_close(actual, *(x if isinstance(x, torch.Tensor) else x.dequantize() for x in (a, b)), addend)


@pytest.mark.parametrize("granularities", [(None, None), *itertools.product(SCALE_GROUP_SHAPES, repeat=2)], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 384), (50, 767, 130), (1, 1, 1), (144, 400, 1040)])
def test_any_shape_and_pair_of_granularities(granularities, m, n, k):
    a_granularity, b_granularity = granularities
    a = make_operand(m, k, a_granularity)
    b = make_operand(n, k, b_granularity)
    actual = bb.gemm(a, b)
    assert actual.dtype == torch.bfloat16
    assert actual.is_contiguous()
    assert_matches_operands(actual, a, b)


@each_out_dtype
@pytest.mark.parametrize("granularity", [None, "tensor", "row", "block"])
@pytest.mark.parametrize("n", [64, 37])
def test_bias_out_and_accumulate(granularity, out_dtype, n):
    a = make_operand(48, 256, granularity)
    b = make_operand(n, 256, granularity)
    bias = randn(n, dtype=torch.float32)
    assert_matches_operands(bb.gemm(a, b, bias=bias, out_dtype=out_dtype), a, b, bias.double())
    contiguous = randn(48, n, dtype=out_dtype)
    transposed = randn(n, 48, dtype=out_dtype).T
    misaligned = randn(48 * n + 1, dtype=out_dtype)[1:].view(48, n)
    cases = itertools.product((contiguous, transposed, misaligned), (False, True), (None, bias))
    for out, accumulate, optional_bias in cases:
        out.normal_()
        addend = (out.double() if accumulate else 0.0) + (0.0 if optional_bias is None else optional_bias.double())
        assert bb.gemm(a, b, bias=optional_bias, out=out, accumulate=accumulate) is out
        assert_matches_operands(out, a, b, addend)


@pytest.mark.parametrize("granularity", ["tensor", "row"])
@pytest.mark.parametrize("fp8_dtypes", [(E5M2, E4M3), (E4M3, E5M2)], ids=str)
def test_one_operand_in_e5m2(granularity, fp8_dtypes):
    a, b = (make_operand(32, 64, granularity, dtype) for dtype in fp8_dtypes)
    assert_matches_operands(bb.gemm(a, b), a, b)


@pytest.mark.gpu
def test_float32_output_without_cublas_row_scaling(monkeypatch):
    monkeypatch.setattr(cublas, "_has_cublas_row_scaling", lambda device: False)
    a = make_operand(50, 130, "row")
    b = make_operand(37, 130, "row")
    bias = randn(37)
    assert_matches_operands(bb.gemm(a, b, bias=bias, out_dtype=torch.float32), a, b, bias.double())


def make_scaled_mm_emulation(uses_cutlass):
    """Return torch 2.11's `_scaled_mm_v2` for tensor and row scales, with the limits of its CUTLASS row-wise kernel."""

    def run_scaled_mm(a, b, a_scales, a_scaling, _, b_scales, b_scaling, __, bias, out_dtype, *___, out):
        assert (a_scaling, out_dtype) == (b_scaling, out.dtype)
        assert bias is None or (bias.shape == b.shape[1:] and bias.dtype == out_dtype != torch.float32)
        if uses_cutlass and a_scaling == [ScalingType.RowWise.value]:
            assert b.dtype == E4M3
            assert out_dtype != torch.float32
            out = out.view(torch.bfloat16 if bias is None else bias.dtype)
        out.copy_((a.double() @ b.double()) * a_scales[0] * b_scales[0] + (0 if bias is None else bias))

    return run_scaled_mm


def assert_row_scaled_gemms_close(run_gemm, out_dtype, fp8_dtypes):
    """Check `run_gemm(out, a, b, bias)` with and without bias, padding and a per-tensor operand."""
    a_dtype, b_dtype = fp8_dtypes
    sizes = [(32, 48, 64), (50, 37, 130)]
    granularity_pairs = [("row", "row"), ("tensor", "row"), ("row", "tensor")]
    for (m, n, k), (a_granularity, b_granularity) in itertools.product(sizes, granularity_pairs):
        a = make_operand(m, k, a_granularity, a_dtype)
        b = make_operand(n, k, b_granularity, b_dtype)
        for bias in (None, randn(n, dtype=out_dtype)):
            out = torch.empty(m, n, dtype=out_dtype, device=DEVICE)
            run_gemm(out, a, b, bias)
            assert_matches_operands(out, a, b, 0.0 if bias is None else bias.double())


@each_out_dtype
@each_fp8_dtype_pair
@pytest.mark.parametrize(
    ("capability", "cuda_version", "uses_cutlass"),
    [
        ((8, 9), "13.0", True),
        ((9, 0), "12.8", True),
        ((10, 0), "13.0", True),
        ((12, 0), "13.0", True),
        ((9, 0), "12.9", False),
    ],
    ids=str,
)
def test_row_scaled_call_is_valid_on_every_gpu(
    monkeypatch, capability, cuda_version, uses_cutlass, fp8_dtypes, out_dtype
):
    def run_gemm(out, a, b, bias):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
            patch.setattr(torch.version, "cuda", cuda_version)
            patch.setattr(torch, "_scaled_mm_v2", make_scaled_mm_emulation(uses_cutlass))
            patch.setattr(cublas, "_has_cublas_row_scaling", cublas._has_cublas_row_scaling.__wrapped__)  # uncached
            cublas._run_scaled_gemm(out, a, b, bias, use_fast_accumulation=False)

    assert_row_scaled_gemms_close(run_gemm, out_dtype, fp8_dtypes)


@pytest.mark.gpu
@each_out_dtype
@each_fp8_dtype_pair
def test_row_scaled_calls_for_cutlass_run_on_this_gpu(monkeypatch, fp8_dtypes, out_dtype):
    monkeypatch.setattr(cublas, "_has_cublas_row_scaling", lambda device: False)
    assert_row_scaled_gemms_close(lambda out, a, b, bias: bb.gemm(a, b, bias=bias, out=out), out_dtype, fp8_dtypes)


@pytest.mark.parametrize("granularity", [None, "tensor", "block"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 16), (16, 0, 16), (16, 16, 0)])
def test_empty_operands(granularity, m, n, k):
    a = make_operand(m, k, granularity)
    b = make_operand(n, k, granularity)
    bias = randn(n)
    assert torch.equal(bb.gemm(a, b, bias=bias, out_dtype=bias.dtype), bias.expand(m, n))


def test_leading_dimensions_and_weight_gradient():
    x = bb.fp8.quantize(randn(2, 25, 200), granularity="block", transpose=True)
    dy = bb.fp8.quantize(randn(2, 25, 70), granularity="block", transpose=True)
    assert bb.gemm(x, make_operand(30, 200, "square")).shape == (2, 25, 30)
    assert_matches_operands(bb.gemm(dy.T, x.T), dy.T, x.T)


def test_out_may_alias_an_operand_and_autocast_has_no_effect():
    a = make_operand(64, 64)
    b = make_operand(64, 64).requires_grad_()
    expected = bb.gemm(a, b)
    with torch.autocast(DEVICE, torch.float16):
        assert torch.equal(bb.gemm(a, b, out=a), expected)
    assert not expected.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, fp8: bb.gemm(x, fp8), "b must be a float16 or bfloat16 tensor, unless both"),
        (lambda x, fp8: bb.gemm(x, x.half()), "must have the same dtype"),
        (lambda x, fp8: bb.gemm(x, x.T), r"b must have shape \(N, 8\)"),
        (lambda x, fp8: bb.gemm(x, x, bias=x[0]), r"bias must have shape \(4,\)"),
        (lambda x, fp8: bb.gemm(x, x, accumulate=True), "accumulate=True requires out"),
        (lambda x, fp8: bb.gemm(x, x, out=x[:, :4], out_dtype=torch.float32), "out must be a torch.float32"),
        (lambda x, fp8: bb.gemm(*[make_operand(4, 8, "tensor", E5M2)] * 2), "at most one operand may be E5M2"),
        (lambda x, fp8: bb.gemm(fp8, make_operand(4, 8, "block", E5M2)), "neither with block scales"),
        (lambda x, fp8: bb.gemm(fp8._replace(granularity="row"), fp8), r"a.scale_inv must have shape \(4, 1\)"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(make_operand(4, 8), make_operand(4, 8, "tensor"))
