"""The splits of a KV cache follow its lengths, and not its capacity."""

import pytest
import torch

from backburn.attn.args import KvCacheLayout
from tests.utils.environment import DEVICE, get_skip_reason

pytestmark = pytest.mark.skipif(bool(get_skip_reason("portable")), reason="needs the portable kernels")
CAPACITY = 2**20
SPLIT_BUDGET = 32


def get_split_counts(seqlens, max_key_count=CAPACITY, max_split_count=None):
    """Return the number of splits of each sequence, after checking that each split has exactly one slot."""
    from backburn.attn.decode.cache import make_cache_params
    from backburn.attn.decode.scheduler import make_cache_schedule

    layout = KvCacheLayout(torch.tensor(seqlens, dtype=torch.int32, device=DEVICE))
    cache = make_cache_params(torch.empty(len(seqlens), CAPACITY, 0, 0), layout)
    schedule = make_cache_schedule(cache, max_key_count, SPLIT_BUDGET, max_split_count)
    sequences = schedule.sequences.view(len(seqlens), -1).tolist()
    slots = schedule.slots.view(schedule.slot_count, -1)[:, :3].tolist()
    used_slots = {slot: (batch, index) for slot, (batch, index, count) in enumerate(slots) if index < count}
    assert used_slots == {
        first_slot + index: (batch, index)
        for batch, (first_slot, count) in enumerate(sequences)
        for index in range(count)
    }
    return [count for _, count in sequences]


@pytest.mark.parametrize(
    ("seqlens", "expected"),
    [
        ([0, 0], [1, 1]),
        ([0, 63, 300], [1, 1, 4]),  # the tests' shortest split has 64 keys
        ([8192] * 4, [8] * 4),
        ([100, CAPACITY, 100], [1, 31, 1]),
        ([5000] * 40, [1] * 40),
    ],
)
def test_splits_are_proportional_to_lengths(seqlens, expected):
    assert get_split_counts(seqlens) == expected


def test_window_and_max_split_count_limit_splits():
    assert get_split_counts([CAPACITY, 130], max_key_count=256) == [4, 2]
    assert get_split_counts([CAPACITY, 130], max_split_count=3) == [3, 1]
    assert get_split_counts([CAPACITY], max_split_count=1) == [1]
