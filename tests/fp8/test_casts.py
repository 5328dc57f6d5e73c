"""`bb.fp8.quantize`, the fused casts and `bb.fp8.update_scales`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.quantization.formats import validate_fp8_support
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import (
    E4M3,
    E5M2,
    SCALE_GROUP_SHAPES,
    assert_cast_close,
    cast_saturating,
    has_same_bits,
    quantize_reference,
)
from tests.utils.references.ops import STRIDED_TENSOR_FACTORIES, activation_reference, norm_reference

each_fp8_dtype = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
each_granularity = pytest.mark.parametrize("granularity", SCALE_GROUP_SHAPES)


def make_float32(value):
    return torch.tensor(value, dtype=torch.float32, device=DEVICE)


def make_varied_magnitudes(*shape):
    """Return a tensor whose rows and columns differ in magnitude, which exposes a scale with a wrong index."""
    magnitudes = randn(*shape[:-1], 1, dtype=torch.float32).exp() * randn(shape[-1], dtype=torch.float32).exp()
    return (randn(*shape) * magnitudes).to(HALF_DTYPE)


def assert_matches_reference_bits(actual, x, dtype, granularity):
    for quantized, matrix in ((actual, x), (actual.T, x.T)):
        data, scale_inv = quantize_reference(matrix, dtype, granularity)
        assert has_same_bits(quantized.data.view(matrix.shape), data)
        assert torch.equal(quantized.dequantize().view(matrix.shape), data.float() * scale_inv)


@each_fp8_dtype
@pytest.mark.parametrize("input_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_finite_input_is_cast_exactly(layer_backend, dtype, input_dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(input_dtype).view(256, 256)
    x = x.where(x.isfinite(), 0)
    amax = make_float32(0.0)
    for scale in (1.0, 0.37):
        actual = bb.fp8.quantize(x, dtype, scale=scale, transpose=True, amax=amax)
        assert has_same_bits(actual.data, cast_saturating(x, scale, dtype))
        assert has_same_bits(actual.data_t, actual.data.T)
        assert actual.scale_inv == actual.scale_inv_t == 1 / make_float32(scale)
    assert amax == torch.finfo(input_dtype).max


@each_granularity
@pytest.mark.parametrize("shape", [(2, 80, 384), (50, 767)], ids=str)
def test_computed_scales_match_reference(layer_backend, granularity, shape):
    x = make_varied_magnitudes(*shape)
    amax = make_float32([0.5])
    actual = bb.fp8.quantize(x, granularity=granularity, transpose=True, amax=amax, column_sum=True)
    matrix = x.flatten(0, -2)
    assert actual.data.shape == x.shape
    assert_matches_reference_bits(actual, matrix, E4M3, granularity)
    assert amax == x.abs().max()
    assert ((actual.column_sum - matrix.double().sum(0)).abs() <= 2**-22 * matrix.double().abs().sum(0)).all()


@settings(max_examples=12)
@given(
    row_count=st.integers(1, 140),
    column_count=st.integers(1, 140),
    granularity=st.sampled_from([*SCALE_GROUP_SHAPES]),
    layout=st.sampled_from([*STRIDED_TENSOR_FACTORIES]),
)
def test_any_shape_and_layout(row_count, column_count, granularity, layout):
    x = STRIDED_TENSOR_FACTORIES[layout](row_count, column_count)
    with bb.backend("portable"):
        actual = bb.fp8.quantize(x, granularity=granularity, transpose=True)
    assert_matches_reference_bits(actual, x, E4M3, granularity)


def test_amax_never_decreases(layer_backend):
    amax = make_float32(1e3)
    bb.fp8.quantize(randn(4, 16), amax=amax)
    assert amax == 1e3


OUTPUT_VIEW_FACTORIES = {
    "contiguous": lambda x, row_count, column_count: x.view(-1)[: row_count * column_count].view(row_count, -1),
    "sliced": lambda x, row_count, column_count: x[3 : 3 + row_count, 1 : 1 + column_count],
    "transposed": lambda x, row_count, column_count: x.T[:row_count, :column_count],
}


@pytest.mark.parametrize("make_view", OUTPUT_VIEW_FACTORIES.values(), ids=OUTPUT_VIEW_FACTORIES)
def test_out_tensors_are_written_within_bounds(layer_backend, make_view):
    x = randn(48, 32)
    storage = torch.zeros(2, 64, 64, device=DEVICE).to(E4M3)
    out = make_view(storage[0], 48, 32)
    out_t = make_view(storage[1], 32, 48)
    actual = bb.fp8.quantize(x, out=out, out_t=out_t)
    expected = bb.fp8.quantize(x, transpose=True)
    assert actual.data is out
    assert actual.data_t is out_t
    assert out._version > 0
    assert has_same_bits(out, expected.data)
    assert has_same_bits(out_t, expected.data_t)
    assert storage.float().count_nonzero() == 2 * out.float().count_nonzero()


@each_granularity
def test_zero_groups_have_finite_scales(layer_backend, granularity):
    partly_zero = randn(160, 384)
    partly_zero[:128, 128:256] = 0
    partly_zero[130] = 0
    for x in (partly_zero, partly_zero * 0):
        actual = bb.fp8.quantize(x, granularity=granularity, transpose=True)
        assert actual.scale_inv.isfinite().all()
        assert actual.scale_inv_t.isfinite().all()
        assert not actual.dequantize()[x == 0].any()
        assert not actual.T.dequantize()[x.T == 0].any()


@each_fp8_dtype
@pytest.mark.parametrize("options", [{"scale": 1e30}, {}, {"granularity": "row"}, {"granularity": "block"}], ids=str)
def test_only_inf_and_nan_become_nan(layer_backend, dtype, options):
    x = randn(16, 16, dtype=torch.float32)
    x[0, :4] = make_float32([torch.inf, -torch.inf, torch.nan, -3e38])
    amax = make_float32(0.0)
    actual = bb.fp8.quantize(x, dtype, amax=amax, **options)
    assert torch.equal(actual.data.float().isnan(), ~x.isfinite())
    assert actual.data[0, 3].float() == -torch.finfo(dtype).max
    assert amax.isnan()


def test_scale_of_tiny_elements_does_not_overflow(layer_backend):
    x = make_float32([1e-37, -2e-37])
    torch.testing.assert_close(bb.fp8.quantize(x).dequantize(), x, rtol=2**-4, atol=0)


@each_granularity
@pytest.mark.parametrize("shape", [(3, 0, 32), (5, 0), (), (7,)], ids=str)
def test_empty_tensors_scalars_and_vectors(layer_backend, granularity, shape):
    x = torch.ones(shape, device=DEVICE)
    amax = make_float32(0.0)
    actual = bb.fp8.quantize(x, granularity=granularity, transpose=True, amax=amax, column_sum=True)
    torch.testing.assert_close(actual.dequantize(), x)
    assert torch.equal(actual.column_sum, x.sum_to_size(shape[-1:]).view(-1))
    assert amax == (1 if x.numel() else 0)


def compute_activation_gradients(dy, x, up=None, **options):
    """Return the reference gradients of `x` and of any `up`, concatenated."""
    leaves = [tensor.requires_grad_() for tensor in (x, up) if tensor is not None]
    y = activation_reference(x, up, **options)["y"]
    return torch.cat(torch.autograd.grad(y, leaves, dy), -1)


def get_first_half(x):
    return x[..., : x.shape[-1] // 2]


# Each fused cast and its reference. Both take `x`, another tensor of that shape, a weight and a bias.
FUSED_CASTS = {
    "layer_norm": (
        lambda x, other, weight, bias, **options: bb.fp8.layer_norm(x, weight, bias, **options),
        lambda x, other, weight, bias: norm_reference(x, weight=weight, bias=bias, is_layer_norm=True, eps=1e-5)["y"],
    ),
    "rms_norm": (
        lambda x, other, weight, bias, **options: bb.fp8.rms_norm(x, weight, zero_centered=True, **options),
        lambda x, other, weight, bias: norm_reference(
            x, weight=weight, is_layer_norm=False, eps=1e-6, zero_centered=True
        )["y"],
    ),
    "gelu": (
        lambda x, other, weight, bias, **options: bb.fp8.gelu(x, bias, **options),
        lambda x, other, weight, bias: activation_reference(x, bias=bias, function="gelu")["y"],
    ),
    "swiglu": (
        lambda x, other, weight, bias, **options: bb.fp8.swiglu(x, **options),
        lambda x, other, weight, bias: activation_reference(x, function="silu", is_gate_up_packed=True)["y"],
    ),
    "gelu_backward": (
        lambda x, other, weight, bias, **options: bb.fp8.gelu_backward(other, x, bias, "tanh", **options),
        lambda x, other, weight, bias: compute_activation_gradients(other, x, bias=bias, function="gelu_tanh"),
    ),
    "swiglu_backward_packed": (
        lambda x, other, weight, bias, **options: bb.fp8.swiglu_backward(get_first_half(other), x, **options),
        lambda x, other, weight, bias: compute_activation_gradients(
            get_first_half(other), x, function="silu", is_gate_up_packed=True
        ),
    ),
    "swiglu_backward_separate": (
        lambda x, other, weight, bias, **options: bb.fp8.swiglu_backward(x, x, other, **options),
        lambda x, other, weight, bias: compute_activation_gradients(x.clone(), x, other, function="silu"),
    ),
}


def make_fused_case(name, *shape):
    """Return a function that runs the fused cast `name` with any options, and the float64 values that it casts."""
    fused_cast, reference = FUSED_CASTS[name]
    inputs = randn(*shape) + 0.5, randn(*shape), randn(shape[-1]), randn(shape[-1])
    return lambda **options: fused_cast(*inputs, **options), reference(*(x.double() for x in inputs))


@pytest.mark.parametrize("name", FUSED_CASTS)
@pytest.mark.parametrize(("granularity", "column_count"), [("tensor", 200), ("row", 200), ("block", 256)])
def test_fused_casts_match_reference(layer_backend, name, granularity, column_count):
    run_cast, expected = make_fused_case(name, 2, 72, column_count)
    amax = make_float32(0.0)
    actual = run_cast(granularity=granularity, transpose=True, amax=amax, column_sum=True)
    assert actual.data.shape == expected.shape
    assert_cast_close(actual, expected, E4M3, granularity)
    torch.testing.assert_close(amax, expected.abs().max().float())
    # In the tail of GELU, the error is small only relative to the input.
    magnitudes = expected.abs().sum((0, 1)) + expected.abs().max()
    assert ((actual.column_sum - expected.sum((0, 1))).abs() <= 2**-18 * magnitudes).all()


@pytest.mark.parametrize("name", ["swiglu_backward_packed", "swiglu_backward_separate"])
def test_scale_block_spans_gate_and_up_gradients(layer_backend, name):
    run_cast, expected = make_fused_case(name, 40, 200)
    assert_cast_close(run_cast(granularity="block", transpose=True), expected, E4M3, "block")


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("shape", [(9, 200), (2, 40000)], ids=str)
def test_cast_in_norm_epilogue(layer_backend, name, shape):
    run_cast, expected = make_fused_case(name, *shape)
    amax = make_float32(0.0)
    actual, *stats = run_cast(dtype=E5M2, scale=(57344 / expected.abs().max()).float(), amax=amax, return_stats=True)
    assert_cast_close(actual, expected, E5M2, "tensor")
    assert_cast_close(run_cast(dtype=E5M2), expected, E5M2, "tensor")
    torch.testing.assert_close(amax, expected.abs().max().float())
    assert [stat.shape for stat in stats] == [shape[:1]] * (2 if name == "layer_norm" else 1)


def test_norm_statistics_match_unfused_norm(layer_backend):
    x = randn(9, 200)
    _, *actual_stats = bb.fp8.layer_norm(x, return_stats=True)
    _, *expected_stats = bb.layer_norm(x, return_stats=True)
    torch.testing.assert_close(actual_stats, expected_stats, rtol=0, atol=0)


@pytest.mark.large
def test_more_than_2_to_the_31_elements():
    x = randn(524289, 4096)
    actual = bb.fp8.quantize(x, scale=3.0, transpose=True)
    last_row = bb.fp8.quantize(x[-1:], scale=3.0, transpose=True)
    assert has_same_bits(actual.data[-1:], last_row.data)
    assert has_same_bits(actual.data_t[:, -1:], last_row.data_t)


def test_compiled_casts_write_out_and_amax():
    def run_casts(x, out, amax):
        bb.fp8.swiglu(x, out=out, amax=amax)
        a = bb.fp8.quantize(x, granularity="block")
        return bb.gemm(a, a), out.float(), amax * 2

    torch.use_deterministic_algorithms(False)
    compiled = torch.compile(run_casts, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    x = randn(32, 256).requires_grad_()
    actual, expected = (function(x, randn(32, 128).to(E4M3), make_float32(0.0)) for function in (compiled, run_casts))
    assert all(map(torch.equal, actual, expected))
    assert not any(result.requires_grad for result in actual)


@pytest.mark.parametrize("amax_algorithm", ["max", "most_recent"])
@pytest.mark.parametrize("history_length", [1, 4, 1500])
def test_update_scales(layer_backend, amax_algorithm, history_length):
    history = (randn(7, history_length, dtype=torch.float32).abs() + 0.1).T
    history[0, :4] = make_float32([0, torch.inf, torch.nan, 1e-44])
    history[1:, 3] = 0
    old_history = history.clone()
    scale = make_float32([5.0] * 7)
    scale_inv = make_float32([-1.0] * 7)
    refresh = torch.arange(7, device=DEVICE) != 5
    bb.fp8.update_scales(history, scale, scale_inv, E5M2, margin=2, amax=amax_algorithm, refresh=refresh)
    for column, (current_amax, *earlier_amaxes) in enumerate(old_history.T.tolist()):
        amax = make_float32([current_amax, *(earlier_amaxes if amax_algorithm == "max" else [])]).max()
        expected_scale = (make_float32(57344.0) / amax / 4).clamp(max=torch.finfo().max) if 0 < amax < torch.inf else 5
        assert scale[column] == expected_scale
        assert scale_inv[column] == (1 / scale[column] if refresh[column] else -1)
        stored_amax = 0 if column in (1, 2) else current_amax
        assert history[:, column].tolist() == [0, *[*earlier_amaxes, stored_amax][1:]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bb.fp8.quantize(x.double()), "x must be a float16, bfloat16 or float32"),
        (lambda x: bb.fp8.quantize(x, torch.float16), "dtype must be torch.float8_e4m3fn"),
        (lambda x: bb.fp8.quantize(x, granularity="column"), "granularity must be one of"),
        (lambda x: bb.fp8.quantize(x, scale=1.0, granularity="row"), "scale requires granularity='tensor'"),
        (lambda x: bb.fp8.quantize(x, scale=0.0), "scale must be from"),
        (lambda x: bb.fp8.quantize(x, amax=x[0].float()), "amax must have one element"),
        (lambda x: bb.fp8.quantize(x, amax=x[0, 0]), "amax must be a float32"),
        (lambda x: bb.fp8.quantize(x, out=x.to(E5M2)), "out must be a torch.float8_e4m3fn"),
        (lambda x: bb.fp8.quantize(x, out_t=x.to(E4M3)), r"out_t must have shape \(8, 4\)"),
        (lambda x: bb.fp8.quantize(x, out=x[:1].to(E4M3).expand(4, 8)), "must not be an expanded"),
        (lambda x: bb.fp8.quantize(x).T, "transpose=True"),
        (lambda x: bb.fp8.swiglu(x, transposed=True), "transposed"),
        (lambda x: bb.fp8.swiglu_backward(x, x), r"dy must have shape \(4, 4\)"),
        (lambda x: bb.fp8.update_scales(x.float(), *[make_float32([1.0])] * 2, E4M3), r"scale must have shape \(8,\)"),
        (lambda x: bb.fp8.DelayedScaling(amax="mean"), "amax must be 'max' or"),
        (lambda x: bb.fp8.DelayedScaling(history=0), "history must be from 1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(randn(4, 8))


def test_gpu_without_fp8_raises(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "an A100")
    with pytest.raises(RuntimeError, match=r"compute capability 8\.9 or later, and cuda:7 is an A100"):
        validate_fp8_support(torch.device("cuda:7"))
