"""Determine and validate which ranks hold replicas of a layer with delayed scaling, and so may share its amax."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def get_world_group() -> "dist.ProcessGroup":
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def get_mesh_groups(weight: Tensor) -> tuple["dist.ProcessGroup", ...]:
    """Return process groups that together span the mesh of a DTensor `weight`, or () for a plain tensor."""
    mesh = getattr(weight, "device_mesh", None)
    if mesh is None:
        return ()
    return (get_world_group(),) if mesh.size() == dist.get_world_size() else tuple(mesh.get_all_groups())


def validate_layer_order(indices: Sequence[int], device: torch.device, group: "dist.ProcessGroup") -> None:
    """Compare the layer count and order across `group`. `indices` has each layer's index in the optimizer.

    Layers are matched by the order of their creation, so the optimizer's order is an independent check.
    """
    order_hash = hash((*sorted(range(len(indices)), key=indices.__getitem__),)) % 2**62
    (min_count, max_count), (min_hash, max_hash) = _reduce_bounds([len(indices), order_hash], device, group)
    if min_count != max_count:
        raise ValueError(
            f"ranks hold from {min_count} to {max_count} layers with delayed scaling, so their amax cannot be reduced: "
            "pass DelayedScaling the `group` of ranks that hold the same layers, or reduce_amax=False"
        )
    if min_hash != max_hash:
        raise ValueError(
            "ranks hold their layers with delayed scaling in different orders, so their amax cannot be matched: "
            "build the model in the same way on every rank, and pass the optimizer its parameters in the same order"
        )


def validate_replicated(weights: Sequence[Tensor], device: torch.device, group: "dist.ProcessGroup") -> None:
    """Compare a checksum of `weights` and their gradients across `group`.

    The gradients distinguish pipeline stages that were initialized from the same seed.
    """
    tensors = [x for weight in weights for x in (weight, weight.grad) if x is not None]
    checksums = torch.stack([x.detach().flatten().view(torch.int16).sum() for x in tensors])
    [(min_hash, max_hash)] = _reduce_bounds([hash((*checksums.tolist(),)) % 2**62], device, group)
    if min_hash != max_hash:
        raise ValueError(
            "layers with DelayedScaling(group=None) have different weights or gradients on different ranks, as "
            "pipeline stages do, so they cannot share an amax: pass DelayedScaling the `group` of ranks that hold the "
            "same layers (torch.distributed.group.WORLD if all ranks do), or reduce_amax=False"
        )


def _reduce_bounds(values: list[int], device: torch.device, group: "dist.ProcessGroup") -> list[list[int]]:
    """Return the minimum and the maximum over `group` of each non-negative value."""
    bounds = torch.tensor([(-value, value) for value in values], device=device)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return bounds.abs().tolist()
