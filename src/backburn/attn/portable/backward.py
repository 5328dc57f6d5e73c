"""The backward kernels: one for dQ, then one for dK and dV.

Each rebuilds the weights, which takes seven products a tile in all, but no two programs add to one sum.
"""

import triton
import triton.language as tl

from backburn.attn.portable.dropping import drop, dropped_score_gradient
from backburn.attn.portable.tiles import (
    Bias,
    chained,
    compute_matmul,
    load_bias,
    load_step,
    load_step_terms,
    locate_block,
    score_tile,
    shifted,
)
from backburn.attn.prepare import DELTA, OFFSET, SHIFT, TOTAL, Terms, locate_term
from backburn.attn.tile.access import load_tile, store_tile
from backburn.attn.tile.band import visible_band
from backburn.attn.tile.dropout import Corner
from backburn.attn.tile.problem import Problem
from backburn.attn.tile.rows import store_key_sums
from backburn.attn.tile.scores import load_alibi, through_cap
from backburn.attn.tile.sequences import Rows, key_extent, query_extent
from backburn.attn.tile.softmax import score_gradient, weigh
from backburn.attn.tile.walk import plan_walk, tile_at
from backburn.random.device import load_stream
from backburn.runtime.launch import Strided


@triton.jit
def query_gradient_kernel(
    inputs: tl.tuple,
    bias: Bias,
    dq: Strided,
    terms: Terms,
    problem: Problem,
    settings: tl.constexpr,
) -> None:
    q, k, v, d_out = inputs
    batch, head, first_query = locate_block(
        problem.packed_queries, problem.queries, problem.heads, settings.block, True
    )
    queries = Rows(query_extent(problem, batch), head, first_query + tl.arange(0, settings.block))
    if first_query >= queries.extent.length:
        return
    band, stream, shifts = visible_band(problem, batch), load_stream(problem.seed), tl.load(terms.any_shift) != 0
    walk = plan_walk(band, head, first_query, problem, settings.block, settings.tile, False)
    if walk.steps <= 0:  # were there a way round the loop, Hopper's assembler would wait for each product in it
        store_tile(dq, queries, settings.head_size, 0.0)
        return
    all_keys, alibi = key_extent(problem, batch), load_alibi(problem, batch, head)

    q_block = load_tile(q, queries, settings.head_size)
    d_out_block = load_tile(d_out, queries, settings.value_size)
    offset = tl.load(locate_term(terms.table, OFFSET, queries, problem))
    delta = tl.load(locate_term(terms.table, DELTA, queries, problem))
    # Delta was rounded apart from the products that it cancels, so a row of `d_scores` misses its known total.
    # That shows in float32, where the excess is measured and taken out.
    corrects: tl.constexpr = q_block.dtype == tl.float32 and settings.whole_rows
    if corrects:
        excess = -tl.load(locate_term(terms.table, TOTAL, queries, problem))
    total, mean_key = tl.zeros(q_block.shape, tl.float32), tl.zeros(q_block.shape, tl.float32)
    for step in range(walk.steps):
        tile, flags = tile_at(walk, step, problem)
        corner = Corner(batch, head, first_query, tile * settings.tile)
        keys = Rows(all_keys, head // problem.heads_per_key_head, corner.key)
        k_tile = load_step(k, keys, settings.head_size, settings)
        v_tile = load_step(v, keys, settings.value_size, settings)
        bias_tile = load_bias(bias, corner, settings.block, settings.tile, False)
        capped, scores = score_tile(q_block, k_tile, bias_tile, band, alibi, corner, flags, problem, settings, False)
        if shifts:
            scores = shifted(scores, tl.load(locate_term(terms.table, SHIFT, queries, problem))[:, None])
        weights = weigh(chained(scores, capped, settings), offset[:, None], problem)
        d_kept = compute_matmul(d_out_block, v_tile.T, None, settings)
        d_scores = dropped_score_gradient(weights, d_kept, delta[:, None], stream, corner, problem)
        d_products = through_cap(d_scores, capped, problem).to(k_tile.dtype)
        total = compute_matmul(d_products, k_tile, total, settings)
        if corrects:
            excess += tl.sum(d_scores, 1)
            # This only scales a rounding error, so one rough product will do. With TF32 it stays in TF32: beside
            # TF32 matmuls, a bfloat16 one gives a wrong dQ in Triton 3.6 for head sizes up to 32.
            rough: tl.constexpr = tl.bfloat16 if settings.precision == "bf16x6" else tl.float32
            shares = through_cap(weights, capped, problem).to(rough)
            if settings.precision == "tf32":
                mean_key = compute_matmul(shares, k_tile, mean_key, settings)
            else:
                mean_key = tl.dot(shares, k_tile.to(rough), mean_key, input_precision="ieee")
    if corrects:
        total -= excess[:, None] * mean_key
        tl.debug_barrier()  # every thread has read the old delta
        tl.store(locate_term(terms.table, DELTA, queries, problem), delta + excess)
    store_tile(dq, queries, settings.head_size, total * (problem.scale * problem.gain))


@triton.jit
def key_gradient_kernel(
    inputs: tl.tuple,
    bias: Bias,
    dk: Strided,
    dv: Strided,
    key_sums: tl.tensor,
    terms: Terms,
    problem: Problem,
    settings: tl.constexpr,
) -> None:
    q, k, v, d_out = inputs
    group = problem.heads_per_key_head
    key_heads = problem.heads // group
    batch, key_head, first_key = locate_block(problem.packed_keys, problem.keys, key_heads, settings.block, False)
    keys = Rows(key_extent(problem, batch), key_head, first_key + tl.arange(0, settings.block))
    if first_key >= keys.extent.length:
        return
    band, stream, shifts = visible_band(problem, batch), load_stream(problem.seed), tl.load(terms.any_shift) != 0
    all_queries = query_extent(problem, batch)

    k_block = load_tile(k, keys, settings.head_size)
    v_block = load_tile(v, keys, settings.value_size)
    dk_total, dv_total = tl.zeros(k_block.shape, tl.float32), tl.zeros(v_block.shape, tl.float32)
    # Summing dV last lets the products overlap, but float32 would then spill more than that gains.
    frees_registers: tl.constexpr = k_block.dtype == tl.float32 and problem.seed is None
    for member in range(group):
        head = key_head * group + member
        alibi, sums = load_alibi(problem, batch, head), tl.zeros(keys.indices.shape, tl.float32)
        walk = plan_walk(band, head, first_key, problem, settings.block, settings.tile, True)
        for step in range(walk.steps):
            tile, flags = tile_at(walk, step, problem)
            corner = Corner(batch, head, tile * settings.tile, first_key)
            queries = Rows(all_queries, head, corner.query)
            q_tile = load_step(q, queries, settings.head_size, settings)
            d_out_tile = load_step(d_out, queries, settings.value_size, settings)
            bias_tile = load_bias(bias, corner, settings.tile, settings.block, True)
            capped, scores = score_tile(k_block, q_tile, bias_tile, band, alibi, corner, flags, problem, settings, True)
            if shifts:
                scores = shifted(scores, load_step_terms(terms, SHIFT, queries, problem, settings))
            offset = load_step_terms(terms, OFFSET, queries, problem, settings)
            weights = weigh(chained(scores, capped, settings), offset, problem)
            kept = drop(weights, 0.0, stream, corner, problem, True)
            if frees_registers:
                dv_total = compute_matmul(kept.to(q_tile.dtype), d_out_tile, dv_total, settings)
            d_kept = compute_matmul(v_block, d_out_tile.T, None, settings)
            delta = load_step_terms(terms, DELTA, queries, problem, settings)
            d_scores = score_gradient(weights, kept, d_kept, delta, problem)
            d_products = through_cap(d_scores, capped, problem).to(q_tile.dtype)
            if not frees_registers:
                dv_total = compute_matmul(kept.to(q_tile.dtype), d_out_tile, dv_total, settings)
            dk_total = compute_matmul(d_products, q_tile, dk_total, settings)
            if key_sums is not None:
                sums += tl.sum(d_scores, 1)
        if key_sums is not None:
            store_key_sums(key_sums, Rows(keys.extent, head, keys.indices), sums, problem)
    store_tile(dk, keys, settings.head_size, dk_total * (problem.scale * problem.gain))
    store_tile(dv, keys, settings.value_size, dv_total * problem.gain)
