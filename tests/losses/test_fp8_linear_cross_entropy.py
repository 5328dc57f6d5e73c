"""`linear_cross_entropy` with `fp8`. The low-precision reference of the tolerance rule rounds each GEMM's operands."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.losses.linear import fp8 as fp8_head
from tests.conftest import force_backend
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.losses import (
    EVERY_OPTION,
    IGNORE_INDEX,
    compute_loss_results,
    loss_reference,
    make_output_gradients,
    make_target,
)
from tests.utils.tolerance import assert_error_within_bound

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
CHUNK_SIZE = 256 if DEVICE == "cuda" else 16
TOKEN_COUNT = 701 if DEVICE == "cuda" else 41
RECIPES = [bb.fp8.CurrentScaling(), bb.fp8.RowScaling(), bb.fp8.BlockScaling()]
# On Hopper, the first runs the head that stores exponentials, and the second the head that stores logits.
HEADS = {
    "exponentials": {"has_bias": False, "options": {"logit_scale": 0.7, "z_loss": 0.01}},
    "logits": {"has_bias": True, "options": EVERY_OPTION | {"return_entropy": False}},
}
ROUNDING_DTYPE = torch.bfloat16


@pytest.fixture(params=["hopper", "portable" if DEVICE == "cuda" else mark_slow("portable"), "reference"])
def backend(request):
    yield from force_backend(request.param)


@pytest.fixture(params=["saved logits", "gradients in forward", "recomputed logits"])
def reduction(request, set_chunk_size):
    """Select each way to compute the gradients, and return a reduction that leads to it."""
    if request.param != "saved logits":
        set_chunk_size(CHUNK_SIZE)
    return "mean" if request.param == "gradients in forward" else "none"


@pytest.fixture(params=HEADS.values(), ids=HEADS)
def head(request):
    return request.param


def make_inputs(token_count=TOKEN_COUNT, hidden_size=72, vocabulary_size=520, has_bias=False, dtype=torch.bfloat16):
    inputs = {
        "x": randn(token_count, hidden_size, dtype=dtype),
        "weight": randn(vocabulary_size, hidden_size, dtype=dtype) * (2 / math.sqrt(hidden_size)),
    }
    return inputs | {"bias": randn(vocabulary_size, dtype=dtype)} if has_bias else inputs


def make_representable(inputs):
    """Round `x` and the weight to a few powers of two, which every recipe casts exactly."""

    def round_to_powers_of_two(x):
        return x.sign() * x.abs().clamp(min=x.abs().max() / 256).log2().round().exp2()

    return inputs | {name: round_to_powers_of_two(inputs[name]) for name in ("x", "weight")}


def round_to_fp8(x, dtype):
    scale = torch.finfo(dtype).max / x.abs().max().clamp(min=1e-30)
    return (x * scale).float().to(dtype).double() / scale


def compute_exact_results(inputs, target, output_gradients, **options):
    float64_inputs = {name: x.double() for name, x in inputs.items()}
    return compute_loss_results(float64_inputs, target, output_gradients, loss_reference, **options)


def compute_fp8_reference_results(inputs, target, output_gradients, **options):
    """Return the results of an FP8 `Linear` with one scale for each tensor, followed by the formula."""
    is_valid = target != IGNORE_INDEX
    x = round_to_fp8(torch.where(is_valid[:, None], inputs["x"].double(), 0), E4M3)
    weight = round_to_fp8(inputs["weight"].double(), E4M3)
    logits = (x @ weight.T + inputs.get("bias", 0)).to(inputs["x"].dtype).double()
    results = compute_loss_results({"logits": logits}, target, output_gradients, loss_reference, **options)
    d_logits = round_to_fp8(results["dlogits"], E5M2)
    return results | {"dx": d_logits @ weight, "dweight": d_logits.T @ x, "dbias": results["dlogits"].sum(0)}


def assert_fp8_loss_close(inputs, target=None, output_gradients=None, fp8=RECIPES[0], **options):
    if target is None:
        target = make_target((len(inputs["x"]),), len(inputs["weight"]))
    if output_gradients is None:
        output_gradients = make_output_gradients(target, **options)
    actual = compute_loss_results(inputs, target, output_gradients, fp8=fp8, **options)
    exact = compute_exact_results(inputs, target, output_gradients, **options)
    low_precision = compute_fp8_reference_results(inputs, target, output_gradients, **options)
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert result.dtype == (torch.float32 if name in ("loss", "entropy") else inputs["x"].dtype), name
        assert_error_within_bound(name, result, exact[name], low_precision[name], exact[name], ROUNDING_DTYPE)
    return actual


def compute_relative_errors(actual, exact, dim=None):
    return (actual.double() - exact).norm(dim=dim) / exact.norm(dim=dim)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_accuracy_of_each_recipe(backend, monkeypatch, reduction, head, recipe):
    monkeypatch.setattr(fp8_head, "_PARTIAL_D_WEIGHT_ELEMENTS", 2**14)  # several slices
    inputs = make_inputs(TOKEN_COUNT, 137, 301, head["has_bias"])
    assert_fp8_loss_close(inputs, fp8=recipe, reduction=reduction, **head["options"])


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_representable_operands_give_the_losses_of_bfloat16(backend, head, recipe):
    inputs = make_representable(make_inputs(has_bias=head["has_bias"]))
    assert_fp8_loss_close(inputs, fp8=recipe, reduction="none", **head["options"])


def test_true_selects_an_fp8_recipe():
    inputs = make_inputs()
    target = make_target((TOKEN_COUNT,), 520)
    losses = [bb.linear_cross_entropy(**inputs, target=target, reduction="none", fp8=x) for x in (True, None, *RECIPES)]
    assert not torch.equal(losses[0], losses[1])
    assert any(torch.equal(losses[0], x) for x in losses[2:])


@pytest.mark.parametrize("options", [{"logit_scale": -2.0}, {"logit_scale": 0.0}, EVERY_OPTION], ids=str)
def test_accuracy_of_other_options(backend, reduction, options):
    assert_fp8_loss_close(make_inputs(), reduction=reduction, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_accuracy_across_dtypes(reduction, dtype):
    assert_fp8_loss_close(make_inputs(dtype=dtype), reduction=reduction)


@settings(max_examples=6)
@given(
    token_count=st.integers(16, TOKEN_COUNT),
    vocabulary_size=st.integers(2, 1500),
    ignored_fraction=st.sampled_from([0, 0.3, 0.6]),
    random_reduction=st.sampled_from(["mean", "sum", "none"]),
    random_head=st.sampled_from(list(HEADS.values())),
)
def test_accuracy_on_random_problems(
    backend, set_chunk_size, token_count, vocabulary_size, ignored_fraction, random_reduction, random_head
):
    set_chunk_size(CHUNK_SIZE)
    inputs = make_inputs(token_count, 72, vocabulary_size, random_head["has_bias"])
    target = make_target((token_count,), vocabulary_size, ignored_fraction)
    assert_fp8_loss_close(inputs, target, reduction=random_reduction, **random_head["options"])


@pytest.mark.gpu
@pytest.mark.parametrize(("token_count", "vocabulary_size"), [(1, 32000), (701, 257), (300, 50257), (701, 70001)])
def test_accuracy_with_large_vocabularies(hopper_backend, monkeypatch, reduction, head, token_count, vocabulary_size):
    """These sizes split K for dX, and transpose the gradient in several slices."""
    monkeypatch.setattr("backburn.losses.linear.hopper.fp8.head.MIN_SLICE_BYTES", 0)
    inputs = make_representable(make_inputs(token_count, 72, vocabulary_size, head["has_bias"]))
    target = make_target((token_count,), vocabulary_size)
    target[0] = vocabulary_size - 1
    assert_fp8_loss_close(inputs, target, reduction=reduction, **head["options"])


@pytest.mark.gpu
@pytest.mark.parametrize("ignored_fraction", [0, 0.7])
def test_input_gradient_in_several_launches(short_input_gradient_launches, head, ignored_fraction):
    """With ignored tokens, the last launches have no valid row."""
    inputs = make_representable(make_inputs(701, 72, 5000, head["has_bias"]))
    target = make_target((701,), 5000, ignored_fraction)
    assert_fp8_loss_close(inputs, target, reduction="none", **head["options"])


def test_strided_inputs(backend, head):
    inputs = make_inputs(has_bias=head["has_bias"])
    inputs["x"] = torch.cat([inputs["x"]] * 2, 1)[:, 1:73]
    inputs["weight"] = inputs["weight"].T.contiguous().T
    assert_fp8_loss_close(inputs, make_target((2 * TOKEN_COUNT,), 520)[::2], reduction="none", **head["options"])


@pytest.mark.parametrize("valid_tokens", [slice(0), slice(-9, None), slice(1, None, 2)], ids=str)
def test_ignored_tokens_may_hold_nan_and_fill_whole_chunks(backend, reduction, head, valid_tokens):
    inputs = make_inputs(has_bias=head["has_bias"])
    target = torch.full((TOKEN_COUNT,), IGNORE_INDEX, device=DEVICE)
    target[valid_tokens] = make_target(target[valid_tokens].shape, 520, ignored_fraction=0)
    is_ignored = target == IGNORE_INDEX
    inputs["x"][is_ignored] = torch.nan
    output_gradients = make_output_gradients(target, reduction)
    if reduction == "none":
        output_gradients["loss"][is_ignored] = torch.nan
    results = assert_fp8_loss_close(inputs, target, output_gradients, reduction=reduction, **head["options"])
    assert not results["dx"][is_ignored].any()


def test_no_tokens_give_zeros():
    results = compute_loss_results(make_inputs(0), make_target((0,), 520), fp8=True)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["x", "weight", "d_loss"])
def test_inf_and_nan_reach_both_gradients(backend, reduction, head, name, value):
    inputs = make_inputs(has_bias=head["has_bias"])
    target = make_target((TOKEN_COUNT,), 520, ignored_fraction=0)
    output_gradients = make_output_gradients(target, reduction)
    (inputs | {"d_loss": output_gradients["loss"]})[name].view(-1)[-1] = value
    results = compute_loss_results(inputs, target, output_gradients, fp8=True, reduction=reduction, **head["options"])
    assert not results["dx"].isfinite().all()
    assert not results["dweight"].isfinite().all()
    assert results["loss"].isfinite().all() == (name == "d_loss")


@pytest.mark.parametrize("loss_scale", [2.0**-40, 2.0**40])
def test_loss_scale_does_not_saturate_or_underflow(backend, reduction, loss_scale):
    target = make_target((TOKEN_COUNT,), 520)
    output_gradients = {"loss": make_output_gradients(target, reduction)["loss"] * loss_scale}
    assert_fp8_loss_close(make_inputs(), target, output_gradients, reduction=reduction)


def test_target_far_below_the_maximum(backend, reduction):
    inputs = make_representable(make_inputs())
    inputs["x"][:, 0] = 0
    inputs["x"][1, 0] = 8
    inputs["weight"][:, 0] = 0
    inputs["weight"][519, 0] = -16
    target = make_target((TOKEN_COUNT,), 519)
    target[1] = 519
    assert_fp8_loss_close(inputs, target, reduction=reduction)


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_small_probabilities_reach_both_gradients(backend, recipe):
    """Only the first 10 classes are targets. Their rows of the weight are 0, so dX too comes only from the others."""
    vocabulary_size = 300_000 if DEVICE == "cuda" else 3000
    inputs = make_inputs(32, 16, vocabulary_size)
    inputs["weight"] = inputs["weight"].abs()
    inputs["weight"][:10] = 0
    inputs = make_representable(inputs)
    target = make_target((32,), 10, ignored_fraction=0)
    output_gradients = make_output_gradients(target)
    actual = compute_loss_results(inputs, target, output_gradients, fp8=recipe)
    exact = compute_exact_results(inputs, target, output_gradients)
    # The rounding errors of dX average out over the classes.
    assert compute_relative_errors(actual["dx"], exact["dx"]) < 2 * torch.finfo(ROUNDING_DTYPE).eps
    assert compute_relative_errors(actual["dweight"][128:], exact["dweight"][128:]) < torch.finfo(E5M2).eps / 2


def test_losses_do_not_depend_on_the_chunk_size(hopper_backend, set_chunk_size):
    arguments = make_inputs() | {"target": make_target((TOKEN_COUNT,), 520), "reduction": "none", "fp8": True}
    expected = bb.linear_cross_entropy(**arguments)
    set_chunk_size(CHUNK_SIZE)
    assert torch.equal(bb.linear_cross_entropy(**arguments), expected)


def test_frozen_inputs_do_not_change_the_other_results(backend, reduction, head):
    inputs = make_inputs(has_bias=head["has_bias"])
    target = make_target((TOKEN_COUNT,), 520)
    output_gradients = make_output_gradients(target, reduction)
    options = head["options"] | {"reduction": reduction, "fp8": True}
    expected = compute_loss_results(inputs, target, output_gradients, **options)
    assert torch.equal(bb.linear_cross_entropy(**inputs, target=target, **options), expected["loss"])
    for name in inputs:
        leaf = inputs[name].clone().requires_grad_()
        bb.linear_cross_entropy(**(inputs | {name: leaf}), target=target, **options).backward(output_gradients["loss"])
        assert torch.equal(leaf.grad, expected[f"d{name}"]), name


def test_backward_twice_gives_the_same_gradients(backend, reduction, head):
    leaves = {name: x.requires_grad_() for name, x in make_inputs(has_bias=head["has_bias"]).items()}
    target = make_target((TOKEN_COUNT,), 520)
    loss = bb.linear_cross_entropy(**leaves, target=target, reduction=reduction, fp8=True, **head["options"]).sum()
    results = [torch.autograd.grad(loss, list(leaves.values()), retain_graph=True) for _ in range(2)]
    assert_same_bits(*(dict(zip(leaves, gradients, strict=True)) for gradients in results))


@pytest.mark.parametrize("recipe", [True, bb.fp8.BlockScaling()], ids=str)
def test_compiled_call_gives_the_same_bits(reduction, recipe):
    torch.compiler.reset()
    target = make_target((TOKEN_COUNT,), 520)

    def compute_loss(x, weight):
        return bb.linear_cross_entropy(x, weight, target, reduction=reduction, fp8=recipe).sum()

    leaves = {name: x.requires_grad_() for name, x in make_inputs().items()}
    functions = compute_loss, torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    results = [torch.autograd.grad(function(**leaves), list(leaves.values())) for function in functions]
    assert_same_bits(*(dict(zip(leaves, gradients, strict=True)) for gradients in results))


@pytest.mark.parametrize(
    ("fp8", "dtype", "error_type", "message"),
    [
        (bb.fp8.DelayedScaling(), torch.bfloat16, ValueError, "fp8 must not be DelayedScaling"),
        ("row", torch.bfloat16, TypeError, "fp8 must be None, True or"),
        (True, torch.float64, TypeError, "x must be a float16, bfloat16 or float32 tensor"),
    ],
)
def test_bad_arguments_are_named(fp8, dtype, error_type, message):
    with pytest.raises(error_type, match=message):
        bb.linear_cross_entropy(**make_inputs(dtype=dtype), target=make_target((TOKEN_COUNT,), 520), fp8=fp8)
