import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.losses.cross_entropy import rows
from backburn.losses.options import LossOptions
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
from tests.utils.references.ops import DTYPES, STRIDED_TENSOR_FACTORIES

pytestmark = pytest.mark.usefixtures("layer_backend")

ROW_COUNT = 1031 if DEVICE == "cuda" else 9
with_and_without_options = pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "every option"])


def assert_cross_entropy_close(logits, target=None, output_gradients=None, **options):
    if target is None:
        target = make_target(logits.shape[:-1], logits.shape[-1])
    return assert_loss_close({"logits": logits}, target, output_gradients, **options)


def test_formula_matches_pytorch():
    logits = randn(9, 37, dtype=torch.float64)
    target = make_target((9,), 37)
    expected = F.cross_entropy(logits, target, label_smoothing=0.1)
    torch.testing.assert_close(loss_reference(logits, target=target, label_smoothing=0.1)["loss"], expected)


@pytest.mark.parametrize(
    "vocabulary_size", [1, 2, 13, 1000, 4099, 32000, 50257, pytest.param(262144, marks=pytest.mark.gpu)]
)
def test_accuracy_across_vocabulary_sizes(vocabulary_size):
    row_count = ROW_COUNT if vocabulary_size < 5000 else ROW_COUNT // 8 + 1
    assert_cross_entropy_close(randn(row_count, vocabulary_size) * 3, reduction="none")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_accuracy_across_dtypes_and_reductions(reduction, dtype):
    assert_cross_entropy_close(randn(ROW_COUNT, 301, dtype=dtype) * 3, reduction=reduction, **EVERY_OPTION)


@pytest.mark.parametrize(
    "options",
    [
        *({name: value} for name, value in EVERY_OPTION.items()),
        {"label_smoothing": 1.0},
        {"logit_scale": 0.0},
        {"logit_scale": -2.0},
        {"logit_scale": -2.0, "softcap": 1000.0},
    ],
    ids=str,
)
def test_accuracy_of_each_option(options):
    assert_cross_entropy_close(randn(ROW_COUNT, 37) * 3, reduction="none", **options)


@with_and_without_options
@pytest.mark.parametrize("row_count", [2, mark_slow(65) if DEVICE == "cpu" else 65])
def test_rows_of_several_tiles(row_count, options):
    """With few rows each tile is a split, and with many rows a split loops over several tiles."""
    if DEVICE == "cuda":
        row_count **= 2
    target = make_target((row_count,), 8301, ignored_fraction=0.9 if DEVICE == "cpu" and row_count > 2 else 0)
    assert_cross_entropy_close(randn(row_count, 8301) * 3, target, reduction="none", **options)


@with_and_without_options
def test_target_in_each_column_of_unaligned_rows(options):
    """The target falls into both edges and the body of a row."""
    assert_cross_entropy_close(randn(21, 21), torch.arange(21, device=DEVICE), reduction="none", **options)


@settings(max_examples=8)
@given(
    leading_shape=st.lists(st.integers(1, 3), max_size=2),
    vocabulary_size=st.integers(2, 2000),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    logit_scale=st.sampled_from([-1.5, 0.125, 1.0, 3.0]),
    options=st.sampled_from([{}, {"z_loss": 0.1}, {"softcap": 3.0}, {"label_smoothing": 0.5}, EVERY_OPTION]),
)
def test_accuracy_on_random_problems(leading_shape, vocabulary_size, reduction, logit_scale, options):
    logits = randn(*leading_shape, vocabulary_size) * 2
    assert_cross_entropy_close(logits, reduction=reduction, **(options | {"logit_scale": logit_scale}))


@pytest.mark.parametrize("layout", [*STRIDED_TENSOR_FACTORIES, "padded", "shifted"])
def test_strided_logits_targets_and_gradients(layout):
    if layout == "padded":
        logits = randn(2, 3, 48)[..., :41]
    elif layout == "shifted":
        logits = randn(2, 4, 41)[:, :-1]
    else:
        logits = STRIDED_TENSOR_FACTORIES[layout](2, 3, 41)
    target = make_target((2, 6), 41)[:, ::2]
    output_gradients = {"loss": randn(dtype=torch.float32).expand(2, 3), "entropy": randn(3, 2, dtype=torch.float32).T}
    assert_cross_entropy_close(logits, target, output_gradients, reduction="none", **EVERY_OPTION)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_narrow_target_with_a_class_as_ignore_index(dtype):
    target = torch.tensor([0, 255, 7, 0], dtype=dtype, device=DEVICE)
    assert_cross_entropy_close(randn(4, 300), target, ignore_index=0)


@with_and_without_options
def test_ignored_rows_may_hold_nan(options):
    logits = randn(8, 37)
    target = make_target((8,), 37, ignored_fraction=5 / 8)
    is_ignored = target == IGNORE_INDEX
    output_gradients = make_output_gradients(target, "none", **options)
    expected = assert_cross_entropy_close(logits, target, output_gradients, reduction="none", **options)
    for tensor in (logits, *output_gradients.values()):
        tensor[is_ignored] = torch.nan
    actual = compute_loss_results({"logits": logits}, target, output_gradients, reduction="none", **options)
    assert_same_bits(expected, actual)
    assert not any(result[is_ignored].any() for result in actual.values())


def test_mean_divides_by_the_tokens_that_are_not_ignored():
    logits = randn(8, 37)
    target = make_target((8,), 37, ignored_fraction=5 / 8)
    mean = assert_cross_entropy_close(logits, target)["loss"]
    torch.testing.assert_close(mean * 3, bb.cross_entropy(logits, target, reduction="sum"))


@pytest.mark.parametrize("row_count", [0, 8])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_results_are_zero_without_valid_tokens(reduction, row_count):
    target = torch.full((row_count,), IGNORE_INDEX, device=DEVICE)
    results = assert_cross_entropy_close(randn(row_count, 37), target, reduction=reduction, **EVERY_OPTION)
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("complement", [1e-3, 1e-8])
def test_confident_prediction_does_not_cancel(complement):
    """The target's probability is about `1 - complement`. The interpreter rounds to bfloat16 inexactly."""
    logits = randn(2, 32000, dtype=torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    logits[:, 77] = math.log(32000 * math.exp(0.5) / complement)
    target = torch.full((2,), 77, device=DEVICE)
    output_gradients = {"loss": torch.ones(2, device=DEVICE)}
    actual = compute_loss_results({"logits": logits}, target, output_gradients, reduction="none")
    exact = compute_loss_results(
        {"logits": logits.double()}, target, output_gradients, loss_reference, reduction="none"
    )
    torch.testing.assert_close(actual["loss"].double(), exact["loss"], rtol=1e-5, atol=0)
    torch.testing.assert_close(actual["dlogits"].double(), exact["dlogits"], rtol=0.005, atol=0)


def test_padding_is_masked_after_the_softcap():
    assert_cross_entropy_close(randn(2, 65537) - 100, softcap=30.0, reduction="none")


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_large_logits_do_not_cancel(offset):
    logits = randn(ROW_COUNT, 301, dtype=torch.float32) + offset
    assert_cross_entropy_close(logits, reduction="none", label_smoothing=0.1, return_entropy=True)


def test_target_far_below_the_maximum():
    logits = randn(4, 301)
    logits[:, 20] = -100
    assert_cross_entropy_close(logits, torch.full((4,), 20, device=DEVICE), reduction="none", return_entropy=True)


def test_negative_infinity_masks_a_class():
    logits = randn(3, 8301)
    logits[0, :8200] = -torch.inf  # whole splits
    logits[1, ::2] = -torch.inf
    logits[2, :-1] = -torch.inf
    target = torch.tensor([8250, 1, 8300], device=DEVICE)
    results = assert_cross_entropy_close(logits, target, reduction="none", z_loss=0.01, return_entropy=True)
    assert not results["dlogits"][logits.isinf()].any()


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_target_of_negative_infinity_gives_an_infinite_loss_and_a_finite_gradient(options):
    logits = randn(2, 37)
    logits[0, 5] = -torch.inf
    results = assert_cross_entropy_close(logits, torch.tensor([5, 5], device=DEVICE), reduction="none", **options)
    assert results["loss"].isinf().tolist() == [True, False]


@with_and_without_options
def test_nan_propagates_only_within_its_row(options):
    logits = randn(4, 37)
    logits[0, 36] = logits[1, 20] = logits[2, 9] = torch.nan  # an edge, the body and the target
    results = compute_loss_results({"logits": logits}, torch.full((4,), 9, device=DEVICE), reduction="none", **options)
    for name, result in results.items():
        assert result.isnan().reshape(4, -1).all(1).tolist() == [True, True, True, False], name
        assert result[3].isfinite().all(), name


def test_gradient_of_the_entropy_alone():
    output_gradients = {"entropy": randn(ROW_COUNT, dtype=torch.float32)}
    assert_cross_entropy_close(randn(ROW_COUNT, 37) * 3, None, output_gradients, return_entropy=True)


def test_float16_mean_applies_the_loss_scale_before_rounding():
    logits = randn(8192 if DEVICE == "cuda" else 4, 5000, dtype=torch.float16)
    d_loss = torch.full((), 8.0 * len(logits), device=DEVICE)
    target = make_target((len(logits),), logits.shape[1], ignored_fraction=0)
    d_logits = assert_cross_entropy_close(logits, target, {"loss": d_loss})["dlogits"]
    assert d_logits.count_nonzero() == d_logits.numel()


def test_gradient_may_overwrite_the_logits(layer_backend):
    padded_logits = randn(ROW_COUNT, 45)
    logits = padded_logits[:, :43]
    padding = padded_logits[:, 43:].clone()
    target = make_target((ROW_COUNT,), 43)
    options = LossOptions(IGNORE_INDEX, label_smoothing=0.0, logit_scale=1.0, softcap=None, z_loss=0.0)
    stats = torch.empty(ROW_COUNT, rows.STAT_COUNT, device=DEVICE)
    loss = stats.new_empty(ROW_COUNT)
    rows.compute_row_losses(rows.RowLosses(loss, None, stats), logits, target, options, layer_backend)
    expected = torch.empty_like(padded_logits)[:, :43]
    for d_logits in (expected, logits):
        rows.compute_logit_gradients(d_logits, logits, target, stats, loss, None, options, layer_backend)
    assert torch.equal(logits, expected)
    assert torch.equal(padded_logits[:, 43:], padding)


@pytest.mark.large
def test_row_beyond_int32_offsets():
    row_count = 2**31 // 50257 + 2
    target = torch.full((row_count,), IGNORE_INDEX, device=DEVICE)
    target[-1] = 50256
    logits = torch.empty(row_count, 50257, dtype=HALF_DTYPE, device=DEVICE)
    logits[-1].normal_()
    with bb.backend("portable"):  # the reference would hold several float32 copies of the logits
        actual = compute_loss_results({"logits": logits}, target)
    expected = assert_cross_entropy_close(logits[-1:].clone(), target[-1:])
    torch.testing.assert_close(actual["loss"], expected["loss"])
    torch.testing.assert_close(actual["dlogits"][-1:], expected["dlogits"], rtol=torch.finfo(HALF_DTYPE).eps, atol=0)
    assert not actual["dlogits"][:-1].any()
