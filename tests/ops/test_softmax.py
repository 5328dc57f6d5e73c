from functools import partial

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.ops import (
    DTYPES,
    ROW_COUNT,
    SHAPES,
    STRIDED_TENSOR_FACTORIES,
    assert_op_close,
    bind_options,
    compute_op_results,
    softmax_reference,
)

pytestmark = pytest.mark.usefixtures("layer_backend")


def assert_softmax_close(x, output_gradients=None, **options):
    operator = bind_options(bb.softmax, **options)
    return assert_op_close(operator, partial(softmax_reference, **options), {"x": x}, output_gradients)


@pytest.mark.parametrize("shape", SHAPES)
def test_accuracy_across_column_counts(shape):
    assert_softmax_close(randn(*shape) * 4, scale=0.7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.0, -1.5, 1000.0])
def test_accuracy_across_scales_and_dtypes(scale, dtype):
    assert_softmax_close(randn(ROW_COUNT, 5, 37, dtype=dtype), scale=scale, causal=True)


@pytest.mark.parametrize("mask_shape", [(), (40,), (5, 1), (2, 1, 1, 40), (3, 5, 40), (2, 3, 5, 40)], ids=str)
def test_mask_is_broadcast(mask_shape):
    assert_softmax_close(randn(2, 3, 5, 40), mask=randn(*mask_shape) > -0.5)


@pytest.mark.parametrize("column_count", [40, 40000])
def test_fully_masked_rows_and_masked_prefixes(column_count):
    x = randn(3, column_count)
    mask = randn(3, column_count) > 0
    mask[0] = False
    mask[1, : column_count // 2] = False  # in a long row, the online softmax starts with a fully masked tile
    x[2] = -torch.inf
    for result in assert_softmax_close(x, mask=mask).values():
        assert not result[[0, 2]].any()


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(40, 40), (5, 37), (50, 40), (3, 40000)])
def test_causal_mask_is_bottom_right_aligned_and_ignores_masked_values(seqlen_q, seqlen_k):
    x = randn(seqlen_q, seqlen_k)
    dy = randn(seqlen_q, seqlen_k)
    expected = assert_softmax_close(x, {"y": dy}, causal=True)
    is_masked = torch.ones_like(x, dtype=torch.bool).triu(seqlen_k - seqlen_q + 1)
    x[is_masked] = torch.nan
    dy[is_masked] = torch.nan
    assert_same_bits(expected, compute_op_results(bind_options(bb.softmax, causal=True), {"x": x}, {"y": dy}))


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_accuracy_with_large_scores(offset):
    assert_softmax_close(randn(5, 37, dtype=torch.float32) + offset, causal=True)


@settings(max_examples=6)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 300), st.floats(-2, 2), st.booleans())
def test_accuracy_on_random_shapes_scales_and_masks(leading_shape, column_count, scale, causal):
    x = randn(*leading_shape, column_count)
    mask = randn(leading_shape[-1], column_count) > -1
    assert_softmax_close(x, scale=scale, mask=mask, causal=causal)


def test_one_dimensional_input_with_mask():
    assert_softmax_close(randn(40), mask=randn(40) > 0)


@pytest.mark.parametrize("shape", [(3, 0, 8), (3, 0)], ids=str)
def test_empty_input(shape):
    assert_softmax_close(randn(*shape), causal=True)


@pytest.mark.parametrize("layout", STRIDED_TENSOR_FACTORIES)
def test_strided_inputs_masks_and_gradients(layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    shape = (2, 3, 5, 40)
    x = make_strided(*shape)
    dy = make_strided(*shape)
    mask = (torch.rand(40, 5, device=DEVICE) > 0.3).T.expand(shape)
    assert_softmax_close(x, {"y": dy}, mask=mask)


@pytest.mark.parametrize("dim", [-1, numpy.int64(-1), numpy.int8(0)])
def test_positional_integer_is_rejected_as_scale(dim):
    x = torch.tensor([1.0, 2.0, 3.0], device=DEVICE)
    with pytest.raises(TypeError, match="over the last dimension"):
        bb.softmax(x, dim)
    torch.testing.assert_close(bb.softmax(x, scale=-1), (-x).softmax(0))


def test_nan_propagates_only_within_its_row():
    x = torch.zeros(3, 3, device=DEVICE)
    x[0, 0] = torch.nan
    assert bb.softmax(x, causal=True).isnan().tolist() == [[True] * 3, [False] * 3, [False] * 3]
