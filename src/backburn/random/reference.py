"""Philox4x32 and the dropout masks in PyTorch. Unsigned 32-bit words are stored in int64 tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backburn.random.spec import (
    BIT_PLANE_COUNT,
    ELEMENTS_PER_PHILOX_CALL,
    PHILOX_KEY_INCREMENTS,
    PHILOX_MULTIPLIERS,
    get_attention_threshold,
    get_element_threshold,
)
from backburn.runtime.tensor_utils import cdiv

_UINT32_MASK = 2**32 - 1
_CPU_CHUNK_SIZE = 2**19  # elements; the intermediate tensors stay in the cache
_GPU_CHUNK_SIZE = 2**24  # elements; the kernels take longer than their launches


def run_philox(
    state: Sequence[Tensor], key: Sequence[Tensor | int], first_round: int = 0, round_count: int = 10
) -> list[Tensor]:
    """Apply `round_count` rounds of Philox4x32, from `first_round` on. `state` has four words and `key` two."""
    x0, x1, x2, x3 = state
    for round_index in range(first_round, first_round + round_count):
        product0 = x0 * PHILOX_MULTIPLIERS[0]
        product2 = x2 * PHILOX_MULTIPLIERS[1]
        key0 = key[0] + round_index * PHILOX_KEY_INCREMENTS[0]
        key1 = key[1] + round_index * PHILOX_KEY_INCREMENTS[1]
        words = (product2 >> 32) ^ x1 ^ key0, product2, (product0 >> 32) ^ x3 ^ key1, product0
        x0, x1, x2, x3 = (word & _UINT32_MASK for word in words)
    return [x0, x1, x2, x3]


def _split_seed(seed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the low and the high word of `seed`."""
    return seed & _UINT32_MASK, (seed >> 32) & _UINT32_MASK


def _generate_dropout_bits(
    seed: Tensor, dropout_p: float, batch: Tensor, head: Tensor, word_rows: Tensor, word_columns: Tensor
) -> Tensor:
    """Return the dropout words at the broadcast indices. A set bit marks a dropped score."""
    threshold = get_attention_threshold(dropout_p)
    philox_state = run_philox([torch.zeros_like(seed)] * 4, _split_seed(seed))
    key = 0, 0
    counter = (philox_state[0] + head) & _UINT32_MASK, word_columns, (philox_state[1] + batch) & _UINT32_MASK, word_rows
    state = run_philox(counter, key, first_round=0, round_count=4)
    dropped_bits = torch.where(state[1] <= threshold.low_bits & _UINT32_MASK, _UINT32_MASK, 0)
    # This is a bit-sliced comparison of 32 random numbers with the threshold, from the least significant bit upward.
    for plane in range(BIT_PLANE_COUNT):
        if plane % 4 == 0:  # every two rounds yield four bit planes
            state = run_philox(state, key, first_round=4 + plane // 2, round_count=2)
        zero_bits = state[plane % 4]  # set where this bit of the random number is 0
        dropped_bits = dropped_bits | zero_bits if threshold.bit_planes[plane] else dropped_bits & zero_bits
    return dropped_bits


def compute_attention_keep_mask(
    seed: Tensor, dropout_p: float, batch_indices: Tensor, head_range: range, q_range: range, kv_range: range
) -> Tensor:
    """Return a bool `[B, H, Sq, Sk]` for these global indices that is True where attention dropout keeps a score.

    `dropout_p` must be in (0, 1].
    """

    def make_indices(start: int, stop: int, dim: int) -> Tensor:
        """Return `arange(start, stop)`, shaped to broadcast as dimension `dim` of a 4-D tensor."""
        return torch.arange(start, stop, device=seed.device).view(-1, *[1] * (3 - dim))

    # A block of 16 x 16 scores has one column of 8 dropout words.
    word_rows = make_indices(q_range.start // 16 * 8, cdiv(q_range.stop, 16) * 8, dim=2)
    word_columns = make_indices(kv_range.start // 16, cdiv(kv_range.stop, 16), dim=3)
    batch = batch_indices.view(-1, 1, 1, 1)
    head = make_indices(head_range.start, head_range.stop, dim=1)
    dropout_words = _generate_dropout_bits(seed, dropout_p, batch, head, word_rows, word_columns)

    # Within a block, `q_idx % 8` selects the word. `q_idx // 8` and `kv_idx` select the bit.
    q_half = make_indices(0, 2, dim=0)
    kv_idx = make_indices(0, 16, dim=3)
    bit_values = 1 << (kv_idx % 2 * 16 + kv_idx % 8 // 2 * 4 + q_half * 2 + kv_idx // 8).int()
    # The dimensions are [B, H, query blocks, 2, 8, key blocks, 16].
    is_kept = (dropout_words.int().unflatten(2, (-1, 1, 8))[..., None] & bit_values) == 0
    aligned_mask = is_kept.flatten(5).flatten(2, 4)
    return aligned_mask.narrow(2, q_range.start % 16, len(q_range)).narrow(3, kv_range.start % 16, len(kv_range))


def fill_element_keep_mask(seed: Tensor, dropout_p: float, keep_mask: Tensor) -> Tensor:
    """Set the contiguous bool tensor `keep_mask` to True where elementwise dropout keeps an element, and return it.

    `seed` may be a result of `make_shard_seed`, which describes its layout.
    """
    is_unaligned = seed.dim() == 2  # each element of such a shard needs its own Philox call
    seed, *shard_layout = seed.flatten()
    key = _split_seed(seed)
    threshold = get_element_threshold(dropout_p)
    chunk_size = _CPU_CHUNK_SIZE if keep_mask.is_cpu else _GPU_CHUNK_SIZE
    index_step = 1 if is_unaligned else ELEMENTS_PER_PHILOX_CALL
    for chunk_index, chunk in enumerate(keep_mask.view(-1).split(chunk_size)):
        indices = torch.arange(0, len(chunk), index_step, device=keep_mask.device) + chunk_index * chunk_size
        if shard_layout:
            indices = _convert_to_global_indices(indices, shard_layout)
        philox_offset = indices // ELEMENTS_PER_PHILOX_CALL
        zero = torch.zeros_like(philox_offset)
        words = torch.stack(run_philox([philox_offset & _UINT32_MASK, philox_offset >> 32, zero, zero + 1], key), 1)
        random_numbers = torch.stack([words & 0xFFFF, words >> 16], 2).flatten(1)
        if is_unaligned:
            random_numbers = random_numbers.gather(1, indices[:, None] % ELEMENTS_PER_PHILOX_CALL)
        chunk.copy_(random_numbers.flatten()[: len(chunk)] >= threshold)
    return keep_mask


def _convert_to_global_indices(local_indices: Tensor, shard_layout: Sequence[Tensor]) -> Tensor:
    """Convert flat indices in a shard to flat indices in the global tensor. See `make_shard_seed`."""
    first_index, *runs_and_gaps = shard_layout
    global_indices = first_index + local_indices
    for run_length, gap in zip(runs_and_gaps[0::2], runs_and_gaps[1::2], strict=True):
        global_indices = global_indices + local_indices // run_length * gap
    return global_indices
