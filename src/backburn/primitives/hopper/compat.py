"""The Gluon functions that differ between Triton versions, under their newest names."""

from collections.abc import Callable

import triton
from triton._C.libtriton import ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia.hopper import tma

# Whether `mbarrier.arrive` first synchronizes the warps of its partition. That is so in Triton 3.9 and not in 3.6. For
# the releases between them, False is the safe choice, since a second barrier only costs time.
ARRIVE_SYNCHRONIZES_WARPS = gl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9))


def _get_renamed_function(namespace: object, new_name: str, old_name: str) -> Callable:
    return getattr(namespace, new_name, None) or getattr(namespace, old_name)


@builtin
def _issue_tma_reduce_add(
    descriptor: tma.tensor_descriptor,
    coords: gl.tuple,
    source: gl.shared_memory_descriptor,
    _semantic: GluonSemantic = None,
) -> None:
    """Add `source` to global memory with TMA. Triton 3.6 has this IR operation but no Python function for it."""
    coords = _semantic._convert_to_ir_values(coords, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coords, source.handle)


barrier = _get_renamed_function(gl, "barrier", "thread_barrier")
reinterpret = _get_renamed_function(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
async_load = _get_renamed_function(tma, "async_load", "async_copy_global_to_shared")
async_store = _get_renamed_function(tma, "async_store", "async_copy_shared_to_global")
async_atomic_add = getattr(tma, "async_atomic_add", _issue_tma_reduce_add)
