"""Launch the Hopper GEMM."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from backburn.matmul.groups import RowGroups
from backburn.matmul.hopper.config import (
    A_SCALE_BLOCK_SIZE,
    BLOCK_M,
    BLOCK_N,
    MAX_INPUT_COUNT,
    MAX_OUTPUT_COUNT,
    MAX_TERM_COUNT,
    NARROW_BLOCK_N,
    GemmConfig,
)
from backburn.matmul.hopper.epilogue import StoreArguments, store_epilogue
from backburn.matmul.hopper.gather import GatheredMatrix, make_gathered_matrix
from backburn.matmul.hopper.kernel import gemm_kernel
from backburn.matmul.hopper.scheduler import GemmShape, get_tile_width
from backburn.matmul.layout import align_rows, allocate_aligned, has_aligned_rows, is_column_major
from backburn.primitives.hopper.tma import (
    WGMMA_SWIZZLE_BYTES,
    TmaBlock,
    TmaDescriptor,
    make_ragged_descriptor,
    make_tma_descriptor,
)
from backburn.primitives.hopper.wgmma import WGMMA_M
from backburn.runtime.launch import get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

# The narrow tile loads a third more bytes for each product, so it reaches this fraction of the wide tile's throughput.
_NARROW_TILE_EFFICIENCY = 0.9
_MAX_SPLIT_COUNT = 32
_MIN_K_PER_SPLIT = 1024


class GemmProblem(NamedTuple):
    """The `[M, N]` result `sum(a @ b.T for a, b in terms)`.

    All operands are float16, bfloat16 or FP8, and only the FP8 format may differ between `a` and `b`. They may have any
    sizes above 0 and any strides. An operand is read in place if it or, for 16-bit dtypes, its transpose satisfies
    `has_aligned_rows`.
    """

    terms: Sequence[tuple[Tensor, Tensor]]  # up to three pairs of `[M, K]` and `[N, K]`, each with its own K
    # A second `b` for the only term. The left half of each accumulator then comes from `b`, and the right half has the
    # same columns of the product with this matrix.
    paired_b: Tensor | None = None
    # An int32 scalar on the GPU. Only the blocks of 128 rows that start below it are computed.
    device_m: Tensor | None = None
    # An int32 scalar on the GPU, which limits K of the only term. It is rounded up to a block of 128 bytes, and the
    # products up to that boundary must be zero.
    device_k: Tensor | None = None
    # Split-K. The partial results are stacked in the output, `get_rows_per_split(M)` rows apart.
    split_count: int = 1
    # For FP8 operands: add each K block's product to the accumulator in float32. The tensor cores alone keep about 14
    # bits of a sum, so over a long K they drop small terms.
    promotes_accumulation: bool = False
    # With promotion and a single term: the float32 factor of each 1 x 256 block of `a`, from `allocate_a_scales`.
    a_scales: Tensor | None = None
    # The width of the accumulator, for an epilogue whose buffers depend on it. The default is `select_block_n`'s.
    block_n: int | None = None
    # Groups along M, with a single term. `b` is `[groups, N, K]`. `a` and the epilogue's matrices are row-major, and
    # their rows after the last group are not accessed.
    m_groups: RowGroups | None = None
    # Groups along K, with a single term. The outputs are `[groups, M, N]`. 16-bit operands are column-major. FP8
    # operands are `[row blocks, M or N, 128]`, with zeros after the end of each group.
    k_groups: RowGroups | None = None
    # With groups, `a` may be gathered: this holds its index along the grouped dimension for each grouped row. Its other
    # dimension must be a multiple of 16 bytes. With groups along K, it must have 16 bits.
    a_indices: Tensor | None = None
    # For FP8 operands: promote the sum only after this many K blocks, which is faster than `promotes_accumulation`.
    promotion_interval: int | None = None


class Epilogue(NamedTuple):
    """A function that consumes each accumulator, and its operands. `matmul.hopper.epilogue` has the interface."""

    function: KernelInterface
    # `[M, N]` of one dtype, as from `allocate_aligned`. TMA overwrites each row's padding up to a multiple of 16 bytes.
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()  # `[M, N]` in float16 or bfloat16
    arguments: tuple = ()
    constant: Hashable = None
    # With `m_groups`: vectors with one element for each row, which are loaded before the main loop.
    row_inputs: tuple[Tensor, ...] = ()
    # The second function of a deferred epilogue, and its number of steps. `matmul.hopper.deferred` has the interface.
    step_function: KernelInterface | None = None
    step_count: int = 0
    # Both inputs are one `[M, 2 * N]` matrix. A subtile has 128 of its columns, of which each input loads half.
    has_interleaved_inputs: bool = False


def get_rows_per_split(m: int) -> int:
    return cdiv(m, BLOCK_M.value) * BLOCK_M.value


def allocate_a_scales(m: int, k: int, device: torch.device) -> Tensor:
    """Return an uninitialized `GemmProblem.a_scales`, in which `[i, r]` is the factor of block `i` of row `r`."""
    return torch.empty(cdiv(k, A_SCALE_BLOCK_SIZE.value), get_rows_per_split(m), dtype=torch.float32, device=device)


def _get_tile_utilization(m: int, n: int, split_count: int, block_n: int) -> float:
    column_block_count = cdiv(n, block_n)
    tile_count = cdiv(m, BLOCK_M.value) * column_block_count * split_count
    sm_count = get_device_limits().sm_count
    return n / (column_block_count * block_n) * tile_count / (cdiv(tile_count, sm_count) * sm_count)


def select_block_n(m: int, n: int, split_count: int = 1) -> int:
    """Return the width of the accumulator for an `[m, n]` GEMM. With paired matrices, `n` counts both."""
    wide_utilization = _get_tile_utilization(m, n, split_count, BLOCK_N.value)
    if wide_utilization >= _NARROW_TILE_EFFICIENCY:
        return BLOCK_N.value
    narrow_throughput = _NARROW_TILE_EFFICIENCY * _get_tile_utilization(m, n, split_count, NARROW_BLOCK_N.value)
    return NARROW_BLOCK_N.value if narrow_throughput > wide_utilization else BLOCK_N.value


def get_sm_utilization(m: int, n: int, split_count: int = 1) -> float:
    """Return the fraction of the SMs' time that the selected tile spends neither idle nor on padding columns."""
    return _get_tile_utilization(m, n, split_count, select_block_n(m, n, split_count))


def select_split_count(m: int, n: int, k: int) -> int:
    """Return the smallest split-K factor at which the wide tile keeps the SMs about as busy as at any factor."""
    candidates = range(1, max(1, min(_MAX_SPLIT_COUNT, k // _MIN_K_PER_SPLIT)) + 1)
    utilizations = {count: _get_tile_utilization(m, n, count, BLOCK_N.value) for count in candidates}
    min_utilization = 0.95 * max(utilizations.values())
    return next(count for count in candidates if utilizations[count] >= min_utilization)


def _is_k_major(operand: Tensor) -> bool:
    return operand.itemsize == 1 or not is_column_major(operand)  # FP8 WGMMA supports only K-major operands


def _make_descriptor(matrix: Tensor, block_shape: tuple[int, int], config: GemmConfig) -> TmaDescriptor:
    """In a grouped GEMM, `matrix` is either a stack of matrices or a matrix whose rows are grouped."""
    if matrix.dim() == 3:
        return make_tma_descriptor(matrix, TmaBlock((1, *block_shape)))
    descriptor = make_tma_descriptor(matrix, TmaBlock(block_shape))
    return descriptor if config.grouped_dim is None else make_ragged_descriptor(descriptor)


def _make_operand_descriptor(operand: Tensor, block_rows: int, is_k_major: bool, config: GemmConfig) -> TmaDescriptor:
    if is_k_major:
        return _make_descriptor(align_rows(operand), (block_rows, config.block_k), config)
    return _make_descriptor(align_rows(operand.mT), (config.block_k, block_rows), config)


def _make_subtile_descriptor(matrix: Tensor, config: GemmConfig) -> TmaDescriptor:
    return _make_descriptor(matrix, (WGMMA_M.value, WGMMA_SWIZZLE_BYTES.value // matrix.itemsize), config)


def _make_gathered_operand(problem: GemmProblem) -> GatheredMatrix | tuple[()]:
    if problem.a_indices is None:
        return ()
    ((a, _),) = problem.terms
    return make_gathered_matrix(align_rows(a if problem.m_groups else a.T), problem.a_indices)


def _pad_with_none(descriptors: list[TmaDescriptor], length: int) -> list[TmaDescriptor | None]:
    assert len(descriptors) <= length, f"the kernel takes at most {length} of these tensors, got {len(descriptors)}"
    return [*descriptors, *[None] * (length - len(descriptors))]


def launch_gemm(problem: GemmProblem, epilogue: Epilogue) -> None:
    a_operands = [a for a, _ in problem.terms]
    b_operands = [b for _, b in problem.terms]
    if problem.paired_b is not None:
        b_operands.append(problem.paired_b)
    assert len(a_operands) == 1 or (problem.paired_b is None and problem.device_k is None), "these need a single term"
    assert problem.paired_b is None or not epilogue.inputs, "epilogue inputs have the width of an unpaired tile"
    assert all(map(has_aligned_rows, epilogue.outputs)), "TMA cannot store to the epilogue's outputs"
    assert a_operands[0].itemsize == 1 or not problem.promotes_accumulation, "16-bit WGMMA accumulates in float32"
    assert problem.a_scales is None or problem.promotes_accumulation, "the promotion applies a_scales"
    assert not (epilogue.step_count and problem.promotes_accumulation), "the registers cannot hold both"
    m = a_operands[0].shape[-2]
    n = b_operands[0].shape[-2]
    config = GemmConfig(
        block_n=problem.block_n or select_block_n(m, n if problem.paired_b is None else 2 * n, problem.split_count),
        block_k=WGMMA_SWIZZLE_BYTES.value // a_operands[0].itemsize,
        is_a_k_major=_is_k_major(a_operands[0]),
        is_b_k_major=_is_k_major(b_operands[0]),
        has_paired_b=problem.paired_b is not None,
        promotes_accumulation=problem.promotes_accumulation,
        grouped_dim="m" if problem.m_groups else "k" if problem.k_groups else None,
        gathers_a=problem.a_indices is not None,
        promotion_interval=problem.promotion_interval,
        epilogue_constant=epilogue.constant,
        has_interleaved_inputs=epilogue.has_interleaved_inputs,
        deferred_step_count=epilogue.step_count,
    )
    tile_width = get_tile_width(config)
    a = [_make_operand_descriptor(x, WGMMA_M.value, config.is_a_k_major, config) for x in a_operands]
    b = [_make_operand_descriptor(x, tile_width, config.is_b_k_major, config) for x in b_operands]
    inputs = [_make_subtile_descriptor(align_rows(x), config) for x in epilogue.inputs]
    outputs = [_make_subtile_descriptor(x, config) for x in epilogue.outputs]
    k_sizes = tuple(x.shape[-1] for x in a_operands)
    groups: Any = problem.m_groups or problem.k_groups or ()
    shape = GemmShape(m, n, k_sizes, problem.split_count, get_rows_per_split(m), groups)
    m_block_count = len(problem.m_groups.block_groups) if problem.m_groups else cdiv(m, BLOCK_M.value)
    matrix_count = problem.k_groups.group_count if problem.k_groups else problem.split_count
    tile_count = m_block_count * cdiv(n, tile_width) * matrix_count
    launch_kernel(
        gemm_kernel,
        min(tile_count, get_device_limits().sm_count),
        config,
        *_pad_with_none(a, MAX_TERM_COUNT),
        *_pad_with_none(b, MAX_TERM_COUNT),
        *_pad_with_none(inputs, MAX_INPUT_COUNT),
        *_pad_with_none(outputs, MAX_OUTPUT_COUNT),
        shape,
        problem.device_m,
        problem.device_k,
        problem.a_scales,
        _make_gathered_operand(problem),
        epilogue.function,
        epilogue.step_function or epilogue.function,  # `gl.warp_specialize` cannot pass None
        epilogue.arguments,
        epilogue.row_inputs,
    )


def store_gemm(
    out: Tensor,
    problem: GemmProblem,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    accumulates: bool = False,
) -> None:
    """Write `scale * result + bias + residual` to `out`, or with `accumulates` add it.

    `out` is 16-bit or float32, and `residual` is 16-bit.
    As for `Epilogue.outputs`, nothing else may use the memory between a row of `out` and the next 16-byte boundary.
    """
    assert problem.paired_b is None, "paired matrices need an epilogue that combines them"
    assert problem.split_count == 1 or (bias is None and residual is None), "every split would add these"
    aligned_out = out
    if not has_aligned_rows(out):
        aligned_out = allocate_aligned(len(out), out.shape[1], out.dtype, out.device)
        if accumulates or problem.device_m is not None:
            aligned_out.copy_(out)
    arguments = StoreArguments(scale, None if bias is None else bias.contiguous())
    inputs = () if residual is None else (residual,)
    launch_gemm(problem, Epilogue(store_epilogue, [aligned_out], inputs, arguments, accumulates))
    if aligned_out is not out:
        out.copy_(aligned_out)


def compute_split_k_gemm(problem: GemmProblem) -> Tensor:
    """Return the float32 partial results as `[splits, M, N]`, with as many splits as it takes to occupy the SMs."""
    ((a, b),) = problem.terms
    m, n = len(a), len(b)
    split_count = select_split_count(m, n, a.shape[1])
    stacked_partials = allocate_aligned(split_count * get_rows_per_split(m), n, torch.float32, a.device)
    store_gemm(stacked_partials, problem._replace(split_count=split_count))
    return stacked_partials.unflatten(0, (split_count, -1))[:, :m]
