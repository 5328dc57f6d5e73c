from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.ops import (
    DTYPES,
    ROW_COUNT,
    SHAPES,
    STRIDED_TENSOR_FACTORIES,
    activation_reference,
    assert_op_close,
    bind_options,
    make_op_inputs,
)

pytestmark = pytest.mark.usefixtures("layer_backend")
GELU_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def assert_gelu_close(inputs, function="gelu", output_gradients=None):
    operator = bind_options(bb.gelu, approximate=GELU_APPROXIMATIONS[function])
    return assert_op_close(operator, partial(activation_reference, function=function), inputs, output_gradients)


def assert_gated_close(inputs, function="silu", output_gradients=None):
    if function == "silu":
        operator = bind_options(bb.swiglu)
    else:
        operator = bind_options(bb.geglu, approximate=GELU_APPROXIMATIONS[function])
    reference = partial(activation_reference, function=function, is_gate_up_packed="up" not in inputs)
    return assert_op_close(operator, reference, inputs, output_gradients)


@pytest.mark.parametrize("shape", SHAPES)
def test_accuracy_across_column_counts(shape):
    row_count, column_count = shape
    assert_gelu_close(make_op_inputs(shape, "bias"))
    assert_gated_close({"x": randn(row_count, 2 * column_count)})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
def test_accuracy_across_functions_and_dtypes(function, dtype):
    inputs = {"x": 3 * randn(ROW_COUNT, 200, dtype=dtype), "up": randn(ROW_COUNT, 200, dtype=dtype)}
    assert_gated_close(inputs, function)


@pytest.mark.parametrize("function", GELU_APPROXIMATIONS)
def test_float32_bias(function):
    assert_gelu_close({"x": randn(3, ROW_COUNT, 200), "bias": randn(200, dtype=torch.float32)}, function)


@settings(max_examples=5)
@given(
    st.sampled_from(list(GELU_APPROXIMATIONS)),
    st.lists(st.integers(1, 5), max_size=3),
    st.integers(1, 300),
    st.booleans(),
)
def test_accuracy_on_random_shapes(function, leading_shape, column_count, is_gated):
    if is_gated:
        assert_gated_close({"x": randn(*leading_shape, 2 * column_count)}, function)
    else:
        assert_gelu_close(make_op_inputs((*leading_shape, column_count), "bias"), function)


def test_scalar_input():
    assert_gelu_close({"x": randn()})


@pytest.mark.parametrize("shape", [(3, 0, 8), (3, 0)], ids=str)
def test_empty_input_gives_zero_bias_gradient(shape):
    assert not assert_gelu_close(make_op_inputs(shape, "bias"))["dbias"].any()
    assert_gated_close(make_op_inputs(shape))


@pytest.mark.parametrize("layout", STRIDED_TENSOR_FACTORIES)
def test_strided_inputs_and_gradients(layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    shape = (3, 5, 40)
    assert_gelu_close(
        {"x": make_strided(*shape), "bias": make_strided(40)}, output_gradients={"y": make_strided(*shape)}
    )
    assert_gated_close({"x": make_strided(*shape), "up": randn(*shape)}, output_gradients={"y": make_strided(*shape)})


@pytest.mark.parametrize("operator", [bb.geglu, partial(bb.geglu, approximate="tanh"), bb.swiglu])
def test_large_gates_match_relu(operator):
    x = torch.tensor([-6e4, -200, 200, 6e4], dtype=HALF_DTYPE, device=DEVICE).repeat(ROW_COUNT, 50).requires_grad_()
    y = operator(x, torch.ones_like(x))
    y.backward(torch.ones_like(y))
    assert torch.equal(y, x.relu())
    assert torch.equal(x.grad, (x > 0).to(HALF_DTYPE))


@pytest.mark.manual_replay  # a replay of the first call would ignore the patched limit
def test_flattened_input_is_split_at_the_column_limit(layer_backend, monkeypatch):
    x, up = (torch.randn(100, device=DEVICE, requires_grad=True) for _ in range(2))

    def run_both_passes():
        y = bb.swiglu(x, up)
        return y, *torch.autograd.grad(y, (x, up), up)

    expected = run_both_passes()
    if layer_backend == "portable":
        monkeypatch.setattr("backburn.ops.activation.kernels.MAX_COLUMN_COUNT", 32)
        monkeypatch.setattr("backburn.primitives.row_tile.MAX_COLUMN_COUNT", 32)  # so that an unsplit row raises
    torch.testing.assert_close(run_both_passes(), expected)
