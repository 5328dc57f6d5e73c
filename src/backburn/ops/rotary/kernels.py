"""The Triton kernel for the forward pass of the rotary embedding.

Each CTA rotates all heads of Q and K for one block of tokens, or one head group if there are too few tokens to fill
the GPU. Without a norm, the backward pass is this kernel too.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.ops.rotary.args import RotaryArgs, RotaryOptions, RotaryOutputs
from backburn.ops.rotary.config import HeadLayout, RotaryConfig, RotaryHeuristic, get_head_layout, select_rotary_config
from backburn.ops.rotary.tile import (
    HeadTensor,
    NormParams,
    Rotation,
    Rows,
    Tables,
    TokenShape,
    advance_heads,
    apply_weight,
    load_head_blocks,
    load_rotation,
    load_weight,
    make_head_tensor,
    make_norm_params,
    make_row_amaxes,
    make_rows,
    make_tables,
    make_token_shape,
    normalize_rows,
    rotate_pairs,
    store_amax,
    store_head_block,
    upcast_pairs,
    update_row_amaxes,
)
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.runtime.launch import get_device_limits, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_HEURISTIC = RotaryHeuristic(num_warps=4, bytes_in_flight=128)
# Without an explicit limit, ptxas delays loads to save the registers that the norm needs.
_NORM_HEURISTIC = _HEURISTIC._replace(max_registers=128)
_CHANNEL_TABLE_NORM_HEURISTIC = _HEURISTIC._replace(max_registers=168)  # twice the table entries would spill at 128
# A partly rotated head that does not fill its tile, such as one of 80 channels, takes more instructions per byte. One
# warp per CTA loops over more head blocks, which amortizes the index arithmetic and the loads of the tables.
_PADDED_HEAD_HEURISTIC = RotaryHeuristic(num_warps=1, bytes_in_flight=256)
# With fewer warps, the GPU has too few loads in flight to hide the latency of a loop over the heads.
_MIN_WARPS_PER_SM = 32
# Down to half as many warps, more loads for each thread hide it in less time than a split by heads.
_SINGLE_WAVE_HEURISTIC = RotaryHeuristic(num_warps=2, bytes_in_flight=256)


class Operand(NamedTuple):
    y: HeadTensor
    x: HeadTensor
    norm: NormParams | None


@triton.jit
def rotate_heads(
    y: HeadTensor,
    x: HeadTensor,
    norm: NormParams,
    rows: Rows,
    rotation: Rotation,
    first_group: tl.tensor,
    head_count: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Rotate the heads of the tokens in `rows`, after an RMSNorm unless `norm` is None. Return each row's amax.

    It starts at the head group `first_group`, and processes only that group if `config.splits_heads`.
    """
    block_count: tl.constexpr = (head_count + config.block_heads - 1) // config.block_heads
    unroll_factor: tl.constexpr = min(config.unroll_factor, block_count)
    if norm is not None:
        weight = load_weight(norm, rows, config)
    row_amaxes = make_row_amaxes(config)
    for block_offset in range(0, unroll_factor if config.splits_heads else block_count, unroll_factor):
        first_block = first_group * unroll_factor + block_offset
        blocks = load_head_blocks(x, rows, first_block, unroll_factor, head_count, config)
        for index in tl.static_range(unroll_factor):
            block_rows = advance_heads(rows, first_block + index, head_count, config)
            pairs = upcast_pairs(blocks[index])
            if norm is not None:
                x_hat, _ = normalize_rows(pairs, block_rows, norm.eps, x.base.pointer.dtype.element_ty, config)
                pairs = apply_weight(x_hat, weight, norm.weight_offset)
            pairs = rotate_pairs(pairs, rotation, config)
            store_head_block(y, block_rows, pairs, config)
            row_amaxes = update_row_amaxes(row_amaxes, pairs)
    return row_amaxes


@triton.jit
def rotary_kernel(
    q: Operand, k: Operand, tables: Tables, amax_pointer: tl.tensor, shape: TokenShape, config: tl.constexpr
) -> None:
    """An operand whose head count in `config` is 0 is None, and is skipped."""
    wait_for_grid_dependency()
    split_index = tl.program_id(0) % config.split_count
    rows = make_rows(tl.program_id(0) // config.split_count, shape, config)
    rotation = load_rotation(tables, rows, config)
    q_amaxes = make_row_amaxes(config)
    k_amaxes = make_row_amaxes(config)
    if config.q_head_count > 0 and (not config.splits_heads or split_index < config.first_k_split):
        q_amaxes = rotate_heads(q.y, q.x, q.norm, rows, rotation, split_index, config.q_head_count, config)
    if config.k_head_count > 0 and (not config.splits_heads or split_index >= config.first_k_split):
        first_group = split_index - config.first_k_split
        k_amaxes = rotate_heads(k.y, k.x, k.norm, rows, rotation, first_group, config.k_head_count, config)
    store_amax(amax_pointer, tl.maximum(q_amaxes, k_amaxes))


class OperandTensors(NamedTuple):
    """The host-side form of `Operand`."""

    y: Tensor
    x: Tensor
    norm: NormParams | None = None


def _select_config(layout: HeadLayout, token_count: int, has_norm: bool) -> RotaryConfig:
    heuristic = _HEURISTIC
    if has_norm:
        heuristic = _CHANNEL_TABLE_NORM_HEURISTIC if layout.has_channel_tables else _NORM_HEURISTIC
    elif 2 * layout.rotated_pair_count < layout.head_dim and 64 < layout.head_dim < 128:
        heuristic = _PADDED_HEAD_HEURISTIC
    config = select_rotary_config(layout, heuristic)
    warps_per_sm = cdiv(token_count, config.block_tokens) * config.num_warps // get_device_limits().sm_count
    if warps_per_sm >= _MIN_WARPS_PER_SM:
        return config
    if heuristic is _HEURISTIC and warps_per_sm >= _MIN_WARPS_PER_SM // 2:
        return select_rotary_config(layout, _SINGLE_WAVE_HEURISTIC)
    return select_rotary_config(layout, heuristic._replace(splits_heads=True))


def launch_rotary_kernel(
    q: OperandTensors | None,
    k: OperandTensors | None,
    cos: Tensor,
    sin: Tensor,
    options: RotaryOptions,
    *,
    is_transposed: bool,
    amax: Tensor | None = None,
) -> None:
    layout = get_head_layout(None if q is None else q.x, None if k is None else k.x, cos, sin, options)
    operands = [operand for operand in (q, k) if operand is not None]
    has_norm = any(operand.norm is not None for operand in operands)
    shape = make_token_shape(operands[0].x)
    config = _select_config(layout, shape.token_count, has_norm)

    def make_operand(tensors: OperandTensors | None) -> Operand | None:
        if tensors is None:
            return None
        y, x, norm = tensors
        return Operand(make_head_tensor(y, config.vector_size), make_head_tensor(x, config.vector_size), norm)

    tables = make_tables(cos, sin, config, is_transposed=is_transposed)
    grid_size = cdiv(shape.token_count, config.block_tokens) * config.split_count
    launch_kernel(rotary_kernel, grid_size, config, make_operand(q), make_operand(k), tables, amax, shape)


def run_rotary(outputs: RotaryOutputs, args: RotaryArgs) -> None:
    q = OperandTensors(outputs.y_q, args.q, make_norm_params(args.q_weight, args.options))
    k = None
    if outputs.y_k is not None and args.k is not None:
        k = OperandTensors(outputs.y_k, args.k, make_norm_params(args.k_weight, args.options))
    launch_rotary_kernel(q, k, args.cos, args.sin, args.options, is_transposed=False)
