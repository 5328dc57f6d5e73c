"""The host code of the Hopper backend, which allocates workspaces, builds TMA descriptors and launches the kernels."""

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors, ForwardOutputs
from backburn.attn.common.backward_preprocess import BackwardRowStats, preprocess_backward
from backburn.attn.common.bias import align_bias, allocate_dbias_per_key, compute_bias_gradient
from backburn.attn.common.bias_reduce import BiasReduceParams
from backburn.attn.common.combine import SplitKVParams, allocate_partial_outputs, combine_partials
from backburn.attn.common.partial_gradients import allocate_partial_gradient, sum_partial_gradients
from backburn.attn.common.varlen_preprocess import count_row_blocks, make_backward_params, make_forward_params
from backburn.attn.hopper.backward.dkv_reduce import DkvWorkspace, allocate_dkv_parts
from backburn.attn.hopper.backward.dq_reduce import DQ_ACCUM_SUBTILE_SHAPE
from backburn.attn.hopper.backward.kernel import backward_kernel
from backburn.attn.hopper.backward.large_head_dim import (
    STREAMED_BLOCK_SIZE,
    STREAMED_STAT_COUNT,
    large_head_dim_backward_kernel,
)
from backburn.attn.hopper.backward.storage import ROW_STAT_TILE_ROWS, BackwardWorkspace
from backburn.attn.hopper.bias_gradient import SLICE_COLUMNS, bias_gradient_kernel
from backburn.attn.hopper.config import (
    HopperConfig,
    select_backward_passes,
    select_backward_schedule,
    select_config,
    select_dkv_part_stride,
    select_l2_swizzle_size,
    select_large_head_dim_heads_per_work_tile,
    select_last_group_size,
    select_num_splits,
)
from backburn.attn.hopper.descriptors import make_bias_descriptor, make_tile_descriptor
from backburn.attn.hopper.forward import forward_kernel
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, WORK_TILE_ROWS
from backburn.primitives.hopper.epilogue import make_global_output
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams
from backburn.primitives.hopper.tma import TmaBlock, TmaDescriptor, make_tma_descriptor
from backburn.primitives.hopper.wgmma import WGMMA_M
from backburn.runtime.launch import get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_WORK_TILE_ROWS: int = WORK_TILE_ROWS.value
_WARPGROUP_ROWS: int = WGMMA_M.value


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs) -> None:
    """Fill `tensors.out`, `tensors.stats` and `lse`."""
    q, k, v = tensors.q, tensors.k, tensors.v
    params = make_forward_params(tensors, lse, args)
    config = _select_config(tensors, args)
    sm_count = get_device_limits().sm_count
    bias = None if args.bias is None else align_bias(args.bias)

    outputs = ForwardOutputs(out=tensors.out, lse=lse, stats=tensors.stats)
    split_kv = _select_split_kv(q, k, args, sm_count)
    partials, partial_params = allocate_partial_outputs(outputs, params, split_kv)

    batch_head_count = split_kv.num_splits * q.shape[0] * params.num_heads
    m_block_count = count_row_blocks(params.seqlen_q, args, _WORK_TILE_ROWS)
    scheduler = _make_scheduler(q.new_zeros(1, dtype=torch.int32), batch_head_count, m_block_count, args)

    # Shared memory has no space to stage a float32 output or a large head dimension for a TMA store.
    out_descriptor, global_out = None, None
    if args.is_partial or config.is_large_head_dim:
        global_out = make_global_output(partials.out)
    else:
        out_descriptor = make_tile_descriptor(partials.out, _WARPGROUP_ROWS, config.head_dim_padded, args.is_varlen)

    launch_kernel(
        forward_kernel,
        _get_grid_size(scheduler, sm_count),
        config,
        make_tile_descriptor(q, _WARPGROUP_ROWS, config.head_dim_padded, args.is_varlen),
        make_tile_descriptor(k, config.forward_block_n, config.head_dim_padded, args.is_varlen),
        make_tile_descriptor(v, config.forward_block_n, config.head_dim_v_padded, args.is_varlen),
        None if bias is None else make_bias_descriptor(bias, _WARPGROUP_ROWS),
        out_descriptor,
        global_out,
        partials.stats,
        partials.lse,
        partial_params,
        scheduler,
        _get_bias_broadcast_batch_size(q, bias),
        split_kv,
    )
    combine_partials(partials, outputs, params, split_kv)


def backward(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> None:
    """Fill the gradients of the inputs in `gradients`."""
    config = _select_config(tensors, args)
    if config.is_large_head_dim:
        _run_large_head_dim_backward(tensors, gradients, args, config)
    else:
        _run_fused_backward(tensors, gradients, args, config)


def _run_fused_backward(
    tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs, config: HopperConfig
) -> None:
    """Launch the preprocess kernel, `backward_kernel` for dQ, dK and dV, and the reduction of the bias gradient."""
    q, k, v = tensors.q, tensors.k, tensors.v
    batch_size, seqlen_q, num_heads, _ = q.shape
    _, seqlen_k, num_kv_heads, _ = k.shape
    block_m, block_n = config.backward_block_m, _WORK_TILE_ROWS
    sm_count = get_device_limits().sm_count
    is_varlen = args.is_varlen
    is_sparse = _is_sparse(args)
    bias = None if args.bias is None else align_bias(args.bias)
    dbias_per_key = allocate_dbias_per_key(tensors, gradients)

    n_block_count = count_row_blocks(seqlen_k, args, block_n)
    m_block_count = cdiv(seqlen_q, block_m)
    if is_varlen:  # see `_get_m_block_offset` in dq_reduce.py
        m_block_count += seqlen_k // block_n
    # A work tile stores one dBias value per key, so in that case it can cover only one query head.
    needs_single_head = dbias_per_key is not None or _has_mask_per_query_head(args, num_kv_heads)
    gqa_group_size = num_heads // num_kv_heads
    schedule = select_backward_schedule(
        config,
        batch_size * num_heads,
        1 if needs_single_head else gqa_group_size,
        m_block_count,
        n_block_count,
        sm_count,
        is_sparse,
        is_triangular=not is_sparse and args.window_right == 0 and seqlen_q == seqlen_k <= args.window_left + 1,
    )

    dq_split_count = 1 << schedule.log2_dq_splits
    dq_partial = allocate_partial_gradient(gradients.q, dq_split_count)
    # Either `backward_kernel` sums the parts of dK and dV, or it stores each one as a head of its own.
    dkv_part_count = gqa_group_size // schedule.heads_per_work_tile
    dkv_part_stride = select_dkv_part_stride(batch_size * num_kv_heads, n_block_count, sm_count)
    fused_part_count = dkv_part_count if dkv_part_stride else 1
    dk_partial = allocate_partial_gradient(gradients.k, dkv_part_count // fused_part_count)
    dv_partial = allocate_partial_gradient(gradients.v, dkv_part_count // fused_part_count)
    if dq_split_count > 1:
        dq_partial.zero_()  # a dQ tile can have fewer contributing KV blocks than splits
    params = make_backward_params(tensors, gradients._replace(k=dk_partial, v=dv_partial), args)

    # One allocation, and so one memset, holds all counters.
    dq_tiles_per_head = m_block_count * dq_split_count
    dkv_tile_count = schedule.batch_head_count // fused_part_count * n_block_count * MMA_WARPGROUPS.value
    sizes = [1, 1, 1, schedule.batch_head_count, batch_size * num_heads * dq_tiles_per_head, dkv_tile_count]
    counters = q.new_zeros(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    tile_counter, needs_row_max, mean_block_count, completion_semaphores, dq_semaphores, dkv_semaphores = counters
    scheduler = TileSchedulerParams(
        tile_counter, schedule.batch_head_count, schedule.l2_swizzle_size, n_block_count, schedule.last_group_size
    )
    dkv_parts = allocate_dkv_parts(dk_partial, fused_part_count, config.head_dim_padded)
    workspace = BackwardWorkspace(
        needs_row_max,
        mean_block_count if is_sparse else None,
        completion_semaphores,
        dq_semaphores,
        m_block_count,
        DkvWorkspace(dkv_parts, dkv_semaphores, dk_partial.shape[2], fused_part_count, dkv_part_stride or 1),
        schedule.heads_per_work_tile,
        schedule.dq_accum_buffer_count,
        schedule.log2_dq_splits,
        schedule.sweep_count,
    )
    row_stats = preprocess_backward(
        tensors, gradients, args, params, block_m, needs_row_max, block_n, workspace.mean_block_count
    )

    if seqlen_k > block_n:
        accum_head_count = schedule.dq_accum_buffer_count * schedule.heads_per_work_tile
        subtile_count = accum_head_count * dq_tiles_per_head * MMA_WARPGROUPS.value
    else:  # a single KV block writes dQ directly, but the descriptor still needs a tensor
        subtile_count = 1
    head_dim_padded = config.head_dim_padded
    launch_kernel(
        backward_kernel,
        _get_grid_size(scheduler, sm_count),
        config,
        make_tile_descriptor(q, block_m, head_dim_padded, is_varlen),
        make_tile_descriptor(k, block_n, head_dim_padded, is_varlen),
        make_tile_descriptor(v, _WARPGROUP_ROWS, head_dim_padded, is_varlen),
        make_tile_descriptor(gradients.out, block_m, head_dim_padded, is_varlen),
        _make_row_stats_descriptor(row_stats, ROW_STAT_TILE_ROWS.value, block_m),
        None if bias is None else make_bias_descriptor(bias, block_m),
        _allocate_dq_accum(q, subtile_count),
        make_tile_descriptor(dq_partial, _WARPGROUP_ROWS, _WARPGROUP_ROWS, is_varlen),
        make_tile_descriptor(dk_partial, _WARPGROUP_ROWS, head_dim_padded, is_varlen),
        make_tile_descriptor(dv_partial, _WARPGROUP_ROWS, head_dim_padded, is_varlen),
        dbias_per_key,
        params,
        scheduler,
        _get_bias_broadcast_batch_size(q, bias),
        workspace,
    )
    sum_partial_gradients([dq_partial], [gradients.q])
    sum_partial_gradients([dk_partial, dv_partial], [gradients.k, gradients.v])

    def launch_bias_gradient(reduce_params: BiasReduceParams) -> None:
        assert bias is not None
        launch_kernel(
            bias_gradient_kernel,
            min(sm_count, reduce_params.work_tile_count),
            config,
            *[
                make_tile_descriptor(x, _WORK_TILE_ROWS, SLICE_COLUMNS.value, is_varlen)
                for x in (q, k, v, gradients.out)
            ],
            make_bias_descriptor(bias, _WORK_TILE_ROWS),
            row_stats,
            reduce_params,
            params,
        )

    if gradients.bias is not None:
        tile_shape = _WORK_TILE_ROWS, _WORK_TILE_ROWS
        compute_bias_gradient(tensors, gradients, args, dbias_per_key, tile_shape, launch_bias_gradient)


def _run_large_head_dim_backward(
    tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs, config: HopperConfig
) -> None:
    """Launch the preprocess kernel, and `large_head_dim_backward_kernel` once for each pass."""
    batch_size, seqlen_q, num_heads, _ = tensors.q.shape
    _, seqlen_k, num_kv_heads, _ = tensors.k.shape
    sm_count = get_device_limits().sm_count
    streamed_block_size = STREAMED_BLOCK_SIZE.value
    m_block_count = count_row_blocks(seqlen_q, args, _WORK_TILE_ROWS)
    n_block_count = count_row_blocks(seqlen_k, args, _WORK_TILE_ROWS)

    gqa_group_size = num_heads // num_kv_heads
    heads_per_kv_work_tile = select_large_head_dim_heads_per_work_tile(
        batch_size * num_heads,
        1 if _has_mask_per_query_head(args, num_kv_heads) else gqa_group_size,
        n_block_count,
        sm_count,
    )
    dk_partial = allocate_partial_gradient(gradients.k, gqa_group_size // heads_per_kv_work_tile)
    dv_partial = allocate_partial_gradient(gradients.v, gqa_group_size // heads_per_kv_work_tile)
    params = make_backward_params(tensors, gradients._replace(k=dk_partial, v=dv_partial), args)

    passes = select_backward_passes(config, has_softcap=args.softcap is not None)
    needs_row_max, *tile_counters = tensors.q.new_zeros(1 + len(passes), dtype=torch.int32).split(1)
    row_stats = preprocess_backward(tensors, gradients, args, params, streamed_block_size, needs_row_max)

    def make_operand_descriptors(qk_operand: Tensor, dp_operand: Tensor, row_count: int) -> list[TmaDescriptor]:
        return [
            make_tile_descriptor(qk_operand, row_count, config.head_dim_padded, args.is_varlen),
            make_tile_descriptor(dp_operand, row_count, config.head_dim_v_padded, args.is_varlen),
        ]

    # The descriptor of a misaligned tensor refers to a copy. All passes use these copies, so each is made only once.
    q, d_out = (x.base for x in make_operand_descriptors(tensors.q, gradients.out, streamed_block_size))
    k, v = (x.base for x in make_operand_descriptors(tensors.k, tensors.v, streamed_block_size))

    for pass_config, tile_counter in zip(passes, tile_counters, strict=True):
        if pass_config.is_transposed:
            resident_operands = make_operand_descriptors(k, v, _WORK_TILE_ROWS)
            streamed_operands = make_operand_descriptors(q, d_out, streamed_block_size)
            streamed_stats = _make_row_stats_descriptor(row_stats, STREAMED_STAT_COUNT.value, streamed_block_size)
            dq_or_dk = make_global_output(dk_partial)
            dv = make_global_output(dv_partial)
            block_count = n_block_count
            heads_per_work_tile = heads_per_kv_work_tile
        else:
            resident_operands = make_operand_descriptors(q, d_out, _WORK_TILE_ROWS)
            streamed_operands = make_operand_descriptors(k, v, streamed_block_size)
            streamed_stats = None
            dq_or_dk = make_global_output(gradients.q)
            dv = None
            block_count = m_block_count
            heads_per_work_tile = 1
        batch_head_count = batch_size * num_heads // heads_per_work_tile
        scheduler = _make_scheduler(tile_counter, batch_head_count, block_count, args)
        launch_kernel(
            large_head_dim_backward_kernel,
            _get_grid_size(scheduler, sm_count),
            pass_config,
            *resident_operands,
            *streamed_operands,
            streamed_stats,
            row_stats,
            dq_or_dk,
            dv,
            params,
            scheduler,
            _get_bias_broadcast_batch_size(q, bias=None),
            heads_per_work_tile,
        )
    sum_partial_gradients([dk_partial, dv_partial], [gradients.k, gradients.v])


def _select_config(tensors: AttentionTensors, args: AttentionArgs) -> HopperConfig:
    bias_itemsize = 0 if args.bias is None else args.bias.itemsize
    return select_config(tensors.q.shape[3], tensors.v.shape[3], bias_itemsize)


def _select_split_kv(q: Tensor, k: Tensor, args: AttentionArgs, sm_count: int) -> SplitKVParams:
    batch_size, seqlen_q, num_heads, _ = q.shape
    if args.is_varlen:  # the host does not know the sequence lengths
        return SplitKVParams(num_splits=1, batch_size=batch_size)
    work_tile_count = batch_size * num_heads * cdiv(seqlen_q, _WORK_TILE_ROWS)
    keys_per_work_tile = min(k.shape[1], args.window_left + _WORK_TILE_ROWS + args.window_right)
    return SplitKVParams(select_num_splits(work_tile_count, seqlen_q, keys_per_work_tile, sm_count), batch_size)


def _make_scheduler(
    tile_counter: Tensor, batch_head_count: int, block_count: int, args: AttentionArgs
) -> TileSchedulerParams:
    """Return the tile scheduler for a kernel with no dQ reduction."""
    sm_count = get_device_limits().sm_count
    l2_swizzle_size = select_l2_swizzle_size(batch_head_count, block_count, sm_count, _is_sparse(args))
    last_group_size = select_last_group_size(batch_head_count, block_count, sm_count, l2_swizzle_size)
    return TileSchedulerParams(tile_counter, batch_head_count, l2_swizzle_size, block_count, last_group_size)


def _get_grid_size(scheduler: TileSchedulerParams, sm_count: int) -> int:
    """Return the number of persistent CTAs: one for each SM, unless there are fewer tiles."""
    return min(sm_count, scheduler.outer_count * scheduler.block_count)


def _get_bias_broadcast_batch_size(q: Tensor, bias: Tensor | None) -> int:
    """Return how many batch entries read the same bias."""
    return q.shape[0] if bias is not None and bias.shape[0] == 1 else 1


def _is_sparse(args: AttentionArgs) -> bool:
    """Return whether work tiles can be much shorter than the shapes suggest."""
    return args.is_varlen or args.block_metadata is not None


def _has_mask_per_query_head(args: AttentionArgs, num_kv_heads: int) -> bool:
    """Return whether the heads of a GQA group can have different block ranges, and so cannot share a work tile."""
    return args.block_metadata is not None and num_kv_heads % args.block_metadata.shape[1] != 0


def _make_row_stats_descriptor(row_stats: BackwardRowStats, stat_count: int, block_m: int) -> TmaDescriptor:
    return make_tma_descriptor(row_stats.table.pointer, TmaBlock((1, stat_count, block_m), swizzle_bytes=0))


def _allocate_dq_accum(q: Tensor, subtile_count: int) -> TmaDescriptor:
    """Return a descriptor for a new, uninitialized float32 dQ accumulator on the device of `q`."""
    row_count, column_count = DQ_ACCUM_SUBTILE_SHAPE
    dq_accum = q.new_empty(subtile_count * row_count, column_count, dtype=torch.float32)
    return make_tma_descriptor(dq_accum, TmaBlock(DQ_ACCUM_SUBTILE_SHAPE, swizzle_bytes=0))
