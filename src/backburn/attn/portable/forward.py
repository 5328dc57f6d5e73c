"""The forward kernel. Each program keeps one block of queries resident and iterates over the key blocks."""

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord, get_block_index, get_block_range
from backburn.attn.common.memory import get_padded_head_dim, load_tile, store_tile
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import load_alibi
from backburn.attn.common.seqlen_info import RowIndices, get_kv_seqlen_info, get_q_seqlen_info
from backburn.attn.common.softmax_stats import finalize_softmax
from backburn.attn.common.window import get_window_bounds
from backburn.attn.portable.dropout import apply_dropout
from backburn.attn.portable.loads import BiasParams, load_bias, load_streamed_tile
from backburn.attn.portable.matmul import compute_matmul
from backburn.attn.portable.scheduler import get_work_tile
from backburn.attn.portable.scores import compute_scores
from backburn.primitives.online_softmax import NEG_INF, update_online_softmax
from backburn.random.kernels import load_philox_state
from backburn.runtime.launch import StridedTensor


@triton.jit
def forward_kernel(
    inputs: tl.tuple,
    bias: BiasParams,
    out: StridedTensor,
    stats: tl.tensor,
    lse: tl.tensor,
    kernel_params: KernelParams,
    config: tl.constexpr,
) -> None:
    q, k, v = inputs
    batch, head, q_start = get_work_tile(
        kernel_params.varlen_q,
        kernel_params.seqlen_q,
        kernel_params.num_heads,
        config.block_m,
        reverse_block_order=True,
    )
    q_rows = RowIndices(get_q_seqlen_info(kernel_params, batch), head, q_start + tl.arange(0, config.block_m))
    if q_start >= q_rows.sequence.seqlen:
        return
    window = get_window_bounds(kernel_params, batch)
    alibi = load_alibi(kernel_params, batch, head)
    philox_state = load_philox_state(kernel_params.seed)
    block_range = get_block_range(
        window, head, q_start, kernel_params, config.block_m, config.block_n, is_transposed=False
    )
    kv_sequence = get_kv_seqlen_info(kernel_params, batch)
    kv_head = head // kernel_params.gqa_group_size

    q_tile = load_tile(q, q_rows, config.head_dim)
    row_max = tl.full(q_rows.indices.shape, NEG_INF, tl.float32)
    row_sum = tl.zeros(q_rows.indices.shape, tl.float32)
    acc_o = tl.zeros([q_tile.shape[0], get_padded_head_dim(config.head_dim_v)], tl.float32)
    for iteration in range(block_range.iteration_count):
        n_block, mask_flags = get_block_index(block_range, iteration, kernel_params)
        coord = TileCoord(batch, head, q_start, n_block * config.block_n)
        first_kv_row = RowIndices(kv_sequence, kv_head, coord.kv_start)
        k_tile = load_streamed_tile(k, first_kv_row, config.block_n, config.head_dim, config)
        v_tile = load_streamed_tile(v, first_kv_row, config.block_n, config.head_dim_v, config)
        bias_tile = load_bias(bias, coord, config.block_m, config.block_n, is_transposed=False)
        _, scores = compute_scores(
            q_tile, k_tile, bias_tile, window, alibi, coord, mask_flags, kernel_params, config, is_transposed=False
        )
        probs, row_max, rescale = update_online_softmax(scores, row_max, kernel_params.scale_log2)
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        probs_dropped = apply_dropout(probs, philox_state, coord, kernel_params, is_transposed=False).to(q_tile.dtype)
        acc_o = compute_matmul(probs_dropped, v_tile, acc_o * rescale[:, None], config)

    output_scale = finalize_softmax(stats, lse, q_rows, row_max, row_sum, kernel_params)
    store_tile(out, q_rows, config.head_dim_v, acc_o * output_scale[:, None])
