"""Compute and mask the scores of one tile. Triton chooses the register layouts."""

import triton
import triton.language as tl

from backburn.attn.common.block_info import TileCoord
from backburn.attn.common.memory import get_padded_head_dim
from backburn.attn.common.params import KernelParams
from backburn.attn.common.score_mod import Alibi, add_alibi, add_bias, apply_scale_and_softcap
from backburn.attn.common.window import WindowBounds, get_column_range, needs_window_mask, transpose_window
from backburn.attn.portable.matmul import compute_qk
from backburn.masks.kernels.evaluate import apply_block_mask
from backburn.primitives.online_softmax import NEG_INF


@triton.jit
def _mask_outside_window(
    scores: tl.tensor, window: WindowBounds, row_start: tl.tensor, column_start: tl.tensor
) -> tl.tensor:
    rows = row_start + tl.arange(0, scores.shape[0])[:, None]
    columns = tl.arange(0, scores.shape[1])[None, :]
    start, stop = get_column_range(window, rows, rows)
    # In the tensor cores' layout, `columns & 6` depends on the thread and `columns & ~6` is a compile-time constant,
    # so no register has to hold a column index.
    index_in_window = (columns & ~6) + (column_start + (columns & 6) - start)
    # One unsigned comparison tests both bounds.
    return tl.where(index_in_window.to(tl.uint32) < (stop - start).to(tl.uint32), scores, NEG_INF)


@triton.jit
def _mask_partial_block(
    scores: tl.tensor, coord: TileCoord, mask_flags: tl.tensor, params: KernelParams, is_transposed: tl.constexpr
) -> tl.tensor:
    """Apply `params.mask`, which is evaluated in words that hold one key and one bit for each query."""
    block_m: tl.constexpr = scores.shape[1] if is_transposed else scores.shape[0]
    block_n: tl.constexpr = scores.shape[0] if is_transposed else scores.shape[1]
    queries_per_word: tl.constexpr = 32 if block_m > 16 else 16
    q_starts = coord.q_start + queries_per_word * tl.arange(0, block_m // queries_per_word)
    kv_idx = coord.kv_start + tl.arange(0, block_n)
    if is_transposed:
        q_starts, kv_idx = q_starts[None, :], kv_idx[:, None]
    else:
        q_starts, kv_idx = q_starts[:, None], kv_idx[None, :]
    all_ones = tl.zeros_like(q_starts + kv_idx) - 1
    mask_words = apply_block_mask(
        all_ones, params.mask, mask_flags, coord.batch, coord.head, q_starts, kv_idx, queries_per_word
    )
    if is_transposed:
        shifted_words = mask_words[:, :, None] >> tl.arange(0, queries_per_word)[None, None, :]
    else:
        shifted_words = mask_words[:, None, :] >> tl.arange(0, queries_per_word)[None, :, None]
    return tl.where(shifted_words.reshape(scores.shape) & 1 != 0, scores, NEG_INF)


@triton.jit
def tie_to_dot_result(scores: tl.tensor, scores_before_branch: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Return `scores` unchanged, but with a direct data dependency on `scores_before_branch`.

    Triton keeps each row within one warp only if it detects that one matmul feeds the next, and its analysis stops at
    a branch. Otherwise P would pass through shared memory on GPUs whose matmul operands are in registers. That default
    layout is the faster one if the resident block has fewer rows than the padded head dimension.
    """
    if scores.shape[0] >= get_padded_head_dim(max(config.head_dim, config.head_dim_v)):
        always_false = tl.arange(0, scores.shape[1])[None, :] < 0
        scores = tl.where(always_false, scores_before_branch, scores)
    return scores


@triton.jit
def compute_scores(
    resident: tl.tensor,
    streamed: tl.tensor,
    bias_tile: tl.tensor,
    window: WindowBounds,
    alibi: Alibi,
    coord: TileCoord,
    mask_flags: tl.tensor,
    params: KernelParams,
    config: tl.constexpr,
    is_transposed: tl.constexpr,
) -> tl.tuple:
    """Return the softcapped scores, which `apply_softcap_backward` needs, and the final, masked scores.

    `resident` and `streamed` are tiles of Q and K, or of K and Q if `is_transposed`.
    """
    qk = compute_qk(resident, streamed, config, is_transposed)
    softcapped_scores = apply_scale_and_softcap(qk, params, resident.dtype)
    scores = softcapped_scores if params.pre_bias_scale is None else add_bias(softcapped_scores, bias_tile, params)
    if needs_window_mask(window, coord.q_start, coord.kv_start, params, config.block_m, config.block_n):
        if is_transposed:
            scores = _mask_outside_window(scores, transpose_window(window), coord.kv_start, coord.q_start)
        else:
            scores = _mask_outside_window(scores, window, coord.q_start, coord.kv_start)
    if params.mask.block_metadata is not None:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if mask_flags != 0:
            scores = _mask_partial_block(scores, coord, mask_flags, params, is_transposed)
    scores = tie_to_dot_result(scores, softcapped_scores, config)
    if params.pre_bias_scale is None:
        # Masking does not change the softcap's gradient, so both results can share their registers.
        softcapped_scores = scores
    rows = tl.arange(0, scores.shape[0])
    columns = tl.arange(0, scores.shape[1])
    return softcapped_scores, add_alibi(scores, alibi, coord, rows, columns, params, is_transposed)


@triton.jit
def subtract_row_max(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return `scores - row_max`, clamped to at most 0 in the rows whose `row_max` is nonzero.

    The clamp is needed because the backward's QK matmul may round differently from the forward's.
    """
    return tl.where((row_max != 0) & (scores > row_max), 0.0, scores - row_max)
