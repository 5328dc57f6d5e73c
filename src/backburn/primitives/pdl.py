"""Programmatic dependent launch (PDL), which starts a kernel while the previous kernel in the stream finishes.

PDL saves one or two microseconds per launch, and requires compute capability 9.0 or later.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import target_info

from backburn.runtime.launch import KernelConfig, has_ptx


@triton.constexpr_function
def _supports_pdl() -> bool:
    return has_ptx() and target_info.cuda_capability_geq(9)


@dataclass(frozen=True)
class PdlConfig(KernelConfig):
    """Enables PDL. The kernel must call `wait_for_grid_dependency` before its first global memory access."""

    def get_compiler_options(self) -> dict[str, int]:
        return {"launch_pdl": True} if _supports_pdl() else {}


@triton.jit
def wait_for_grid_dependency() -> None:
    """Wait until the previous kernel in the stream has finished and its writes are visible."""
    if _supports_pdl():
        tl.extra.cuda.gdc_wait()
