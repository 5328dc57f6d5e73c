"""Sort the assignments by expert. The sort is stable, so the order of the rows is the same on every run."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.args import Routing
from backburn.runtime.launch import DeviceAssertConfig, KernelConfig, launch_kernel
from backburn.runtime.tensor_utils import cdiv

_BLOCK_SIZE = tl.constexpr(1024)


@triton.jit
def make_sort_keys_kernel(
    expert_indices: tl.tensor, keys: tl.tensor, row_count: tl.tensor, expert_count: tl.tensor, config: tl.constexpr
) -> None:
    """Give every index that selects no expert the key `expert_count`, which sorts it after the last group."""
    assignments = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    in_bounds = assignments < row_count
    experts = tl.load(expert_indices + assignments, in_bounds, other=0).to(tl.int64)
    tl.device_assert(experts >= 0, "expert_indices must not be negative")
    tl.store(keys + assignments, tl.where((experts >= 0) & (experts < expert_count), experts, expert_count), in_bounds)


@triton.jit
def invert_order_kernel(routing: Routing, row_count: tl.tensor, expert_count: tl.tensor, config: tl.constexpr) -> None:
    rows = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    in_bounds = rows < row_count
    assignments = tl.load(routing.row_assignments + rows, in_bounds, other=0)
    has_expert = rows < tl.load(routing.offsets + expert_count - 1)
    tl.store(routing.assignment_rows + assignments, tl.where(has_expert, rows, -1), in_bounds)


def compute_routing(expert_indices: Tensor, routing: Routing) -> None:
    row_count = expert_indices.numel()
    expert_count = len(routing.offsets)
    grid_size = cdiv(row_count, _BLOCK_SIZE.value)
    # A radix sort makes one pass for each byte of the keys.
    key_dtype = next(
        dtype for dtype in (torch.uint8, torch.int16, torch.int32) if expert_count <= torch.iinfo(dtype).max
    )
    keys = expert_indices.new_empty(row_count, dtype=key_dtype)
    launch_kernel(
        make_sort_keys_kernel,
        grid_size,
        DeviceAssertConfig(),
        expert_indices.contiguous(),
        keys,
        row_count,
        expert_count,
    )
    sorted_keys = torch.empty_like(keys)
    torch.sort(keys, stable=True, out=(sorted_keys, routing.row_assignments))
    experts = torch.arange(expert_count, dtype=key_dtype, device=keys.device)
    torch.searchsorted(sorted_keys, experts, right=True, out_int32=True, out=routing.offsets)
    launch_kernel(invert_order_kernel, grid_size, KernelConfig(), routing, row_count, expert_count)
