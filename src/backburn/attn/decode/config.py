"""Select the tile sizes and the number of splits of the decoding kernel. They were tuned on an H100."""

import functools
from dataclasses import dataclass

import torch

from backburn.attn.common.memory import get_padded_head_dim
from backburn.attn.portable.config import MatmulPrecision
from backburn.masks.block_layout import MASK_BLOCK_SIZE
from backburn.primitives.pdl import PdlConfig

MIN_KEYS_PER_SPLIT = 256
# The lengths of a KV cache differ, and smaller splits leave fewer SMs idle while the longest ones finish.
CACHE_CTAS_PER_SM = 4

_MIN_BLOCK_SIZE = 16  # a tensor core needs it
_MAX_BLOCK_M = 64
_MAX_BLOCK_N_BY_BLOCK_M = {16: 256, 32: 64, 64: 64}  # larger tiles would spill registers
_MAX_Q_TILE_BYTES = 16 * 1024
# An SM then holds one CTA. With several, the last wave would crowd onto a few SMs, which cannot saturate the memory.
_STAGE_FRACTION_OF_SHARED_MEMORY = 0.3
# From this many CTAs on, the last wave is negligible. Smaller tiles then let the CTAs of an SM hide each other's
# prologues, which dominate if the sequences are short.
LARGE_GRID_CTAS_PER_SM = 16

_SATURATING_SM_FRACTION = 0.5  # this many busy SMs use all of the memory bandwidth
_COST_PER_SPLIT = 0.035  # relative to the whole call
_SPLIT_CANDIDATE_COUNT = 4


@dataclass(frozen=True)
class DecodeConfig(PdlConfig):
    """A tile has `block_m` rows, each of which is one query of one head, and `block_n` keys."""

    head_dim: int
    head_dim_v: int
    precision: MatmulPrecision
    page_size: int | None
    block_m: int
    block_n: int
    num_stages: int

    def get_compiler_options(self) -> dict[str, int]:
        return {"num_stages": self.num_stages, **super().get_compiler_options()}


def _clamp_block_size(size: int, maximum: int) -> int:
    """Round `size` down to a power of two from `_MIN_BLOCK_SIZE` to `maximum`."""
    return 1 << (max(_MIN_BLOCK_SIZE, min(size, maximum)).bit_length() - 1)


@functools.cache
def select_config(
    row_count: int,
    head_dims: tuple[int, int],
    dtype: torch.dtype,
    precision: MatmulPrecision,
    page_size: int | None,
    has_bias: bool,
    has_block_mask: bool,
    has_large_grid: bool,
    shared_memory_bytes: int,
) -> DecodeConfig:
    """Return the configuration for `row_count` rows per KV head. `head_dims` are those of `q` and `v`."""
    k_row_bytes, v_row_bytes = (get_padded_head_dim(head_dim) * dtype.itemsize for head_dim in head_dims)
    if precision == "bf16x6" and max(head_dims) > 128:  # as in the portable kernels
        precision = "ieee"
    max_block_m = min(_MAX_BLOCK_M, _MAX_Q_TILE_BYTES // max(k_row_bytes, v_row_bytes))
    block_m = _clamp_block_size(2 * row_count - 1, max_block_m)

    max_block_n = _MAX_BLOCK_N_BY_BLOCK_M[block_m] // (2 if has_bias or dtype == torch.float32 else 1)
    if has_block_mask:
        max_block_n = min(max_block_n, MASK_BLOCK_SIZE)
    key_bytes = k_row_bytes + v_row_bytes
    stage_bytes = int(shared_memory_bytes * _STAGE_FRACTION_OF_SHARED_MEMORY) // (2 if has_large_grid else 1)
    block_n = _clamp_block_size(stage_bytes // key_bytes, max_block_n)
    num_stages = max(1, min(3, (shared_memory_bytes - block_m * k_row_bytes) // (block_n * key_bytes)))
    return DecodeConfig(*head_dims, precision, page_size, block_m, block_n, num_stages)


@functools.cache
def select_split_count(ctas_per_split: int, sm_count: int) -> int:
    """Return the number of splits for sequences of equal length, which have `ctas_per_split` CTAs in all."""
    min_split_count = max(1, sm_count // ctas_per_split)

    def estimate_time(split_count: int) -> float:
        full_wave_count, remainder = divmod(split_count * ctas_per_split, sm_count)
        last_wave_time = max(remainder / sm_count, _SATURATING_SM_FRACTION) if remainder else 0
        return (full_wave_count + last_wave_time) / split_count * (1 + _COST_PER_SPLIT * split_count)

    return min(range(min_split_count, min_split_count + _SPLIT_CANDIDATE_COUNT), key=estimate_time)


def select_split_budget(ctas_per_split: int, sm_count: int) -> int:
    """Return the number of splits that the sequences of a KV cache share. Each split has `ctas_per_split` CTAs."""
    return CACHE_CTAS_PER_SM * sm_count // ctas_per_split
