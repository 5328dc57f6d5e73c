"""The kernels of the delayed-scaling update. Each CTA updates the amax history and the scale of one tensor."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.fp8.recipes import ScalePolicy
from backburn.quantization.scale_kernels import INFINITY_BITS, bitcast_to_float, compute_scale, get_abs_bits
from backburn.runtime.launch import Int64, KernelConfig, launch_kernel

_HISTORY_BLOCK_SIZE = tl.constexpr(1024)


class ScaleUpdateParams(NamedTuple):
    history_length: int
    margin_factor: float  # 2 ** -margin
    use_most_recent: int  # 0 or 1


class ScaleState(NamedTuple):
    history: tl.tensor
    scale: tl.tensor
    scale_inv: tl.tensor


class ScaleStateStrides(NamedTuple):
    history_row: Int64
    history_column: Int64
    scale: Int64
    scale_inv: Int64


@triton.jit
def _update_scale(
    history: tl.tensor,
    row_stride: tl.tensor,
    scale: tl.tensor,
    current_amax: tl.tensor,
    fp8_max: tl.tensor,
    update_params: ScaleUpdateParams,
) -> tl.tensor:
    """Roll the history of one tensor, store its new scale and return that scale."""
    current_bits = get_abs_bits(current_amax)
    old_scale = tl.load(scale)
    max_bits = current_bits
    finite_current_amax = tl.where(current_bits < INFINITY_BITS, bitcast_to_float(current_bits), 0.0)
    for first_row in range(0, update_params.history_length, _HISTORY_BLOCK_SIZE):
        rows = first_row + tl.arange(0, _HISTORY_BLOCK_SIZE)
        next_amaxes = tl.load(history + (rows + 1) * row_stride, rows + 1 < update_params.history_length, 0.0)
        # An inf or NaN from a checkpoint must not freeze the scale.
        next_amaxes = tl.where(get_abs_bits(next_amaxes) < INFINITY_BITS, next_amaxes, 0.0)
        max_bits = tl.maximum(max_bits, tl.max(get_abs_bits(next_amaxes)))
        tl.debug_barrier()  # every thread must load its row before another thread overwrites it
        is_first_row = rows == 0
        is_last_row = rows == update_params.history_length - 1
        rolled = tl.where(is_first_row, 0.0, tl.where(is_last_row, finite_current_amax, next_amaxes))
        tl.store(history + rows * row_stride, rolled, rows < update_params.history_length)
    amax = bitcast_to_float(tl.where(update_params.use_most_recent != 0, current_bits, max_bits))
    new_scale = compute_scale(amax, fp8_max, update_params.margin_factor, old_scale)
    tl.store(scale, new_scale)
    return new_scale


@triton.jit
def update_scales_kernel(
    state: ScaleState,
    strides: ScaleStateStrides,
    refresh: tl.tensor,
    fp8_max: tl.tensor,
    update_params: ScaleUpdateParams,
    config: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    history = state.history + index * strides.history_column
    scale = state.scale + index * strides.scale
    new_scale = _update_scale(history, strides.history_row, scale, tl.load(history), fp8_max, update_params)
    scale_inv = state.scale_inv + index * strides.scale_inv
    tl.store(scale_inv, tl.div_rn(1.0, new_scale), None if refresh is None else tl.load(refresh + index))


@triton.jit
def update_layer_scales_kernel(
    address_table: tl.tensor,
    current_amaxes: tl.tensor,
    fp8_max_by_role: tl.tuple,
    update_params: ScaleUpdateParams,
    config: tl.constexpr,
) -> None:
    role_count: tl.constexpr = len(fp8_max_by_role)
    for tensor_role in tl.static_range(role_count):  # a tuple can only be indexed by a constant
        if tl.program_id(0) % role_count == tensor_role:
            layer_addresses = address_table + tl.program_id(0) // role_count * 2
            history = tl.load(layer_addresses).to(tl.pointer_type(tl.float32)) + tensor_role
            current_amax = tl.load(current_amaxes + tl.program_id(0))
            scale = tl.load(layer_addresses + 1).to(tl.pointer_type(tl.float32)) + tensor_role
            _update_scale(history, role_count, scale, current_amax, fp8_max_by_role[tensor_role], update_params)


def update_scales(
    history: Tensor, scale: Tensor, scale_inv: Tensor, refresh: Tensor | None, fp8_max: float, policy: ScalePolicy
) -> None:
    state = ScaleState(history, scale, scale_inv)
    strides = ScaleStateStrides(*map(Int64, (*history.stride(), *scale.stride(), *scale_inv.stride())))
    refresh = None if refresh is None else refresh.contiguous()
    update_params = _make_update_params(len(history), policy)
    launch_kernel(update_scales_kernel, len(scale), KernelConfig(), state, strides, refresh, fp8_max, update_params)


def update_layer_scales(
    address_table: Tensor,
    current_amaxes: Tensor,
    history_length: int,
    fp8_max_by_role: tuple[float, ...],
    policy: ScalePolicy,
) -> None:
    """Update the state of many layers in one launch.

    Args:
        address_table: int64 `[layers, 2]`, with the addresses of each layer's history and scales.
        current_amaxes: float32 `[layers, roles]`.
    """
    grid_size = len(address_table) * len(fp8_max_by_role)
    update_params = _make_update_params(history_length, policy)
    launch_kernel(
        update_layer_scales_kernel,
        grid_size,
        KernelConfig(),
        address_table,
        current_amaxes,
        fp8_max_by_role,
        update_params,
    )


def _make_update_params(history_length: int, policy: ScalePolicy) -> ScaleUpdateParams:
    return ScaleUpdateParams(history_length, 2.0**-policy.margin, int(policy.use_most_recent))
