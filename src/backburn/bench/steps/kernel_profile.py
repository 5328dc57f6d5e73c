"""Profile a training step, and group its kernels by kind."""

import collections
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_LISTED_KERNEL_COUNT = 25
_MAX_NAME_LENGTH = 100
_OTHER_KIND = "other"
# The first pattern that is found in a kernel's name gives its kind. A kernel that casts its own result is not a cast.
_PATTERNS_BY_KIND = {
    "attention": r"flash|fmha|sdpa|^(forward|backward|large_head_dim_backward|dq|dk_dv|\w+_preprocess)_kernel",
    "GEMM": r"gemm|nvjet|cutlass|cublas|^multiply_\w*rows_kernel",
    "RoPE": r"rotary|rope",
    "norm": r"norm|^(row_reduce|few_rows_backward|reduce_partials)_kernel",
    "loss": r"loss|logit|cross_entropy|^(\w+_splits|order_tokens|raise_shifts|(gather|scatter|finish\w*)_rows)_kernel",
    "cast or amax only": r"^(group_)?(cast|recast|amax|quantize|transpose)\w*_kernel|^\w+_scales_kernel",
}


class KernelTime(NamedTuple):
    name: str
    launch_count: int
    microseconds: float  # of all launches


def classify_kernel(name: str) -> str:
    kinds = (kind for kind, pattern in _PATTERNS_BY_KIND.items() if re.search(pattern, name, re.IGNORECASE))
    return next(kinds, _OTHER_KIND)


def profile_kernels(run_step: Callable[[], object]) -> list[KernelTime]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_step()
        torch.cuda.synchronize()
    events = (event for event in profiler.key_averages() if event.device_type == DeviceType.CUDA)
    return [KernelTime(event.key, event.count, event.device_time_total) for event in events]


def format_profile(kernels: list[KernelTime]) -> str:
    """Return the time and share of each kind of kernel, followed by those of the slowest kernels."""
    microseconds_by_kind: dict[str, float] = collections.defaultdict(float)
    for kernel in kernels:
        microseconds_by_kind[classify_kernel(kernel.name)] += kernel.microseconds
    total_microseconds = sum(microseconds_by_kind.values())

    def format_line(microseconds: float, description: str) -> str:
        return f"{microseconds / 1e3:8.2f} ms {microseconds / total_microseconds:6.1%}  {description}"

    lines = [format_line(total_microseconds, "all kernels")]
    for kind, microseconds in sorted(microseconds_by_kind.items(), key=lambda item: -item[1]):
        lines.append(format_line(microseconds, kind))
    lines.append("")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.microseconds)[:_LISTED_KERNEL_COUNT]:
        description = f"{kernel.launch_count:4} x {kernel.name[:_MAX_NAME_LENGTH]} ({classify_kernel(kernel.name)})"
        lines.append(format_line(kernel.microseconds, description))
    return "\n".join(lines)
