"""Compile kernels for a GPU that this machine need not have, through public calls on CPU tensors."""

import re
from types import SimpleNamespace
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from backburn.attn import dispatch
from backburn.runtime import backends, launch


class Target(NamedTuple):
    triton_target: GPUTarget
    shared_memory_bytes: int  # the maximum for one CTA


TARGETS = {
    "sm_80": Target(GPUTarget("cuda", 80, 32), 166_912),
    "sm_86": Target(GPUTarget("cuda", 86, 32), 101_376),
    "sm_90": Target(GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": Target(GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": Target(GPUTarget("hip", "gfx942", 64), 65_536),
    "gfx1100": Target(GPUTarget("hip", "gfx1100", 32), 65_536),
    "gfx1250": Target(GPUTarget("hip", "gfx1250", 32), 327_680),
}


class _OfflineDriver:
    def __init__(self, target):
        self.target = target
        self.utils = self

    def get_current_target(self):
        return self.target.triton_target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device_index):
        return 0

    def get_device_properties(self, device_index):
        return {"multiprocessor_count": 132, "max_shared_mem": self.target.shared_memory_bytes}


def assert_mbarriers_stay_allocated(kernel):
    """Triton reuses the shared memory of an mbarrier that no partition uses, and does not invalidate it.

    If another process shares an H100, the mbarrier's state can then overwrite the data at that address.
    """
    prologue, _, partitions = kernel.asm["ttgir"].partition("ttg.warp_specialize")
    used_names = set(re.findall(r"%[\w.]+", partitions.partition("partition0(")[0]))
    names = re.findall(r"(%[\w.]+) = ttg.local_alloc : \(\) -> !ttg.memdesc<\d+x1xi64", prologue)
    assert used_names.issuperset(names), f"{kernel.name} initializes mbarriers that it does not use"


def install_offline_compiler(target, on_launch):
    """Make every launch compile its kernel for `target`, and call `on_launch(compiled_kernel)` instead of running it.

    The outputs of the calls stay uninitialized. This patches the process permanently, so only scripts use it.
    """
    triton.runtime.driver.set_active(_OfflineDriver(target))

    def make_launcher(kernel, device_index):
        assert_mbarriers_stay_allocated(kernel)
        return SimpleNamespace(launch=lambda *_: on_launch(kernel))

    launch.Launcher = make_launcher
    backends.get_device_unsupported_reason = dispatch.get_device_unsupported_reason = lambda name, device: None
