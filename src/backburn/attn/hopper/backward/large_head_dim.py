"""The backward for head dimensions over 128, where dK, dV and a dQ subtile do not fit in a warpgroup's registers.

The kernel runs in passes: one for dQ, then one or two for dK and dV. Each pass has the warp roles of the forward: one
producer warp, and two MMA warpgroups that accumulate the gradient of 64 resident rows each. That takes seven or eight
GEMMs per tile instead of five, but no two CTAs add to the same output, so there are no semaphores.

All passes share their code by naming each operand for the GEMM that it enters:

    Pass                        Resident QK and dP operands     Streamed QK and dP operands
    dQ                          Q, dO                           K, V
    dK and dV (`is_transposed`) K, V                            Q, dO
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from backburn.attn.common.backward_preprocess import DELTA, LSE_LOG2, ROW_MAX, BackwardRowStats, load_row_stats
from backburn.attn.common.block_info import TileCoord, get_block_index, get_block_range
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import add_alibi, apply_scale_and_softcap, apply_softcap_backward, load_alibi
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info, get_q_seqlen_info, locate_block
from backburn.attn.common.softmax import compute_d_scores, compute_probs
from backburn.attn.common.window import get_window_bounds
from backburn.attn.hopper.descriptors import get_tile_coords, store_output_rows
from backburn.attn.hopper.dropout import apply_dropout, generate_dropout_words
from backburn.attn.hopper.mask import apply_mask, compute_mask_words, get_mask_flags
from backburn.attn.hopper.work_tile import (
    MMA_WARPGROUPS,
    WORK_TILE_FIELDS,
    WORK_TILE_ROWS,
    WorkTile,
    decode_batch_head,
    read_work_tile,
    write_work_tile,
)
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.compat import async_load
from backburn.primitives.hopper.epilogue import GlobalOutput
from backburn.primitives.hopper.metadata import (
    METADATA_STAGES,
    allocate_metadata,
    get_metadata_buffer,
    read_metadata,
    write_metadata,
)
from backburn.primitives.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_release_after_loads,
    consumer_wait,
    get_stage_buffer,
    get_stage_index,
)
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams, create_work_pipeline, run_producer_loop
from backburn.primitives.hopper.tma import create_tma_pipeline, issue_tma_load
from backburn.primitives.hopper.wgmma import (
    WGMMA_M,
    convert_to_operand_a,
    get_column_indices,
    get_row_indices,
    issue_wgmma,
    make_accumulator,
    pack_16bit_pairs,
    slice_columns,
    unpack_16bit_pairs,
)
from backburn.random.kernels import load_philox_state

STREAMED_BLOCK_SIZE = WGMMA_M  # `compute_mask_words` supports only square transposed tiles
STREAMED_STAT_COUNT = gl.constexpr(2)  # LSE_LOG2 and DELTA; the rarely used ROW_MAX is loaded from global memory
# The indices of the results of `compute_p_ds`.
_PROBS = gl.constexpr(0)
_D_QK = gl.constexpr(1)


class PassInputs(NamedTuple):
    resident_qk: tma.tensor_descriptor
    resident_dp: tma.tensor_descriptor
    streamed_qk: tma.tensor_descriptor
    streamed_dp: tma.tensor_descriptor
    streamed_stats: tma.tensor_descriptor  # the table of `BackwardRowStats`; None in the dQ pass


class PassPipelines(NamedTuple):
    """The first three advance once per work tile, and the others once per iteration."""

    work_tiles: Pipeline
    resident_qk: Pipeline
    resident_dp: Pipeline | None  # None in a pass that computes only dV
    streamed_qk: Pipeline
    streamed_dp: Pipeline
    # The barriers of `streamed_qk` cover these two.
    streamed_stats: gl.shared_memory_descriptor  # the row statistics of the streamed queries
    tile_metadata: gl.shared_memory_descriptor  # (streamed_start, head, mask_flags)


@gluon.jit
def get_sequence_and_head(params: KernelParams, batch: gl.tensor, q_head: gl.tensor, is_kv: gl.constexpr) -> gl.tuple:
    """Return the `SeqlenInfo` and the head index of K and V if `is_kv`, otherwise of Q and dO."""
    if is_kv:
        return get_kv_seqlen_info(params, batch), q_head // params.gqa_group_size
    else:
        return get_q_seqlen_info(params, batch), q_head


@gluon.jit
def make_tile_coord(
    batch: gl.tensor,
    head: gl.tensor,
    resident_start: gl.tensor,
    streamed_start: gl.tensor,
    is_transposed: gl.constexpr,
) -> TileCoord:
    if is_transposed:
        return TileCoord(batch, head, q_start=streamed_start, kv_start=resident_start)
    else:
        return TileCoord(batch, head, q_start=resident_start, kv_start=streamed_start)


@gluon.jit
def load_streamed_block(
    inputs: PassInputs,
    pipelines: PassPipelines,
    batch: gl.tensor,
    tile_metadata: gl.tuple,
    iteration: gl.tensor,
    params: KernelParams,
    is_transposed: gl.constexpr,
) -> None:
    """Write `tile_metadata` and issue the TMA loads of one iteration."""
    streamed_start, q_head, _ = tile_metadata
    sequence, head = get_sequence_and_head(params, batch, q_head, is_kv=not is_transposed)
    write_metadata(get_metadata_buffer(pipelines.tile_metadata, iteration), tile_metadata)
    qk_coords = get_tile_coords(inputs.streamed_qk, sequence, head, streamed_start)
    if is_transposed:
        stats_bytes: gl.constexpr = inputs.streamed_stats.block_type.nbytes
        qk_barrier = issue_tma_load(pipelines.streamed_qk, iteration, inputs.streamed_qk, qk_coords, stats_bytes)
        stats_coords = [sequence.batch * params.num_heads + q_head, 0, sequence.offset_padded + streamed_start]
        stats_buffer = pipelines.streamed_stats.index(get_stage_index(pipelines.streamed_qk, iteration))
        async_load(inputs.streamed_stats, stats_coords, qk_barrier, stats_buffer)
    else:
        issue_tma_load(pipelines.streamed_qk, iteration, inputs.streamed_qk, qk_coords)
    dp_coords = get_tile_coords(inputs.streamed_dp, sequence, head, streamed_start)
    issue_tma_load(pipelines.streamed_dp, iteration, inputs.streamed_dp, dp_coords)


@gluon.jit
def load_work_tile(
    scheduler: TileSchedulerParams,
    batch_head_index: gl.tensor,
    block_index: gl.tensor,
    work_index: gl.tensor,
    first_iteration: gl.tensor,
    inputs: PassInputs,
    pipelines: PassPipelines,
    params: KernelParams,
    bias_broadcast_batch_size: gl.tensor,
    heads_per_work_tile: gl.tensor,
    config: gl.constexpr,
) -> gl.tuple:
    """Map a scheduler tile to a resident block, and load it with its streamed blocks. See `run_producer_loop`."""
    is_transposed: gl.constexpr = config.is_transposed
    block_m: gl.constexpr = STREAMED_BLOCK_SIZE if is_transposed else WORK_TILE_ROWS
    block_n: gl.constexpr = WORK_TILE_ROWS if is_transposed else STREAMED_BLOCK_SIZE
    batch, head = decode_batch_head(batch_head_index, heads_per_work_tile, bias_broadcast_batch_size, params)
    # Longest-processing-time (LPT) order for a causal mask: KV blocks ascend, and query blocks descend.
    if is_transposed:
        batch, row_start = locate_block(params.varlen_k, batch, block_index, block_n)
    else:
        batch, row_start = locate_block(params.varlen_q, batch, scheduler.block_count - 1 - block_index, block_m)
    window = get_window_bounds(params, batch)
    resident_sequence, resident_head = get_sequence_and_head(params, batch, head, is_kv=is_transposed)
    if row_start < resident_sequence.seqlen:  # a varlen block can be empty
        blocks = get_block_range(window, head, row_start, params, WORK_TILE_ROWS, STREAMED_BLOCK_SIZE, is_transposed)
        iteration_count = blocks.iteration_count * heads_per_work_tile
        work_tile = WorkTile(window, head, row_start, iteration_count, batch_head_index, split_index=0)
        write_work_tile(pipelines.work_tiles, work_index, work_tile)
        # A fully masked work tile has no iterations, but its consumers still wait for the resident operands.
        for local_iteration in range(gl.maximum(iteration_count, 1)):
            if iteration_count > 0:
                streamed_block, block_flags = get_block_index(blocks, local_iteration // heads_per_work_tile, params)
                q_head = head + local_iteration % heads_per_work_tile
                coord = make_tile_coord(batch, q_head, row_start, streamed_block * STREAMED_BLOCK_SIZE, is_transposed)
                mask_flags = get_mask_flags(block_flags, window, coord, params, block_m, block_n)
                tile_metadata = streamed_block * STREAMED_BLOCK_SIZE, q_head, mask_flags
                iteration = first_iteration + local_iteration
                load_streamed_block(inputs, pipelines, batch, tile_metadata, iteration, params, is_transposed)
            # The resident operands load after the first streamed block, because the previous work tile releases
            # them last.
            if local_iteration == 0:
                qk_coords = get_tile_coords(inputs.resident_qk, resident_sequence, resident_head, row_start)
                issue_tma_load(pipelines.resident_qk, work_index, inputs.resident_qk, qk_coords)
                if config.computes_dq_or_dk:
                    dp_coords = get_tile_coords(inputs.resident_dp, resident_sequence, resident_head, row_start)
                    issue_tma_load(pipelines.resident_dp, work_index, inputs.resident_dp, dp_coords)
        work_index += 1
        first_iteration += iteration_count
    return work_index, first_iteration


@gluon.jit
def load_partition(
    inputs: PassInputs,
    pipelines: PassPipelines,
    params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    heads_per_work_tile: gl.tensor,
    config: gl.constexpr,
) -> None:
    """The producer warp."""
    run_producer_loop(
        scheduler,
        pipelines.work_tiles,
        load_work_tile,
        (inputs, pipelines, params, bias_broadcast_batch_size, heads_per_work_tile, config),
    )


@gluon.jit
def get_row_stat(
    stat_index: gl.constexpr,
    resident_stats: gl.tuple,
    pipelines: PassPipelines,
    iteration: gl.tensor,
    layout: gl.constexpr,
    is_transposed: gl.constexpr,
) -> gl.tensor:
    """Return LSE_LOG2 or DELTA for each query of a tile, in a shape that broadcasts to the tile."""
    if is_transposed:
        buffer = pipelines.streamed_stats.index(get_stage_index(pipelines.streamed_qk, iteration))
        return buffer.slice(stat_index, 1).load(layout)
    else:
        return resident_stats[stat_index][:, None]


@gluon.jit
def release_streamed_qk(pipelines: PassPipelines, iteration: gl.tensor, is_transposed: gl.constexpr) -> None:
    """Release a stage of `streamed_qk`, and with it the stage of `streamed_stats` that `get_row_stat` loaded from."""
    if is_transposed:
        consumer_release_after_loads(pipelines.streamed_qk, iteration)
    else:
        consumer_release(pipelines.streamed_qk, iteration)


@gluon.jit
def get_resident_rows(
    pipeline: Pipeline, opaque_zero: gl.tensor, warpgroup_index: gl.constexpr
) -> gl.shared_memory_descriptor:
    return pipeline.buffers.index(opaque_zero).slice(warpgroup_index * WGMMA_M, WGMMA_M)


@gluon.jit
def issue_dp_wgmma(
    pipelines: PassPipelines, iteration: gl.tensor, opaque_zero: gl.tensor, warpgroup_index: gl.constexpr
) -> gl.tensor:
    """Issue dP = dO V^T, or its transpose."""
    streamed_dp = consumer_wait(pipelines.streamed_dp, iteration)
    resident_dp = get_resident_rows(pipelines.resident_dp, opaque_zero, warpgroup_index)
    return issue_wgmma(resident_dp, streamed_dp, mma_k=streamed_dp.shape[1])


@gluon.jit
def compute_p_ds(
    work_tile: WorkTile,
    iteration: gl.tensor,
    philox_state: gl.tuple,
    needs_row_max: gl.tensor,
    resident_stats: gl.tuple,
    row_stats: BackwardRowStats,
    pipelines: PassPipelines,
    params: KernelParams,
    config: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> gl.tuple:
    """Return P after dropout and, unless the pass computes only dV, the gradient of Q K^T. Both are 16-bit pairs."""
    is_transposed: gl.constexpr = config.is_transposed
    computes_dk_and_dv: gl.constexpr = config.computes_dq_or_dk and config.computes_dv
    issues_dp_early: gl.constexpr = config.computes_dq_or_dk and not computes_dk_and_dv
    # The softcap's gradient keeps the scores live, which leaves no registers to compute P during the dP GEMM.
    overlaps_dp: gl.constexpr = issues_dp_early and params.softcap is None

    streamed_qk = consumer_wait(pipelines.streamed_qk, iteration)
    dtype: gl.constexpr = streamed_qk.dtype
    metadata_buffer = get_metadata_buffer(pipelines.tile_metadata, iteration)
    streamed_start, head, mask_flags = read_metadata(metadata_buffer, field_count=3)
    resident_start = work_tile.row_start + warpgroup_index * WGMMA_M
    coord = make_tile_coord(work_tile.window.batch, head, resident_start, streamed_start, is_transposed)
    if params.seed is not None:  # Philox runs first, because its multiplications are slow during a WGMMA
        dropout_words = generate_dropout_words(philox_state, params, coord, STREAMED_BLOCK_SIZE, is_transposed)
    mask_words = compute_mask_words(work_tile.window, coord, mask_flags, params, is_transposed)

    opaque_zero = ptx.make_opaque_zero(iteration)
    resident_qk = get_resident_rows(pipelines.resident_qk, opaque_zero, warpgroup_index)
    pending_qk = issue_wgmma(resident_qk, streamed_qk, config.mma_k)
    if issues_dp_early:
        pending_d_probs = issue_dp_wgmma(pipelines, iteration, opaque_zero, warpgroup_index)
    qk = warpgroup_mma_wait(1 if overlaps_dp else 0, deps=[pending_qk])

    layout: gl.constexpr = qk.type.layout
    softcapped_scores = apply_scale_and_softcap(qk, params, dtype)
    if mask_flags != 0:
        softcapped_scores = apply_mask(softcapped_scores, mask_words, is_transposed)
    alibi = load_alibi(params, coord.batch, head)
    scores = add_alibi(
        softcapped_scores, alibi, coord, get_row_indices(qk), get_column_indices(qk), params, is_transposed
    )
    if needs_row_max:
        q_offsets = ptx.prevent_hoisting(get_column_indices(scores) if is_transposed else get_row_indices(scores))
        q_rows = RowIndices(get_q_seqlen_info(params, coord.batch), head, coord.q_start + q_offsets)
        scores -= gl.expand_dims(load_row_stats(row_stats, q_rows, params)[ROW_MAX], 0 if is_transposed else 1)
    lse_log2 = get_row_stat(LSE_LOG2, resident_stats, pipelines, iteration, layout, is_transposed)
    probs = compute_probs(scores, lse_log2, params)

    if computes_dk_and_dv:
        # Beside dK and dV, the registers hold only 1.5 float32 tiles. P is kept in 16 bits during the dP GEMM.
        packed_probs = pack_16bit_pairs(probs, dtype)
        d_probs = warpgroup_mma_wait(0, deps=[issue_dp_wgmma(pipelines, iteration, opaque_zero, warpgroup_index)])
        probs = unpack_16bit_pairs(packed_probs, dtype)
    elif issues_dp_early:
        d_probs = warpgroup_mma_wait(0, deps=[pending_d_probs])
        consumer_release(pipelines.streamed_dp, iteration)
    probs_dropped = probs if params.seed is None else apply_dropout(probs, dropout_words, is_transposed)
    if config.computes_dq_or_dk:
        delta = get_row_stat(DELTA, resident_stats, pipelines, iteration, layout, is_transposed)
        d_scores = compute_d_scores(probs, probs_dropped, d_probs, delta, params)
        d_qk = apply_softcap_backward(d_scores, softcapped_scores, params)
        return pack_16bit_pairs(probs_dropped, dtype), pack_16bit_pairs(d_qk, dtype)
    else:
        release_streamed_qk(pipelines, iteration, is_transposed)
        consumer_wait(pipelines.streamed_dp, iteration)
        return (pack_16bit_pairs(probs_dropped, dtype),)


@gluon.jit
def get_gradient_operands(pipelines: PassPipelines, iteration: gl.tensor, config: gl.constexpr) -> gl.tuple:
    """Return operand B for each accumulator: the column slices of K for dQ or of Q for dK, and last dO for dV."""
    operands: gl.tuple = ()
    if config.computes_dq_or_dk:
        operands += slice_columns(get_stage_buffer(pipelines.streamed_qk, iteration), config.mma_k)
    if config.computes_dv:
        operands += (get_stage_buffer(pipelines.streamed_dp, iteration),)
    return operands


@gluon.jit
def accumulate_gradients(
    accumulators: gl.tuple, p_ds: gl.tuple, iteration: gl.tensor, pipelines: PassPipelines, config: gl.constexpr
) -> gl.tuple:
    """Run dQ += dS K, or dK += dS^T Q and dV += P^T dO, with the results `p_ds` of `compute_p_ds`."""
    b_operands = get_gradient_operands(pipelines, iteration, config)
    a_operands: gl.tuple = ()
    pending: gl.tuple = ()
    for index in gl.static_range(len(accumulators)):
        packed_tile = p_ds[_PROBS if config.computes_dv and index == len(accumulators) - 1 else _D_QK]
        a_operands += (convert_to_operand_a(packed_tile, b_operands[index]),)
        pending += (warpgroup_mma(a_operands[index], b_operands[index], accumulators[index], is_async=True),)
    accumulators = warpgroup_mma_wait(0, deps=pending + a_operands)[: len(accumulators)]
    if config.computes_dq_or_dk:
        release_streamed_qk(pipelines, iteration, config.is_transposed)
    if config.computes_dv:
        consumer_release(pipelines.streamed_dp, iteration)
    return accumulators


@gluon.jit
def mma_partition(
    dq_or_dk: GlobalOutput,
    dv: GlobalOutput,
    row_stats: BackwardRowStats,
    pipelines: PassPipelines,
    params: KernelParams,
    heads_per_work_tile: gl.tensor,
    config: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> None:
    """An MMA warpgroup, which runs the main loop and the epilogue for its 64 rows of each work tile."""
    philox_state = load_philox_state(params.seed)
    needs_row_max = gl.load(row_stats.needs_row_max) != 0
    work_index = 0
    first_iteration = 0
    work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    while work_tile.window.batch >= 0:
        accumulators = [
            make_accumulator(operand.shape[1]) for operand in get_gradient_operands(pipelines, first_iteration, config)
        ]
        sequence, _ = get_sequence_and_head(params, work_tile.window.batch, work_tile.head, is_kv=config.is_transposed)
        resident_start = work_tile.row_start + warpgroup_index * WGMMA_M
        row_indices = resident_start + get_row_indices(make_accumulator(STREAMED_BLOCK_SIZE))
        resident_stats: gl.tuple = ()
        if not config.is_transposed:
            resident_stats = load_row_stats(row_stats, RowIndices(sequence, work_tile.head, row_indices), params)
        consumer_wait(pipelines.resident_qk, work_index)
        if config.computes_dq_or_dk:
            consumer_wait(pipelines.resident_dp, work_index)

        for iteration in range(first_iteration, first_iteration + work_tile.iteration_count):
            p_ds = compute_p_ds(
                work_tile,
                iteration,
                philox_state,
                needs_row_max,
                resident_stats,
                row_stats,
                pipelines,
                params,
                config,
                warpgroup_index,
            )
            accumulators = accumulate_gradients(accumulators, p_ds, iteration, pipelines, config)
        consumer_release(pipelines.resident_qk, work_index)

        # Epilogue: no shared memory is left for staging, so the gradients are stored from registers. If a GQA group
        # spans several work tiles, each one stores a partial dK and dV as a head of its own.
        output_rows = RowIndices(sequence, work_tile.head // heads_per_work_tile, row_indices)
        if config.computes_dq_or_dk:
            consumer_release(pipelines.resident_dp, work_index)
            for index in gl.static_range(len(accumulators) - 1 if config.computes_dv else len(accumulators)):
                gradient_slice = accumulators[index] * (params.scale * params.dropout_scale)
                store_output_rows(dq_or_dk, output_rows, gradient_slice, column_start=index * accumulators[0].shape[1])
        if config.computes_dv:
            store_output_rows(dv, output_rows, accumulators[len(accumulators) - 1] * params.dropout_scale)

        work_index += 1
        first_iteration += work_tile.iteration_count
        work_tile = read_work_tile(pipelines.work_tiles, work_index, params)


@gluon.jit
def large_head_dim_backward_kernel(
    resident_qk: tma.tensor_descriptor,
    resident_dp: tma.tensor_descriptor,
    streamed_qk: tma.tensor_descriptor,
    streamed_dp: tma.tensor_descriptor,
    streamed_stats: tma.tensor_descriptor,
    row_stats: BackwardRowStats,
    dq_or_dk: GlobalOutput,
    dv: GlobalOutput,
    kernel_params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    heads_per_work_tile: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Run the pass that the `BackwardPassConfig` `config` describes."""
    pipelines = PassPipelines(
        work_tiles=create_work_pipeline(WORK_TILE_FIELDS, consumer_count=MMA_WARPGROUPS),
        resident_qk=create_tma_pipeline(resident_qk, stage_count=1, consumer_count=MMA_WARPGROUPS),
        resident_dp=(
            create_tma_pipeline(resident_dp, stage_count=1, consumer_count=MMA_WARPGROUPS)
            if config.computes_dq_or_dk
            else None
        ),
        streamed_qk=create_tma_pipeline(streamed_qk, config.qk_operand_stages, consumer_count=MMA_WARPGROUPS),
        streamed_dp=create_tma_pipeline(streamed_dp, config.dp_operand_stages, consumer_count=MMA_WARPGROUPS),
        streamed_stats=gl.allocate_shared_memory(
            gl.float32,
            [config.qk_operand_stages, STREAMED_STAT_COUNT, STREAMED_BLOCK_SIZE],
            gl.NVMMASharedLayout(0, 32),
        ),
        tile_metadata=allocate_metadata(METADATA_STAGES, field_count=4),
    )
    fence_async_shared()  # makes the initialized mbarriers visible to TMA

    inputs = PassInputs(resident_qk, resident_dp, streamed_qk, streamed_dp, streamed_stats)
    gl.warp_specialize(
        [
            (
                mma_partition,
                (dq_or_dk, dv, row_stats, pipelines, kernel_params, heads_per_work_tile, config, gl.constexpr(0)),
            ),
            (
                mma_partition,
                (dq_or_dk, dv, row_stats, pipelines, kernel_params, heads_per_work_tile, config, gl.constexpr(1)),
            ),
            (
                load_partition,
                (inputs, pipelines, kernel_params, scheduler, bias_broadcast_batch_size, heads_per_work_tile, config),
            ),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
