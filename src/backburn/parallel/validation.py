"""Validate the arguments of ring attention and build its schedule. Nothing here communicates with other ranks."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import AttentionOptions
from backburn.attn.shards import normalize_call_without_mask
from backburn.attn.validation import ScoreShape, validate_mask
from backburn.masks.mask import Mask
from backburn.masks.rules import get_rule_tensors
from backburn.masks.slicing import MaskSlicer
from backburn.parallel.ring_schedule import RingSchedule
from backburn.parallel.ring_step import RingCall
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.validation import normalize_count


class NormalizedRingCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    call: RingCall  # without a seed, which the ranks must agree on first
    mask_checksum: int | None


class _MaskCacheKey(NamedTuple):
    world_size: int
    chunk_size: int
    device: torch.device
    stream: int | None
    is_inference_mode: bool


class _MaskSummary(NamedTuple):
    cache_key: _MaskCacheKey
    slicer: MaskSlicer
    masked_chunk_pairs: frozenset[tuple[int, int]]
    checksum: int


# Computing a summary synchronizes with the device, so the most recent summary of each mask is cached.
_mask_summaries: weakref.WeakKeyDictionary[Mask, _MaskSummary] = weakref.WeakKeyDictionary()


def normalize_ring_call(
    q: Tensor, k: Tensor, v: Tensor, world_size: int, options: AttentionOptions, offsets: object = (0, 0)
) -> NormalizedRingCall:
    q, k, v, args = normalize_call_without_mask(q, k, v, options)
    if any(hasattr(x, "to_local") for x in (q, k, v, args.sinks, args.alibi_slopes)):
        raise TypeError(
            "context_attention does not support DTensor: pass `to_local()`, and the indices of its first batch entry "
            "and head as `offsets`"
        )
    batch_head_offset = _normalize_offsets(offsets)
    batch_size, seqlen, num_heads, _ = q.shape
    _, seqlen_k, num_kv_heads, _ = k.shape
    if seqlen_k != seqlen or seqlen % 2:
        raise ValueError(
            f"q and k must have the same even length on each rank, got {seqlen} and {seqlen_k}: pad the sequence to a "
            f"multiple of {2 * world_size}, and split it with `bb.parallel.shard`"
        )

    mask = options.get("mask")
    depends_on_positions = mask is not None or args.alibi_slopes is not None or args.dropout_p > 0
    schedule = RingSchedule(world_size, seqlen // 2, args.window_left, args.window_right, depends_on_positions)
    if q.numel() == 0 or k.numel() == 0:  # an empty window leaves only the local step, so nothing is sent
        schedule = schedule._replace(window_left=0, window_right=0)

    if mask is None:
        mask_slicer = MaskSlicer(None, q.device)
        mask_checksum = None
    else:
        if not isinstance(mask, Mask):
            raise TypeError(f"mask must be a `bb.masks.Mask` of the whole sequence, got {type(mask).__name__}")
        global_seqlen = world_size * seqlen
        score_shape = ScoreShape(batch_size, num_heads, global_seqlen, global_seqlen, num_kv_heads, is_varlen=False)
        validate_mask(mask, q, score_shape)
        summary = _get_mask_summary(mask, schedule, q.device)
        schedule = schedule._replace(masked_chunk_pairs=summary.masked_chunk_pairs)
        mask_slicer = summary.slicer
        mask_checksum = summary.checksum
    call = RingCall(schedule, args, mask_slicer, get_forced_backend(), batch_head_offset)
    return NormalizedRingCall(q, k, v, call, mask_checksum)


def _normalize_offsets(offsets: object) -> tuple[int, int]:
    if not isinstance(offsets, (tuple, list)) or len(offsets) != 2:
        raise ValueError(f"offsets must be two ints, (batch, head), got {offsets!r}")
    batch_offset, head_offset = (normalize_count("offsets", offset, "two ints") for offset in offsets)
    return batch_offset, head_offset


def _get_mask_summary(mask: Mask, schedule: RingSchedule, device: torch.device) -> _MaskSummary:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    cache_key = _MaskCacheKey(
        schedule.world_size, schedule.chunk_size, device, stream, torch.is_inference_mode_enabled()
    )
    cached = _mask_summaries.get(mask)
    if _is_capturing(device):
        # A CUDA graph capture cannot synchronize, so it skips only the chunk pairs that an eager call found. It gets a
        # new slicer, because the graph must own the mask slices that it reads.
        masked_chunk_pairs: frozenset[tuple[int, int]] = frozenset()
        if (
            cached is not None
            and cached.cache_key.world_size == schedule.world_size
            and cached.cache_key.chunk_size == schedule.chunk_size
        ):
            masked_chunk_pairs = cached.masked_chunk_pairs
        return _MaskSummary(cache_key, MaskSlicer(mask, device), masked_chunk_pairs, checksum=0)
    if cached is None or cached.cache_key != cache_key:
        slicer = MaskSlicer(mask, device)
        masked_chunk_pairs = _find_masked_chunk_pairs(slicer, schedule)
        checksum = hash(tuple(_compute_checksum(x) for x in get_rule_tensors(slicer.rules)))
        _mask_summaries[mask] = _MaskSummary(cache_key, slicer, masked_chunk_pairs, checksum)
    return _mask_summaries[mask]


def _find_masked_chunk_pairs(slicer: MaskSlicer, schedule: RingSchedule) -> frozenset[tuple[int, int]]:
    chunk_count = 2 * schedule.world_size
    seqlen = chunk_count * schedule.chunk_size
    is_key_unmasked = torch.stack(
        [slicer.find_unmasked_keys(schedule.get_chunk_positions(q_chunk), seqlen) for q_chunk in range(chunk_count)]
    )
    is_pair_masked = ~is_key_unmasked.view(chunk_count, chunk_count, schedule.chunk_size).any(2)
    return frozenset((q_chunk, kv_chunk) for q_chunk, kv_chunk in is_pair_masked.nonzero().tolist())


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _compute_checksum(x: Tensor) -> tuple[int, ...]:
    """Return a checksum of `x`. Summing the prefix sums makes it depend on the order of the elements."""
    chunks = x.flatten().split(2**22)  # bounds the size of the temporaries
    return tuple(torch.stack([chunk.cumsum(0).sum() for chunk in chunks]).tolist())
