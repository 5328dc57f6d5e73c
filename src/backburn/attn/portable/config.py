"""Select the tile sizes of the portable kernels from the head dimensions, the dtype and the GPU's shared memory."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from backburn.attn.common.memory import get_padded_head_dim
from backburn.runtime.launch import KernelConfig, get_register_limit_options

# How float32 operands are multiplied. "bf16x6" is as accurate as "ieee", and runs on tensor cores.
type MatmulPrecision = Literal["tf32", "ieee", "bf16x6"]


@dataclass(frozen=True)
class PortableConfig(KernelConfig):
    """A tile has `block_m` queries and `block_n` keys in every kernel."""

    head_dim: int
    head_dim_v: int
    precision: MatmulPrecision
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    max_registers: int | None  # a limit per thread that lets one more CTA fit on an SM
    has_all_keys: bool = True  # False for a shard whose queries also attend to keys of other shards

    def get_compiler_options(self) -> dict[str, int]:
        register_options = get_register_limit_options(self.max_registers)
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **register_options}


class PortableConfigs(NamedTuple):
    forward: PortableConfig
    dq: PortableConfig
    dk_dv: PortableConfig
    bias_gradient: PortableConfig


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    max_registers: int | None = None


_LARGE_SHARED_MEMORY_BYTES = 227 * 1024

# These tables map (bytes per element, padded head dimension) to the tilings of the forward, dQ and dK/dV kernels.
# The first is for Hopper and data-center Blackwell, whose matmuls read operands from shared memory. It was tuned on an
# H100 or an H200, except for the head dimension 512 and for float32 at 256.
_LARGE_SHARED_MEMORY_TILINGS = {
    (2, 64): (_Tiling(128, 64, 4, 3), _Tiling(64, 64, 4, 3, max_registers=168), _Tiling(64, 64, 4, 3)),
    (2, 128): (_Tiling(64, 64, 4, 3), _Tiling(128, 64, 8, 3), _Tiling(64, 128, 8, 3)),
    (2, 256): (_Tiling(128, 64, 8, 2), _Tiling(64, 64, 4, 2), _Tiling(32, 64, 8, 3)),
    (2, 512): (_Tiling(32, 16, 8, 3), _Tiling(32, 16, 8, 3), _Tiling(16, 32, 8, 3)),
    (4, 64): (_Tiling(64, 64, 4, 1, max_registers=168), _Tiling(64, 64, 4, 1), _Tiling(64, 128, 8, 1)),
    (4, 128): (_Tiling(64, 32, 4, 2), _Tiling(128, 32, 8, 1), _Tiling(32, 128, 8, 1)),
    (4, 256): (_Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2)),
    (4, 512): (_Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2)),
}
# The second is for all other GPUs, whose matmul operands are in registers. It was chosen from the machine code, to
# spill few registers and to fit in 99 KiB of shared memory.
_SMALL_SHARED_MEMORY_TILINGS = {
    (2, 64): (_Tiling(128, 64, 8, 3), _Tiling(128, 32, 8, 3), _Tiling(32, 64, 4, 3)),
    (2, 128): (_Tiling(128, 32, 8, 3), _Tiling(64, 32, 4, 3), _Tiling(16, 64, 4, 3)),
    (2, 256): (_Tiling(64, 16, 4, 3), _Tiling(32, 32, 8, 2), _Tiling(32, 32, 8, 2)),
    (2, 512): (_Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2)),
    (4, 64): (_Tiling(128, 32, 8, 2), _Tiling(64, 16, 4, 2), _Tiling(16, 64, 4, 2)),
    (4, 128): (_Tiling(64, 16, 8, 2), _Tiling(32, 16, 4, 2), _Tiling(16, 32, 4, 2)),
    (4, 256): (_Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2), _Tiling(16, 16, 8, 2)),
    (4, 512): (_Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1), _Tiling(16, 16, 8, 1)),
}
# The bias-gradient kernel loads all four inputs in every iteration. Only these cases have enough shared memory to
# pipeline those loads.
_LARGE_SHARED_MEMORY_BIAS_GRADIENT_TILINGS = {(2, 64): _Tiling(64, 64, 4, 3), (2, 128): _Tiling(128, 64, 8, 2)}


@functools.cache
def select_configs(
    head_dim: int,
    head_dim_v: int,
    dtype: torch.dtype,
    has_bias: bool,
    precision: MatmulPrecision,
    shared_memory_bytes: int,
) -> PortableConfigs:
    head_dim_padded = max(64, get_padded_head_dim(head_dim), get_padded_head_dim(head_dim_v))
    if precision == "bf16x6" and head_dim_padded > 128:  # three bfloat16 terms of each operand would not fit
        precision = "ieee"
    key = dtype.itemsize, head_dim_padded
    has_large_shared_memory = shared_memory_bytes >= _LARGE_SHARED_MEMORY_BYTES
    tilings = _LARGE_SHARED_MEMORY_TILINGS if has_large_shared_memory else _SMALL_SHARED_MEMORY_TILINGS
    forward, dq, dk_dv = tilings[key]

    if has_bias:
        if key == (4, 128) and not has_large_shared_memory:  # the forward's own tiling would spill registers
            forward = dq
        if key == (2, 128) and has_large_shared_memory:  # these tilings are faster with only two stages
            forward = _Tiling(128, 64, num_warps=8, num_stages=2)
            dk_dv = _Tiling(64, 64, num_warps=4, num_stages=2)
        # The bias tiles need shared memory too, so the streamed block and the number of stages are limited.
        max_streamed_size = 64 if head_dim_padded <= 128 else 32
        forward = forward._replace(block_n=min(forward.block_n, max_streamed_size))
        dq = dq._replace(block_n=min(dq.block_n, max_streamed_size))
        dk_dv = dk_dv._replace(block_m=min(dk_dv.block_m, max_streamed_size))
        forward, dq, dk_dv = (x._replace(num_stages=min(x.num_stages, 2)) for x in (forward, dq, dk_dv))

    if has_large_shared_memory and key in _LARGE_SHARED_MEMORY_BIAS_GRADIENT_TILINGS:
        bias_gradient = _LARGE_SHARED_MEMORY_BIAS_GRADIENT_TILINGS[key]
    else:
        bias_gradient = dq._replace(num_stages=1, max_registers=None)
    return PortableConfigs._make(
        PortableConfig(head_dim, head_dim_v, precision, *tiling) for tiling in (forward, dq, dk_dv, bias_gradient)
    )
