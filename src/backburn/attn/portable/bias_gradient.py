"""The gradient kernel for a bias that varies by query and by key. Each program computes one `BiasWorkTile`."""

import triton
import triton.language as tl

from backburn.attn.common.backward_preprocess import BackwardRowStats, load_row_stats
from backburn.attn.common.bias_reduce import (
    HEADS_PER_BITMASK,
    BiasReduceParams,
    find_unmasked_heads,
    get_bias_work_tile,
    pop_unmasked_head,
    store_dbias_tile,
)
from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.memory import load_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import load_alibi
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info, get_q_seqlen_info
from backburn.attn.common.softmax import compute_probs
from backburn.attn.common.window import get_window_bounds
from backburn.attn.portable.dropout import compute_d_scores_with_dropout
from backburn.attn.portable.loads import BiasParams, load_bias
from backburn.attn.portable.matmul import compute_matmul
from backburn.attn.portable.scores import compute_scores, subtract_row_max
from backburn.random.kernels import load_philox_state


@triton.jit
def _recompute_d_scores(
    inputs: tl.tuple,
    bias_tile: tl.tensor,
    row_stats: BackwardRowStats,
    philox_state: tl.tuple,
    coord: TileCoord,
    mask_flags: tl.tensor,
    params: KernelParams,
    config: tl.constexpr,
) -> tl.tensor:
    """Return dS for the tile at `coord`, without the factor `dropout_scale`."""
    q, k, v, d_out = inputs
    q_sequence = get_q_seqlen_info(params, coord.batch)
    q_rows = RowIndices(q_sequence, coord.head, coord.q_start + tl.arange(0, config.block_m))
    kv_head = coord.head // params.gqa_group_size
    kv_sequence = get_kv_seqlen_info(params, coord.batch)
    kv_rows = RowIndices(kv_sequence, kv_head, coord.kv_start + tl.arange(0, config.block_n))
    window = get_window_bounds(params, coord.batch)
    alibi = load_alibi(params, coord.batch, coord.head)
    lse_log2, delta, row_max = load_row_stats(row_stats, q_rows, params)

    q_tile = load_tile(q, q_rows, config.head_dim)
    k_tile = load_tile(k, kv_rows, config.head_dim)
    _, scores = compute_scores(
        q_tile, k_tile, bias_tile, window, alibi, coord, mask_flags, params, config, is_transposed=False
    )
    probs = compute_probs(subtract_row_max(scores, row_max[:, None]), lse_log2[:, None], params)
    d_out_tile = load_tile(d_out, q_rows, config.head_dim_v)
    v_tile = load_tile(v, kv_rows, config.head_dim_v)
    d_probs = compute_matmul(d_out_tile, v_tile.T, accumulator=None, config=config)
    return compute_d_scores_with_dropout(probs, d_probs, delta[:, None], philox_state, coord, params)


@triton.jit
def bias_gradient_kernel(
    inputs: tl.tuple,
    bias: BiasParams,
    row_stats: BackwardRowStats,
    reduce_params: BiasReduceParams,
    kernel_params: KernelParams,
    config: tl.constexpr,
) -> None:
    work_tile = get_bias_work_tile(tl.program_id(0), reduce_params, config.block_m, config.block_n)
    philox_state = load_philox_state(kernel_params.seed)
    bias_tile = load_bias(bias, work_tile.coord, config.block_m, config.block_n, is_transposed=False)
    acc_dbias = tl.zeros(bias_tile.shape, tl.float32)
    for broadcast_start in range(work_tile.broadcast_start, work_tile.broadcast_stop, HEADS_PER_BITMASK):
        # The unmasked heads are found in advance, because a branch in the inner loop would prevent its pipelining.
        bit_indices = tl.arange(0, HEADS_PER_BITMASK)
        bitmasks, unmasked_count = find_unmasked_heads(
            work_tile, broadcast_start, bit_indices, reduce_params, kernel_params, config.block_m, config.block_n
        )
        for _ in range(unmasked_count):
            coord, mask_flags, bitmasks = pop_unmasked_head(bitmasks, work_tile, broadcast_start, reduce_params)
            acc_dbias += _recompute_d_scores(
                inputs, bias_tile, row_stats, philox_state, coord, mask_flags, kernel_params, config
            )
    q_offsets = tl.arange(0, config.block_m)
    kv_offsets = tl.arange(0, config.block_n)
    store_dbias_tile(work_tile, q_offsets, kv_offsets, acc_dbias * kernel_params.dropout_scale, reduce_params)
