"""The definition and the statistics of the attention dropout mask.

Each statistic is converted to a z-score. A test computes thousands of them, so its bound is one that a correct
generator exceeds about once in 10,000 runs. The seeds are fixed.
"""

import itertools
import math
from statistics import NormalDist

import pytest
import torch

import backburn as bb
from backburn.random.reference import run_philox
from tests.utils.environment import DEVICE, get_skip_reason, mark_slow

# The quick suite compares the mask with its definition bit for bit, so it needs each statistic at only one probability.
PROBABILITIES = [0.1, *map(mark_slow, [0.001, 0.01, 0.25, 1 / 3, 0.5, 0.9])]
INDEPENDENCE_PROBABILITIES = [0.5, *map(mark_slow, [0.001, 0.1, 0.9])]
LARGE_SHAPE = (8, 8, 2048, 2048) if DEVICE == "cuda" else (4, 4, 1024, 1024)

# The counter, key and output of Philox4x32-10, from the known-answer tests published with Random123.
TEST_VECTORS = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def make_drop_mask(seed, shape, dropout_p, **options):
    return ~bb.attention_dropout_mask(seed, shape, dropout_p, DEVICE, **options)


def split_into_blocks(mask):
    """Return `mask` as [B, H, query blocks, 16, key blocks, 16]."""
    return mask.unflatten(3, (-1, 16)).unflatten(2, (-1, 16))


def assert_binomial_counts(counts, trial_count, probability):
    """Test each of `counts` against the binomial distribution. The likelihood-ratio test also holds for rare events."""
    observed = torch.stack([counts, trial_count - counts]).double().view(2, -1)
    expected = trial_count * torch.tensor([[probability], [1 - probability]], dtype=torch.float64, device=counts.device)
    deviance = 2 * torch.xlogy(observed, observed / expected).sum(0)
    assert deviance.max().sqrt() < -NormalDist().inv_cdf(1e-4 / counts.numel() / 2)


def assert_binomial_variance(counts, trial_count, probability):
    """Require the variance of `counts` to be neither larger nor smaller than for independent trials."""
    expected_variance = trial_count * probability * (1 - probability)
    variance_ratio = (counts.double() - trial_count * probability).square().mean().item() / expected_variance
    assert abs(variance_ratio - 1) < 4.5 * math.sqrt((2 + 1 / expected_variance) / counts.numel())


@pytest.mark.parametrize(("counter", "key", "expected"), TEST_VECTORS)
def test_reference_philox_matches_test_vectors(counter, key, expected):
    assert [int(word) for word in run_philox(torch.tensor(counter).unbind(), key)] == expected


@pytest.mark.skipif(get_skip_reason("portable") is not None, reason="needs Triton")
@pytest.mark.parametrize(("counter", "key", "expected"), TEST_VECTORS)
def test_triton_philox_matches_test_vectors(counter, key, expected):
    from tests.utils.scripts.philox_kernel import philox_kernel

    words = torch.tensor([*counter, *key], device=DEVICE)
    philox_kernel[(1,)](words)
    assert words[:4].tolist() == expected


def is_kept_by_documented_definition(seed, dropout_p, batch, head, i, j):
    """Implement the definition in `docs/dropout.md` literally, with its names and in Python integers."""

    def philox(x, key, round_count):
        for round_index in range(round_count):
            product0 = x[0] * 0xD2511F53
            product2 = x[2] * 0xCD9E8D57
            key0 = key[0] + round_index * 0x9E3779B9
            key1 = key[1] + round_index * 0xBB67AE85
            words = (product2 >> 32) ^ x[1] ^ key0, product2, (product0 >> 32) ^ x[3] ^ key1, product0
            x = [word % 2**32 for word in words]
        return x

    state = philox([0] * 4, (seed % 2**32, seed >> 32), 10)
    counter = [(state[0] + head) % 2**32, j // 16, (state[1] + batch) % 2**32, i // 16 * 8 + i % 8]
    bit = j % 2 * 16 + j % 8 // 2 * 4 + i // 8 % 2 * 2 + j // 8 % 2
    bit_planes = [word for round_count in (6, 8, 10) for word in philox(counter, (0, 0), round_count)]
    low_bits = philox(counter, (0, 0), 4)[1]
    high_bits = sum((~word >> bit & 1) << plane for plane, word in enumerate(bit_planes))
    return (high_bits << 32) + low_bits >= math.ceil(dropout_p * 2**44)


@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 0.7321])
def test_mask_matches_documented_definition(dropout_p):
    seed = 0xFEDCBA9876543210
    offsets = 70000, 3, 2**20 + 5, 2**28 + 11
    mask = bb.attention_dropout_mask(seed, (2, 2, 20, 20), dropout_p, DEVICE, offsets=offsets)
    indices = torch.ones(mask.shape).nonzero() + torch.tensor(offsets)
    expected = [is_kept_by_documented_definition(seed, dropout_p, *index) for index in indices.tolist()]
    assert mask.flatten().tolist() == expected


def test_mask_is_stable_across_releases():
    """Users reproduce training runs from their seeds."""
    rows = bb.attention_dropout_mask(0, (1, 1, 2, 32), 0.5)[0, 0].int().tolist()
    assert ["".join(map(str, row)) for row in rows] == [
        "11010110110010001110000000100011",
        "01011010110101011010101101110000",
    ]


def test_probabilities_zero_and_one_and_empty_shape():
    assert not make_drop_mask(1, (2, 2, 99, 99), 0.0).any()
    assert make_drop_mask(1, (2, 2, 99, 99), 1.0).all()
    assert make_drop_mask(1, (2, 0, 9, 9), 0.5).shape == (2, 0, 9, 9)


@pytest.mark.parametrize("offsets", [(0, 2, 0, 0), (1, 0, 0, 0), (0, 0, 37, 0), (0, 0, 0, 1), (1, 1, 9, 71)])
def test_shard_mask_is_slice_of_global_mask(offsets):
    global_mask = make_drop_mask(4, (2, 4, 100, 130), 0.3)
    shard_shape = 1, 2, 41, 59
    expected = global_mask[tuple(slice(start, start + size) for start, size in zip(offsets, shard_shape, strict=True))]
    assert torch.equal(make_drop_mask(4, shard_shape, 0.3, offsets=offsets), expected)


@pytest.mark.parametrize("dropout_p", [1e-5, *PROBABILITIES])
def test_drop_rate_overall_and_along_every_dimension(dropout_p):
    mask = make_drop_mask(11, LARGE_SHAPE, dropout_p)
    assert_binomial_counts(mask.sum(), mask.numel(), dropout_p)
    for dim in range(4):
        counts = mask.sum([other_dim for other_dim in range(4) if other_dim != dim])
        assert_binomial_counts(counts, mask.numel() // len(counts), dropout_p)
    counts_by_block_position = split_into_blocks(mask).sum((0, 1, 2, 4))
    assert_binomial_counts(counts_by_block_position, mask.numel() // 256, dropout_p)


@pytest.mark.parametrize("dropout_p", [2**-13, mark_slow(2**-14)])
def test_shared_low_bits_vary_along_queries_and_keys(dropout_p):
    """At these probabilities, the low bits decide every drop. Each count covers one column or row of dropout words."""
    words = make_drop_mask(14, (1, 2, 8192, 4096), dropout_p).unflatten(3, (-1, 16)).unflatten(2, (-1, 2, 8))
    counts = words.view(torch.uint8).sum(6, dtype=torch.uint8)  # a plain sum would convert the mask to int64
    assert_binomial_variance(counts.sum((2, 3, 4)), 8192 * 16, dropout_p)
    assert_binomial_variance(counts.sum((3, 5)), 2 * 4096, dropout_p)


@pytest.mark.parametrize("dropout_p", PROBABILITIES)
def test_drop_rate_at_each_position_over_consecutive_seeds(dropout_p):
    seed_count = 1000
    counts = sum(make_drop_mask(seed, (2, 2, 48, 48), dropout_p).int() for seed in range(seed_count))
    assert_binomial_counts(counts, seed_count, dropout_p)
    assert_binomial_variance(counts, seed_count, dropout_p)


@pytest.mark.parametrize("dropout_p", INDEPENDENCE_PROBABILITIES)
def test_independence_along_every_dimension(dropout_p):
    """A lag of 8 queries, or of up to 15 keys, pairs scores that share a dropout word."""
    mask = make_drop_mask(12, LARGE_SHAPE, dropout_p)
    dims_and_lags = [*itertools.product((0, 1), (1, 2)), *itertools.product((2, 3), (1, 2, 4, 8, 16, 64))]
    joint_counts = []
    for dim, lag in dims_and_lags:
        first, second = mask.unflatten(dim, (-1, 2, lag)).unbind(dim + 1)
        joint_counts.append((first & second).sum())
    assert_binomial_counts(torch.stack(joint_counts), mask.numel() // 2, dropout_p * dropout_p)
    for dim in (2, 3):
        assert_binomial_variance(mask.sum(dim), mask.shape[dim], dropout_p)
    assert_binomial_variance(split_into_blocks(mask).sum((3, 5)), 256, dropout_p)


@pytest.mark.parametrize("dropout_p", INDEPENDENCE_PROBABILITIES)
def test_independence_across_consecutive_seeds(dropout_p):
    masks = [make_drop_mask(seed, (2, 2, 1024, 1024), dropout_p) for seed in (0, 1, 2, 3, 2**32, 2**32 + 1)]
    pairs = list(itertools.pairwise(masks))
    # A mask must also be independent of the next seed's mask shifted along any dimension, and of its own transpose.
    pairs += [(masks[0], masks[1].roll(1, dim)) for dim in range(4)]
    pairs.append((masks[0], masks[0].mT.roll(1, 0)))
    joint_counts = torch.stack([(first & second).sum() for first, second in pairs])
    assert_binomial_counts(joint_counts, masks[0].numel(), dropout_p * dropout_p)


def test_parity_of_rectangle_corners_is_uniform():
    """A generator that XORs a hash of the row with a hash of the column would pass every pairwise test."""
    mask = make_drop_mask(13, (2, 2, 1024, 1024), 0.5)
    for lag in (1, 8, 16):
        corners = mask.unflatten(3, (-1, 2, lag)).unflatten(2, (-1, 2, lag))
        assert_binomial_counts((corners.sum((3, 6)) % 2).sum(), mask.numel() // 4, 0.5)
