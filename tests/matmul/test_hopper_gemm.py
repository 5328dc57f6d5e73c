"""The Hopper GEMM and its epilogue interface.

Most operands are small integers, whose products and sums are exact in any order, so the results must match bit for bit.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from backburn.quantization.formats import E4M3, E5M2
from backburn.runtime.tensor_utils import cdiv
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.tolerance import assert_error_within_bound

pytest.importorskip("triton")

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper import host
from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import load_input_subtiles, split_subtiles, store_subtile
from backburn.matmul.hopper.host import Epilogue, GemmProblem, compute_split_k_gemm, launch_gemm, store_gemm
from backburn.matmul.layout import allocate_aligned, has_aligned_rows

pytestmark = pytest.mark.usefixtures("hopper_backend")

SENTINEL = 0.5  # no product of integer matrices has this value
ODD_SHAPE = 131, 261, 67
SEVERAL_WAVES_SHAPE = 4500, 3000, 328  # 36 x 12 tiles, whose last group of row blocks is partial
SHAPES = [(1, 1, 1), (1, 300, 70), (300, 1, 70), (300, 70, 1), (128, 256, 64), ODD_SHAPE, SEVERAL_WAVES_SHAPE]


@pytest.fixture(autouse=True)
def default_to_wide_tile(monkeypatch):
    """Small shapes would select the narrow tile, and so compile each variant twice. Its tests set `block_n`."""
    monkeypatch.setattr(host, "select_block_n", lambda *sizes: 256)


def make_integers(row_count, column_count, dtype=torch.bfloat16, is_transposed=False):
    """Return an aligned matrix of integers from -2 to 2. Its padding is NaN, as is all uninitialized memory here."""
    if is_transposed:
        return make_integers(column_count, row_count, dtype).T
    matrix = allocate_aligned(row_count, column_count, dtype, DEVICE)
    return matrix.copy_(torch.randint(-2, 3, matrix.shape, device=DEVICE).float())


def make_term(m, n, k, dtype=torch.bfloat16, is_a_transposed=False, is_b_transposed=False):
    return make_integers(m, k, dtype, is_a_transposed), make_integers(n, k, dtype, is_b_transposed)


def make_output(m, n, dtype=torch.bfloat16):
    return allocate_aligned(m, n, dtype, DEVICE).fill_(SENTINEL)


def make_device_size(size):
    return torch.tensor(size, dtype=torch.int32, device=DEVICE)


def compute_exact_result(*terms):
    return sum(a.double() @ b.double().T for a, b in terms)


def assert_equal_after_rounding(actual, exact):
    torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0)


def assert_stores_exact_result(*terms, output_dtype=torch.bfloat16):
    a, b = terms[0]
    out = make_output(len(a), len(b), output_dtype)
    store_gemm(out, GemmProblem(terms))
    assert_equal_after_rounding(out, compute_exact_result(*terms))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("is_a_transposed", [False, True], ids=["a", "a.T"])
@pytest.mark.parametrize("is_b_transposed", [False, True], ids=["b", "b.T"])
def test_every_layout_is_exact(shape, is_a_transposed, is_b_transposed):
    assert_stores_exact_result(make_term(*shape, torch.bfloat16, is_a_transposed, is_b_transposed))


@settings(max_examples=40)
@given(shape=st.tuples(*[st.integers(1, 2500)] * 3), is_a_transposed=st.booleans(), is_b_transposed=st.booleans())
def test_random_shapes_are_exact(shape, is_a_transposed, is_b_transposed):
    assert_stores_exact_result(make_term(*shape, torch.bfloat16, is_a_transposed, is_b_transposed))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gaussian_operands_meet_the_tolerance_rule(dtype):
    a = randn(300, 4096, dtype=dtype)
    b = randn(520, 4096, dtype=dtype)
    out = make_output(300, 520, dtype)
    store_gemm(out, GemmProblem([(a, b)]))
    exact = compute_exact_result((a, b))
    assert_error_within_bound("out", out, exact, a @ b.T, exact, dtype)


@pytest.mark.parametrize("shape", [(1, 1, 1), ODD_SHAPE, SEVERAL_WAVES_SHAPE], ids=str)
def test_float32_output_is_exact(shape):
    assert_stores_exact_result(make_term(*shape), output_dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True], ids=["row-major", "column-major"])
@pytest.mark.parametrize("shape", [ODD_SHAPE, SEVERAL_WAVES_SHAPE], ids=str)
def test_fp8_result_is_scaled(shape, is_transposed, dtype):
    term = make_term(*shape, dtype, is_transposed, is_transposed)
    out = make_output(*shape[:2])
    store_gemm(out, GemmProblem([term]), scale=torch.tensor(0.375, device=DEVICE))
    assert_equal_after_rounding(out, 0.375 * compute_exact_result(term))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True], ids=["K-major", "MN-major"])
def test_narrow_tile_is_exact(shape, is_transposed):
    term = make_term(*shape, torch.bfloat16, is_transposed, is_transposed)
    out = make_output(*shape[:2])
    store_gemm(out, GemmProblem([term], block_n=128))
    assert_equal_after_rounding(out, compute_exact_result(term))


@pytest.mark.parametrize("shape", [ODD_SHAPE, SEVERAL_WAVES_SHAPE], ids=str)
@pytest.mark.parametrize(
    ("dtype", "output_dtype", "block_n"),
    [(torch.bfloat16, torch.bfloat16, 256), (torch.float16, torch.float32, 128), (E4M3, torch.bfloat16, 128)],
    ids=str,
)
def test_residual_is_added_after_the_scale(shape, dtype, output_dtype, block_n):
    term = make_term(*shape, dtype)
    residual = make_integers(*shape[:2])
    out = make_output(*shape[:2], output_dtype)
    store_gemm(out, GemmProblem([term], block_n=block_n), scale=torch.tensor(0.375, device=DEVICE), residual=residual)
    assert_equal_after_rounding(out, 0.375 * compute_exact_result(term) + residual)


@pytest.mark.parametrize("block_n", [128, 256])
def test_promotion_continues_the_pipeline_across_tiles(block_n):
    a, b = make_term(*SEVERAL_WAVES_SHAPE, E4M3)
    out = make_output(len(a), len(b), torch.float32)
    store_gemm(out, GemmProblem([(a.to(E5M2), b)], promotes_accumulation=True, block_n=block_n))
    assert_equal_after_rounding(out, compute_exact_result((a, b)))


@pytest.mark.parametrize("block_n", [128, 256])
def test_promotion_keeps_small_terms_after_a_large_one(block_n):
    """The first term is 2**20 times each of the others, which the tensor cores alone would drop."""
    m, n, k = 131, 261, 5000
    a = make_integers(m, k, torch.float32).abs()
    b = make_integers(n, k, torch.float32).abs()
    a[:, :128] = 0
    a[:, 0] = 2**12
    b[:, 0] = 2**8
    out = make_output(m, n, torch.float32)
    store_gemm(out, GemmProblem([(a.to(E5M2), b.to(E4M3))], promotes_accumulation=True, block_n=block_n))
    assert_equal_after_rounding(out, compute_exact_result((a, b)))


@pytest.mark.parametrize("shape", [ODD_SHAPE, SEVERAL_WAVES_SHAPE, (131, 261, 5000)], ids=str)
def test_periodic_promotion_is_exact(shape):
    """The sums have one sign and more than the 8 bits of bfloat16, so both of their parts are needed."""
    m, n, k = shape
    a = make_integers(m, k, torch.float32).abs()
    b = make_integers(n, k, torch.float32).abs()
    out = make_output(m, n, torch.float32)
    store_gemm(out, GemmProblem([(a.to(E5M2), b.to(E4M3))], promotion_interval=2))
    assert_equal_after_rounding(out, compute_exact_result((a, b)))


@pytest.mark.parametrize("shape", [ODD_SHAPE, SEVERAL_WAVES_SHAPE, (131, 261, 40001)], ids=str)
def test_a_scales_multiply_their_blocks(shape):
    m, _, k = shape
    a, b = make_term(*shape, E4M3)
    a_scales = host.allocate_a_scales(m, k, DEVICE)
    a_scales[:, :m] = make_integers(len(a_scales), m)
    problem = GemmProblem([(a, b)], device_m=make_device_size(m), promotes_accumulation=True, a_scales=a_scales)
    scaled_a = a.float() * a_scales.repeat_interleave(256, 0)[:k, :m].T
    assert_equal_after_rounding(compute_split_k_gemm(problem).sum(0), compute_exact_result((scaled_a, b)))


@pytest.mark.parametrize("bias_stride", [1, 2])
def test_bias_is_added_after_the_scale(bias_stride):
    m, n, _ = ODD_SHAPE
    term = make_term(*ODD_SHAPE)
    bias = make_integers(1, n * bias_stride)[0, ::bias_stride]
    out = make_output(m, n)
    store_gemm(out, GemmProblem([term]), scale=torch.tensor(0.375, device=DEVICE), bias=bias)
    assert_equal_after_rounding(out, 0.375 * compute_exact_result(term) + bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [ODD_SHAPE, SEVERAL_WAVES_SHAPE], ids=str)
def test_accumulation_adds_the_rounded_result(shape, dtype):
    term = make_term(*shape)
    out = make_integers(*shape[:2], dtype)
    expected = out.double() + compute_exact_result(term).to(dtype)
    store_gemm(out, GemmProblem([term]), accumulates=True)
    assert_equal_after_rounding(out, expected)


MISALIGNED_MATRIX_FACTORIES = {
    "address": lambda row_count, column_count: make_integers(row_count, column_count + 1)[:, 1:],
    "row stride": lambda row_count, column_count: make_integers(row_count, column_count).contiguous(),
    "column stride": lambda row_count, column_count: make_integers(row_count, 2 * column_count)[:, ::2],
    "column-major": lambda row_count, column_count: make_integers(column_count, row_count).contiguous().T,
}


@pytest.mark.parametrize("misalignment", MISALIGNED_MATRIX_FACTORIES)
@pytest.mark.parametrize("accumulates", [False, True])
def test_misaligned_operands_and_output_are_exact(misalignment, accumulates):
    m, n, k = ODD_SHAPE
    a, b, out = matrices = [MISALIGNED_MATRIX_FACTORIES[misalignment](*shape) for shape in [(m, k), (n, k), (m, n)]]
    assert not any(has_aligned_rows(x) or has_aligned_rows(x.T) for x in matrices)
    expected = compute_exact_result((a, b)) + (out if accumulates else 0)
    store_gemm(out, GemmProblem([(a, b)]), accumulates=accumulates)
    assert_equal_after_rounding(out, expected)


def test_broadcast_operands_are_exact():
    m, n, k = ODD_SHAPE
    assert_stores_exact_result((make_integers(1, k).expand(m, k), make_integers(n, 1).expand(n, k)))


def test_memory_around_the_output_is_unchanged():
    """TMA stores whole 16-byte chunks, so the rows of this output end on such a boundary."""
    m, n = 131, 264
    term = make_term(m, n, 67)
    buffer = make_output(400, 640)
    expected = buffer.double()
    region = slice(3, 3 + m), slice(8, 8 + n)
    expected[region] = compute_exact_result(term)
    store_gemm(buffer[region], GemmProblem([term]))
    assert_equal_after_rounding(buffer, expected)


@pytest.mark.parametrize("k_sizes", [(67, 200), (1, 64), (130, 1, 321)], ids=str)
@pytest.mark.parametrize("output_shape", [ODD_SHAPE[:2], SEVERAL_WAVES_SHAPE[:2]], ids=str)
def test_terms_are_summed(output_shape, k_sizes):
    assert_stores_exact_result(*(make_term(*output_shape, k, is_b_transposed=True) for k in k_sizes))


def test_terms_may_differ_in_layout():
    first_term = make_term(*ODD_SHAPE, is_b_transposed=True)
    assert_stores_exact_result(first_term, make_term(*ODD_SHAPE, is_a_transposed=True))


@pytest.mark.parametrize("device_m", [0, 1, 128, 129, 2200, 4500, 10**6])
def test_device_m_skips_later_row_blocks(device_m):
    m, n, _ = SEVERAL_WAVES_SHAPE
    term = make_term(*SEVERAL_WAVES_SHAPE)
    out = make_output(m, n)
    store_gemm(out, GemmProblem([term], device_m=make_device_size(device_m)))
    expected = compute_exact_result(term)
    expected[cdiv(device_m, 128) * 128 :] = SENTINEL
    assert_equal_after_rounding(out, expected)


@pytest.mark.parametrize("device_k", [0, 1, 64, 65, 328, 10**6])
def test_device_k_skips_later_k_blocks(device_k):
    m, n, _ = SEVERAL_WAVES_SHAPE
    a, b = make_term(*SEVERAL_WAVES_SHAPE, is_a_transposed=True, is_b_transposed=True)
    expected = compute_exact_result((a[:, :device_k], b[:, :device_k]))
    b[:, device_k:] = 0
    a[:, cdiv(device_k, 64) * 64 :] = torch.nan
    out = make_output(m, n, torch.float32)
    store_gemm(out, GemmProblem([(a, b)], device_m=make_device_size(m), device_k=make_device_size(device_k)))
    assert_equal_after_rounding(out, expected)


@pytest.mark.parametrize(
    ("shape", "is_split"),
    [((1, 1, 5000), True), ((131, 261, 40001), True), ((1000, 1000, 9000), True), (ODD_SHAPE, False)],
)
def test_split_k_partials_sum_to_the_result(shape, is_split):
    term = make_term(*shape)
    partials = compute_split_k_gemm(GemmProblem([term]))
    assert partials.dtype == torch.float32
    assert (len(partials) > 1) == is_split
    assert_equal_after_rounding(partials.sum(0), compute_exact_result(term))


def test_splits_beyond_k_are_zero():
    a, b = make_term(128, 261, 70)
    out = make_output(4 * 128, 261, torch.float32)
    store_gemm(out, GemmProblem([(a, b)], split_count=4))
    k_blocks = [slice(start, start + 64) for start in range(0, 4 * 64, 64)]
    assert_equal_after_rounding(out, torch.cat([compute_exact_result((a[:, k], b[:, k])) for k in k_blocks]))


@pytest.mark.parametrize("device_m", [0, 130])
def test_split_k_with_device_m(device_m):
    a, b = make_term(600, 261, 9000, is_b_transposed=True)
    partials = compute_split_k_gemm(GemmProblem([(a, b)], device_m=make_device_size(device_m)))
    assert len(partials) > 1
    assert_equal_after_rounding(partials.sum(0)[:device_m], compute_exact_result((a[:device_m], b)))
    assert partials[:, cdiv(device_m, 128) * 128 :].isnan().all()  # uninitialized


@gluon.jit
def store_pair_epilogue(accumulator, context, arguments, constant: gl.constexpr):
    """Store each half of the accumulator to its own output."""
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    pair_count: gl.constexpr = len(subtiles) // 2
    for index in gl.static_range(pair_count):
        store_subtile(context, subtiles[index], 0, index)
        store_subtile(context, subtiles[pair_count + index], 1, index)


@gluon.jit
def multiply_add_epilogue(accumulator, context, arguments, constant: gl.constexpr):
    """Store `accumulator * first input + second input`."""
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    for index in gl.static_range(len(subtiles)):
        factor, addend = load_input_subtiles(context, index, 2)
        store_subtile(context, subtiles[index] * factor + addend, 0, index)


@pytest.mark.parametrize("shape", [(1, 1, 1), ODD_SHAPE, SEVERAL_WAVES_SHAPE], ids=str)
@pytest.mark.parametrize("is_b_transposed", [False, True], ids=["b", "b.T"])
@pytest.mark.parametrize("block_n", [128, 256])
def test_paired_b_fills_the_right_half_of_the_accumulator(shape, is_b_transposed, block_n):
    m, n, k = shape
    a, b = make_term(*shape, is_b_transposed=is_b_transposed)
    paired_b = make_integers(n, k, is_transposed=is_b_transposed)
    outputs = make_output(m, n), make_output(m, n)
    launch_gemm(GemmProblem([(a, b)], paired_b=paired_b, block_n=block_n), Epilogue(store_pair_epilogue, outputs))
    assert_equal_after_rounding(outputs[0], compute_exact_result((a, b)))
    assert_equal_after_rounding(outputs[1], compute_exact_result((a, paired_b)))


@pytest.mark.parametrize("k", [1, 128, 192, 328])  # the inputs of successive tiles start at different pipeline stages
@pytest.mark.parametrize("output_shape", [ODD_SHAPE[:2], SEVERAL_WAVES_SHAPE[:2]], ids=str)
@pytest.mark.parametrize("block_n", [128, 256])
def test_epilogue_reads_its_inputs(output_shape, k, block_n):
    term = make_term(*output_shape, k)
    factor = make_integers(*output_shape)
    addend = MISALIGNED_MATRIX_FACTORIES["address"](*output_shape)
    out = make_output(*output_shape)
    launch_gemm(GemmProblem([term], block_n=block_n), Epilogue(multiply_add_epilogue, [out], inputs=[factor, addend]))
    assert_equal_after_rounding(out, compute_exact_result(term) * factor + addend)


@pytest.mark.large
def test_output_beyond_int32_offsets_is_exact():
    m, n = 2**16 + 200, 2**15 + 8
    a, b = make_term(m, n, 40)
    out = make_output(m, n)
    store_gemm(out, GemmProblem([(a, b)]))
    for a_rows, out_rows in zip(a.split(8192), out.split(8192), strict=True):
        assert torch.equal(out_rows, a_rows @ b.T)  # every partial sum is at most 160, which bfloat16 holds exactly
