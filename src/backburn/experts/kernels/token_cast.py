"""Cast each token to FP8 once, with a scale of its own, for a GEMM that gathers the tokens as it loads them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.kernels.cast import invert_scale
from backburn.matmul.layout import allocate_aligned
from backburn.primitives.pdl import wait_for_grid_dependency
from backburn.primitives.row_tile import (
    Matrix,
    MatrixShape,
    TileHeuristic,
    get_vector_size,
    load_tile,
    make_matrix_args,
    make_matrix_shape,
    make_tile,
    select_tile_config,
    store_per_row,
    store_tile,
)
from backburn.quantization.formats import FP8_MAX
from backburn.quantization.scale_kernels import bitcast_to_float, compute_scale, get_abs_bits
from backburn.runtime.launch import launch_kernel
from backburn.runtime.tensor_utils import cdiv

MAX_TOKEN_SIZE = 32768  # a token must fit in the registers of one CTA
_HEURISTIC = TileHeuristic(
    min_tile_elements=4096, elements_per_thread=32, max_covered_columns=MAX_TOKEN_SIZE, split_block_columns=0
)


class QuantizedTokens(NamedTuple):
    data: Tensor
    scale_inv: Tensor  # [tokens]
    amaxes: Tensor  # [tokens]


@triton.jit
def token_cast_kernel(
    tokens: Matrix,
    data: Matrix,
    scale_inv: tl.tensor,
    amaxes: tl.tensor,
    fp8_max: tl.tensor,
    shape: MatrixShape,
    config: tl.constexpr,
) -> None:
    wait_for_grid_dependency()
    tile = make_tile(tl.program_id(0), 0, shape, config)
    elements = load_tile(tokens, tile, config)
    amax = bitcast_to_float(tl.max(get_abs_bits(elements), 1, keep_dims=True))
    scale = compute_scale(amax, fp8_max)
    store_tile(data, tile, (elements * scale).to(data.base.pointer.dtype.element_ty), config)
    store_per_row(scale_inv, tile, invert_scale(scale, amax), shape)
    store_per_row(amaxes, tile, amax, shape)


def quantize_tokens(tokens: Tensor, dtype: torch.dtype) -> QuantizedTokens:
    token_count, column_count = tokens.shape
    data = allocate_aligned(token_count, column_count, dtype, tokens.device)
    scale_inv = tokens.new_empty(token_count, dtype=torch.float32)
    amaxes = torch.empty_like(scale_inv)
    config = select_tile_config(column_count, get_vector_size(column_count, tokens), _HEURISTIC)
    shape = make_matrix_shape(token_count, column_count, config.vector_size)
    arguments = *make_matrix_args(config.vector_size, tokens, data), scale_inv, amaxes, FP8_MAX[dtype], shape
    launch_kernel(token_cast_kernel, cdiv(token_count, config.block_rows), config, *arguments)
    return QuantizedTokens(data, scale_inv, amaxes)
