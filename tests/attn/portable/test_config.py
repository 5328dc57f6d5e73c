"""Invariants of the portable backend's tile sizes."""

import itertools

import pytest
import torch

from backburn.masks.block_layout import MASK_BLOCK_SIZE

pytest.importorskip("triton")


@pytest.mark.parametrize("shared_memory_bytes", [99 * 1024, 227 * 1024])
def test_every_block_size_divides_the_mask_block_size(shared_memory_bytes):
    """The block mask, the varlen padding and the width of a broadcast bias all rely on this."""
    from backburn.attn.portable.config import select_configs

    cases = itertools.product([64, 128, 256, 512], [torch.float16, torch.float32], [False, True])
    for head_dim, dtype, has_bias in cases:
        for config in select_configs(head_dim, head_dim, dtype, has_bias, "ieee", shared_memory_bytes):
            assert MASK_BLOCK_SIZE % config.block_m == 0, config
            assert MASK_BLOCK_SIZE % config.block_n == 0, config
