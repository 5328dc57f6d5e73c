"""The GEMM's tile sizes and compile-time constants."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from triton.experimental.gluon import language as gl

from backburn.primitives.pdl import PdlConfig

# Each of the two consumer warpgroups computes 64 x 256 of the tile, which takes 128 accumulator registers a thread.
BLOCK_M = gl.constexpr(128)
BLOCK_N = gl.constexpr(256)
NARROW_BLOCK_N = gl.constexpr(128)  # for problems with too few tiles to occupy the SMs
CONSUMER_COUNT = gl.constexpr(2)
PIPELINE_BYTES = gl.constexpr(192 * 1024)  # four or six stages, which leaves 32 KiB for the epilogue's staging buffers
SUBTILE_WIDTH = gl.constexpr(64)  # the epilogue loads and stores 16-bit tiles in pieces of this many columns
A_SCALE_BLOCK_SIZE = BLOCK_N  # along K, so that one tile of the GEMM that produces A has one scale for each row
MAX_TERM_COUNT = 3
MAX_INPUT_COUNT = 2
MAX_OUTPUT_COUNT = 3


@dataclass(frozen=True)
class GemmConfig(PdlConfig):
    block_n: int
    block_k: int  # one 128-byte swizzle span
    is_a_k_major: bool
    is_b_k_major: bool
    has_paired_b: bool  # whether each half of the tile's columns comes from its own matrix
    promotes_accumulation: bool
    grouped_dim: Literal["m", "k"] | None
    gathers_a: bool
    promotion_interval: int | None
    epilogue_constant: Hashable
    has_interleaved_inputs: bool
    deferred_step_count: int

    def get_compiler_options(self) -> dict[str, int]:
        # Each of three warpgroups starts with a third of the registers. `gl.warp_specialize` then reallocates them.
        return super().get_compiler_options() | {"num_warps": 4, "maxnreg": 168}
