"""Unfused attention in plain PyTorch, and the error tolerances that follow from it.

The reference processes one block of rows at a time, so its memory is linear in the sequence length. It shares no
arithmetic with the backends: only the dropout mask comes from backburn.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from backburn.attn.interface import attention_dropout_mask
from backburn.precision.case import CheckCase, RowBlock

# These names are column names in the report and keys in its JSON.
GRADIENT_NAMES = ("dQ", "dK", "dV")
RESULT_NAMES = ("O", *GRADIENT_NAMES)

AttentionResults = dict[str, Tensor]  # by result name
Metric = Callable[[Tensor], float]

_CPU_BLOCK_SCORE_COUNT = 2**21
_GPU_BLOCK_SCORE_COUNT = 2**24


def _split_into_blocks(case: CheckCase) -> Iterator[RowBlock]:
    """Yield blocks of bounded size. A block spans several heads only if it spans all queries, and likewise batches."""
    batch_size, num_heads, seqlen_q, seqlen_k = case.score_shape
    max_row_count = (_CPU_BLOCK_SCORE_COUNT if case.q.is_cpu else _GPU_BLOCK_SCORE_COUNT) // seqlen_k

    def split_range(size: int, max_chunk_size: int) -> list[range]:
        chunk_size = max(1, max_chunk_size)
        return [range(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size)]

    batch_ranges = split_range(batch_size, max_row_count // (seqlen_q * num_heads))
    head_ranges = split_range(num_heads, max_row_count // seqlen_q)
    q_ranges = split_range(seqlen_q, max_row_count)
    return itertools.starmap(RowBlock, itertools.product(batch_ranges, head_ranges, q_ranges))


def _compute_block_output(
    q: Tensor, k: Tensor, v: Tensor, case: CheckCase, block: RowBlock, detach_lse: bool
) -> Tensor:
    scale = q.shape[3] ** -0.5 if case.scale is None else case.scale
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    is_unmasked = case.compute_dense_mask(block)
    # A fully masked row keeps its scores so that its softmax is finite, and its probabilities are zeroed afterwards.
    is_empty_row = ~is_unmasked.any(3, keepdim=True)
    scores = scores.masked_fill(~(is_unmasked | is_empty_row), -torch.inf)
    probs = (scores - scores.detach().logsumexp(3, keepdim=True)).exp() if detach_lse else scores.softmax(3)
    probs = probs.masked_fill(is_empty_row, 0)
    if case.dropout_p:
        offsets = (block.batch_range.start, block.head_range.start, block.q_range.start, 0)
        keep_mask = attention_dropout_mask(case.seed, scores.shape, case.dropout_p, q.device, offsets=offsets)
        dropout_scale = 1 / (1 - case.dropout_p) if case.dropout_p < 1 else 0
        probs = torch.where(keep_mask, probs * dropout_scale, 0)
    return torch.einsum("bhij,bjhd->bihd", probs, v)


def compute_reference(
    case: CheckCase, dtype: torch.dtype, *, with_gradients: bool = True, detach_lse: bool = False
) -> AttentionResults:
    """Return the results with every operation in `dtype`. Like a GEMM, blocks accumulate in at least float32.

    `detach_lse` treats the softmax denominator as a constant. The gradients are then the terms that otherwise cancel.
    """
    accumulation_dtype = torch.promote_types(dtype, torch.float32)
    num_heads = case.score_shape.num_heads
    gqa_group_size = num_heads // case.k.shape[2]
    # dK and dV have one slice per query head until the reduction at the end.
    out, dq, dk, dv = (
        x.new_zeros(*x.shape[:2], num_heads, x.shape[3], dtype=accumulation_dtype) for x in (case.d_out, *case.qkv)
    )
    for block in _split_into_blocks(case):
        batch_slice, head_slice, q_slice = (slice(index_range.start, index_range.stop) for index_range in block)
        rows = (batch_slice, q_slice, head_slice)
        kv_heads = torch.arange(head_slice.start, head_slice.stop, device=case.q.device) // gqa_group_size
        q, k, v = (
            x.detach().to(dtype).requires_grad_(with_gradients)
            for x in (case.q[rows], case.k[batch_slice, :, kv_heads], case.v[batch_slice, :, kv_heads])
        )
        block_out = _compute_block_output(q, k, v, case, block, detach_lse)
        out[rows] = block_out.detach()
        if with_gradients:
            block_dq, block_dk, block_dv = torch.autograd.grad(block_out, (q, k, v), case.d_out[rows].to(dtype))
            dq[rows] = block_dq
            dk[batch_slice, :, head_slice] += block_dk
            dv[batch_slice, :, head_slice] += block_dv
    if not with_gradients:
        return {"O": out}
    dk, dv = (x.unflatten(2, (-1, gqa_group_size)).sum(3) for x in (dk, dv))
    return dict(zip(RESULT_NAMES, (out, dq, dk, dv), strict=True))


def compute_max_abs(x: Tensor) -> float:
    return x.abs().max().item()


def compute_rms(x: Tensor) -> float:
    return x.double().norm().item() / math.sqrt(x.numel())


METRICS: dict[str, Metric] = {"Largest": compute_max_abs, "RMS": compute_rms}


def compute_tolerance(
    metric: Metric, exact: Tensor, low_precision: Tensor, uncancelled: Tensor, dtype: torch.dtype
) -> float:
    """Return twice the error of the reference in `dtype`, plus one rounding error of `exact` or `uncancelled`.

    The tolerance is infinite if `low_precision`, the reference in `dtype`, overflowed.
    """
    error = (low_precision - exact).nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf)
    return 2 * metric(error) + torch.finfo(dtype).eps * max(metric(exact), metric(uncancelled))


class Float64Reference:
    """The float64 `results` of a case, and its `tolerances` by metric name and result name."""

    def __init__(self, case: CheckCase) -> None:
        dtype = case.q.dtype
        self.results = compute_reference(case, torch.float64)
        low_precision = compute_reference(case, dtype)
        uncancelled = compute_reference(case, torch.float64, detach_lse=True)
        self.tolerances = {
            metric_name: {
                name: compute_tolerance(metric, exact, low_precision[name], uncancelled[name], dtype)
                for name, exact in self.results.items()
            }
            for metric_name, metric in METRICS.items()
        }

    def compute_errors(self, actual: AttentionResults, metric_name: str) -> dict[str, float]:
        metric = METRICS[metric_name]
        return {name: metric(actual[name].double() - exact) for name, exact in self.results.items()}
