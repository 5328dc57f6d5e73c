"""The forward kernel: persistent and warp-specialized, with one producer warp and two MMA warpgroups.

The producer warp runs the tile scheduler and loads Q, K, V and the bias with TMA. Each MMA warpgroup (a consumer) holds
64 of a work tile's 128 queries and loops over the KV blocks. One warpgroup computes its softmax while the other waits
for its WGMMAs. No barrier enforces that alternation.

The online softmax rescales lazily. After the first KV block, it exponentiates the scores against the row maxima that it
already has, and computes new maxima only if a probability is too large. The relative precision of a floating-point
number does not depend on its magnitude, so a stale maximum matters only if a probability could overflow.

With split-KV, each split stores its results as an additional batch entry, so the machine code is the same with and
without splits. `combine_partials` then combines them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from backburn.attn.common.block_info import TileCoord, get_block_index, get_block_range, get_split_range
from backburn.attn.common.combine import SplitKVParams
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import Alibi, add_alibi, add_bias, apply_scale_and_softcap, load_alibi
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info, get_q_seqlen_info, locate_block
from backburn.attn.common.softmax import can_fold_row_max, compute_probs
from backburn.attn.common.softmax_stats import finalize_softmax
from backburn.attn.common.window import get_window_bounds
from backburn.attn.hopper.descriptors import get_bias_coords, get_tile_coords, store_output_rows
from backburn.attn.hopper.dropout import apply_dropout_to_pairs, generate_dropout_words
from backburn.attn.hopper.mask import apply_mask, compute_mask_words, get_mask_flags
from backburn.attn.hopper.work_tile import (
    MMA_WARPGROUPS,
    WORK_TILE_FIELDS,
    WORK_TILE_ROWS,
    WorkTile,
    create_warpgroup_pipelines,
    decode_batch_head,
    read_work_tile,
    write_work_tile,
)
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.epilogue import GlobalOutput, issue_tma_store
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
)
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams, create_work_pipeline, run_producer_loop
from backburn.primitives.hopper.tma import allocate_tiles, create_tma_pipeline, issue_tma_load
from backburn.primitives.hopper.wgmma import (
    WGMMA_M,
    convert_to_operand_a,
    get_column_indices,
    get_row_indices,
    issue_wgmma,
    make_accumulator,
    pack_16bit_pairs,
    scale_rows,
    sum_rows_per_lane,
)
from backburn.primitives.online_softmax import NEG_INF, update_online_softmax
from backburn.random.kernels import load_philox_state

BLOCK_M = WORK_TILE_ROWS
# The limit on one lane's partial row sum in one tile. It also bounds each probability, which must fit in float16.
RESCALE_THRESHOLD = gl.constexpr(2.0**14)


class ForwardInputs(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    bias: tma.tensor_descriptor  # None without a bias


class ForwardEpilogue(NamedTuple):
    """The outputs. Exactly one of `out` and `global_out` is None."""

    out: tma.tensor_descriptor
    global_out: GlobalOutput
    stats: gl.tensor
    lse: gl.tensor
    split_kv: SplitKVParams
    staging_buffers: tuple[gl.shared_memory_descriptor, ...]  # one for each MMA warpgroup, or none if `out` is None


class ForwardPipelines(NamedTuple):
    """`work_tiles` and `q` advance once per work tile, and the others once per iteration."""

    work_tiles: Pipeline
    q: tuple[Pipeline, Pipeline]  # one for each MMA warpgroup
    k: Pipeline
    v: Pipeline
    bias: tuple[Pipeline, Pipeline] | None  # one for each MMA warpgroup
    tile_metadata: gl.shared_memory_descriptor  # (kv_start, mask_flags), which the full barriers of `k` cover


class TileMasks(NamedTuple):
    """The attention mask and dropout mask of one warpgroup's tile of scores."""

    coord: TileCoord
    mask_flags: gl.tensor
    mask_words: gl.tensor
    dropout_words: gl.tensor


@gluon.jit
def load_operands(
    inputs: ForwardInputs,
    pipelines: ForwardPipelines,
    work_tile: WorkTile,
    work_index: gl.tensor,
    first_iteration: gl.tensor,
    params: KernelParams,
    split_kv: SplitKVParams,
) -> gl.tensor:
    """Pass `work_tile` to the MMA warpgroups with its iteration count, issue its TMA loads, and return that count."""
    block_n: gl.constexpr = pipelines.k.buffers.shape[1]
    batch = work_tile.window.batch
    head = work_tile.head
    q_start = work_tile.row_start
    block_range = get_block_range(work_tile.window, head, q_start, params, BLOCK_M, block_n, is_transposed=False)
    block_range = get_split_range(block_range, work_tile.split_index, split_kv.num_splits)
    # The main loop needs at least one iteration. If every key is masked, it gets one block past the last key.
    iteration_count = gl.maximum(block_range.iteration_count, 1)
    write_work_tile(
        pipelines.work_tiles,
        work_index,
        WorkTile(work_tile.window, head, q_start, iteration_count, work_tile.batch_head_index, work_tile.split_index),
    )

    q_sequence = get_q_seqlen_info(params, batch)
    kv_sequence = get_kv_seqlen_info(params, batch)
    for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
        q_coords = get_tile_coords(inputs.q, q_sequence, head, q_start + warpgroup_index * WGMMA_M)
        issue_tma_load(pipelines.q[warpgroup_index], work_index, inputs.q, q_coords)

    kv_head = head // params.gqa_group_size
    for iteration in range(first_iteration, first_iteration + iteration_count):
        n_block, block_flags = gl.cdiv(kv_sequence.seqlen, block_n), 0
        if block_range.iteration_count > 0:
            n_block, block_flags = get_block_index(block_range, iteration - first_iteration, params)
        kv_start = n_block * block_n
        coord = TileCoord(batch, head, q_start, kv_start)
        mask_flags = get_mask_flags(block_flags, work_tile.window, coord, params, BLOCK_M, block_n)
        write_metadata(get_metadata_buffer(pipelines.tile_metadata, iteration), (kv_start, mask_flags))
        issue_tma_load(pipelines.k, iteration, inputs.k, get_tile_coords(inputs.k, kv_sequence, kv_head, kv_start))
        if pipelines.bias is not None:
            for warpgroup_index in gl.static_range(MMA_WARPGROUPS):
                warpgroup_coord = TileCoord(batch, head, q_start + warpgroup_index * WGMMA_M, kv_start)
                bias_coords = get_bias_coords(inputs.bias, warpgroup_coord)
                issue_tma_load(pipelines.bias[warpgroup_index], iteration, inputs.bias, bias_coords)
        issue_tma_load(pipelines.v, iteration, inputs.v, get_tile_coords(inputs.v, kv_sequence, kv_head, kv_start))
    return iteration_count


@gluon.jit
def load_work_tile(
    scheduler: TileSchedulerParams,
    outer_index: gl.tensor,
    block_index: gl.tensor,
    work_index: gl.tensor,
    first_iteration: gl.tensor,
    inputs: ForwardInputs,
    pipelines: ForwardPipelines,
    params: KernelParams,
    bias_broadcast_batch_size: gl.tensor,
    split_kv: SplitKVParams,
) -> gl.tuple:
    """Map a scheduler tile to a block of queries and a KV split, and load it. See `run_producer_loop`."""
    split_index = outer_index // (split_kv.batch_size * params.num_heads)
    batch_head_index = outer_index % (split_kv.batch_size * params.num_heads)
    batch, head = decode_batch_head(batch_head_index, 1, bias_broadcast_batch_size, params)
    # Longest-processing-time (LPT) order: with a causal mask, the last query blocks have the most iterations.
    m_block = scheduler.block_count - 1 - block_index
    batch, q_start = locate_block(params.varlen_q, batch, m_block, BLOCK_M)
    window = get_window_bounds(params, batch)
    if q_start < window.row_count:  # a varlen block can be empty
        first_iteration += load_operands(
            inputs,
            pipelines,
            WorkTile(window, head, q_start, 0, batch_head_index, split_index),
            work_index,
            first_iteration,
            params,
            split_kv,
        )
        work_index += 1
    return work_index, first_iteration


@gluon.jit
def load_partition(
    inputs: ForwardInputs,
    pipelines: ForwardPipelines,
    params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    split_kv: SplitKVParams,
) -> None:
    """The producer warp."""
    run_producer_loop(
        scheduler,
        pipelines.work_tiles,
        load_work_tile,
        (inputs, pipelines, params, bias_broadcast_batch_size, split_kv),
    )


@gluon.jit
def compute_tile_masks(
    work_tile: WorkTile,
    tile_metadata: gl.tuple,
    philox_state: gl.tuple,
    params: KernelParams,
    block_n: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> TileMasks:
    """Return the masks of a tile. They do not depend on the scores, so this can overlap with a WGMMA."""
    kv_start, mask_flags = tile_metadata
    coord = TileCoord(work_tile.window.batch, work_tile.head, work_tile.row_start + warpgroup_index * WGMMA_M, kv_start)
    if params.seed is None:
        dropout_words = 0
    else:
        dropout_words = generate_dropout_words(philox_state, params, coord, block_n, is_transposed=False)
    # The branch in this call also keeps ptxas from moving Philox to after the next WGMMA wait.
    mask_words = compute_mask_words(work_tile.window, coord, mask_flags, params, is_transposed=False)
    return TileMasks(coord, mask_flags, mask_words, dropout_words)


@gluon.jit
def compute_scores(
    qk: gl.tensor,
    masks: TileMasks,
    iteration: gl.tensor,
    alibi: Alibi,
    pipelines: ForwardPipelines,
    params: KernelParams,
    warpgroup_index: gl.constexpr,
) -> gl.tensor:
    """Apply the softcap, the bias, the attention mask and ALiBi to `qk`."""
    scores = apply_scale_and_softcap(qk, params, pipelines.k.buffers.dtype)
    if pipelines.bias is not None:
        bias = consumer_wait(pipelines.bias[warpgroup_index], iteration).load(scores.type.layout)
        scores = add_bias(scores, bias, params)
        consumer_release_after_loads(pipelines.bias[warpgroup_index], iteration)
    if masks.mask_flags != 0:
        scores = apply_mask(scores, masks.mask_words, is_transposed=False)
    rows = get_row_indices(scores)
    columns = get_column_indices(scores)
    return add_alibi(scores, alibi, masks.coord, rows, columns, params, is_transposed=False)


@gluon.jit
def sum_and_pack_probs(probs: gl.tensor, masks: TileMasks, params: KernelParams, dtype: gl.constexpr) -> gl.tuple:
    """Return each lane's partial row sums of `probs` before dropout, and `probs` after dropout as 16-bit pairs."""
    packed_probs = pack_16bit_pairs(probs, dtype)
    if params.seed is not None:
        packed_probs = apply_dropout_to_pairs(packed_probs, masks.dropout_words)
    return sum_rows_per_lane(probs), packed_probs


@gluon.jit
def get_scaled_row_max(row_max: gl.tensor, params: KernelParams) -> gl.tensor:
    """Return the value that lazy rescaling subtracts from the scaled scores, in one FMA for each score.

    It is NaN if `row_max` is too large to scale without losing precision, so every tile takes the rescale path. If all
    keys of a row were masked so far, it is so low that any unmasked score overflows and takes that path too. A bias
    can be lower still, so with a bias such a row also gets NaN.
    """
    scaled_row_max = gl.where(can_fold_row_max(row_max, params), row_max * params.scale_log2, float("nan"))
    if params.pre_bias_scale is None:  # no bias
        scaled_row_max = gl.where(row_max == NEG_INF, -3e38, scaled_row_max)
    return scaled_row_max


@gluon.jit
def run_forward_mainloop(
    q: gl.shared_memory_descriptor,
    work_tile: WorkTile,
    first_iteration: gl.tensor,
    philox_state: gl.tuple,
    pipelines: ForwardPipelines,
    params: KernelParams,
    config: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> gl.tuple:
    """Return the unnormalized output, the row maxima that the probabilities are relative to, and the row sums."""
    block_n: gl.constexpr = pipelines.k.buffers.shape[1]
    mma_k: gl.constexpr = config.mma_k
    prefetches: gl.constexpr = config.forward_prefetches

    # Prologue: S = Q K^T and the softmax of the first KV block.
    alibi = load_alibi(params, work_tile.window.batch, work_tile.head)
    k = consumer_wait(pipelines.k, first_iteration)
    tile_metadata = read_metadata(get_metadata_buffer(pipelines.tile_metadata, first_iteration), field_count=2)
    qk = warpgroup_mma_wait(0, deps=[issue_wgmma(q, k, mma_k)])
    consumer_release(pipelines.k, first_iteration)
    masks = compute_tile_masks(work_tile, tile_metadata, philox_state, params, block_n, warpgroup_index)
    scores = compute_scores(qk, masks, first_iteration, alibi, pipelines, params, warpgroup_index)
    initial_row_max = gl.full_like(get_row_indices(scores), NEG_INF, dtype=gl.float32)
    probs, row_max, _ = update_online_softmax(scores, initial_row_max, params.scale_log2)
    lane_sums, packed_probs = sum_and_pack_probs(probs, masks, params, q.dtype)
    scaled_row_max = get_scaled_row_max(row_max, params)
    acc_o = make_accumulator(pipelines.v.buffers.shape[2])

    # With `prefetches`, the loop reads Q from registers, and waits for the next K and V while O += P V runs. That
    # cannot deadlock, because with four stages their loads need only stages that earlier iterations have released.
    if prefetches:
        q_operand = q.load(gl.DotOperandLayout(0, qk.type.layout, 2))
        if work_tile.iteration_count > 1:
            consumer_wait(pipelines.k, first_iteration + 1)
            consumer_wait(pipelines.v, first_iteration)

    # Each iteration issues S = Q K^T for its own KV block, and O += P V for the previous one.
    for iteration in range(first_iteration + 1, first_iteration + work_tile.iteration_count):
        k = get_stage_buffer(pipelines.k, iteration) if prefetches else consumer_wait(pipelines.k, iteration)
        tile_metadata = read_metadata(get_metadata_buffer(pipelines.tile_metadata, iteration), field_count=2)
        v = get_stage_buffer(pipelines.v, iteration - 1) if prefetches else consumer_wait(pipelines.v, iteration - 1)
        probs_operand = convert_to_operand_a(packed_probs, v)
        if prefetches:
            zeros = make_accumulator(block_n)
            pending_qk = warpgroup_mma(q_operand, k.permute([1, 0]), zeros, use_acc=False, is_async=True)
        else:
            pending_qk = issue_wgmma(q, k, mma_k)
        pending_acc_o = warpgroup_mma(probs_operand, v, acc_o, is_async=True)
        qk = warpgroup_mma_wait(1, deps=[pending_qk])
        consumer_release(pipelines.k, iteration)
        masks = compute_tile_masks(work_tile, tile_metadata, philox_state, params, block_n, warpgroup_index)
        if prefetches:  # noqa: SIM102 (this condition is evaluated at compile time)
            if iteration + 1 < first_iteration + work_tile.iteration_count:
                consumer_wait(pipelines.k, iteration + 1)
                consumer_wait(pipelines.v, iteration)
        acc_o, probs_operand = warpgroup_mma_wait(0, deps=[pending_acc_o, probs_operand])
        consumer_release(pipelines.v, iteration - 1)

        scores = compute_scores(qk, masks, iteration, alibi, pipelines, params, warpgroup_index)
        lazy_probs = compute_probs(scores, scaled_row_max[:, None], params)
        tile_lane_sums, packed_probs = sum_and_pack_probs(lazy_probs, masks, params, q.dtype)
        # The rescale path. The negated comparison is also true for NaN. Each warp takes this branch on its own, so the
        # branch must not contain a barrier.
        if ptx.vote_any(~(tile_lane_sums <= RESCALE_THRESHOLD)):
            probs, row_max, rescale = update_online_softmax(scores, row_max, params.scale_log2)
            tile_lane_sums, packed_probs = sum_and_pack_probs(probs, masks, params, q.dtype)
            scaled_row_max = get_scaled_row_max(row_max, params)
            acc_o = scale_rows(acc_o, rescale)
            lane_sums = scale_rows(lane_sums, rescale)
        lane_sums += tile_lane_sums

    # O += P V for the last KV block.
    v = consumer_wait(pipelines.v, first_iteration + work_tile.iteration_count - 1)
    acc_o = warpgroup_mma(convert_to_operand_a(packed_probs, v), v, acc_o)
    consumer_release(pipelines.v, first_iteration + work_tile.iteration_count - 1)
    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    return acc_o, row_max, row_sum


@gluon.jit
def mma_partition(
    epilogue: ForwardEpilogue,
    pipelines: ForwardPipelines,
    params: KernelParams,
    config: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> None:
    """An MMA warpgroup, which runs the main loop and the epilogue for its 64 queries of each work tile."""
    philox_state = load_philox_state(params.seed)
    work_index = 0
    first_iteration = 0
    work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    while work_tile.window.batch >= 0:
        output_batch = work_tile.split_index * epilogue.split_kv.batch_size + work_tile.window.batch
        output_sequence = get_q_seqlen_info(params, output_batch)
        q_start = work_tile.row_start + warpgroup_index * WGMMA_M
        q = consumer_wait(pipelines.q[warpgroup_index], work_index)
        acc_o, row_max, row_sum = run_forward_mainloop(
            q, work_tile, first_iteration, philox_state, pipelines, params, config, warpgroup_index
        )
        if config.forward_prefetches:
            consumer_release_after_loads(pipelines.q[warpgroup_index], work_index)
        else:
            consumer_release(pipelines.q[warpgroup_index], work_index)

        # Epilogue: store the softmax statistics and the normalized output.
        rows = RowIndices(output_sequence, work_tile.head, q_start + gl.arange(0, WGMMA_M, row_max.type.layout))
        row_scales = finalize_softmax(epilogue.stats, epilogue.lse, rows, row_max, row_sum, params)
        out_tile = scale_rows(acc_o, row_scales)
        if epilogue.out is None:
            store_output_rows(epilogue.global_out, rows, out_tile)
        else:
            staging_buffer = epilogue.staging_buffers[warpgroup_index].index(0)
            out_coords = get_tile_coords(epilogue.out, output_sequence, work_tile.head, q_start)
            issue_tma_store(out_tile, staging_buffer, epilogue.out, out_coords)

        work_index += 1
        first_iteration += work_tile.iteration_count
        work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    tma.store_wait(0)


@gluon.jit
def forward_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    global_out: GlobalOutput,
    stats: gl.tensor,
    lse: gl.tensor,
    kernel_params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    split_kv: SplitKVParams,
    config: gl.constexpr,
) -> None:
    stages: gl.constexpr = config.forward_stages
    pipelines = ForwardPipelines(
        work_tiles=create_work_pipeline(WORK_TILE_FIELDS, consumer_count=MMA_WARPGROUPS),
        q=create_warpgroup_pipelines(q, stages.q),
        k=create_tma_pipeline(k, stages.k, consumer_count=MMA_WARPGROUPS),
        v=create_tma_pipeline(v, stages.v, consumer_count=MMA_WARPGROUPS),
        bias=None if bias is None else create_warpgroup_pipelines(bias, stages.bias),
        tile_metadata=allocate_metadata(METADATA_STAGES, field_count=2),
    )
    staging_buffers: gl.tuple = ()
    if out is not None:
        for _ in gl.static_range(MMA_WARPGROUPS):
            staging_buffers += (allocate_tiles(q.dtype, 1, WGMMA_M, config.head_dim_padded),)
    fence_async_shared()  # makes the initialized mbarriers visible to TMA

    inputs = ForwardInputs(q, k, v, bias)
    epilogue = ForwardEpilogue(out, global_out, stats, lse, split_kv, staging_buffers)
    gl.warp_specialize(
        [
            (mma_partition, (epilogue, pipelines, kernel_params, config, gl.constexpr(0))),
            (mma_partition, (epilogue, pipelines, kernel_params, config, gl.constexpr(1))),
            (load_partition, (inputs, pipelines, kernel_params, scheduler, bias_broadcast_batch_size, split_kv)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
