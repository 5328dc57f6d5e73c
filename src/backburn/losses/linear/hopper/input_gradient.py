"""The GEMM of dX, whose K is the vocabulary.

Its operands far exceed L2, so CTAs share their loads only while they stay within a few K blocks of each other. Over
many waves of such long tiles they drift apart, and the GEMM takes up to twice as long. Each launch realigns them.
"""

from torch import Tensor

from backburn.losses.linear.hopper.compaction import ChunkRows, RowFactors, TargetTerm, scatter_rows
from backburn.matmul.hopper.config import BLOCK_M, BLOCK_N
from backburn.matmul.hopper.host import GemmProblem, compute_split_k_gemm
from backburn.runtime.launch import get_device_limits
from backburn.runtime.tensor_utils import cdiv

_MAX_K_PER_LAUNCH = 2**17  # summed over the tiles of one CTA, unless a single tile has more
_MIN_LAUNCH_COUNT = 2.5  # a shorter GEMM does not drift


def select_rows_per_launch(row_count: int, hidden_size: int, vocabulary_size: int) -> int:
    tile_count = get_device_limits().sm_count * max(1, _MAX_K_PER_LAUNCH // vocabulary_size)
    rows_per_launch = max(1, tile_count // cdiv(hidden_size, BLOCK_N.value)) * BLOCK_M.value
    return row_count if row_count < _MIN_LAUNCH_COUNT * rows_per_launch else rows_per_launch


def compute_input_gradient(
    dx: Tensor, problem: GemmProblem, rows: ChunkRows, factors: RowFactors, target_term: TargetTerm | None = None
) -> None:
    """Compute the valid rows of `problem`, and store them as `scatter_rows` does."""
    ((d_logits, weight_t),) = problem.terms
    rows_per_launch = select_rows_per_launch(len(d_logits), *weight_t.shape)
    for start in range(0, len(d_logits), rows_per_launch):
        part = problem._replace(device_m=rows.valid_row_count - start if start else rows.valid_row_count)
        if rows_per_launch < len(d_logits):
            stop = start + rows_per_launch
            a_scales = None if problem.a_scales is None else problem.a_scales[:, start:stop].contiguous()
            part = part._replace(terms=[(d_logits[start:stop], weight_t)], a_scales=a_scales)
        scatter_rows(dx, compute_split_k_gemm(part), start, rows, factors, target_term)
