"""The score modifications that follow the QK matmul: the sign of the scale, the softcap, the bias and ALiBi.

Kernels hold each score divided by `params.score_scale`, and apply that factor inside the exponential. This saves one
multiplication per score. It also makes the subtraction of the row maximum exact, because there is no multiplication
that the compiler could fuse into it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.params import KernelParams
from backburn.attn.common.window import get_q_offset
from backburn.primitives.activation import compute_tanh


class Alibi(NamedTuple):
    slope: tl.tensor  # divided by `params.score_scale`
    q_offset: tl.tensor


@triton.jit
def apply_scale_and_softcap(qk: tl.tensor, params: KernelParams, dtype: tl.constexpr) -> tl.tensor:
    """Return the scores before the bias is added. `dtype` is the dtype of Q and K."""
    if params.qk_prescale is not None:
        qk *= params.qk_prescale
    if params.softcap is not None:
        qk = compute_tanh(qk, dtype)
    return qk


@triton.jit
def get_bias_column(kv_start: tl.tensor, bias_column_count: tl.tensor) -> tl.tensor:
    """Return the first bias column for the tile at `kv_start`, or 0 if the bias has no such column.

    A bias that is broadcast over the keys is only one tile wide. With any other bias, such a tile is fully masked.
    """
    return tl.where(kv_start < bias_column_count, kv_start, 0)


@triton.jit
def add_bias(scores: tl.tensor, bias: tl.tensor, params: KernelParams) -> tl.tensor:
    return tl.fma(scores, params.pre_bias_scale, bias.to(tl.float32))


@triton.jit
def apply_softcap_backward(d_scores: tl.tensor, softcapped_scores: tl.tensor, params: KernelParams) -> tl.tensor:
    """Multiply `d_scores` by the derivative of the softcap, which is zero where a score is -inf.

    `softcapped_scores` is the result of `apply_scale_and_softcap`, before or after masking.
    """
    if params.softcap is not None:
        d_scores *= tl.maximum(1 - softcapped_scores * softcapped_scores, 0.0)
    return d_scores


@triton.jit
def load_alibi(params: KernelParams, batch: tl.tensor, head: tl.tensor) -> Alibi:
    if params.alibi_slopes is None:
        return Alibi(0.0, 0)
    else:
        slope = tl.load(params.alibi_slopes + batch * params.num_heads + head)
        return Alibi(tl.div_rn(slope, params.score_scale), get_q_offset(params, batch))


@triton.jit
def add_alibi(
    scores: tl.tensor,
    alibi: Alibi,
    coord: TileCoord,
    rows: tl.tensor,
    columns: tl.tensor,
    params: KernelParams,
    is_transposed: tl.constexpr,
) -> tl.tensor:
    """Subtract `slope * |query position - key position|`. `rows` and `columns` are indices within the tile."""
    if params.alibi_slopes is not None:
        tile_distance = (alibi.q_offset + (coord.q_start - coord.kv_start)).to(tl.float32)
        if is_transposed:
            tile_distance = -tile_distance
        # In the tensor cores' layout, `columns & 6` depends on the thread and `columns & ~6` is a compile-time
        # constant, so each distance takes one addition.
        thread_distances = tile_distance + (rows[:, None] - (columns & 6)[None, :]).to(tl.float32)
        distances = tl.abs(thread_distances - (columns & ~6)[None, :].to(tl.float32))
        scores = tl.fma(distances, -alibi.slope, scores)
    return scores
