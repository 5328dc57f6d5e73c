"""The backward kernel for head dimensions up to 128: persistent and warp-specialized, with a deterministic dQ.

A work tile is a block of 128 keys. Its K and V stay in shared memory and its dK and dV stay in registers, while the
main loop streams blocks of Q and dO. With GQA, the loop can cover several query heads. The warp roles are:

    Partition           Warps   Registers   Role
    mma_partition       2 x 4   240         Consumers: the five GEMMs and the dK and dV epilogue, for 64 keys each
    load_partition      1       24          Producer: runs the tile scheduler and issues the TMA loads
    mask_partition      1       24          Producer: evaluates the mask for partially masked tiles
    dq_store_partition  2 x 1   24          Adds dQ tiles to global memory in semaphore order

`storage` lists the pipelines between them. `dq_reduce` and `dkv_reduce` explain the sums across work tiles.

The scores are transposed (keys are rows), so that P^T and dS^T are register operands of the dV and dK GEMMs. In each
iteration, an MMA warpgroup issues five asynchronous WGMMAs in this order:

    1. S^T = K Q^T
    2. dP^T = V dO^T      overlaps with P^T = exp2(S^T - LSE); then dS^T = P^T * (dP^T - delta)
    3. dV += P^T dO       overlaps with the store of dS^T to shared memory
    4. dK += dS^T Q       overlaps with the wait for the other warpgroup's half of dS^T
    5. dQ = dS K          over all 128 keys; each warpgroup computes one 64 x 64 subtile
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from backburn.attn.common.backward_preprocess import DELTA, LSE_LOG2, ROW_MAX
from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import (
    add_alibi,
    add_bias,
    apply_scale_and_softcap,
    apply_softcap_backward,
    load_alibi,
)
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info
from backburn.attn.common.softmax import compute_d_scores, compute_probs
from backburn.attn.common.softmax_stats import store_dbias_per_key
from backburn.attn.hopper.backward.dkv_reduce import DkvPart, add_earlier_parts, store_part
from backburn.attn.hopper.backward.dq_reduce import acquire_dq_buffer, dq_store_partition, stage_dq_subtile
from backburn.attn.hopper.backward.producer import BackwardInputs, load_partition, mask_partition
from backburn.attn.hopper.backward.storage import (
    BLOCK_N,
    DQ_STORE_WARPS,
    MASK_WORD_STAGES,
    Q_STAGES,
    ROW_STAT_TILE_ROWS,
    BackwardPipelines,
    BackwardWorkspace,
    create_dq_pipeline,
    get_mask_word_buffer,
    read_iteration_info,
)
from backburn.attn.hopper.descriptors import get_tile_coords
from backburn.attn.hopper.dropout import apply_dropout, generate_dropout_words
from backburn.attn.hopper.mask import apply_mask, load_mask_words
from backburn.attn.hopper.work_tile import (
    MMA_WARPGROUPS,
    WORK_TILE_FIELDS,
    WorkTile,
    create_warpgroup_pipelines,
    read_work_tile,
)
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.epilogue import issue_tma_store
from backburn.primitives.hopper.metadata import METADATA_STAGES, allocate_metadata, get_metadata_buffer
from backburn.primitives.hopper.pipeline import (
    Pipeline,
    allocate_mbarriers,
    consumer_release,
    consumer_release_after_loads,
    consumer_wait,
    create_pipeline,
    get_stage_buffer,
    get_stage_index,
    producer_acquire,
    producer_commit,
)
from backburn.primitives.hopper.tile_scheduler import TileSchedulerParams, create_work_pipeline
from backburn.primitives.hopper.tma import allocate_tiles, create_tma_pipeline
from backburn.primitives.hopper.wgmma import (
    WGMMA_M,
    convert_to_operand_a,
    get_column_indices,
    get_row_indices,
    make_accumulator,
    pack_16bit_pairs,
    sum_rows_per_lane,
)
from backburn.random.kernels import load_philox_state


class BackwardEpilogue(NamedTuple):
    """The outputs that the MMA warpgroups store at the end of a work tile."""

    dk: tma.tensor_descriptor
    dv: tma.tensor_descriptor
    dbias_per_key: gl.tensor  # None unless a bias that varies only over the keys needs a gradient


@gluon.jit
def compute_p_ds(
    k: gl.shared_memory_descriptor,
    v: gl.shared_memory_descriptor,
    work_tile: WorkTile,
    iteration: gl.tensor,
    philox_state: gl.tuple,
    needs_row_max: gl.tensor,
    pipelines: BackwardPipelines,
    params: KernelParams,
    warpgroup_index: gl.constexpr,
) -> gl.tuple:
    """Run GEMMs 1 and 2 and the softmax backward for this warpgroup's 64 rows of `k` and `v`.

    Return P^T after dropout and the gradient of K Q^T, both as 16-bit pairs, and each lane's partial row sums of dS^T
    for the gradient of a bias.
    """
    q = consumer_wait(pipelines.q, iteration)
    # A wait accesses shared memory, so during GEMM 1 it would delay GEMM 2 even if dO has arrived. With a single stage,
    # dO arrives too late to wait for it here.
    waits_for_d_out_early: gl.constexpr = pipelines.d_out.buffers.shape[0] > 1
    if waits_for_d_out_early:
        consumer_wait(pipelines.d_out, iteration)
    row_stats = pipelines.row_stats.index(get_stage_index(pipelines.q, iteration))
    block_m: gl.constexpr = q.shape[0]
    zeros = make_accumulator(block_m)
    layout: gl.constexpr = zeros.type.layout
    info = read_iteration_info(get_metadata_buffer(pipelines.iteration_info.buffers, iteration))
    kv_start = work_tile.row_start + warpgroup_index * WGMMA_M
    coord = TileCoord(work_tile.window.batch, info.head, info.q_start, kv_start)
    alibi = load_alibi(params, coord.batch, coord.head)
    if params.seed is not None:  # Philox runs first, because its multiplications are slow during a WGMMA
        dropout_words = generate_dropout_words(philox_state, params, coord, block_m, is_transposed=True)

    # GEMM 1: S^T = K Q^T
    pending_qk = warpgroup_mma(k, q.permute([1, 0]), zeros, use_acc=False, is_async=True)
    # Shared-memory loads have a high latency while WGMMAs read their operands, so load early if registers allow.
    loads_lse_early: gl.constexpr = block_m == WGMMA_M
    if loads_lse_early:
        lse_log2 = row_stats.slice(LSE_LOG2, 1).load(layout)
    # GEMM 2: dP^T = V dO^T
    if not waits_for_d_out_early:
        consumer_wait(pipelines.d_out, iteration)
    d_out = get_stage_buffer(pipelines.d_out, iteration)
    pending_d_probs = warpgroup_mma(v, d_out.permute([1, 0]), zeros, use_acc=False, is_async=True)

    softcapped_scores = apply_scale_and_softcap(warpgroup_mma_wait(1, deps=[pending_qk]), params, q.dtype)
    if params.softcap is not None:  # the softcap's gradient keeps the scores live, which leaves no registers to overlap
        d_probs = warpgroup_mma_wait(0, deps=[pending_d_probs])
    scores = softcapped_scores
    if pipelines.bias is not None:
        bias = consumer_wait(pipelines.bias, iteration).slice(warpgroup_index * WGMMA_M, WGMMA_M, dim=1)
        scores = add_bias(softcapped_scores, bias.permute([1, 0]).load(layout), params)
        consumer_release_after_loads(pipelines.bias, iteration)
    # ROW_MAX must be subtracted from the final scores. Without a softcap or ALiBi, only the mask can still change them,
    # so the subtraction shares the mask's rarely taken branch.
    subtracts_max_early: gl.constexpr = params.softcap is None and params.alibi_slopes is None
    if (needs_row_max & subtracts_max_early) | (info.mask_flags != 0):
        if needs_row_max & subtracts_max_early:
            scores -= row_stats.slice(ROW_MAX, 1).load(layout)
        if info.mask_flags != 0:
            mask_words = load_mask_words(get_mask_word_buffer(pipelines, iteration, warpgroup_index))
            scores = apply_mask(scores, mask_words, is_transposed=True)
    if pipelines.bias is None:  # the softcap's gradient can use the masked scores, which frees one tile of registers
        softcapped_scores = scores
    # With both a softcap and dropout, the scores, P, P after dropout and dP would be live at once. So every factor of
    # the gradient but P is first applied to dP in place. A bias needs dS without the softcap's derivative.
    folds_into_d_probs: gl.constexpr = params.softcap is not None and params.seed is not None and pipelines.bias is None
    if folds_into_d_probs:
        d_probs = apply_dropout(d_probs, dropout_words, is_transposed=True) - row_stats.slice(DELTA, 1).load(layout)
        d_probs = apply_softcap_backward(d_probs, softcapped_scores, params)
    rows = get_row_indices(zeros)
    columns = get_column_indices(zeros)
    scores = add_alibi(scores, alibi, coord, rows, columns, params, is_transposed=True)
    if not subtracts_max_early:
        scores -= row_stats.slice(ROW_MAX, 1).load(layout)
    if not loads_lse_early:
        lse_log2 = row_stats.slice(LSE_LOG2, 1).load(layout)
    probs = compute_probs(scores, lse_log2, params)

    if params.softcap is None:
        d_probs = warpgroup_mma_wait(0, deps=[pending_d_probs])
    if folds_into_d_probs:
        d_scores = probs * d_probs
        packed_d_qk = pack_16bit_pairs(d_scores, q.dtype)
        # Otherwise the compiler would keep the bit tests of the first `apply_dropout` in registers.
        probs_dropped = apply_dropout(probs, ptx.prevent_hoisting(dropout_words), is_transposed=True)
    else:
        probs_dropped = probs
        if params.seed is not None:
            probs_dropped = apply_dropout(probs, dropout_words, is_transposed=True)
        delta = row_stats.slice(DELTA, 1).load(layout)
        d_scores = compute_d_scores(probs, probs_dropped, d_probs, delta, params)
        packed_d_qk = pack_16bit_pairs(apply_softcap_backward(d_scores, softcapped_scores, params), q.dtype)
    return pack_16bit_pairs(probs_dropped, q.dtype), packed_d_qk, sum_rows_per_lane(d_scores)


@gluon.jit
def accumulate_dk_dv_dq(
    acc_dk: gl.tensor,
    acc_dv: gl.tensor,
    packed_probs: gl.tensor,
    packed_d_qk: gl.tensor,
    k: gl.shared_memory_descriptor,
    iteration: gl.tensor,
    pipelines: BackwardPipelines,
    warpgroup_index: gl.constexpr,
) -> gl.tuple:
    """Run GEMMs 3 to 5. `k` holds all 128 keys. Return dK, dV, this warpgroup's dQ subtile and its write order."""
    q = get_stage_buffer(pipelines.q, iteration)
    d_out = get_stage_buffer(pipelines.d_out, iteration)
    probs = convert_to_operand_a(packed_probs, d_out)
    d_qk = convert_to_operand_a(packed_d_qk, q)

    # GEMM 3: dV += P^T dO
    pending_dv = warpgroup_mma(probs, d_out, acc_dv, is_async=True)
    # With two stages, the dS pipeline needs no acquire or release. This warpgroup has waited for the other one's commit
    # in the previous iteration, and that commit follows its last read of the stage that is written here.
    is_single_stage: gl.constexpr = pipelines.d_scores.buffers.shape[0] == 1
    if is_single_stage:
        ds_buffer = producer_acquire(pipelines.d_scores, iteration)
    else:
        ds_buffer = get_stage_buffer(pipelines.d_scores, iteration)
    ds_buffer.slice(warpgroup_index * WGMMA_M, WGMMA_M).store(d_qk)

    # GEMM 4: dK += dS^T Q
    pending_dk = warpgroup_mma(d_qk, q, acc_dk, is_async=True)
    # This fence makes dS^T visible to WGMMA. It also orders the loads of the row statistics before the release of Q.
    fence_async_shared()
    producer_commit(pipelines.d_scores, iteration)
    acc_dv, probs = warpgroup_mma_wait(1, deps=[pending_dv, probs])
    consumer_release(pipelines.d_out, iteration)

    # GEMM 5: dQ = dS K. The warpgroups divide the columns of a 64 x 128 dQ tile, or the rows of a 128 x 64 one.
    ds_transposed = consumer_wait(pipelines.d_scores, iteration)
    block_m: gl.constexpr = q.shape[0]
    if block_m == WGMMA_M:
        k = k.slice(warpgroup_index * WGMMA_M, WGMMA_M, dim=1)
    else:
        ds_transposed = ds_transposed.slice(warpgroup_index * WGMMA_M, WGMMA_M, dim=1)
    ds = ds_transposed.permute([1, 0])
    pending_dq = warpgroup_mma(ds, k, make_accumulator(WGMMA_M), use_acc=False, is_async=True)
    # Reading the write order again here keeps it out of registers during the rest of the iteration.
    write_order = read_iteration_info(get_metadata_buffer(pipelines.iteration_info.buffers, iteration)).write_order
    acc_dk, d_qk = warpgroup_mma_wait(1, deps=[pending_dk, d_qk])
    consumer_release(pipelines.q, iteration)
    acquire_dq_buffer(pipelines.dq[warpgroup_index], iteration)  # overlaps with GEMM 5
    acc_dq = warpgroup_mma_wait(0, deps=[pending_dq])
    if is_single_stage:
        consumer_release(pipelines.d_scores, iteration)
    return acc_dk, acc_dv, acc_dq, write_order


@gluon.jit
def mma_partition(
    epilogue: BackwardEpilogue,
    pipelines: BackwardPipelines,
    params: KernelParams,
    workspace: BackwardWorkspace,
    warpgroup_index: gl.constexpr,
) -> None:
    """An MMA warpgroup, which runs the main loop and the epilogue for its 64 keys of each work tile."""
    block_m: gl.constexpr = pipelines.q.buffers.shape[1]
    head_dim_padded: gl.constexpr = pipelines.q.buffers.shape[2]
    v_pipeline = pipelines.v[warpgroup_index]
    philox_state = load_philox_state(params.seed)
    needs_row_max = gl.load(workspace.needs_row_max) != 0
    work_index = 0
    first_iteration = 0
    work_tile = read_work_tile(pipelines.work_tiles, work_index, params)
    while work_tile.window.batch >= 0:
        acc_dk = make_accumulator(head_dim_padded)
        acc_dv = make_accumulator(head_dim_padded)
        acc_dbias = sum_rows_per_lane(make_accumulator(block_m))
        consumer_wait(pipelines.k, work_index)
        v_buffer = consumer_wait(v_pipeline, work_index)

        for iteration in range(first_iteration, first_iteration + work_tile.iteration_count):
            opaque_zero = ptx.make_opaque_zero(iteration)
            k = pipelines.k.buffers.index(opaque_zero)
            v = v_pipeline.buffers.index(opaque_zero + get_stage_index(v_pipeline, work_index))
            k_rows = k.slice(warpgroup_index * WGMMA_M, WGMMA_M)
            packed_probs, packed_d_qk, d_scores_sums = compute_p_ds(
                k_rows, v, work_tile, iteration, philox_state, needs_row_max, pipelines, params, warpgroup_index
            )
            if epilogue.dbias_per_key is not None:
                acc_dbias += d_scores_sums
            acc_dk, acc_dv, acc_dq, write_order = accumulate_dk_dv_dq(
                acc_dk, acc_dv, packed_probs, packed_d_qk, k, iteration, pipelines, warpgroup_index
            )
            dq_scale = params.scale * params.dropout_scale
            stage_dq_subtile(pipelines.dq[warpgroup_index], iteration, write_order, acc_dq, dq_scale, k.dtype)
        consumer_release(pipelines.k, work_index)

        # Epilogue
        kv_sequence = get_kv_seqlen_info(params, work_tile.window.batch)
        kv_start = work_tile.row_start + warpgroup_index * WGMMA_M
        if epilogue.dbias_per_key is not None:
            dbias = gl.sum(acc_dbias, 1)
            kv_rows = RowIndices(kv_sequence, work_tile.head, kv_start + gl.arange(0, WGMMA_M, dbias.type.layout))
            store_dbias_per_key(epilogue.dbias_per_key, kv_rows, dbias, params)
        dk = acc_dk * (params.scale * params.dropout_scale)
        dv = acc_dv * params.dropout_scale
        output_head = work_tile.head // (workspace.heads_per_work_tile * workspace.dkv.part_count)
        part = DkvPart(work_tile.split_index, output_head, kv_sequence, kv_start)
        if part.index < workspace.dkv.part_count - 1:
            consumer_release(v_pipeline, work_index)
            store_part(workspace.dkv, part, dk, dv, params)
        else:  # store dV and dK with TMA, staged in this warpgroup's V buffer
            if part.index > 0:
                dk, dv = add_earlier_parts(workspace.dkv, part, dk, dv, params)
            output_coords = get_tile_coords(epilogue.dk, kv_sequence, output_head, kv_start)
            issue_tma_store(dv, v_buffer, epilogue.dv, output_coords)
            issue_tma_store(dk, v_buffer, epilogue.dk, output_coords)
            tma.store_wait(0)
            consumer_release(v_pipeline, work_index)

        work_index += 1
        first_iteration += work_tile.iteration_count
        work_tile = read_work_tile(pipelines.work_tiles, work_index, params)


@gluon.jit
def backward_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    row_stats: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    dq_accum: tma.tensor_descriptor,
    dq: tma.tensor_descriptor,
    dk: tma.tensor_descriptor,
    dv: tma.tensor_descriptor,
    dbias_per_key: gl.tensor,
    kernel_params: KernelParams,
    scheduler: TileSchedulerParams,
    bias_broadcast_batch_size: gl.tensor,
    workspace: BackwardWorkspace,
    config: gl.constexpr,
) -> None:
    stages: gl.constexpr = config.backward_stages
    block_m: gl.constexpr = config.backward_block_m
    ds_buffers = allocate_tiles(q.dtype, stages.d_scores, BLOCK_N, block_m)
    pipelines = BackwardPipelines(
        # The consumers of the work tiles are the MMA warpgroups, the mask warp and the dQ store warps.
        work_tiles=create_work_pipeline(WORK_TILE_FIELDS, consumer_count=MMA_WARPGROUPS + 1 + DQ_STORE_WARPS),
        iteration_info=Pipeline(
            allocate_metadata(METADATA_STAGES, field_count=8),  # five fields, padded to a power of two
            full_barriers=allocate_mbarriers(METADATA_STAGES, arrival_count=1),
            empty_barriers=None,
        ),
        k=create_tma_pipeline(k, stage_count=1, consumer_count=MMA_WARPGROUPS),
        v=create_warpgroup_pipelines(v, stages.v),
        q=create_tma_pipeline(q, Q_STAGES, consumer_count=MMA_WARPGROUPS, producer_count=2),
        mask_words=gl.allocate_shared_memory(
            gl.int32,
            [MASK_WORD_STAGES * MMA_WARPGROUPS, WGMMA_M, block_m // 32],
            gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
        ),
        row_stats=gl.allocate_shared_memory(
            gl.float32, [Q_STAGES, ROW_STAT_TILE_ROWS, block_m], gl.NVMMASharedLayout(0, 32)
        ),
        d_out=create_tma_pipeline(d_out, stages.d_out, consumer_count=MMA_WARPGROUPS),
        bias=None if bias is None else create_tma_pipeline(bias, stage_count=1, consumer_count=MMA_WARPGROUPS),
        # Two stages need no release. Unused mbarriers must not exist, since their memory would be reused for data.
        d_scores=(
            create_pipeline(ds_buffers, consumer_count=MMA_WARPGROUPS, producer_count=MMA_WARPGROUPS)
            if stages.d_scores == 1
            else Pipeline(ds_buffers, allocate_mbarriers(stages.d_scores, MMA_WARPGROUPS), empty_barriers=None)
        ),
        dq=(create_dq_pipeline(dq_accum), create_dq_pipeline(dq_accum)),
    )
    fence_async_shared()  # makes the initialized mbarriers visible to TMA

    inputs = BackwardInputs(q, k, v, d_out, row_stats, bias)
    epilogue = BackwardEpilogue(dk, dv, dbias_per_key)
    gl.warp_specialize(
        [
            (mma_partition, (epilogue, pipelines, kernel_params, workspace, gl.constexpr(0))),
            (mma_partition, (epilogue, pipelines, kernel_params, workspace, gl.constexpr(1))),
            (load_partition, (inputs, pipelines, kernel_params, scheduler, bias_broadcast_batch_size, workspace)),
            (mask_partition, (pipelines, kernel_params)),
            (dq_store_partition, (dq_accum, dq, pipelines, kernel_params, scheduler, workspace, gl.constexpr(0))),
            (dq_store_partition, (dq_accum, dq, pipelines, kernel_params, scheduler, workspace, gl.constexpr(1))),
        ],
        # The first partition runs on the kernel's own four warps, with the registers that the workers leave.
        worker_num_warps=[4, 1, 1, 1, 1],
        worker_num_regs=[240, 24, 24, 24, 24],
    )
