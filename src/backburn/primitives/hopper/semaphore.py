"""Counting semaphores in global memory, which order the TMA operations of different CTAs.

A semaphore is an int32 that is zero at launch and only increases.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.primitives.hopper.ptx import emit_volatile_asm


@gluon.jit
def wait_semaphore(semaphore: gl.tensor, expected_count: gl.tensor) -> None:
    """Spin until `semaphore` is at least `expected_count`.

    Later TMA operations of this thread observe the writes that preceded the increments. The loop polls with relaxed
    loads and fences once, because every acquire load would invalidate the SM's L1 cache.
    """
    poll: gl.constexpr = (
        "{ .reg .pred p; POLL: ld.relaxed.gpu.global.b32 $0, [$1]; setp.lt.s32 p, $0, $2; @p bra POLL; }"
    )
    emit_volatile_asm(poll, "=&r,l,r", (semaphore, expected_count))
    emit_volatile_asm("fence.acquire.gpu; fence.proxy.async.global;", "=r", ())


@gluon.jit
def increment_semaphore(semaphore: gl.tensor) -> None:
    """Wait until this thread's TMA stores are complete, then add 1 to `semaphore`."""
    # `tma.store_wait` is not enough: it waits only until the source in shared memory has been read.
    emit_volatile_asm("cp.async.bulk.wait_group 0;", "=r", ())
    # Without release semantics, another CTA could observe the increment before the stores.
    gl.atomic_add(semaphore, 1, sem="release")
