"""Load and store per-row values: the LSE, the softmax statistics, and the sink and per-key bias gradients.

`stats` is [B, H, 2, Sq], and holds the row maximum and the log2 of the row sum. See `AttentionTensors.stats`.
"""

import math

import triton
import triton.language as tl

from backburn.attn.common.params import KernelParams
from backburn.attn.common.seqlen_info import RowIndices
from backburn.attn.common.softmax import compute_probs
from backburn.primitives.online_softmax import get_safe_row_max

LN2 = tl.constexpr(math.log(2))
# The stored log2 sum of a fully masked row. It makes all recomputed probabilities of that row zero.
EMPTY_ROW_LOG2_SUM = tl.constexpr(math.inf)


@triton.jit
def get_batch_head_index(rows: RowIndices, params: KernelParams) -> tl.tensor:
    """Return the int64 index of `rows` in the flattened first two dimensions of a [B, H, ...] tensor."""
    return tl.cast(rows.sequence.batch, tl.int64) * params.num_heads + rows.head


@triton.jit
def _get_row_pointers(base: tl.tensor, rows: RowIndices, params: KernelParams, vector_count: tl.constexpr) -> tl.tuple:
    """Return pointers to `rows` in the first vector of a [B, H, vector_count, Sq] tensor, and their in-bounds mask."""
    offset = get_batch_head_index(rows, params) * vector_count * params.seqlen_q + rows.sequence.offset
    return base + offset + rows.indices, rows.indices < rows.sequence.seqlen


@triton.jit
def _load_sink(rows: RowIndices, params: KernelParams) -> tl.tensor:
    """Return the head's attention sink, which is an additional score in each row that has no value vector."""
    return tl.div_rn(tl.load(params.sinks + rows.head), params.score_scale)


@triton.jit
def finalize_softmax(
    stats: tl.tensor, lse: tl.tensor, rows: RowIndices, row_max: tl.tensor, row_sum: tl.tensor, params: KernelParams
) -> tl.tensor:
    """Add the sink to the rows, store `lse` and `stats`, and return the factor that normalizes each output row."""
    output_scale = params.dropout_scale
    if params.sinks is not None:
        sink = _load_sink(rows, params)
        previous_row_max = row_max
        row_max = tl.maximum(row_max, sink)
        rescale = compute_probs(previous_row_max - get_safe_row_max(row_max), 0.0, params)
        row_sum = row_sum * rescale + compute_probs(sink - get_safe_row_max(row_max), 0.0, params)
        output_scale = output_scale * rescale
    row_max = get_safe_row_max(row_max)
    log2_sum = tl.log2(row_sum)
    pointers, in_bounds = _get_row_pointers(lse, rows, params, vector_count=1)
    tl.store(pointers, row_max * params.score_scale + log2_sum * LN2, mask=in_bounds)
    pointers, in_bounds = _get_row_pointers(stats, rows, params, vector_count=2)
    tl.store(pointers, row_max, mask=in_bounds)
    tl.store(pointers + params.seqlen_q, tl.where(row_sum == 0, EMPTY_ROW_LOG2_SUM, log2_sum), mask=in_bounds)
    return tl.where(row_sum == 0, 0.0, output_scale / row_sum)


@triton.jit
def load_stats(stats: tl.tensor, rows: RowIndices, params: KernelParams) -> tl.tuple:
    """Return the `(row_max, log2_sum)` that `finalize_softmax` stored. Out-of-bounds rows count as fully masked."""
    pointers, in_bounds = _get_row_pointers(stats, rows, params, vector_count=2)
    row_max = tl.load(pointers, mask=in_bounds, other=0.0)
    log2_sum = tl.load(pointers + params.seqlen_q, mask=in_bounds, other=EMPTY_ROW_LOG2_SUM)
    return row_max, log2_sum


@triton.jit
def load_lse_gradient(d_lse: tl.tensor, log2_sum: tl.tensor, rows: RowIndices, params: KernelParams) -> tl.tensor:
    """Return `d_lse`, with zero for fully masked rows. Their LSE is -inf, so their incoming gradient is often NaN."""
    if d_lse is None:
        return tl.zeros_like(log2_sum)
    else:
        is_nonempty = log2_sum != EMPTY_ROW_LOG2_SUM
        pointers, _ = _get_row_pointers(d_lse, rows, params, vector_count=1)
        return tl.load(pointers, mask=is_nonempty, other=0.0)


@triton.jit
def store_sink_gradient(
    d_sinks: tl.tensor, stats: tl.tuple, delta: tl.tensor, rows: RowIndices, params: KernelParams
) -> tl.tensor:
    """Store and return each row's contribution to the sink's gradient. `stats` is `(row_max, log2_sum)`."""
    row_max, log2_sum = stats
    d_sink_per_row = -delta * compute_probs(_load_sink(rows, params) - row_max, log2_sum, params)
    pointers, in_bounds = _get_row_pointers(d_sinks, rows, params, vector_count=1)
    tl.store(pointers, d_sink_per_row, mask=in_bounds)
    return d_sink_per_row


@triton.jit
def store_dbias_per_key(
    dbias_per_key: tl.tensor, kv_rows: RowIndices, d_scores_sum: tl.tensor, params: KernelParams
) -> None:
    """Store the sum of dS over the queries into the [B, H, Sk] `dbias_per_key`. `kv_rows.head` is a query head."""
    offset = get_batch_head_index(kv_rows, params) * params.seqlen_k + kv_rows.sequence.offset
    pointers = dbias_per_key + offset + kv_rows.indices
    tl.store(pointers, d_scores_sum * params.dropout_scale, mask=kv_rows.indices < kv_rows.sequence.seqlen)
