"""The gated MLP in FP8: its recipes, and the predicted scales of its fused path."""

import functools

import pytest
import torch
import torch.nn.functional as F

import backburn as bb
from backburn.fp8.linear import allocate_operand
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT
from backburn.mlp.args import BACKWARD_WORKSPACE_SIZE, BackwardCasts
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.blocks import BlockOptions, assert_block_close, compute_block_results, make_block_inputs
from tests.utils.references.fp8 import E4M3, E5M2
from tests.utils.references.ops import ACTIVATION_CDFS

# The fused path samples every second token of these, and the intermediate size is no multiple of a tile.
OPTIONS = BlockOptions((144, 144), token_shape=(301,), granularity="tensor", norm=None, activation="silu")
UNSAMPLED_TOKEN = 77


def run_gated_mlp(inputs, fp8=True, activation="silu"):
    weights = inputs["weight0"], inputs["weight1"], inputs["weight_down"]
    return {"y0": bb.gated_mlp(inputs["x"], *weights, activation=activation, fp8=fp8)}


@pytest.mark.parametrize("recipe", [bb.fp8.CurrentScaling(), bb.fp8.RowScaling(), bb.fp8.BlockScaling()], ids=repr)
def test_recipe_matches_reference(recipe):
    options = OPTIONS._replace(granularity=recipe.granularity)
    assert_block_close(options, function=functools.partial(run_gated_mlp, fp8=recipe))


def test_true_selects_current_scaling():
    inputs = make_block_inputs(OPTIONS)
    expected = compute_block_results(functools.partial(run_gated_mlp, fp8=bb.fp8.CurrentScaling()), inputs)
    assert_same_bits(compute_block_results(run_gated_mlp, inputs), expected)


@pytest.mark.parametrize("token_index", [0, UNSAMPLED_TOKEN])
def test_outlier_token_does_not_saturate(token_index):
    inputs = make_block_inputs(OPTIONS)
    inputs["x"][token_index] *= 12
    assert_block_close(OPTIONS, inputs, run_gated_mlp)


def test_sample_of_zeros_gives_accurate_results():
    inputs = make_block_inputs(OPTIONS)
    inputs["x"][::2] = 0
    assert_block_close(OPTIONS, inputs, run_gated_mlp)


@pytest.mark.parametrize("loss_scale", [2.0**-40, 2.0**40])
def test_gradients_are_proportional_to_the_loss_scale(loss_scale):
    leaves = {name: x.requires_grad_() for name, x in make_block_inputs(OPTIONS, torch.bfloat16).items()}
    y = run_gated_mlp(leaves)["y0"]
    dy = torch.randn_like(y)
    expected = torch.autograd.grad(y, [*leaves.values()], dy, retain_graph=True)
    actual = torch.autograd.grad(y, [*leaves.values()], dy * loss_scale)
    assert all(torch.equal(scaled / loss_scale, unscaled) for scaled, unscaled in zip(actual, expected, strict=True))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["x", "weight0"])
def test_non_finite_input_reaches_the_results(name, value):
    inputs = make_block_inputs(OPTIONS)
    inputs[name][UNSAMPLED_TOKEN, 5] = value
    results = compute_block_results(run_gated_mlp, inputs)
    assert results["y0"][UNSAMPLED_TOKEN].isnan().all()
    assert all(result.isnan().any() for result in results.values())


def compute_hidden_reference(preactivation):
    gate, up = preactivation.chunk(2, 1)
    return gate * ACTIVATION_CDFS["silu"](gate) * up


def assert_operand_close(actual, expected, dtype, amax):
    """Require the scale of `amax`, elements within half an ulp of `expected`, and zeros as padding."""
    finfo = torch.finfo(dtype)
    torch.testing.assert_close(actual.scale_inv, amax.squeeze() / finfo.max, rtol=1e-5, atol=0)
    padded = expected.new_zeros(actual.data.shape)
    padded[: expected.shape[0], : expected.shape[1]] = expected
    half_ulp = finfo.eps / 2 * padded.abs().maximum(finfo.smallest_normal * actual.scale_inv)
    assert actual.data.dtype == dtype
    assert ((actual.dequantize() - padded).abs() <= 1.001 * half_ulp).all()


@pytest.mark.parametrize("outlier_factor", [1, 1000], ids=["predicted", "retried"])
def test_backward_epilogue_matches_reference(hopper_backend, outlier_factor):
    from backburn.mlp.fp8_backward import cast_preactivation_gradient

    row_count = 301
    size = 336
    preactivation = randn(row_count, 2 * size)
    # Each sum has one term, which bfloat16 holds exactly, so only the final cast rounds.
    dy_values = F.pad(randn(row_count, 1), (0, 15, 0, 3))
    dy_values[UNSAMPLED_TOKEN, 0] = outlier_factor * 5
    dy = bb.fp8.quantize(dy_values, E5M2)
    weight_t = bb.fp8.quantize(randn(size, 16))
    exact_preactivation = preactivation.double().requires_grad_()
    hidden = compute_hidden_reference(exact_preactivation)
    d_hidden = dy.dequantize().double()[:row_count] @ weight_t.dequantize().double().T
    (gradient,) = torch.autograd.grad(hidden, exact_preactivation, d_hidden)
    hidden_amax = hidden.detach().abs().max().float()[None]
    casts = BackwardCasts(
        allocate_operand(preactivation, row_count, 2 * size, "tensor", GRAD_OUTPUT),
        allocate_operand(preactivation, 2 * size, row_count, "tensor", GRAD_OUTPUT),
        allocate_operand(preactivation, size, row_count, "tensor", INPUT),
    )
    workspace = torch.zeros(BACKWARD_WORKSPACE_SIZE, device=DEVICE)
    cast_preactivation_gradient(casts, dy, weight_t, preactivation, hidden_amax, workspace, "silu")
    expected_amax = (gradient if outlier_factor > 1 else 256 * gradient[:256:2]).abs().max().float()
    assert_operand_close(casts.gradient, gradient, E5M2, expected_amax)
    assert_operand_close(casts.gradient_t, gradient.T, E5M2, expected_amax)
    assert_operand_close(casts.hidden_t, hidden.detach().T, E4M3, hidden_amax)


@pytest.mark.parametrize(("sample_fraction", "is_recast"), [(0.25, False), (0.24, True), (0.0, True)])
def test_gaussian_hidden_is_recast_only_if_the_prediction_is_too_low(kernel_backend, sample_fraction, is_recast):
    from backburn.mlp.fp8_recast import recast_hidden

    preactivation = randn(16, 2 * 48)
    expected = compute_hidden_reference(preactivation.double())
    amax = expected.abs().max().float()[None]
    hidden = bb.fp8.Quantized(torch.zeros(16, 48, device=DEVICE).to(E4M3), torch.zeros((), device=DEVICE))
    recast_hidden(hidden, preactivation, amax, amax * sample_fraction, "silu")
    assert_operand_close(hidden, expected * is_recast, E4M3, amax)


def test_hidden_with_a_sampled_massive_outlier_is_recast(kernel_backend):
    from backburn.mlp.fp8_recast import recast_hidden

    preactivation = randn(32, 2 * 48)
    preactivation[0, [0, 48]] = 100
    expected = compute_hidden_reference(preactivation.double())
    amax = expected.abs().max().float()[None]
    hidden = bb.fp8.Quantized(torch.zeros(32, 48, device=DEVICE).to(E4M3), torch.zeros((), device=DEVICE))
    recast_hidden(hidden, preactivation, amax, amax, "silu")
    assert_operand_close(hidden, expected, E4M3, amax)
