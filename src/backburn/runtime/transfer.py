"""Copy CPU tensor arguments, so that an asynchronous call uses their values at the time of the call."""

from typing import NamedTuple

import torch
from torch import Tensor

from backburn.runtime.library import define_op


class _SnapshotArgs(NamedTuple):
    x: Tensor
    device: torch.device


def _allocate_snapshot(args: _SnapshotArgs) -> Tensor:
    return torch.empty(args.x.shape, dtype=args.x.dtype, device=args.device)


def _copy_snapshot(args: _SnapshotArgs) -> Tensor:
    x, device = args
    # The GPU reads pinned memory only when its stream reaches the copy, so that memory must not be the caller's.
    staging = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=device.type == "cuda")
    return staging.copy_(x).to(device, non_blocking=True)


# This is an operator because the compiler would remove a plain `clone`.
_snapshot_op = define_op("snapshot_to_device", _SnapshotArgs, Tensor, _copy_snapshot, _allocate_snapshot)


def snapshot_to_device(x: Tensor, device: torch.device) -> Tensor:
    """Return a private copy of the CPU tensor `x` on `device`, without synchronizing. Return any other `x` itself."""
    return _snapshot_op(_SnapshotArgs(x, device)) if x.is_cpu else x
