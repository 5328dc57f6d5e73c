from functools import partial
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.ops import (
    DTYPES,
    ROW_COUNT,
    SHAPES,
    STRIDED_TENSOR_FACTORIES,
    assert_op_close,
    make_op_inputs,
    norm_reference,
)

pytestmark = pytest.mark.usefixtures("layer_backend")


class NormSignature(NamedTuple):
    input_names: list[str]  # besides "x"
    output_names: list[str]  # with `return_stats=True`


NORMS = {
    "layer_norm": NormSignature(["weight", "bias"], ["y", "mean", "rstd"]),
    "rms_norm": NormSignature(["weight"], ["y", "rstd"]),
    "add_layer_norm": NormSignature(["residual", "weight", "bias"], ["y", "h", "mean", "rstd"]),
    "add_rms_norm": NormSignature(["residual", "weight"], ["y", "h", "rstd"]),
}
DROPOUT_OPTIONS = {"dropout_p": 0.25, "seed": 11}


def make_norm_inputs(name, shape, dtype=HALF_DTYPE):
    return make_op_inputs(shape, *NORMS[name].input_names, dtype=dtype)


def get_dropout_options(name):
    """Return options that enable dropout, if the norm `name` supports it."""
    return DROPOUT_OPTIONS if name.startswith("add_") else {}


def assert_norm_close(name, inputs, output_gradients=None, eps=1e-3, **options):
    """The large default `eps` keeps the gradients of the float16 reference finite."""

    def run_norm(**leaves):
        outputs = getattr(bb, name)(**leaves, eps=eps, return_stats=True, **options)
        return dict(zip(NORMS[name].output_names, outputs, strict=True))

    reference = partial(norm_reference, is_layer_norm=name.endswith("layer_norm"), eps=eps, **options)
    return assert_op_close(run_norm, reference, inputs, output_gradients)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "add_rms_norm"])
def test_accuracy_across_column_counts(name, shape):
    assert_norm_close(name, make_norm_inputs(name, shape), {"y": randn(*shape)}, **get_dropout_options(name))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_every_output_is_differentiable_in_every_dtype(name, dtype):
    assert_norm_close(name, make_norm_inputs(name, (3, ROW_COUNT, 200), dtype))


def test_long_unaligned_rows_with_every_option():
    inputs = make_norm_inputs("add_layer_norm", (2, 33001))
    assert_norm_close("add_layer_norm", inputs, zero_centered=True, **DROPOUT_OPTIONS)


@pytest.mark.parametrize("output_name", ["h", "mean", "rstd"])
def test_backward_from_a_single_output(output_name):
    gradient = randn(5, 37) if output_name == "h" else randn().expand(5)
    assert_norm_close("add_layer_norm", make_norm_inputs("add_layer_norm", (5, 37)), {output_name: gradient})


@pytest.mark.parametrize("parameter_names", [[], ["weight"], ["bias"]], ids=str)
def test_parameters_are_optional(parameter_names):
    assert_norm_close("layer_norm", make_op_inputs((5, 37), *parameter_names))


@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
def test_float32_parameters_and_residual(name):
    inputs = make_norm_inputs(name, (ROW_COUNT, 200), torch.float32) | {"x": randn(ROW_COUNT, 200)}
    assert_norm_close(name, inputs, zero_centered=True)


@settings(max_examples=6)
@given(st.sampled_from(list(NORMS)), st.lists(st.integers(1, 5), max_size=3), st.integers(2, 300), st.booleans())
def test_accuracy_on_random_shapes(name, leading_shape, column_count, zero_centered):
    inputs = make_norm_inputs(name, (*leading_shape, column_count))
    assert_norm_close(name, inputs, zero_centered=zero_centered, **get_dropout_options(name))


def test_parameter_gradients_with_many_row_partitions():
    assert_norm_close("layer_norm", make_norm_inputs("layer_norm", (70001 if DEVICE == "cuda" else 300, 200)))


@pytest.mark.parametrize(
    "shape",
    [
        (131, 37),
        mark_slow((33, 3000)),
        *(pytest.param(shape, marks=pytest.mark.gpu) for shape in ((32, 1), (256, 5120), (131, 16384), (33, 33001))),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["rms_norm", "add_layer_norm"])
def test_few_rows_backward(name, shape):
    inputs = make_norm_inputs(name, shape)
    output_gradients = {"y": randn(*shape)} if name == "rms_norm" else None
    assert_norm_close(name, inputs, output_gradients, **get_dropout_options(name))


def test_few_rows_backward_with_rows_longer_than_a_tile(monkeypatch):
    pytest.importorskip("triton")
    from backburn.ops.norm import backward_kernels

    monkeypatch.setattr(backward_kernels, "_HEURISTIC", backward_kernels._HEURISTIC._replace(max_covered_columns=0))
    assert_norm_close("layer_norm", make_norm_inputs("layer_norm", (35, 72)))


@pytest.mark.parametrize("shape", [(3, 0, 2520), (0, 8)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_zero_rows_give_zero_weight_gradient(name, shape):
    results = assert_norm_close(name, make_norm_inputs(name, shape), **get_dropout_options(name))
    assert not results["dweight"].any()


def test_zero_columns():
    x = randn(3, 0).requires_grad_()
    weight = randn(0).requires_grad_()
    bb.layer_norm(x, weight).sum().backward()
    assert x.grad.shape == (3, 0)
    assert weight.grad.shape == (0,)


@pytest.mark.parametrize("layout", STRIDED_TENSOR_FACTORIES)
def test_strided_inputs_and_gradients(layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    shape = (3, 5, 40)
    inputs = {
        "x": make_strided(*shape),
        "residual": make_strided(*shape),
        "weight": make_strided(40),
        "bias": randn(80)[::2],
    }
    output_gradients = {"y": make_strided(*shape), "h": make_strided(*shape)}
    assert_norm_close("add_layer_norm", inputs, output_gradients, **DROPOUT_OPTIONS)


@pytest.mark.parametrize("shape", [(64, 200), (64 if DEVICE == "cuda" else 4, 40000)], ids=str)
def test_variance_is_accurate_with_a_large_mean(shape):
    assert_norm_close("layer_norm", {"x": randn(*shape, dtype=torch.float32) + 1e4})


def test_all_zero_rows_give_the_bias():
    inputs = make_norm_inputs("layer_norm", (5, 37), torch.float32)
    inputs["x"].zero_()
    assert torch.equal(assert_norm_close("layer_norm", inputs, eps=1e-5)["y"], inputs["bias"].expand(5, 37))


@pytest.mark.parametrize("p", [0.5, 1.0])
@pytest.mark.parametrize("column_count", [37, 1000])
def test_fused_dropout_matches_dropout(column_count, p):
    x = randn(ROW_COUNT, column_count)
    x[~bb.dropout_mask(4, x.shape, p, DEVICE)] = torch.nan
    _, h = bb.add_rms_norm(x, torch.zeros_like(x), randn(column_count), dropout_p=p, seed=4)
    assert torch.equal(h, bb.dropout(x, p, seed=4))


def test_input_and_residual_gradients_accumulate_separately():
    """The backward returns one tensor for both gradients, so `x.grad` and `residual.grad` must not alias."""
    x, residual = (randn(5, 37).requires_grad_() for _ in range(2))
    y, _ = bb.add_rms_norm(x, residual)
    dy = randn(5, 37)
    y.backward(dy, retain_graph=True)
    first_gradient = x.grad.clone()
    y.backward(dy)
    assert torch.equal(x.grad, 2 * first_gradient)
    assert torch.equal(residual.grad, 2 * first_gradient)


def test_huge_mean_does_not_overflow_in_tile_padding():
    x = torch.full((1, 3), 2.0**122, device=DEVICE, requires_grad=True)
    (dx,) = torch.autograd.grad(bb.layer_norm(x, eps=1 / 256**2), x, torch.tensor([[0.0, 1, 2]], device=DEVICE))
    torch.testing.assert_close(dx.cpu(), torch.tensor([[-256.0, 0, 256]]))
