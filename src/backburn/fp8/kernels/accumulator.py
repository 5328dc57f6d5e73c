"""Cast a 64 x 64 accumulator subtile to FP8, and store it or its transpose from a GEMM's epilogue.

A thread holds two adjacent columns of rows `r` and `r + 8`, which fill one 32-bit *word*. Threads exchange whole words,
then reorder the bytes of eight words into two 16-byte vectors. The compiler would move each byte separately.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.primitives.hopper.wgmma import deinterleave_columns
from backburn.runtime.launch import StridedTensor

_WORD_TILE_SIZE = gl.constexpr(32)
# A thread receives the words of 16 consecutive columns for the subtile, or of 16 consecutive rows for its transpose.
_ROWWISE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))
_TRANSPOSED_LAYOUT = gl.constexpr(gl.BlockedLayout([8, 1], [4, 8], [1, 4], [0, 1]))

_EIGHT_WORD_CONSTRAINTS = gl.constexpr(",".join(["=&r"] * 8 + ["r"] * 8))
# Outputs 0 to 3 are row `r`, and outputs 4 to 7 are row `r + 8`.
_GATHER_ROWS_ASM = gl.constexpr(
    "".join(
        f"prmt.b32 ${i}, ${8 + 2 * i}, ${9 + 2 * i}, 0x5410; prmt.b32 ${4 + i}, ${8 + 2 * i}, ${9 + 2 * i}, 0x7632;"
        for i in range(4)
    )
)
# Two 4 x 4 byte transposes. Outputs 0 to 3 are the even column, and outputs 4 to 7 are the odd one.
_GATHER_COLUMNS_ASM = gl.constexpr(
    "".join(
        f"{{ .reg .b32 a, b; prmt.b32 a, ${8 + 4 * i}, ${9 + 4 * i}, {selector};"
        f"prmt.b32 b, ${10 + 4 * i}, ${11 + 4 * i}, {selector};"
        f"prmt.b32 ${2 * half + i}, a, b, 0x5410; prmt.b32 ${4 + 2 * half + i}, a, b, 0x7632; }}"
        for i in range(2)
        for half, selector in enumerate(("0x5140", "0x7362"))
    )
)


class Fp8Destination(NamedTuple):
    """A contiguous FP8 matrix whose sizes are multiples of 16."""

    words: StridedTensor
    vectors_per_row: int
    scale_inv: Tensor


def make_fp8_destination(data: Tensor, scale_inv: Tensor) -> Fp8Destination:
    return Fp8Destination(StridedTensor(data.view(torch.int32), ()), data.shape[1] // 16, scale_inv)


@gluon.constexpr_function
def _get_pack_asm(fp8_format: str) -> str:
    convert = f"cvt.rn.satfinite.{fp8_format}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}}; }}"


@gluon.jit
def _split_row_halves(tile: gl.tensor) -> gl.tuple:
    """Return the rows `r` and the rows `r + 8` of a `[64, 32]` tile."""
    halves = tile.reshape([4, 2, 8, _WORD_TILE_SIZE]).permute([0, 2, 3, 1])
    return halves.reshape([_WORD_TILE_SIZE, _WORD_TILE_SIZE, 2]).split()


@gluon.jit
def pack_fp8_words(subtile: gl.tensor, fp8_format: gl.constexpr) -> gl.tensor:
    """Round a float32 subtile to "e4m3" or "e5m2", as `[32, 32]` words. An infinity saturates, and NaN is kept."""
    even, odd = deinterleave_columns(subtile)
    upper_even, lower_even = _split_row_halves(even)
    upper_odd, lower_odd = _split_row_halves(odd)
    elements = [upper_even, upper_odd, lower_even, lower_odd]
    return gl.inline_asm_elementwise(_get_pack_asm(fp8_format), "=r,f,f,f,f", elements, gl.int32, is_pure=True, pack=1)


@gluon.jit
def _gather_vectors(words: gl.tensor, layout: gl.constexpr, asm: gl.constexpr) -> gl.tuple:
    """Return the reordered words, and their indices along both dimensions."""
    words = gl.convert_layout(words, layout)
    vectors = gl.inline_asm_elementwise(asm, _EIGHT_WORD_CONSTRAINTS, [words], gl.int32, is_pure=True, pack=8)
    first_indices = gl.arange(0, _WORD_TILE_SIZE, gl.SliceLayout(1, layout))[:, None]
    second_indices = gl.arange(0, _WORD_TILE_SIZE, gl.SliceLayout(0, layout))[None, :]
    return vectors, first_indices, second_indices


@gluon.jit
def _store_vectors(
    destination: Fp8Destination,
    vectors: gl.tensor,
    origin: gl.tuple,
    offsets: gl.tuple,
    word_offsets: gl.tensor,
    extent: gl.tuple,
) -> None:
    """`origin`, `offsets` and `extent` each hold a number of rows and a number of 16-byte vectors."""
    row_offsets, vector_offsets = offsets
    start = origin[0].to(gl.int64) * destination.vectors_per_row + origin[1]
    indices = (row_offsets * destination.vectors_per_row + vector_offsets) * 4 + word_offsets
    in_bounds = (row_offsets < extent[0]) & (vector_offsets < extent[1])
    gl.store(destination.words.pointer + start * 4 + indices, vectors, mask=in_bounds)


@gluon.jit
def store_fp8_subtile(destination: Fp8Destination, words: gl.tensor, origin: gl.tuple, extent: gl.tuple) -> None:
    """Store a subtile at the row and column `origin`, clipped to `extent` rows and columns. All are multiples of 16."""
    vectors, rows, columns = _gather_vectors(words, _ROWWISE_LAYOUT, _GATHER_ROWS_ASM)
    offsets = rows // 8 * 16 + rows % 8 + columns // 4 % 2 * 8, columns // 8
    _store_vectors(
        destination, vectors, (origin[0], origin[1] // 16), offsets, columns % 4, (extent[0], extent[1] // 16)
    )


@gluon.jit
def store_transposed_fp8_subtile(
    destination: Fp8Destination, words: gl.tensor, origin: gl.tuple, extent: gl.tuple
) -> None:
    """`store_fp8_subtile` for a `destination` that holds the transpose. The coordinates are not transposed."""
    vectors, rows, columns = _gather_vectors(words, _TRANSPOSED_LAYOUT, _GATHER_COLUMNS_ASM)
    offsets = columns * 2 + rows // 4 % 2, rows // 8
    _store_vectors(destination, vectors, (origin[1], origin[0] // 16), offsets, rows % 4, (extent[1], extent[0] // 16))
