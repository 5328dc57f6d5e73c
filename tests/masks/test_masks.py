"""The definition of each mask, the members of `Mask`, and the errors. No test here runs attention."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.masks.rules import evaluate_rules
from tests.utils.environment import DEVICE
from tests.utils.mask_patterns import PATTERNS, RECTANGULAR_PATTERNS, get_flashmask_pattern, make_documents_mask


@pytest.mark.parametrize("name", PATTERNS)
@settings(max_examples=8)
@given(
    batch_size=st.integers(1, 3), num_heads=st.integers(1, 2), seqlen_q=st.integers(1, 70), seqlen_k=st.integers(1, 70)
)
def test_mask_matches_definition(name, batch_size, num_heads, seqlen_q, seqlen_k):
    seqlen_q = seqlen_q if name in RECTANGULAR_PATTERNS else seqlen_k
    mask, expected = PATTERNS[name](batch_size, num_heads, seqlen_q, seqlen_k)
    assert torch.equal(mask.to(DEVICE).to_dense(seqlen_q, seqlen_k), expected)
    assert torch.equal(mask.to("cpu").to_dense(seqlen_q, seqlen_k), expected.cpu())
    assert repr(mask).startswith("Mask(batches=")


@settings(max_examples=40)
@given(names=st.lists(st.sampled_from(list(PATTERNS)), min_size=2, max_size=3), data=st.data())
def test_intersection_matches_dense_masks(names, data):
    batch_head_shapes = st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 2, 4]))
    (mask, expected), *components = (PATTERNS[name](*data.draw(batch_head_shapes), 37, 37) for name in names)
    for component, component_expected in components:
        num_heads = max(expected.shape[1], component_expected.shape[1])
        first, second = (x.repeat_interleave(num_heads // x.shape[1], 1) for x in (expected, component_expected))
        mask = mask & component
        expected = first & second
    assert torch.equal(mask.to_dense(37), expected)


@pytest.mark.parametrize("shape", [(), (9,), (5, 9), (2, 1, 1, 9), (1, 3, 5, 1), (2, 3, 1, 1)], ids=str)
def test_dense_mask_may_be_broadcast_or_expanded(shape):
    visible = torch.rand(shape, device=DEVICE) < 0.5
    expanded = visible.expand(2, 3, 5, 9)
    assert torch.equal(bb.masks.from_dense(expanded).to_dense(), expanded)
    intersection = bb.masks.from_dense(visible) & bb.masks.from_dense(torch.ones_like(expanded))
    assert torch.equal(intersection.to_dense(), expanded)


def test_kv_head_mask_intersects_with_expanded_mask():
    mask, expected = get_flashmask_pattern(causal=False, bound_count=2)(2, 2, 9, 9)
    valid = torch.rand(2, 1, 1, 9, device=DEVICE) < 0.5
    intersection = mask & bb.masks.from_dense(valid.expand(2, 4, 9, 9))
    assert torch.equal(intersection.to_dense(), expected.repeat_interleave(2, 1) & valid)


def test_pickle_omits_block_metadata():
    mask, expected = make_documents_mask(1, 1, 300, 300)
    unused_pickle = pickle.dumps(mask)
    assert torch.equal(pickle.loads(unused_pickle).to_dense(), expected)
    block_mask = mask._get_block_mask(600, 600, mask.device)  # longer than the prebuilt one, so it is cached
    assert type(block_mask).__name__.encode() not in pickle.dumps(mask)
    assert len(pickle.dumps(mask)) == len(unused_pickle)


def test_mask_does_not_alias_inputs():
    ids = torch.tensor([[0, 0, 0, 0, 1]], device=DEVICE)
    branch = torch.tensor([[0, 1, 2, 1, 0]], device=DEVICE)
    masks = bb.masks.shared_prompt(ids, branch), bb.masks.prefix_lm(branch[0, 2:3]), bb.masks.documents(ids)
    dense_masks = [mask.to_dense(5) for mask in masks]
    ids.zero_()
    branch.zero_()
    for mask, expected in zip(masks, dense_masks, strict=True):
        assert torch.equal(mask.to_dense(5), expected)


def test_density_and_repr():
    mask = bb.masks.documents(torch.tensor([[7, 7, 7, 2]])) & bb.masks.prefix_lm(torch.tensor([2]))
    assert mask.density == 8 / 16
    assert repr(mask).splitlines() == [
        "Mask(batches=1, heads=1, queries=4, keys=4, device=cpu)",
        "████· ·",
        "████· ·",
        "██████·",
        "· · · ██",
    ]
    assert bb.masks.global_window(0, 0, length=3000).density == pytest.approx(1 / 3000)
    assert len(repr(bb.masks.global_window(3, 500, length=2**20)).splitlines()) == 17
    with pytest.raises(ValueError, match="density requires a sequence length"):
        _ = bb.masks.global_window(1, 2).density


@settings(max_examples=60)
@given(names=st.lists(st.sampled_from(list(PATTERNS)), min_size=1, max_size=3), data=st.data())
def test_density_matches_dense_mask(names, data):
    seqlen_k = data.draw(st.integers(1, 40))
    seqlen_q = data.draw(st.integers(1, 40)) if RECTANGULAR_PATTERNS.keys() >= set(names) else seqlen_k
    mask = bb.masks.padding(*(torch.rand(1, seqlen, device=DEVICE) < 0.9 for seqlen in (seqlen_q, seqlen_k)))
    for name in names:
        batch_size, num_heads = data.draw(st.tuples(st.integers(1, 2), st.integers(1, 2)))
        mask &= PATTERNS[name](batch_size, num_heads, seqlen_q, seqlen_k)[0]
    assert mask.density == pytest.approx(mask.to_dense().double().mean().item(), rel=1e-12)


@pytest.mark.parametrize(
    ("make_mask", "expected"),
    [
        (lambda ids: bb.masks.key_padding(ids == 0), 1 / 4),
        (lambda ids: bb.masks.padding(ids == 0, ids < 2), 1 / 8),
        (lambda ids: bb.masks.documents(ids) & bb.masks.prefix_lm(ids[:, 0]), 1 / 8 + 2**-21),
        (lambda ids: bb.masks.shared_prompt(0 * ids, ids), 5 / 16 + 2**-21),
    ],
    ids=["key_padding", "padding", "documents", "shared_prompt"],
)
def test_density_does_not_evaluate_every_score(monkeypatch, make_mask, expected):
    mask = make_mask(torch.arange(2**20, device=DEVICE)[None] // 2**18)

    def evaluate_one_row_or_column(rules, q_idx, kv_idx):
        assert min(len(q_idx), len(kv_idx)) == 1
        return evaluate_rules(rules, q_idx, kv_idx)

    for module in ("mask", "density"):
        monkeypatch.setattr(f"backburn.masks.{module}.evaluate_rules", evaluate_one_row_or_column)
    assert mask.density == expected


def test_function_is_evaluated_in_chunks():
    ids = torch.arange(4100) // 700
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        mask = bb.masks.from_function(lambda b, h, i, j: ids[i] == ids[j], 4, None, 4100, 4100, "cpu")
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4 * 4100 * 4100 / 3
    assert torch.equal(mask.to_dense()[3, 0], ids[:, None] == ids)


BOOLS = torch.ones(2, 5, dtype=torch.bool)
INTS = torch.ones(2, 5, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make_mask", "error_type", "message"),
    [
        (lambda m: m.key_padding(INTS), TypeError, "valid must be a bool tensor, got a torch.int32 tensor"),
        (lambda m: m.key_padding(BOOLS[0]), ValueError, r"valid must be \[batch, length\], got shape \(5,\)"),
        (lambda m: m.padding(BOOLS, BOOLS[:1]), ValueError, "k_valid must have q_valid's batch size"),
        (lambda m: m.documents(INTS.float()), TypeError, "ids must be an integer tensor"),
        (lambda m: m.documents([[0, 1]]), TypeError, "ids must be an integer tensor, got list"),
        (lambda m: m.prefix_lm(INTS), ValueError, r"lengths must be \[batch\]"),
        (lambda m: m.prefix_lm(INTS[0], length=-1), ValueError, "length must be from 0"),
        (lambda m: m.shared_prompt(INTS, INTS[:, :4]), ValueError, "branch must have the shape and device of ids"),
        (lambda m: m.global_window(1, -1), ValueError, "must be at least 0, got 1 and -1"),
        (lambda m: m.global_window(1.5, 1), TypeError, "n_global must be an int"),
        (lambda m: m.from_flashmask(INTS[None, None], True), ValueError, "keys, 1 or 2. with causal=True"),
        (lambda m: m.from_flashmask(INTS[None, :, :, None], False), ValueError, "keys, 2 or 4. with causal=False"),
        (lambda m: m.from_flashmask(INTS[None, :, :, None], 1), TypeError, "causal must be True or False"),
        (lambda m: m.from_dense(BOOLS[None]), ValueError, "visible must be .batch, heads, queries, keys. or have"),
        (lambda m: m.from_dense(INTS), TypeError, "visible must be a bool tensor"),
        (lambda m: m.from_function(None, 1, 1, 4, 4), TypeError, "fn must be a function"),
        (lambda m: m.from_function(lambda b, h, i, j: i - j, 1, 1, 4, 4), TypeError, "fn's result must be a bool"),
        (lambda m: m.from_function(lambda *_: BOOLS[0], 1, 1, 4, 4), ValueError, "one bool for each"),
        (lambda m: m.documents(INTS) & m.documents(INTS[:, :4]), ValueError, "masks must have compatible shapes"),
        (lambda m: m.documents(INTS) & m.prefix_lm(INTS[0]), ValueError, "masks must have compatible shapes"),
        (lambda m: m.documents(INTS) & m.documents(INTS).to("meta"), ValueError, "masks must be on one device"),
        (lambda m: m.documents(INTS) & BOOLS, TypeError, "combined only with another Mask, got Tensor"),
        (lambda m: m.documents(INTS).to_dense(6), ValueError, "Sq must equal the mask's length, 5, got 6"),
        (lambda m: m.global_window(1, 1).to_dense(), ValueError, "Sq must be provided"),
    ],
)
def test_invalid_argument_is_named_in_error(make_mask, error_type, message):
    with pytest.raises(error_type, match=message):
        make_mask(bb.masks)
