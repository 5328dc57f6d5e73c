from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.ops import (
    DTYPES,
    STRIDED_TENSOR_FACTORIES,
    assert_op_close,
    bind_options,
    compute_op_results,
    dropout_reference,
)

pytestmark = pytest.mark.usefixtures("layer_backend")


def assert_dropout_close(x, p=0.3, seed=5, output_gradients=None):
    operator = bind_options(bb.dropout, p=p, seed=seed)
    return assert_op_close(operator, partial(dropout_reference, p=p, seed=seed), {"x": x}, output_gradients)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (3, 0, 5), (2048,), (2, 3, 5, 167)], ids=str)
def test_both_passes_match_dropout_mask(shape, dtype):
    assert_dropout_close(randn(*shape, dtype=dtype))


@settings(max_examples=8)
@given(st.lists(st.integers(1, 12), max_size=3), st.floats(0, 0.99), st.integers(-(2**63), 2**64 - 1))
def test_random_shapes_probabilities_and_seeds(shape, p, seed):
    assert_dropout_close(randn(*shape), p, seed)


@pytest.mark.parametrize("layout", STRIDED_TENSOR_FACTORIES)
def test_mask_is_independent_of_strides(layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    assert_dropout_close(make_strided(3, 5, 24), output_gradients={"y": make_strided(3, 5, 24)})


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_dropped_fraction_is_within_five_standard_deviations(p):
    element_count = 2**24 if DEVICE == "cuda" else 2**14
    dropped_count = (bb.dropout(torch.ones(element_count, device=DEVICE), p) == 0).sum()
    assert abs(dropped_count - element_count * p) < 5 * (element_count * p * (1 - p)) ** 0.5


def test_inactive_dropout_returns_the_input_and_keeps_the_rng_state():
    x = randn(9)
    get_rng_state = torch.cuda.get_rng_state if DEVICE == "cuda" else torch.get_rng_state
    initial_state = get_rng_state()
    assert bb.dropout(x, 0.0) is x
    assert bb.dropout(x, 0.5, training=False) is x
    assert torch.equal(get_rng_state(), initial_state)


def test_probability_one_drops_every_element():
    assert not any(result.any() for result in assert_dropout_close(randn(300), p=1.0).values())


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_dropped_non_finite_elements_become_zero(value):
    x = randn(100).fill_(value)
    for result in compute_op_results(bind_options(bb.dropout, seed=1), {"x": x}, {"y": x}).values():
        assert torch.equal(result != 0, bb.dropout_mask(1, x.shape, 0.5, DEVICE))


def test_only_the_seed_is_saved():
    saved_tensors = []

    def record_saved_tensor(x):
        saved_tensors.append(x)
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x):
        bb.dropout(randn(100).requires_grad_())
    assert [(x.dtype, x.numel()) for x in saved_tensors] == [(torch.int64, 1)]


def test_masks_differ_between_calls_and_repeat_after_manual_seed():
    x = randn(100)

    def run_two_calls():
        torch.manual_seed(3)
        return torch.stack([bb.dropout(x), bb.dropout(x)])

    outputs = run_two_calls()
    assert torch.equal(run_two_calls(), outputs)
    assert not torch.equal(*outputs)


def test_tensor_seed_matches_int_seed():
    x = randn(100)
    assert torch.equal(bb.dropout(x, seed=torch.tensor([7])), bb.dropout(x, seed=7))


def test_native_dropout_matches_dropout_and_autograd():
    x = randn(3, 701).requires_grad_()
    dy = randn(701, 3).T
    torch.manual_seed(1)
    y, mask = bb.native_dropout(x, 0.75)
    torch.manual_seed(1)
    assert torch.equal(y, bb.dropout(x, 0.75))
    assert mask.dtype == torch.bool
    assert torch.equal(y, x * mask * 4)
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], dy * mask * 4)
    assert torch.equal(bb.native_dropout_backward(dy.T, mask.T, 4.0), (dy * mask * 4).T)


@pytest.mark.parametrize(("p", "train"), [(0.0, True), (1.0, True), (1.0, None), (0.5, False)])
def test_native_dropout_matches_aten_in_deterministic_cases(p, train):
    x = randn(20)
    assert all(map(torch.equal, bb.native_dropout(x, p, train), torch.native_dropout(x, p, train)))
