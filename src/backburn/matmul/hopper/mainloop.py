"""A consumer warpgroup's loop over the K blocks of one tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from backburn.matmul.hopper.config import A_SCALE_BLOCK_SIZE, NARROW_BLOCK_N
from backburn.matmul.hopper.deferred import DeferredTile, finish_deferred_tile, run_deferred_step
from backburn.matmul.hopper.scheduler import GemmShape, WorkTile, get_k_block_range
from backburn.matmul.hopper.storage import GemmStorage, get_a_buffer
from backburn.primitives.hopper import ptx
from backburn.primitives.hopper.pipeline import consumer_release, consumer_wait
from backburn.primitives.hopper.wgmma import (
    WGMMA_M,
    deinterleave_columns,
    get_accumulator_layout,
    get_row_indices,
    interleave_columns,
    pack_16bit_pairs,
    unpack_16bit_pairs,
)


class ScaleReader(NamedTuple):
    """The part of `GemmProblem.a_scales` that one warpgroup reads for one tile."""

    pointer: gl.tensor  # to the first scale of the warpgroup's first row
    stride: gl.tensor
    first_k: gl.tensor
    last_k: gl.tensor


@gluon.jit
def make_scale_reader(
    a_scales: gl.tensor, work_tile: WorkTile, shape: GemmShape, warpgroup_index: gl.tensor, config: gl.constexpr
) -> ScaleReader:
    first_block, _ = get_k_block_range(shape.k_sizes[0], work_tile, shape, config)
    pointer = a_scales + work_tile.row_start + warpgroup_index * WGMMA_M
    return ScaleReader(pointer, shape.rows_per_split, first_block * config.block_k, shape.k_sizes[0] - 1)


@gluon.jit
def _load_scales(reader: ScaleReader, iteration: gl.tensor, tile: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """Return the scale of each row of `tile` for one K block. Past the end of K, this repeats the last scales."""
    if reader is None:
        return 1.0
    else:
        scale_index = gl.minimum(reader.first_k + iteration * config.block_k, reader.last_k) // A_SCALE_BLOCK_SIZE
        return gl.load(reader.pointer + scale_index.to(gl.int64) * reader.stride + get_row_indices(tile))[:, None]


@gluon.jit
def _make_zeros(width: gl.constexpr, config: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, config.block_k // 4])
    return gl.zeros([WGMMA_M, width], gl.float32, layout)


@gluon.jit
def _accumulate_in_tensor_cores(
    accumulator: gl.tensor,
    storage: GemmStorage,
    pipeline_count: gl.tensor,
    iteration_count: gl.tensor,
    warpgroup_index: gl.tensor,
    config: gl.constexpr,
    step_function: gl.constexpr = None,
    step_arguments: gl.tuple = None,
    deferred_tile: DeferredTile = None,  # type: ignore[assignment]
) -> gl.tensor:
    """One WGMMA group stays in flight, which keeps the tensor cores busy during a step of `deferred_tile`."""
    pending = warpgroup_mma_init(accumulator)
    for count in range(pipeline_count, pipeline_count + iteration_count):
        b = consumer_wait(storage.pipeline, count)
        a = get_a_buffer(storage, count, warpgroup_index)
        a_operand = a if config.is_a_k_major else a.permute([1, 0])
        b_operand = b.permute([1, 0]) if config.is_b_k_major else b
        pending = warpgroup_mma(a_operand, b_operand, pending, is_async=True)
        # `warpgroup_mma_wait` would return the accumulator, which is still being written.
        ptx.emit_volatile_asm("wgmma.wait_group.sync.aligned 1; // $0", "=r", ())
        if count > pipeline_count:
            consumer_release(storage.pipeline, count - 1)
        if step_function is not None:
            step = deferred_tile.first_step + count - pipeline_count
            if step < config.deferred_step_count:
                run_deferred_step(step_function, step_arguments, deferred_tile, step, config)
    accumulator = warpgroup_mma_wait(0, deps=[pending])
    if iteration_count > 0:
        consumer_release(storage.pipeline, pipeline_count + iteration_count - 1)
    if step_function is not None:
        finish_deferred_tile(step_function, step_arguments, deferred_tile, iteration_count, config)
    return accumulator


@gluon.jit
def _move_high_bits(accumulator: gl.tensor, totals: gl.tensor) -> gl.tuple:
    """Add `accumulator` to the bfloat16 pairs `totals`. Return what their rounding left out, and the new `totals`."""
    even, odd = deinterleave_columns(accumulator)
    asm: gl.constexpr = (
        "{ .reg .b32 a, b, c, d; shl.b32 a, $5, 16; and.b32 b, $5, 0xFFFF0000; add.f32 c, $3, a; add.f32 d, $4, b;"
        "and.b32 a, c, 0xFFFF0000; and.b32 b, d, 0xFFFF0000; sub.f32 $0, c, a; sub.f32 $1, d, b;"
        "prmt.b32 $2, c, d, 0x7632; }"
    )
    even, odd, totals = gl.inline_asm_elementwise(
        asm, "=f,=f,=r,f,f,r", [even, odd, totals], (gl.float32, gl.float32, gl.int32), is_pure=False, pack=1
    )
    return gl.convert_layout(interleave_columns(even, odd), accumulator.type.layout, assert_trivial=True), totals


@gluon.jit
def _accumulate_remaining_intervals(
    accumulator: gl.tensor,
    storage: GemmStorage,
    pipeline_count: gl.tensor,
    iteration_count: gl.tensor,
    interval: gl.tensor,
    warpgroup_index: gl.tensor,
    config: gl.constexpr,
) -> gl.tensor:
    """Continue after the first interval. The registers have no room for a second float32 accumulator.

    So the high 16 bits of the sum move to a bfloat16 total after each interval, and only its low bits stay behind.
    """
    totals = gl.zeros_like(pack_16bit_pairs(accumulator, gl.bfloat16))
    for first_iteration in range(interval, iteration_count, interval):
        accumulator, totals = _move_high_bits(accumulator, totals)
        interval_size = gl.minimum(interval, iteration_count - first_iteration)
        accumulator = _accumulate_in_tensor_cores(
            accumulator, storage, pipeline_count + first_iteration, interval_size, warpgroup_index, config
        )
    total = unpack_16bit_pairs(totals, gl.bfloat16)
    return accumulator + gl.convert_layout(total, accumulator.type.layout, assert_trivial=True)


@gluon.jit
def _multiply_part(
    a: gl.shared_memory_descriptor, b: gl.shared_memory_descriptor, part_index: gl.constexpr, registers: gl.tensor
) -> gl.tensor:
    """Return one K block's product for 128 of the tile's columns. It overwrites `registers`."""
    b_part = b.slice(part_index * NARROW_BLOCK_N, NARROW_BLOCK_N, 0)
    pending = warpgroup_mma(a, b_part.permute([1, 0]), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _add_in_order(total: gl.tensor, partial: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Add before the next WGMMA is issued. If the compiler delayed this, it would have to spill `partial`."""
    asm: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(asm, "=f,f,f,f", [partial, scales, total], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _accumulate_with_promotion(
    storage: GemmStorage,
    scale_reader: ScaleReader,
    pipeline_count: gl.tensor,
    iteration_count: gl.tensor,
    warpgroup_index: gl.tensor,
    config: gl.constexpr,
) -> gl.tensor:
    """Add each K block's product to the accumulator in float32, since FP8 WGMMA truncates its sums to about 14 bits.

    The registers have room for a product of 128 columns. While one warpgroup adds, the other has the tensor cores.
    """
    is_wide: gl.constexpr = config.block_n > NARROW_BLOCK_N
    left = _make_zeros(NARROW_BLOCK_N, config)
    right = _make_zeros(NARROW_BLOCK_N, config)
    partial = _make_zeros(NARROW_BLOCK_N, config)
    next_scales = _load_scales(scale_reader, 0, partial, config)
    # If only the loop's bounds used `pipeline_count`, Triton 3.6 would consider it dead and restart it for each tile.
    for iteration in range(iteration_count):
        count = pipeline_count + iteration
        scales = next_scales
        next_scales = _load_scales(scale_reader, iteration + 1, partial, config)
        b = consumer_wait(storage.pipeline, count)
        a = get_a_buffer(storage, count, warpgroup_index)
        if is_wide:
            partial = _multiply_part(a, b, 1, partial)
            right = _add_in_order(right, partial, scales)
        partial = _multiply_part(a, b, 0, partial)
        consumer_release(storage.pipeline, count)
        left = _add_in_order(left, partial, scales)
    if is_wide:
        accumulator = gl.join(left, right).permute([0, 2, 1]).reshape([WGMMA_M, config.block_n])
        return gl.convert_layout(accumulator, get_accumulator_layout(config.block_n), assert_trivial=True)
    else:
        return left


@gluon.jit
def run_mainloop(
    storage: GemmStorage,
    scale_reader: ScaleReader,
    pipeline_count: gl.tensor,
    iteration_count: gl.tensor,
    warpgroup_index: gl.tensor,
    config: gl.constexpr,
    step_function: gl.constexpr,
    step_arguments: gl.tuple,
    deferred_tile: DeferredTile,
) -> gl.tensor:
    """Return this warpgroup's accumulator over the next `iteration_count` stages, and finish `deferred_tile`.

    `scale_reader` may be None, and so may `step_function` together with `deferred_tile`.
    """
    if config.promotes_accumulation:
        return _accumulate_with_promotion(
            storage, scale_reader, pipeline_count, iteration_count, warpgroup_index, config
        )
    else:
        interval = iteration_count
        if config.promotion_interval is not None:
            interval = gl.minimum(iteration_count, config.promotion_interval)
        accumulator = _accumulate_in_tensor_cores(
            _make_zeros(config.block_n, config), storage, pipeline_count, interval, warpgroup_index, config,
            step_function, step_arguments, deferred_tile,
        )  # fmt: skip
        if config.promotion_interval is not None:  # noqa: SIM102 (only this condition is constant)
            if iteration_count > interval:
                accumulator = _accumulate_remaining_intervals(
                    accumulator, storage, pipeline_count, iteration_count, interval, warpgroup_index, config
                )
        return accumulator
