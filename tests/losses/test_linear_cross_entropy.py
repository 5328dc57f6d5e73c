import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.conftest import force_backend
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.losses import (
    EVERY_OPTION,
    IGNORE_INDEX,
    assert_loss_close,
    compute_loss_results,
    loss_reference,
    make_output_gradients,
    make_target,
)

pytestmark = pytest.mark.usefixtures("backend")

# On a GPU, a chunk has two row blocks of the Hopper GEMM, and the last of three chunks is partial.
CHUNK_SIZE = 256 if DEVICE == "cuda" else 4
TOKEN_COUNT = 701 if DEVICE == "cuda" else 11
# On Hopper, the first runs the head that stores exponentials, and the second the head that stores logits.
HEADS = {
    "exponentials": {"has_bias": False, "options": {"logit_scale": 0.7, "z_loss": 0.01}},
    "logits": {"has_bias": True, "options": EVERY_OPTION | {"return_entropy": False}},
}


@pytest.fixture(params=["hopper", "portable" if DEVICE == "cuda" else mark_slow("portable"), "reference"])
def backend(request):
    """The interpreter is slow for this many tests. `test_torch_integration` runs it in each gradient mode."""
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


def make_inputs(token_count=TOKEN_COUNT, hidden_size=72, vocabulary_size=520, has_bias=False, dtype=HALF_DTYPE):
    inputs = {
        "x": randn(token_count, hidden_size, dtype=dtype),
        "weight": randn(vocabulary_size, hidden_size, dtype=dtype) * (2 / math.sqrt(max(hidden_size, 1))),
    }
    return inputs | {"bias": randn(vocabulary_size, dtype=dtype)} if has_bias else inputs


def assert_linear_loss_close(inputs, target=None, output_gradients=None, **options):
    if target is None:
        target = make_target(inputs["x"].shape[:-1], len(inputs["weight"]))
    return assert_loss_close(inputs, target, output_gradients, **options)


def compute_relative_errors(actual, exact, dim=None):
    return (actual.double() - exact).norm(dim=dim) / exact.norm(dim=dim)


def compute_exact_results(inputs, target, output_gradients, **options):
    float64_inputs = {name: x.double() for name, x in inputs.items()}
    return compute_loss_results(float64_inputs, target, output_gradients, loss_reference, **options)


@pytest.mark.parametrize(("hidden_size", "vocabulary_size"), [(72, 520), (37, 301), (1, 2), (1100, 3)], ids=str)
def test_accuracy_across_sizes(reduction, head, hidden_size, vocabulary_size):
    inputs = make_inputs(TOKEN_COUNT, hidden_size, vocabulary_size, head["has_bias"])
    assert_linear_loss_close(inputs, reduction=reduction, **head["options"])


@pytest.mark.parametrize("chunk_size", [CHUNK_SIZE, TOKEN_COUNT])
@pytest.mark.parametrize("scalar_reduction", ["mean", "sum"])
def test_scalar_reductions(set_chunk_size, head, scalar_reduction, chunk_size):
    set_chunk_size(chunk_size)
    assert_linear_loss_close(make_inputs(has_bias=head["has_bias"]), reduction=scalar_reduction, **head["options"])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
@pytest.mark.parametrize("ignored_fraction", [0, 0.7])
def test_input_gradient_in_several_launches(short_input_gradient_launches, head, ignored_fraction):
    """With ignored tokens, the last launches have no valid row."""
    inputs = make_inputs(701, 72, 5000, head["has_bias"])
    target = make_target((701,), 5000, ignored_fraction)
    assert_linear_loss_close(inputs, target, reduction="none", **head["options"])


@pytest.mark.parametrize("any_reduction", ["mean", "none"])
def test_two_chunks_sum_the_weight_gradient_in_bfloat16(backend, set_chunk_size, head, any_reduction):
    if backend == "portable" and DEVICE == "cpu":
        pytest.skip("the interpreter does not round to bfloat16 as a GPU does")
    set_chunk_size(384)
    inputs = make_inputs(701, has_bias=head["has_bias"], dtype=torch.bfloat16)
    assert_linear_loss_close(inputs, reduction=any_reduction, **head["options"])


@pytest.mark.parametrize(
    "options",
    [{}, {"logit_scale": -2.0}, {"logit_scale": 0.0}, {"softcap": 3.0}, {"label_smoothing": 0.1}, EVERY_OPTION],
    ids=str,
)
def test_accuracy_of_each_option(reduction, options):
    assert_linear_loss_close(make_inputs(), reduction=reduction, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_accuracy_across_dtypes(backend, reduction, dtype):
    inputs = make_inputs(has_bias=True, dtype=dtype)
    if backend == "hopper" and dtype == torch.float32:
        with pytest.raises(ValueError, match=r"do not support torch\.float32"):
            assert_linear_loss_close(inputs)
    else:
        assert_linear_loss_close(inputs, reduction=reduction, **HEADS["logits"]["options"])


@pytest.mark.parametrize("chunk_size", [CHUNK_SIZE, TOKEN_COUNT])
def test_gradient_of_the_entropy_alone(set_chunk_size, chunk_size):
    set_chunk_size(chunk_size)
    output_gradients = {"entropy": randn(TOKEN_COUNT, dtype=torch.float32)}
    assert_linear_loss_close(make_inputs(), None, output_gradients, **EVERY_OPTION)


@settings(max_examples=6)
@given(
    token_count=st.integers(1, TOKEN_COUNT),
    vocabulary_size=st.integers(2, 1500),
    ignored_fraction=st.sampled_from([0, 0.3, 0.9]),
    random_reduction=st.sampled_from(["mean", "sum", "none"]),
    random_head=st.sampled_from(list(HEADS.values())),
)
def test_accuracy_on_random_problems(
    set_chunk_size, token_count, vocabulary_size, ignored_fraction, random_reduction, random_head
):
    set_chunk_size(CHUNK_SIZE)
    inputs = make_inputs(token_count, 72, vocabulary_size, random_head["has_bias"])
    target = make_target((token_count,), vocabulary_size, ignored_fraction)
    assert_linear_loss_close(inputs, target, reduction=random_reduction, **random_head["options"])


@pytest.mark.gpu
@pytest.mark.parametrize(("token_count", "vocabulary_size"), [(1, 32000), (2100, 5003), (300, 50257), (300, 70001)])
def test_accuracy_with_large_vocabularies(reduction, head, token_count, vocabulary_size):
    """These sizes split K for dX, and need several iterations over the tokens and over the column tiles."""
    inputs = make_inputs(token_count, 72, vocabulary_size, head["has_bias"])
    assert_linear_loss_close(inputs, reduction=reduction, **head["options"])


@pytest.mark.parametrize("leading_shape", [(), (2, 3)], ids=str)
def test_leading_dimensions(leading_shape):
    inputs = make_inputs() | {"x": randn(*leading_shape, 72)}
    assert_linear_loss_close(inputs, reduction="none", **EVERY_OPTION)


@pytest.mark.parametrize("layout", ["transposed weight", "transposed x", "sliced"])
def test_strided_inputs(reduction, head, layout):
    inputs = make_inputs(has_bias=head["has_bias"])
    if layout == "sliced":
        inputs = {name: torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]] for name, x in inputs.items()}
    else:
        name = layout.removeprefix("transposed ")
        inputs[name] = inputs[name].T.contiguous().T
    target = make_target((2 * TOKEN_COUNT,), 520)[::2]
    assert_linear_loss_close(inputs, target, reduction=reduction, **head["options"])


@pytest.mark.parametrize("valid_tokens", [slice(2), slice(-3, None), slice(CHUNK_SIZE), slice(1, None, 2)], ids=str)
def test_ignored_tokens_may_hold_nan_and_fill_whole_chunks(reduction, head, valid_tokens):
    inputs = make_inputs(has_bias=head["has_bias"])
    target = torch.full((TOKEN_COUNT,), IGNORE_INDEX, device=DEVICE)
    target[valid_tokens] = make_target(target[valid_tokens].shape, 520, ignored_fraction=0)
    is_ignored = target == IGNORE_INDEX
    inputs["x"][is_ignored] = torch.nan
    output_gradients = make_output_gradients(target, reduction)
    if reduction == "none":
        output_gradients["loss"][is_ignored] = torch.nan
    results = assert_linear_loss_close(inputs, target, output_gradients, reduction=reduction, **head["options"])
    assert not results["dx"][is_ignored].any()


@pytest.mark.parametrize("token_count", [0, TOKEN_COUNT])
def test_results_are_zero_without_valid_tokens(reduction, head, token_count):
    inputs = make_inputs(token_count, has_bias=head["has_bias"])
    inputs["x"].fill_(torch.nan)
    target = torch.full((token_count,), IGNORE_INDEX, device=DEVICE)
    results = assert_linear_loss_close(inputs, target, reduction=reduction, **head["options"])
    assert not any(result.any() for result in results.values())


def test_hidden_size_of_zero_leaves_the_bias(reduction):
    assert_linear_loss_close(make_inputs(hidden_size=0, has_bias=True), reduction=reduction)


def test_ignore_index_may_be_a_class(head):
    target = make_target((TOKEN_COUNT,), 3, ignored_fraction=0).int()
    assert_linear_loss_close(make_inputs(has_bias=head["has_bias"]), target, ignore_index=1, **head["options"])


@pytest.mark.parametrize("chunk_size", [CHUNK_SIZE, TOKEN_COUNT])
@pytest.mark.parametrize("weights", ["first is zero", "stride 0", "stride 2"])
def test_per_token_weights(set_chunk_size, head, weights, chunk_size):
    set_chunk_size(chunk_size)
    d_loss = randn(2 * TOKEN_COUNT, dtype=torch.float32)
    d_loss[0] = 0
    d_loss = {"first is zero": d_loss[:TOKEN_COUNT], "stride 0": d_loss[1].expand(TOKEN_COUNT), "stride 2": d_loss[::2]}
    inputs = make_inputs(has_bias=head["has_bias"])
    assert_linear_loss_close(inputs, None, {"loss": d_loss[weights]}, reduction="none", **head["options"])


@pytest.mark.parametrize("logit_scale", [1.0, -1.0])
@pytest.mark.parametrize("distance", [35, 100])
def test_target_far_below_the_maximum(reduction, distance, logit_scale):
    """At 100 nats, the exponentials relative to the target overflow, so the Hopper backend repeats its GEMM."""
    inputs = make_inputs()
    target = make_target((TOKEN_COUNT,), 519)
    outliers = [1, TOKEN_COUNT // 2, TOKEN_COUNT - 1]
    inputs["x"][:, 0] = 0
    inputs["x"][outliers, 0] = 10
    inputs["weight"][:, 0] = 0
    inputs["weight"][519, 0] = -distance / 10 * logit_scale
    target[outliers] = 519
    assert_linear_loss_close(inputs, target, reduction=reduction, logit_scale=logit_scale)


def test_confident_prediction_does_not_cancel(reduction):
    """The logits are exact in 16 bits, and the target's probability is about 0.999."""
    inputs = {name: torch.zeros_like(x) for name, x in make_inputs().items()}
    inputs["x"][:, 0] = 1
    inputs["weight"][77, 0] = 13
    target = torch.full((TOKEN_COUNT,), 77, device=DEVICE)
    output_gradients = {"loss": torch.ones(TOKEN_COUNT if reduction == "none" else (), device=DEVICE)}
    actual = compute_loss_results(inputs, target, output_gradients, reduction=reduction)
    exact = compute_exact_results(inputs, target, output_gradients, reduction=reduction)
    assert compute_relative_errors(actual["loss"], exact["loss"]) < 1e-3
    # The gradient of the logits and the result are each rounded once.
    assert compute_relative_errors(actual["dx"], exact["dx"]) < torch.finfo(HALF_DTYPE).eps


def test_classes_that_are_never_a_target_get_their_gradient(reduction):
    inputs = make_inputs()
    inputs["weight"] *= 0.01  # the logits are nearly uniform
    target = make_target((TOKEN_COUNT,), 10)
    output_gradients = make_output_gradients(target, reduction)
    actual = assert_linear_loss_close(inputs, target, output_gradients, reduction=reduction)["dweight"]
    exact = compute_exact_results(inputs, target, output_gradients, reduction=reduction)["dweight"]
    assert compute_relative_errors(actual[10:], exact[10:], dim=1).max() < 2 * torch.finfo(HALF_DTYPE).eps


@pytest.mark.parametrize("many_chunks_reduction", ["sum", "none"])
def test_weight_gradient_error_does_not_grow_with_the_chunk_count(set_chunk_size, many_chunks_reduction):
    token_count = 8192 if DEVICE == "cuda" else 32
    set_chunk_size(token_count // 32)
    inputs = make_inputs(token_count, vocabulary_size=8)
    inputs["weight"] *= 0.01  # the rounding of the logits is then negligible
    target = make_target((token_count,), 8, ignored_fraction=0)
    output_gradients = make_output_gradients(target, many_chunks_reduction)
    actual = compute_loss_results(inputs, target, output_gradients, reduction=many_chunks_reduction)
    exact = compute_exact_results(inputs, target, output_gradients, reduction=many_chunks_reduction)
    # Three roundings give at most 0.4 steps, and 32 roundings of a running sum would give 0.85.
    assert compute_relative_errors(actual["dweight"], exact["dweight"]) < 0.5 * torch.finfo(HALF_DTYPE).eps


@pytest.mark.parametrize("chunk_count", [1, 4])
def test_float16_does_not_underflow_before_the_loss_scale(set_chunk_size, chunk_count):
    token_count, vocabulary_size = (8192, 8000) if DEVICE == "cuda" else (4, 20000)
    set_chunk_size(token_count // chunk_count)
    inputs = make_inputs(token_count, 72, vocabulary_size, dtype=torch.float16)
    inputs["weight"] *= 0.25
    target = make_target((token_count,), vocabulary_size // 2, ignored_fraction=0)
    output_gradients = {"loss": torch.full((), 8.0 * token_count, device=DEVICE)}
    actual = compute_loss_results(inputs, target, output_gradients)["dweight"]
    exact = compute_exact_results(inputs, target, output_gradients)["dweight"]
    classes = slice(vocabulary_size // 2, None)  # their gradients come only from small probabilities
    assert compute_relative_errors(actual[classes], exact[classes]) < torch.finfo(torch.float16).eps


@pytest.mark.parametrize("options", [{"z_loss": 4.0}, {"logit_scale": 100.0}], ids=str)
def test_float16_gradients_in_forward_do_not_overflow(set_chunk_size, options):
    set_chunk_size(CHUNK_SIZE)
    inputs = make_inputs(dtype=torch.float16)
    inputs["weight"] *= 3 / options.get("logit_scale", 1)
    assert_linear_loss_close(inputs, **options)


def test_frozen_inputs_do_not_change_the_other_results(reduction, head):
    inputs = make_inputs(has_bias=head["has_bias"])
    target = make_target((TOKEN_COUNT,), 520)
    output_gradients = make_output_gradients(target, reduction)
    options = head["options"] | {"reduction": reduction}
    expected = compute_loss_results(inputs, target, output_gradients, **options)
    assert torch.equal(bb.linear_cross_entropy(**inputs, target=target, **options), expected["loss"])
    for name in inputs:
        leaf = inputs[name].clone().requires_grad_()
        bb.linear_cross_entropy(**(inputs | {name: leaf}), target=target, **options).backward(output_gradients["loss"])
        assert torch.equal(leaf.grad, expected[f"d{name}"]), name


def test_backward_twice_gives_the_same_gradients(reduction, head):
    leaves = {name: x.requires_grad_() for name, x in make_inputs(has_bias=head["has_bias"]).items()}
    target = make_target((TOKEN_COUNT,), 520)
    loss = bb.linear_cross_entropy(**leaves, target=target, reduction=reduction, **head["options"]).sum() * 3
    results = [torch.autograd.grad(loss, list(leaves.values()), retain_graph=True) for _ in range(2)]
    assert all(itertools.starmap(torch.equal, zip(*results, strict=True)))


@pytest.mark.gpu
def test_results_are_bitwise_reproducible(reduction, head):
    inputs = make_inputs(vocabulary_size=9001, has_bias=head["has_bias"])
    target = make_target((TOKEN_COUNT,), 9001)
    arguments = inputs, target, make_output_gradients(target, reduction)
    expected = compute_loss_results(*arguments, reduction=reduction, **head["options"])
    for _ in range(5):
        assert_same_bits(expected, compute_loss_results(*arguments, reduction=reduction, **head["options"]))


@pytest.mark.gpu
@pytest.mark.manual_replay
@pytest.mark.parametrize("chunked_reduction", ["mean", "none"])
def test_peak_memory_is_below_that_of_the_logits(set_chunk_size, head, chunked_reduction):
    set_chunk_size(256)
    inputs = make_inputs(16384, 72, 32000, head["has_bias"])
    target = make_target((16384,), 32000)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    compute_loss_results(inputs, target, reduction=chunked_reduction, **head["options"])
    assert torch.cuda.max_memory_allocated() - initial_bytes < 16384 * 32000 * HALF_DTYPE.itemsize / 2
