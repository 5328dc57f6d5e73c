"""`bb.moe` against its formula, on every backend."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.experts import (
    GPT_OSS_GATE,
    assert_operator_close,
    assert_results_close,
    compute_results,
    make_moe_inputs,
    make_output_gradient,
)


def test_both_passes(backend, fp8):
    assert_operator_close(make_moe_inputs(), fp8=fp8)


@pytest.mark.parametrize("activation", ["gelu_tanh", mark_slow("gelu")])
def test_other_activations(backend, activation):
    assert_operator_close(make_moe_inputs(expert_count=2), activation=activation)


def test_gpt_oss_layout_and_gate(backend, fp8):
    inputs = make_moe_inputs(expert_count=2, has_bias=True, is_transposed=True)
    # FP8's rounding moves different elements across the clamp in each implementation, so that case has no clamp.
    results = assert_operator_close(inputs, fp8=fp8, **GPT_OSS_GATE | ({"limit": 100.0} if fp8 else {}))
    assert results["dgate_up_weight"].mT.is_contiguous()
    assert results["ddown_weight"].mT.is_contiguous()


@settings(max_examples=12 if DEVICE == "cuda" else 2)
@given(
    token_count=st.integers(20, 400 if DEVICE == "cuda" else 70),
    sizes=st.sampled_from([(272, 304), (45, 27)]),
    expert_count=st.integers(1, 9 if DEVICE == "cuda" else 2),
    has_bias=st.booleans(),
    is_transposed=st.booleans(),
)
def test_random_sizes(kernel_backend, token_count, sizes, expert_count, has_bias, is_transposed):
    inputs = make_moe_inputs(token_count, *sizes, expert_count, has_bias=has_bias, is_transposed=is_transposed)
    assert_operator_close(inputs)


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [bb.fp8.RowScaling(), bb.fp8.BlockScaling()], indirect=True, ids=["row", "block"])
def test_finer_recipes(layer_backend, fp8):
    assert_operator_close(make_moe_inputs(90, 144, 80, expert_count=1, is_transposed=True), fp8=fp8)


def test_every_token_selects_one_expert_twice(backend):
    inputs = make_moe_inputs(70)
    inputs["expert_indices"].fill_(1)
    results = assert_operator_close(inputs)
    assert not results["dgate_up_weight"][::2].any()
    assert not results["ddown_weight"][::2].any()


def test_non_finite_weights_of_an_empty_expert_reach_no_result(backend, fp8):
    inputs = make_moe_inputs(expert_count=2)
    inputs["expert_indices"].fill_(0)
    inputs["gate_up_weight"][1] = torch.inf
    inputs["down_weight"][1] = torch.nan
    results = assert_operator_close(inputs, fp8=fp8)
    assert not results["dgate_up_weight"][1].any()
    assert not results["ddown_weight"][1].any()


@pytest.mark.parametrize("fp8", [True], indirect=True)
@pytest.mark.parametrize("name", ["dy", mark_slow("x"), mark_slow("gate_up_weight"), mark_slow("down_weight")])
def test_fp8_does_not_saturate_an_infinity(backend, fp8, name):
    """Row 1 of a weight is not among the rows from which its amax is predicted."""
    inputs = make_moe_inputs(expert_count=1)
    dy = make_output_gradient(inputs)
    (inputs | {"dy": dy})[name][..., 1, 1] = torch.inf
    results = compute_results(functools.partial(bb.moe, fp8=fp8), inputs, dy)
    for result_name in "dx", "dgate_up_weight", "dexpert_weights", "ddown_weight" if name == "dy" else "y":
        assert not results[result_name].isfinite().all(), result_name


def test_indices_past_the_last_expert_contribute_nothing(backend, fp8):
    inputs = make_moe_inputs(expert_count=2, has_bias=True)
    inputs["expert_indices"][::3, 0] = 2
    inputs["expert_indices"][0] = 2**40
    dy = make_output_gradient(inputs)
    inputs["expert_weights"][0] = torch.nan
    inputs["x"][0] = torch.nan
    dy[0] = torch.nan
    results = assert_operator_close(inputs, dy, fp8=fp8)
    assert not results["y"][0].any()
    assert not results["dexpert_weights"][::3, 0].any()


def test_no_index_selects_an_expert(backend):
    inputs = make_moe_inputs(5, expert_count=1)
    inputs["expert_indices"].fill_(1)
    results = compute_results(bb.moe, inputs, make_output_gradient(inputs))
    assert not any(result.any() for result in results.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("token_count", "expert_count"), [(700, 1024), (3000, 5)])
def test_large_routing_is_reproducible(kernel_backend, fp8, token_count, expert_count):
    inputs = make_moe_inputs(token_count, 272, 304, expert_count)
    inputs["expert_indices"][::2, 0] = 3
    dy = make_output_gradient(inputs)
    expected = assert_operator_close(inputs, dy, fp8=fp8)
    assert_same_bits(compute_results(functools.partial(bb.moe, fp8=fp8), inputs, dy), expected)


@pytest.mark.gpu
def test_wide_experts(kernel_backend, fp8):
    """The Hopper GEMM then reads copied rows in 16 bits, and promotes the sum of the input's gradient in FP8."""
    assert_operator_close(make_moe_inputs(300, 272, 1552), fp8=fp8)


def test_strided_inputs_and_float32_routing_weights(backend):
    inputs = make_moe_inputs(expert_count=2)
    inputs["x"] = randn(48, 38).T[1:]
    inputs["down_weight"] = inputs["down_weight"].repeat_interleave(2, 2)[..., ::2]
    inputs["expert_indices"] = inputs["expert_indices"].to(torch.uint8).T.contiguous().T
    inputs["expert_weights"] = inputs["expert_weights"].float().T.contiguous().T
    assert_operator_close(inputs, randn(1, 48).expand(37, 48))


def test_float32(layer_backend):
    assert_operator_close(make_moe_inputs(expert_count=2, dtype=torch.float32))


@pytest.mark.parametrize(
    "frozen_names",
    [["gate_up_weight", "down_weight"], ["x", "expert_weights"], mark_slow(["x", "gate_up_weight", "down_weight"])],
    ids=str,
)
def test_frozen_inputs(backend, fp8, frozen_names):
    assert_operator_close(make_moe_inputs(expert_count=1), frozen_names=frozen_names, fp8=fp8)


def test_inference_matches_training(backend):
    inputs = make_moe_inputs(expert_count=1)
    assert torch.equal(bb.moe(**inputs), bb.moe(**inputs | {"x": inputs["x"].clone().requires_grad_()}))


@pytest.mark.parametrize("name", ["token_count", "hidden_size", "intermediate_size", "top_k"])
def test_empty_tensors(backend, name):
    assert_operator_close(make_moe_inputs(**{name: 0}, has_bias=True))


@pytest.mark.gpu
def test_float16_overflow_reaches_the_result_in_fp8():
    """The pre-activation is 640, so its gated product overflows, but the exact result would not."""
    x, gate_up_weight, down_weight = (
        torch.full(shape, value, dtype=torch.float16, device=DEVICE)
        for shape, value in (((16, 64), 10.0), ((1, 128, 64), 1.0), ((1, 64, 64), 1e-4))
    )
    indices = torch.zeros(16, 1, dtype=torch.long, device=DEVICE)
    assert not bb.moe(x, gate_up_weight, down_weight, indices, x.new_ones(16, 1), fp8=True).isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [True], indirect=True)
def test_a_gradient_above_its_predicted_bound_does_not_saturate(fp8):
    """Expert 1 has a hidden state of 0, which predicts a gradient of 0."""
    inputs = make_moe_inputs(300, 272, 304, dtype=torch.bfloat16)
    inputs["gate_up_weight"][1, 304:] = 0
    assert_operator_close(inputs, make_output_gradient(inputs) * 2**24, fp8=fp8)


@pytest.mark.gpu
def test_a_gradient_far_below_its_predicted_bound_does_not_underflow(backend):
    """Token 0 raises the bounds of its experts, but has a pre-activation of 0 and thus no gradient."""
    if backend != "hopper":
        pytest.skip("only the Hopper backend predicts this scale")
    inputs = make_moe_inputs(300, 272, 304, dtype=torch.bfloat16)
    inputs["x"][0] = 0
    dy = make_output_gradient(inputs)
    outlier_dy = torch.cat([dy[:1] * 2**40, dy[1:]])
    actual = compute_results(functools.partial(bb.moe, fp8=True), inputs, outlier_dy)
    del actual["ddown_weight"]  # its operand has the outlier, and one scale for each expert
    assert_results_close(actual, inputs, dy, ["down_weight"], fp8=True)


@pytest.mark.parametrize("fp8", [True], indirect=True)
def test_outliers_of_one_expert_do_not_change_the_others(backend, fp8):
    inputs = make_moe_inputs(expert_count=2, top_k=1)
    inputs["expert_indices"][:, 0] = torch.arange(37) >= 10
    dy = make_output_gradient(inputs)
    function = functools.partial(bb.moe, fp8=fp8)
    expected = compute_results(function, inputs, dy)
    for tensor in inputs["x"], inputs["gate_up_weight"][0], inputs["down_weight"][0], dy:
        tensor[1, 1] = 6
    actual = compute_results(function, inputs, dy)
    for name, first_index in ("y", 10), ("dx", 10), ("dgate_up_weight", 1), ("ddown_weight", 1):
        assert not torch.equal(actual[name], expected[name]), name
        assert torch.equal(actual[name][first_index:], expected[name][first_index:]), name


def test_only_the_arguments_and_the_preactivation_are_saved():
    inputs = make_moe_inputs()
    inputs["x"].requires_grad_()
    argument_addresses = {x.data_ptr() for x in inputs.values()}
    y = bb.moe(**inputs)
    saved_tensors = y.grad_fn.saved_tensors
    shapes = [x.shape for x in saved_tensors if x.is_floating_point() and x.data_ptr() not in argument_addresses]
    assert shapes == [(2 * 37, 2 * 32)]


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"expert_indices": -torch.ones(3, 2).long()}, ValueError, "expert_indices must not be negative, got -1"),
        ({"expert_indices": torch.ones(3, 2)}, TypeError, "expert_indices must be an integer tensor"),
        ({"expert_indices": torch.ones(3).long()}, ValueError, r"expert_indices must be \[tokens, top_k\]"),
        ({"expert_indices": torch.ones(4, 2).long()}, ValueError, r"expert_indices must have shape \(3, 2\)"),
        ({"expert_weights": torch.ones(3, 1)}, ValueError, r"expert_weights must have shape \(3, 2\)"),
        ({"gate_up_weight": torch.ones(2, 5, 4)}, ValueError, "gate_up_weight must have an even number of rows"),
        ({"gate_up_weight": torch.ones(2, 6, 5)}, ValueError, r"gate_up_weight must have shape \(2, 6, 4\)"),
        ({"down_weight": torch.ones(2, 3, 4)}, ValueError, r"down_weight must have shape \(2, 4, 3\)"),
        ({"down_bias": torch.ones(2, 3)}, ValueError, r"down_bias must have shape \(2, 4\)"),
        ({"gate_up_bias": torch.ones(2, 6).half()}, TypeError, "gate_up_bias must have the dtype of x"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu', 'gelu' or 'gelu_tanh'"),
        ({"interleaved": 1}, TypeError, "interleaved must be True or False"),
        ({"limit": -1}, ValueError, "limit must be from 0"),
        ({"alpha": 0}, ValueError, "alpha must be from"),
        ({"up_offset": None}, TypeError, "up_offset must be a number"),
        ({"fp8": bb.fp8.DelayedScaling()}, ValueError, "fp8 must not be DelayedScaling"),
    ],
)
def test_invalid_argument_is_named(overrides, error_type, message):
    arguments = {name: x.cpu() for name, x in make_moe_inputs(3, 4, 3, 2, dtype=torch.float32).items()}
    with pytest.raises(error_type, match=message):
        bb.moe(**arguments | overrides)
