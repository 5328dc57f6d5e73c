"""Divide the keys of each sequence into splits, of which each is processed by one CTA per KV head and block of rows.

Without a KV cache, all sequences have the same number of splits. The lengths of a cache are on the device, so
`schedule_kernel` gives each sequence a share of the split budget that is proportional to its number of keys. One long
sequence among short ones then still occupies the whole GPU.

The splits of a sequence have consecutive *slots*, which index the grid and the partial results.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import SeqlenInfo
from backburn.attn.decode import config as decode_config
from backburn.attn.decode.cache import CacheParams, load_validated_batch_index, load_validated_pages
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.runtime.launch import DeviceAssertConfig, Int64, launch_kernel

_BLOCK_SIZE = tl.constexpr(512)
_SEQUENCE_FIELD_COUNT = tl.constexpr(2)  # the first slot and the number of splits
_SLOT_FIELD_COUNT = tl.constexpr(6)  # the fields of `Split`, with three for `keys`


class Schedule(NamedTuple):
    """The splits of one call. It has either `splits_per_sequence`, or the two tables that `schedule_kernel` fills."""

    slot_count: int
    splits_per_sequence: int | None = None
    sequences: Tensor | None = None  # int32 [B, _SEQUENCE_FIELD_COUNT]
    slots: Tensor | None = None  # int32 [slot_count, _SLOT_FIELD_COUNT]


class Split(NamedTuple):
    """Split `split_index` of the `split_count` splits of sequence `batch`. An unused slot has no smaller index."""

    batch: tl.tensor
    split_index: tl.tensor
    split_count: tl.tensor
    keys: SeqlenInfo  # of the whole sequence


@dataclass(frozen=True)
class _ScheduleConfig(PdlConfig, DeviceAssertConfig):
    min_keys_per_split: int

    def get_compiler_options(self) -> dict[str, int]:
        return PdlConfig.get_compiler_options(self) | DeviceAssertConfig.get_compiler_options(self)


@triton.jit
def get_split(schedule: Schedule, slot: tl.tensor, params: KernelParams) -> Split:
    if schedule.slots is None:
        batch = slot // schedule.splits_per_sequence
        keys = SeqlenInfo(batch, 0, params.seqlen_k, 0)
        return Split(batch, slot % schedule.splits_per_sequence, schedule.splits_per_sequence, keys)
    else:
        fields = schedule.slots + slot * _SLOT_FIELD_COUNT
        keys = SeqlenInfo(tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 5), 0)
        return Split(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), keys)


@triton.jit
def _store_splits(schedule: Schedule, slots: tl.tensor, splits: Split, mask: tl.tensor) -> None:
    keys = splits.keys
    fields = splits.batch, splits.split_index, splits.split_count, keys.batch, keys.offset, keys.seqlen
    for field_index in tl.static_range(_SLOT_FIELD_COUNT):
        tl.store(schedule.slots + slots * _SLOT_FIELD_COUNT + field_index, fields[field_index], mask=mask)


@triton.jit
def get_slot_range(schedule: Schedule, batch: tl.tensor) -> tl.tuple:
    """Return the first slot and the number of splits of the sequence `batch`."""
    if schedule.sequences is None:
        return batch * schedule.splits_per_sequence, schedule.splits_per_sequence
    else:
        fields = schedule.sequences + batch * _SEQUENCE_FIELD_COUNT
        return tl.load(fields), tl.load(fields + 1)


@triton.jit
def _load_key_range(cache: CacheParams, batch: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the int64 `[start, stop)` of the keys of the sequences `batch`, which is empty where `mask` is false."""
    stop = tl.load(cache.seqlens + batch, mask=mask, other=0).to(tl.int64)
    start = tl.zeros_like(stop)
    if cache.left_padding is not None:
        start += tl.load(cache.left_padding + batch, mask=mask, other=0)
    return start, stop


@triton.jit
def _count_attended_keys(cache: CacheParams, batch: tl.tensor, mask: tl.tensor, max_key_count: tl.tensor) -> tl.tensor:
    """The result is never negative, so an invalid length cannot move the slots of another sequence out of bounds."""
    start, stop = _load_key_range(cache, batch, mask)
    return tl.minimum(tl.maximum(stop - start, 0), max_key_count)


@triton.jit
def _load_validated_keys(cache: CacheParams, batch: tl.tensor) -> SeqlenInfo:
    start, stop = _load_key_range(cache, batch, mask=True)
    tl.device_assert((stop >= 0) & (stop <= cache.capacity), "cache_seqlens must be from 0 to the cache's capacity")
    tl.device_assert((start >= 0) & (start <= stop), "cache_leftpad must be from 0 to cache_seqlens")
    if cache.block_table.pointer is not None:
        column_count = tl.cdiv(stop.to(tl.int32), cache.page_size)
        for column_start in range(0, column_count, _BLOCK_SIZE):
            columns = column_start + tl.arange(0, _BLOCK_SIZE)
            load_validated_pages(cache, batch, columns, columns < column_count)
    return SeqlenInfo(load_validated_batch_index(cache, batch), start.to(tl.int32), (stop - start).to(tl.int32), 0)


@triton.jit
def schedule_kernel(
    cache: CacheParams, schedule: Schedule, max_key_count: tl.tensor, max_split_count: tl.tensor, config: tl.constexpr
) -> None:
    """Each program validates one sequence and fills its slots: its share of the split budget, and one more."""
    wait_for_grid_dependency()
    batch = tl.program_id(0)
    batch_size = tl.num_programs(0)
    keys = _load_validated_keys(cache, batch)

    keys_before = tl.zeros([_BLOCK_SIZE], tl.int64)
    keys_after = tl.zeros([_BLOCK_SIZE], tl.int64)
    for batch_start in range(0, batch_size, _BLOCK_SIZE):
        batches = batch_start + tl.arange(0, _BLOCK_SIZE)
        key_counts = _count_attended_keys(cache, batches, batches < batch_size, max_key_count)
        keys_before += tl.where(batches < batch, key_counts, 0)
        keys_after += tl.where(batches > batch, key_counts, 0)
    key_count = tl.minimum(keys.seqlen, max_key_count)
    key_start = tl.sum(keys_before)
    total_key_count = tl.maximum(key_start + key_count + tl.sum(keys_after), 1)

    split_budget = schedule.slot_count - batch_size
    slot_start = (key_start * split_budget // total_key_count).to(tl.int32) + batch
    slot_stop = ((key_start + key_count) * split_budget // total_key_count).to(tl.int32) + batch + 1
    slot_stop = tl.where(batch == batch_size - 1, schedule.slot_count, slot_stop)
    share = tl.minimum(key_count * split_budget // total_key_count, key_count // config.min_keys_per_split)
    split_count = tl.maximum(tl.minimum(share, max_split_count), 1).to(tl.int32)

    tl.store(schedule.sequences + batch * _SEQUENCE_FIELD_COUNT, slot_start)
    tl.store(schedule.sequences + batch * _SEQUENCE_FIELD_COUNT + 1, split_count)
    for first_slot in range(slot_start, slot_stop, _BLOCK_SIZE):
        slots = first_slot + tl.arange(0, _BLOCK_SIZE)
        _store_splits(schedule, slots, Split(batch, slots - slot_start, split_count, keys), slots < slot_stop)


def make_uniform_schedule(batch_size: int, max_key_count: int, max_split_count: int) -> Schedule:
    """Return the schedule for sequences that each attend to at most `max_key_count` keys."""
    split_count = max(1, min(max_split_count, max_key_count // decode_config.MIN_KEYS_PER_SPLIT))
    return Schedule(batch_size * split_count, splits_per_sequence=split_count)


def make_cache_schedule(
    cache: CacheParams, max_key_count: int, split_budget: int, max_split_count: int | None
) -> Schedule:
    """Launch `schedule_kernel`. A failed device assertion stops the stream, so no later kernel reads a bad index."""
    batch_size = len(cache.seqlens)
    max_split_count = min(max_key_count // decode_config.MIN_KEYS_PER_SPLIT, max_split_count or split_budget)
    slot_count = batch_size + (min(split_budget, batch_size * max_split_count) if max_split_count > 1 else 0)
    sizes = [batch_size * _SEQUENCE_FIELD_COUNT.value, slot_count * _SLOT_FIELD_COUNT.value]
    sequences, slots = cache.seqlens.new_empty(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    schedule = Schedule(slot_count, sequences=sequences, slots=slots)
    config = _ScheduleConfig(decode_config.MIN_KEYS_PER_SPLIT)
    launch_kernel(schedule_kernel, batch_size, config, cache, schedule, Int64(max_key_count), max_split_count)
    return schedule
