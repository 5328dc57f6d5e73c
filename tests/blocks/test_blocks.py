"""The results, saved tensors and errors of `apply_projections` and `apply_mlp`."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.blocks.interface import LinearParams, NormParams, RotaryParams, apply_mlp, apply_projections
from tests.blocks.cases import ATTENTION, MLP, each_block, each_precision
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.blocks import (
    EPS,
    BlockOptions,
    assert_block_close,
    compute_block_results,
    make_block_inputs,
    run_block,
)

VARIANTS = {
    "linear": BlockOptions(widths=(40,), norm=None, biased_layers=(0,)),
    "two layers": BlockOptions(widths=(40, 24), norm=None, token_shape=(37,)),
    "biases": BlockOptions(norm="layer", biased_layers=(0, 2), head_dim=16),
    "partial rotary": BlockOptions(head_dim=16, rotary_dim=8, interleaved=True, zero_centered=True),
    "odd sizes": BlockOptions(widths=(42, 14, 9), input_size=35, head_dim=14, has_qk_norm=True, has_residual=True),
    "packed mlp": MLP._replace(widths=(128,), has_residual=False),
    "odd packed mlp": MLP._replace(widths=(74,), input_size=35, activation="gelu_tanh", adds_skip=False),
    "biased mlp": MLP._replace(biased_layers=(0, 1, "_down"), norm="layer"),
    "ungated mlp": MLP._replace(widths=(72,), is_gated=False, activation="gelu", biased_layers=(0,)),
    "mlp without norm": MLP._replace(norm=None, has_residual=False),
}


@each_precision
@each_block
def test_block_matches_reference(backend, options, granularity):
    assert_block_close(options._replace(granularity=granularity))


@each_precision
@pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)
def test_variant_matches_reference(options, granularity):
    assert_block_close(options._replace(granularity=granularity))


@pytest.mark.parametrize("granularity", ["row", "block"])
@each_block
def test_other_recipes_match_reference(options, granularity):
    assert_block_close(options._replace(granularity=granularity), frozen_names=["weight1"])


@settings(max_examples=8)
@given(
    granularity=st.sampled_from([None, "tensor"]),
    token_count=st.integers(16, 150),
    input_size=st.integers(2, 20).map(lambda count: 8 * count),
    widths=st.lists(st.integers(2, 20).map(lambda count: 8 * count), min_size=1, max_size=3),
)
def test_random_projections_match_reference(granularity, token_count, input_size, widths):
    torch.manual_seed(0)
    assert_block_close(BlockOptions(tuple(widths), (token_count,), input_size, granularity))


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize(
    "options",
    [ATTENTION._replace(widths=(1024, 256, 256), head_dim=64), MLP._replace(widths=(1552, 1552))],
    ids=["attention", "mlp"],
)
def test_many_tiles_match_reference(options, granularity):
    assert_block_close(options._replace(token_shape=(2, 2101), input_size=1024, granularity=granularity))


@each_precision
@each_block
def test_float32_residual_matches_reference(options, granularity):
    options = options._replace(granularity=granularity)
    inputs = make_block_inputs(options)
    assert_block_close(options, inputs | {"residual": inputs["residual"].float()})


@each_precision
@each_block
def test_each_input_may_be_the_only_trainable_one(options, granularity):
    options = options._replace(granularity=granularity)
    inputs = make_block_inputs(options)
    for trainable_name in inputs.keys() - {"cos", "sin"}:
        assert_block_close(options, inputs, frozen_names=inputs.keys() - {trainable_name})


@each_precision
@pytest.mark.parametrize("unused_names", [["y0"], ["y2", "h"], ["y0", "y1", "y2"]], ids="+".join)
def test_unused_outputs_give_no_gradient(granularity, unused_names):
    assert_block_close(ATTENTION._replace(granularity=granularity), unused_names=unused_names)


@each_precision
@each_block
def test_empty_batch_gives_zero_gradients(options, granularity):
    results = assert_block_close(options._replace(token_shape=(0, 5), granularity=granularity))
    assert not any(result.any() for result in results.values())


@each_precision
@each_block
def test_inference_matches_training(options, granularity):
    run = functools.partial(run_block, options._replace(granularity=granularity))
    inputs = make_block_inputs(options)
    expected = compute_block_results(run, inputs)
    with torch.inference_mode():
        assert all(torch.equal(y, expected[name]) for name, y in run(inputs).items())


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@each_block
def test_non_finite_output_gradient_reaches_fp8_weight_gradient(options, value):
    inputs = {name: x.requires_grad_(name.startswith("weight")) for name, x in make_block_inputs(options).items()}
    y = run_block(options._replace(granularity="tensor"), inputs)["y0"]
    dy = torch.ones_like(y)
    dy[1, 3, 0] = value
    y.backward(dy)
    assert inputs["weight0"].grad.isnan().any()


def test_fp8_layers_of_different_magnitudes_share_a_scale_accurately():
    options = BlockOptions(granularity="tensor")
    inputs = make_block_inputs(options)
    assert_block_close(options, inputs | {"weight0": inputs["weight0"] * 16, "weight2": inputs["weight2"] / 16})


@pytest.mark.parametrize("options", [ATTENTION, MLP._replace(adds_skip=False)], ids=["attention", "mlp"])
def test_layers_with_delayed_scales_record_their_own_amaxes(options):
    options = options._replace(granularity="tensor")
    inputs = make_block_inputs(options)
    weight_names = [name for name in inputs if name.startswith("weight")]
    modules = [bb.nn.Linear(1, 1, device=DEVICE, recipe=bb.fp8.DelayedScaling()) for _ in weight_names]

    def run_with_states(leaves):
        layers = [
            LinearParams(leaves[name], None, module._get_linear_params().state)
            for name, module in zip(weight_names, modules, strict=True)
        ]
        norm = NormParams(leaves["norm_weight"], None, EPS, False, False)
        shared = {"residual": leaves["residual"], "norm": norm, "granularity": "tensor"}
        if options.activation is not None:
            return dict(zip(("y0", "h"), apply_mlp(leaves["x"], *layers, "silu", **shared), strict=True))
        rotary = RotaryParams(
            leaves["cos"], leaves["sin"], 16, False, leaves["q_weight"], leaves["k_weight"], EPS, False
        )
        outputs, h = apply_projections(leaves["x"], layers, rotary=rotary, **shared)
        return {f"y{index}": y for index, y in enumerate(outputs)} | {"h": h}

    assert_block_close(options, inputs, run_with_states)
    for name, module in zip(weight_names, modules, strict=True):
        amaxes = module.state_dict()["fp8_amax_history"][0]
        assert amaxes.all()
        assert amaxes[1] == inputs[name].abs().max()


def count_saved_bytes(options, frozen_names=()):
    """Return the bytes for each token that the block keeps alive beyond its inputs and outputs."""
    inputs = make_block_inputs(options)
    leaves = {name: x.requires_grad_(name not in ("cos", "sin", *frozen_names)) for name, x in inputs.items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs = run_block(options, leaves)
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    for x in (*leaves.values(), *outputs.values()):
        sizes.pop(x.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) // inputs["x"].shape[:-1].numel()


def test_saved_tensors_are_minimal():
    rotary = BlockOptions(head_dim=16, token_shape=(2, 32))
    mlp = MLP._replace(token_shape=(2, 32))
    rstd_bytes = 4
    input_bytes = rotary.input_size * HALF_DTYPE.itemsize
    preactivation_bytes = sum(mlp.widths) * HALF_DTYPE.itemsize
    weight_names = "weight0", "weight1", "weight2", "weight_down"
    assert count_saved_bytes(rotary) == rstd_bytes + input_bytes
    assert count_saved_bytes(rotary._replace(granularity="tensor")) == rstd_bytes + input_bytes // 2
    assert count_saved_bytes(mlp) == rstd_bytes + input_bytes + preactivation_bytes
    for granularity in (None, "tensor"):
        assert count_saved_bytes(rotary._replace(granularity=granularity), weight_names) == rstd_bytes
        assert (
            count_saved_bytes(mlp._replace(granularity=granularity), weight_names) == rstd_bytes + preactivation_bytes
        )


@pytest.mark.parametrize(
    ("options", "replacements", "message"),
    [
        (ATTENTION._replace(norm=None), {}, "residual requires a norm"),
        (ATTENTION._replace(widths=(16,) * 4), {}, "layers must have 1 to 3 elements"),
        (ATTENTION._replace(widths=(64,)), {}, "rotary requires at least 2 layers"),
        (ATTENTION._replace(widths=(64, 24)), {}, "head_dim must divide"),
        (ATTENTION._replace(granularity="square"), {}, "granularity must be"),
        (ATTENTION, {"cos": (1, 18, 16)}, "cos must be"),
        (ATTENTION, {"k_weight": (8,)}, "k_weight must have shape"),
        (ATTENTION, {"residual": (2, 18, 48)}, "residual must have shape"),
        (ATTENTION, {"weight2": (32, 40)}, "last dimension must be 40"),
        (MLP._replace(is_gated=False), {}, "up must be None"),
        (MLP._replace(activation="relu"), {}, "activation must be"),
        (MLP, {"weight1": (32, 48)}, "weight of up must have shape"),
        (MLP, {"weight_down": (40, 64)}, "adds_skip requires 48 output features"),
    ],
)
def test_invalid_arguments_raise(options, replacements, message):
    inputs = make_block_inputs(options) | {name: randn(*shape) for name, shape in replacements.items()}
    with pytest.raises(ValueError, match=message):
        run_block(options, inputs)


def test_weight_of_another_dtype_raises():
    with pytest.raises(TypeError, match="must have the input's dtype"):
        apply_projections(randn(3, 8), [LinearParams(randn(8, 8).float(), None)])
