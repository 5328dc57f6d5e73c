"""The kernel for the gradient of a bias that varies over both queries and keys.

A work tile is one 128 x 128 tile of dBias. The kernel recomputes dS for every (batch, head) pair that the bias is
broadcast over, with two GEMMs for each pair, and sums the results in registers. The scheduler is static and persistent.
The producer warp skips the pairs whose tile is fully masked, and each of two MMA warpgroups computes 64 queries.

Every iteration loads new tiles of Q, K, dO and V, so the kernel is bound by L2 bandwidth. All four tensors pass through
one pipeline, in slices of `SLICE_COLUMNS` columns.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from backburn.attn.common.backward_preprocess import BackwardRowStats, load_row_stats
from backburn.attn.common.bias_reduce import (
    HEADS_PER_BITMASK,
    BiasReduceParams,
    BiasWorkTile,
    find_unmasked_heads,
    get_bias_work_tile,
    pop_unmasked_head,
    store_dbias_tile,
)
from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import add_alibi, add_bias, apply_scale_and_softcap, load_alibi
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info, get_q_seqlen_info
from backburn.attn.common.softmax import compute_probs
from backburn.attn.common.window import get_window_bounds
from backburn.attn.hopper.descriptors import get_bias_coords, get_tile_coords
from backburn.attn.hopper.dropout import apply_dropout, generate_dropout_words
from backburn.attn.hopper.mask import apply_mask, compute_mask_words, get_mask_flags
from backburn.attn.hopper.work_tile import MMA_WARPGROUPS, WORK_TILE_ROWS
from backburn.primitives.hopper.compat import async_load
from backburn.primitives.hopper.metadata import allocate_metadata, consume_metadata, write_metadata
from backburn.primitives.hopper.pipeline import (
    Pipeline,
    consumer_release,
    consumer_release_after_loads,
    consumer_wait,
    create_pipeline,
    get_full_barrier,
    producer_acquire,
    producer_commit,
)
from backburn.primitives.hopper.tma import allocate_tiles, create_tma_pipeline, issue_tma_load
from backburn.primitives.hopper.wgmma import WGMMA_M, get_column_indices, get_row_indices, make_accumulator
from backburn.random.kernels import load_philox_state

BLOCK_M = WORK_TILE_ROWS
BLOCK_N = WORK_TILE_ROWS
SLICE_COLUMNS = gl.constexpr(64)
_OPERAND_STAGES = gl.constexpr(5)


class BiasGradientInputs(NamedTuple):
    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    d_out: tma.tensor_descriptor
    bias: tma.tensor_descriptor


class BiasGradientPipelines(NamedTuple):
    # (batch, head, mask_flags) for each iteration, and a sentinel with a negative batch after each work tile.
    # Its pipeline count is therefore `work_index + iteration`.
    tile_metadata: Pipeline
    # A stage holds a slice of both operands of a GEMM: Q above K, or dO above V. An iteration has two GEMMs.
    operands: Pipeline
    bias: Pipeline  # advances once per work tile


@gluon.jit
def count_work_tiles(reduce_params: BiasReduceParams) -> gl.tensor:
    """Return the number of work tiles of this CTA."""
    return gl.cdiv(reduce_params.work_tile_count - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def get_work_tile(work_index: gl.tensor, reduce_params: BiasReduceParams) -> BiasWorkTile:
    tile_index = gl.program_id(0) + work_index * gl.num_programs(0)
    return get_bias_work_tile(tile_index, reduce_params, BLOCK_M, BLOCK_N)


@gluon.jit
def load_gemm_operands(
    q_or_d_out: tma.tensor_descriptor,
    k_or_v: tma.tensor_descriptor,
    coord: TileCoord,
    first_count: gl.tensor,
    pipeline: Pipeline,
    params: KernelParams,
    slice_count: gl.constexpr,
) -> None:
    """Load the operands of one GEMM into `slice_count` stages of `pipeline`, from pipeline count `first_count`."""
    q_sequence = get_q_seqlen_info(params, coord.batch)
    kv_sequence = get_kv_seqlen_info(params, coord.batch)
    kv_head = coord.head // params.gqa_group_size
    for slice_index in gl.static_range(slice_count):
        buffer = producer_acquire(pipeline, first_count + slice_index)
        full_barrier = get_full_barrier(pipeline, first_count + slice_index)
        mbarrier.expect(full_barrier, q_or_d_out.block_type.nbytes + k_or_v.block_type.nbytes)
        q_coords = get_tile_coords(q_or_d_out, q_sequence, coord.head, coord.q_start, slice_index * SLICE_COLUMNS)
        async_load(q_or_d_out, q_coords, full_barrier, buffer.slice(0, BLOCK_M))
        kv_coords = get_tile_coords(k_or_v, kv_sequence, kv_head, coord.kv_start, slice_index * SLICE_COLUMNS)
        async_load(k_or_v, kv_coords, full_barrier, buffer.slice(BLOCK_M, BLOCK_N))


@gluon.jit
def load_partition(
    inputs: BiasGradientInputs,
    pipelines: BiasGradientPipelines,
    reduce_params: BiasReduceParams,
    params: KernelParams,
    slice_count: gl.constexpr,
) -> None:
    """The producer warp. Each of its lanes tests the mask for one (batch, head) pair at a time."""
    lanes = gl.arange(0, HEADS_PER_BITMASK, gl.BlockedLayout([1], [32], [1], [0]))
    iteration = 0
    for work_index in range(count_work_tiles(reduce_params)):
        work_tile = get_work_tile(work_index, reduce_params)
        issue_tma_load(pipelines.bias, work_index, inputs.bias, get_bias_coords(inputs.bias, work_tile.coord))
        for broadcast_start in range(work_tile.broadcast_start, work_tile.broadcast_stop, HEADS_PER_BITMASK):
            bitmasks, unmasked_count = find_unmasked_heads(
                work_tile, broadcast_start, lanes, reduce_params, params, BLOCK_M, BLOCK_N
            )
            for _ in range(unmasked_count):
                coord, block_flags, bitmasks = pop_unmasked_head(bitmasks, work_tile, broadcast_start, reduce_params)
                window = get_window_bounds(params, coord.batch)
                mask_flags = get_mask_flags(block_flags, window, coord, params, BLOCK_M, BLOCK_N)
                metadata_buffer = producer_acquire(pipelines.tile_metadata, work_index + iteration)
                write_metadata(metadata_buffer, (coord.batch, coord.head, mask_flags))
                producer_commit(pipelines.tile_metadata, work_index + iteration)
                qk_count = 2 * slice_count * iteration
                load_gemm_operands(inputs.q, inputs.k, coord, qk_count, pipelines.operands, params, slice_count)
                dp_count = 2 * slice_count * iteration + slice_count
                load_gemm_operands(inputs.d_out, inputs.v, coord, dp_count, pipelines.operands, params, slice_count)
                iteration += 1
        write_metadata(producer_acquire(pipelines.tile_metadata, work_index + iteration), ())
        producer_commit(pipelines.tile_metadata, work_index + iteration)


@gluon.jit
def run_gemm(
    pipeline: Pipeline, first_count: gl.tensor, slice_count: gl.constexpr, warpgroup_index: gl.constexpr
) -> gl.tensor:
    """Return this warpgroup's rows of Q K^T or dO V^T, whose operands `load_gemm_operands` loaded."""
    acc = make_accumulator(BLOCK_N)
    for slice_index in gl.static_range(slice_count):
        buffer = consumer_wait(pipeline, first_count + slice_index)
        operand_a = buffer.slice(warpgroup_index * WGMMA_M, WGMMA_M)
        operand_b = buffer.slice(BLOCK_M, BLOCK_N).permute([1, 0])
        acc = warpgroup_mma(operand_a, operand_b, acc, use_acc=slice_index > 0, is_async=True)
    acc = warpgroup_mma_wait(0, deps=[acc])
    for slice_index in gl.static_range(slice_count):
        consumer_release(pipeline, first_count + slice_index)
    return acc


@gluon.jit
def store_dbias(
    tile: gl.tensor, work_tile: BiasWorkTile, reduce_params: BiasReduceParams, warpgroup_index: gl.constexpr
) -> None:
    """The epilogue. The lanes of a quad first exchange elements, so that together they store a full 32-byte sector."""
    register_bases: gl.constexpr = [[0, 1], [0, 2], [0, 16], [0, 32], [0, 64], [8, 0]]
    lane_bases: gl.constexpr = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    warp_bases: gl.constexpr = [[16, 0], [32, 0]]
    layout: gl.constexpr = gl.DistributedLinearLayout(register_bases, lane_bases, warp_bases, [], [64, 128])
    tile = gl.convert_layout(tile.to(reduce_params.d_bias.pointer.dtype.element_ty), layout)
    q_offsets = warpgroup_index * WGMMA_M + get_row_indices(tile)
    store_dbias_tile(work_tile, q_offsets, get_column_indices(tile), tile, reduce_params)


@gluon.jit
def mma_partition(
    row_stats: BackwardRowStats,
    pipelines: BiasGradientPipelines,
    reduce_params: BiasReduceParams,
    params: KernelParams,
    slice_count: gl.constexpr,
    warpgroup_index: gl.constexpr,
) -> None:
    """An MMA warpgroup, which accumulates 64 rows of each work tile."""
    philox_state = load_philox_state(params.seed)
    iteration = 0
    for work_index in range(count_work_tiles(reduce_params)):
        work_tile = get_work_tile(work_index, reduce_params)
        acc_dbias = make_accumulator(BLOCK_N)
        bias = consumer_wait(pipelines.bias, work_index).slice(warpgroup_index * WGMMA_M, WGMMA_M)
        batch, head, mask_flags = consume_metadata(pipelines.tile_metadata, work_index + iteration, field_count=3)
        while batch >= 0:
            q_start = work_tile.coord.q_start + warpgroup_index * WGMMA_M
            coord = TileCoord(batch, head, q_start, work_tile.coord.kv_start)
            q_rows = RowIndices(get_q_seqlen_info(params, batch), head, q_start + get_row_indices(acc_dbias))
            lse_log2, delta, row_max = load_row_stats(row_stats, q_rows, params)
            alibi = load_alibi(params, batch, head)

            qk = run_gemm(pipelines.operands, 2 * slice_count * iteration, slice_count, warpgroup_index)
            scores = apply_scale_and_softcap(qk, params, pipelines.operands.buffers.dtype)
            scores = add_bias(scores, bias.load(scores.type.layout), params)
            if mask_flags != 0:
                window = get_window_bounds(params, batch)
                mask_words = compute_mask_words(window, coord, mask_flags, params, is_transposed=False)
                scores = apply_mask(scores, mask_words, is_transposed=False)
            rows = get_row_indices(scores)
            columns = get_column_indices(scores)
            scores = add_alibi(scores, alibi, coord, rows, columns, params, is_transposed=False)
            probs = compute_probs(scores - row_max[:, None], lse_log2[:, None], params)

            if params.seed is not None:
                dropout_words = generate_dropout_words(philox_state, params, coord, BLOCK_N, is_transposed=False)
            dp_count = 2 * slice_count * iteration + slice_count
            d_probs = run_gemm(pipelines.operands, dp_count, slice_count, warpgroup_index)
            if params.seed is not None:
                d_probs = apply_dropout(d_probs, dropout_words, is_transposed=False)
            acc_dbias += probs * (d_probs - delta[:, None])

            iteration += 1
            batch, head, mask_flags = consume_metadata(pipelines.tile_metadata, work_index + iteration, field_count=3)
        consumer_release_after_loads(pipelines.bias, work_index)
        store_dbias(acc_dbias * params.dropout_scale, work_tile, reduce_params, warpgroup_index)


@gluon.jit
def bias_gradient_kernel(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    row_stats: BackwardRowStats,
    reduce_params: BiasReduceParams,
    kernel_params: KernelParams,
    config: gl.constexpr,
) -> None:
    slice_count: gl.constexpr = config.head_dim_padded // SLICE_COLUMNS
    bias_stages: gl.constexpr = 1 if bias.dtype == gl.float32 else 2
    pipelines = BiasGradientPipelines(
        tile_metadata=create_pipeline(allocate_metadata(stage_count=4, field_count=4), consumer_count=MMA_WARPGROUPS),
        operands=create_pipeline(
            allocate_tiles(q.dtype, _OPERAND_STAGES, BLOCK_M + BLOCK_N, SLICE_COLUMNS), consumer_count=MMA_WARPGROUPS
        ),
        bias=create_tma_pipeline(bias, bias_stages, consumer_count=MMA_WARPGROUPS),
    )
    fence_async_shared()  # makes the initialized mbarriers visible to TMA

    inputs = BiasGradientInputs(q, k, v, d_out, bias)
    gl.warp_specialize(
        [
            (mma_partition, (row_stats, pipelines, reduce_params, kernel_params, slice_count, gl.constexpr(0))),
            (mma_partition, (row_stats, pipelines, reduce_params, kernel_params, slice_count, gl.constexpr(1))),
            (load_partition, (inputs, pipelines, reduce_params, kernel_params, slice_count)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
