"""The decoding kernel. Each program reads one split of the keys of one KV head, once for all of its query heads.

Row `r` of a KV head is query `r // gqa_group_size` of its query head `r % gqa_group_size`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.args import MAX_DECODE_QUERY_COUNT
from backburn.attn.common.block_info import BlockRange, TileCoord, get_block_index, get_block_range, get_split_range
from backburn.attn.common.memory import get_padded_head_dim, load_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import Alibi, add_alibi, add_bias, apply_scale_and_softcap, load_alibi
from backburn.attn.common.seqlen_info import RowIndices, SeqlenInfo, get_q_seqlen_info
from backburn.attn.common.window import get_column_range, get_q_offset, make_window_bounds
from backburn.attn.decode.cache import BatchTable, get_cache_pointers, load_batch_table
from backburn.attn.decode.partials import Outputs, store_partial, store_result
from backburn.attn.decode.scheduler import Schedule, Split, get_split
from backburn.attn.portable.matmul import compute_matmul
from backburn.masks.kernels.evaluate import apply_block_mask
from backburn.primitives.online_softmax import NEG_INF, update_online_softmax
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.runtime.launch import StridedTensor

_MASK_QUERY_COUNT = tl.constexpr(MAX_DECODE_QUERY_COUNT)  # a KV cache, which allows more queries, has no block mask
_PADDING_SCAN_SIZE = tl.constexpr(2048)


class KeyBlock(NamedTuple):
    """The keys of one iteration. A field that is the same for all of them is a scalar."""

    start: tl.tensor
    mask_flags: tl.tensor  # in the block mask
    pages: tl.tensor  # indices into the first dimension of K and V
    is_unmasked: tl.tensor  # nonzero unless the key mask excludes the key


@triton.jit
def _skip_left_padding(block_range: BlockRange, key_mask: BatchTable, split: Split, config: tl.constexpr) -> BlockRange:
    """Return `block_range`, of a call without a block mask, from the block of the first unmasked key on."""
    first_key = split.keys.seqlen
    scan_start = block_range.start * config.block_n
    while scan_start < first_key:
        kv_idx = scan_start + tl.arange(0, _PADDING_SCAN_SIZE)
        is_unmasked = load_batch_table(key_mask, split.batch, kv_idx, kv_idx < first_key)
        first_key = tl.min(tl.where(is_unmasked != 0, kv_idx, first_key))
        scan_start += _PADDING_SCAN_SIZE
    skipped_count = tl.minimum(
        tl.maximum(first_key // config.block_n - block_range.start, 0), block_range.iteration_count
    )
    iteration_count = block_range.iteration_count - skipped_count
    return BlockRange(block_range.start + skipped_count, iteration_count, block_range.index_list)


@triton.jit
def _locate_keys(
    block_range: BlockRange,
    iteration: tl.tensor,
    split: Split,
    tables: tl.tuple,
    params: KernelParams,
    config: tl.constexpr,
) -> KeyBlock:
    """Return the keys of `iteration`, which may be one past the last. `tables` are the block table and the key mask."""
    block_table, key_mask = tables
    n_block, mask_flags = get_block_index(block_range, tl.minimum(iteration, block_range.iteration_count - 1), params)
    kv_start = n_block * config.block_n
    kv_idx = kv_start + tl.arange(0, config.block_n)
    if config.page_size is None:
        pages = split.keys.batch
    elif config.page_size % config.block_n == 0:
        pages = load_batch_table(block_table, split.batch, kv_start // config.page_size, kv_start < split.keys.seqlen)
    else:
        pages = load_batch_table(block_table, split.batch, kv_idx // config.page_size, kv_idx < split.keys.seqlen)
    if key_mask.pointer is None:
        return KeyBlock(kv_start, mask_flags, pages, 1)
    else:
        is_unmasked = load_batch_table(key_mask, split.batch, kv_idx, kv_idx < split.keys.seqlen)
        return KeyBlock(kv_start, mask_flags, pages, is_unmasked)


@triton.jit
def _load_kv_tile(
    tensor: StridedTensor,
    keys: SeqlenInfo,
    block: KeyBlock,
    kv_head: tl.tensor,
    head_dim: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Load a tile of K or V, with zeros for padding and after the last key, where a cache may hold NaN."""
    kv_start = block.start
    offsets = tl.arange(0, config.block_n)
    if config.page_size is None:
        rows = tl.cast(keys.offset + kv_start, tl.int64) + offsets
    elif config.page_size % config.block_n == 0:
        rows = (kv_start % config.page_size).to(tl.int64) + offsets
    elif config.block_n % config.page_size == 0:
        rows = offsets % config.page_size
    else:
        rows = (kv_start + offsets) % config.page_size
    pointers, column_mask = get_cache_pointers(tensor, block.pages, rows, kv_head, head_dim)
    row_mask = (offsets < keys.seqlen - kv_start) & (block.is_unmasked != 0)
    return tl.load(pointers, mask=row_mask[:, None] & column_mask, other=0.0)


@triton.jit
def _load_bias(bias: tl.tuple, rows: RowIndices, kv_idx: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load a tile of `bias`, which is a pointer and its four strides."""
    pointer, batch_stride, head_stride, q_stride, kv_stride = bias
    row_offsets = rows.sequence.batch * batch_stride + rows.head * head_stride + rows.indices * q_stride
    return tl.load(pointer + row_offsets[:, None] + kv_idx[None, :] * kv_stride, mask=mask, other=0.0)


@triton.jit
def decode_kernel(
    inputs: tl.tuple,
    block_table: BatchTable,
    key_mask: BatchTable,
    bias: tl.tuple,
    outputs: Outputs,
    schedule: Schedule,
    kernel_params: KernelParams,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    q, k, v = inputs
    group_size = kernel_params.gqa_group_size
    num_kv_heads = kernel_params.num_heads // group_size
    m_block_count = tl.cdiv(kernel_params.seqlen_q * group_size, config.block_m)
    # Adjacent programs read the same keys, or those of the next head, which are usually adjacent in memory.
    row_start = tl.program_id(0) % m_block_count * config.block_m
    kv_head = tl.program_id(0) // m_block_count % num_kv_heads
    slot = tl.program_id(0) // m_block_count // num_kv_heads
    split = get_split(schedule, slot, kernel_params)
    if split.split_index >= split.split_count:
        return

    batch = split.batch
    first_head = kv_head * group_size
    packed_rows = row_start + tl.arange(0, config.block_m)
    q_idx = packed_rows // group_size
    rows = RowIndices(get_q_seqlen_info(kernel_params, batch), first_head + packed_rows % group_size, q_idx)
    if schedule.slots is None:
        q_offset = get_q_offset(kernel_params, batch)
    else:
        q_offset = (split.keys.seqlen - kernel_params.seqlen_q).to(tl.int64)
    window = make_window_bounds(kernel_params, batch, q_offset, split.keys.seqlen)
    column_start, column_stop = get_column_range(window, q_idx[:, None], q_idx[:, None])
    alibi = Alibi(load_alibi(kernel_params, batch, rows.head[:, None]).slope, q_offset)
    block_range = get_block_range(
        window, first_head, row_start // group_size, kernel_params, config.block_m, config.block_n, is_transposed=False
    )
    if key_mask.pointer is not None:
        block_range = _skip_left_padding(block_range, key_mask, split, config)
    block_range = get_split_range(block_range, split.split_index, split.split_count)

    q_tile = load_tile(q, RowIndices(rows.sequence, rows.head[:, None], q_idx), config.head_dim)
    row_max = tl.full(q_idx.shape, NEG_INF, tl.float32)
    row_sum = tl.zeros(q_idx.shape, tl.float32)
    acc_o = tl.zeros([q_tile.shape[0], get_padded_head_dim(config.head_dim_v)], tl.float32)
    # The keys are located one iteration early. Otherwise, Triton would spend half of its pipeline stages on that load.
    block = _locate_keys(block_range, 0, split, (block_table, key_mask), kernel_params, config)
    for iteration in range(block_range.iteration_count):
        # Loads return in order, so this one must precede the tiles.
        next_block = _locate_keys(block_range, iteration + 1, split, (block_table, key_mask), kernel_params, config)
        k_tile = _load_kv_tile(k, split.keys, block, kv_head, config.head_dim, config)
        v_tile = _load_kv_tile(v, split.keys, block, kv_head, config.head_dim_v, config)
        columns = tl.arange(0, config.block_n)
        kv_idx = block.start + columns
        is_in_window = (kv_idx[None, :] >= column_start) & (kv_idx[None, :] < column_stop)

        qk = compute_matmul(q_tile, k_tile.T, tl.zeros(is_in_window.shape, tl.float32), config)
        scores = apply_scale_and_softcap(qk, kernel_params, q_tile.dtype)
        if kernel_params.pre_bias_scale is not None:
            scores = add_bias(scores, _load_bias(bias, rows, kv_idx, is_in_window), kernel_params)
        scores = tl.where(is_in_window, scores, NEG_INF)
        if key_mask.pointer is not None:
            scores = tl.where(block.is_unmasked[None, :] != 0, scores, NEG_INF)
        if kernel_params.mask.block_metadata is not None:
            # One mask word covers all queries, and the heads of a group have the same mask.
            mask_words = tl.full([1, scores.shape[1]], -1, tl.int32)
            if block.mask_flags != 0:
                mask_words = apply_block_mask(
                    mask_words,
                    kernel_params.mask,
                    block.mask_flags,
                    batch,
                    first_head,
                    0,
                    kv_idx[None, :],
                    _MASK_QUERY_COUNT,
                )
            scores = tl.where(mask_words >> (q_idx[:, None] % _MASK_QUERY_COUNT) & 1 != 0, scores, NEG_INF)
        coord = TileCoord(batch, first_head, 0, block.start)
        scores = add_alibi(scores, alibi, coord, q_idx, columns, kernel_params, is_transposed=False)

        probs, row_max, rescale = update_online_softmax(scores, row_max, kernel_params.scale_log2)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc_o = compute_matmul(probs.to(q_tile.dtype), v_tile, acc_o * rescale[:, None], config)
        block = next_block

    if split.split_count == 1:
        store_result(outputs, rows, (acc_o, row_max, row_sum), kernel_params, config.head_dim_v)
    else:
        store_partial(outputs, schedule, slot, rows, (acc_o, row_max, row_sum), kernel_params)
