"""The chunk sizes of linear cross-entropy, and the memory that they imply."""

import pytest
import torch

from backburn.losses.linear import chunking
from backburn.losses.linear.args import LinearLossArgs
from backburn.losses.options import LossOptions

OPTIONS = LossOptions._make([None] * len(LossOptions._fields))
SHARD_OPTIONS = OPTIONS._replace(class_count=2**20)


def make_args(token_count, hidden_size, vocabulary_size, dtype=torch.bfloat16, **overrides):
    fields = dict.fromkeys(LinearLossArgs._fields)
    fields |= {"options": OPTIONS, "reduction": "mean", "needs_dx": True, "needs_d_weight": True}
    x, weight = (torch.empty(size, hidden_size, dtype=dtype, device="meta") for size in (token_count, vocabulary_size))
    return LinearLossArgs(**fields | {"x": x, "weight": weight} | overrides)


@pytest.mark.parametrize(
    ("args", "chunk_size", "sum_dtype"),
    [
        (make_args(12288, 4096, 151936), 6144, torch.bfloat16),
        (make_args(12288, 4096, 151936, torch.float16), 4096, torch.float32),
        (make_args(16384, 2048, 128256), 4096, torch.float32),
        (make_args(16384, 2048, 128256, needs_d_weight=False), 1024, torch.float32),
        (make_args(16384, 4096, 151936, options=SHARD_OPTIONS, reduction="none"), 4096, torch.float32),
        (make_args(16384, 2048, 128256, options=SHARD_OPTIONS, needs_d_weight=False), 4096, torch.float32),
    ],
    ids=["two chunks", "float16", "four chunks", "frozen weight", "shard", "frozen shard"],
)
def test_chunk_size_and_sum_dtype(args, chunk_size, sum_dtype):
    assert (chunking.get_chunk_size(args), chunking.get_weight_sum_dtype(args)) == (chunk_size, sum_dtype)


def test_per_token_losses_keep_a_single_chunk_for_more_tokens():
    assert not chunking.has_single_chunk(make_args(12288, 4096, 151936))
    assert chunking.has_single_chunk(make_args(12288, 4096, 151936, reduction="none"))


@pytest.mark.parametrize("hidden_size", [576, 2048, 4096])
def test_logits_and_weight_gradient_stay_within_the_documented_memory(hidden_size):
    vocabulary_size = 151936
    max_bytes = vocabulary_size * (2 * 4096 + 4 * hidden_size)
    for token_count in range(1, 40000, 333):
        args = make_args(token_count, hidden_size, vocabulary_size)
        itemsize = 2 if chunking.has_single_chunk(args) else chunking.get_weight_sum_dtype(args).itemsize
        assert vocabulary_size * (2 * chunking.get_chunk_size(args) + itemsize * hidden_size) <= max_bytes
