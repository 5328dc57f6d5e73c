"""Run operators on DTensors. Importing this module registers every operator's sharding rule.

Each rank runs the operator on its local shards. Dropout must know the position of a shard in the global tensor, and
PyTorch's `register_sharding` cannot pass that, so the rules are `__torch_dispatch__` handlers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from backburn.runtime.library import SHARDING_RULES, Operator
from backburn.runtime.sharding import Layout, ShardingRule, ShardingSpec, WorkDim
from backburn.runtime.tensor_utils import cdiv


class ShardingPlan(NamedTuple):
    mesh: DeviceMesh
    split_dims: Sequence[WorkDim | None]  # for each mesh dimension, the work dimension that it splits

    def get_placements(self, layout: Layout, broadcast_placement: Placement) -> list[Placement]:
        placements: list[Placement] = []
        for work_dim in self.split_dims:
            if work_dim is None:
                placements.append(Replicate())
            else:
                placements.append(Shard(layout[work_dim].dim) if work_dim in layout else broadcast_placement)
        return placements

    def get_shard_range(self, work_dim: WorkDim, size: int) -> tuple[int, int]:
        """Return the start and the size of this rank's shard, as `Shard` divides a dimension of `size`."""
        start = 0
        for mesh_dim, split_dim in enumerate(self.split_dims):
            if split_dim == work_dim:
                chunk_size = cdiv(size, self.mesh.size(mesh_dim))
                chunk_start = min(chunk_size * self.mesh.get_local_rank(mesh_dim), size)
                start += chunk_start
                size = min(chunk_size, size - chunk_start)
        return start, size

    def get_local_shard(self, name: str, x: Tensor, layout: Layout) -> Tensor:
        """Return this rank's shard of the argument `x`. A plain tensor counts as global and replicated."""
        if isinstance(x, DTensor):
            if x.device_mesh != self.mesh:
                raise ValueError(f"{name} must be on the other inputs' mesh, {self.mesh}, got {x.device_mesh}")
            detached: Any = x.detach()
            return detached.redistribute(placements=self.get_placements(layout, Replicate())).to_local()
        if x.requires_grad:
            raise TypeError(f"{name} requires a gradient, so it must be a DTensor like the other inputs")
        for work_dim, (dim, size) in layout.items():
            x = x.narrow(dim, *self.get_shard_range(work_dim, size))
        return x

    def wrap_as_dtensor(self, local_output: Tensor, layout: Layout) -> DTensor:
        return self.wrap_with_placements(local_output, layout, self.get_placements(layout, Partial()))

    def wrap_with_placements(self, local_output: Tensor, layout: Layout, placements: Sequence[Placement]) -> DTensor:
        global_sizes = dict(layout.values())
        shape = torch.Size([global_sizes.get(dim, size) for dim, size in enumerate(local_output.shape)])
        strides = tuple(math.prod([max(size, 1) for size in shape[dim + 1 :]]) for dim in range(len(shape)))
        return DTensor.from_local(local_output, self.mesh, placements, shape=shape, stride=strides)

    def broadcast_seed(self, seed: Tensor) -> Tensor:
        """Return the seed of the mesh's first rank, since the ranks' generators may differ."""
        for mesh_dim in range(self.mesh.ndim):
            seed = collectives.wait_tensor(collectives.broadcast(seed, 0, (self.mesh, mesh_dim)))
        return seed


def _make_sharding_plan(mesh: DeviceMesh, spec: ShardingSpec) -> ShardingPlan:
    """For each mesh dimension, keep the first sharding among the deciding inputs that the operator supports."""
    inputs = [x for x in spec.deciding_inputs if isinstance(x, DTensor) and x.device_mesh == mesh]
    split_dims: list[int | None] = []
    for mesh_dim in range(mesh.ndim):
        selected_dim = None
        for x in inputs:
            placement = x.placements[mesh_dim]
            if type(placement) is not Shard or x.shape[placement.dim] <= 1:
                continue
            earlier_sizes = [mesh.size(index) for index, dim in enumerate(split_dims) if dim == placement.dim]
            if spec.can_split(placement.dim, mesh.size(mesh_dim) * math.prod(earlier_sizes)):
                selected_dim = placement.dim
                break
        split_dims.append(selected_dim)
    return ShardingPlan(mesh, split_dims)


def _register_sharding_rule(op: Operator, rule: ShardingRule) -> None:
    names = [argument.name for argument in op.schema.arguments]
    dims_by_name = {argument.name: argument.dims for argument in op.schema.arguments if argument.dims is not None}

    def run_on_shards(subclass: type, overload: Any, types: Any, values: tuple, keywords: Any) -> Any:
        arguments = dict(zip(names, values, strict=True))
        spec = rule(arguments, dims_by_name)
        plan = _make_sharding_plan(next(x.device_mesh for x in values if isinstance(x, DTensor)), spec)
        for name in dims_by_name:
            if arguments[name] is not None:
                arguments[name] = plan.get_local_shard(name, arguments[name], spec.input_layouts[name])
        if arguments.get("seed") is not None:
            arguments |= spec.make_dropout_arguments(plan.broadcast_seed(arguments["seed"]), plan.get_shard_range)
        outputs = op.overload(*arguments.values())
        if isinstance(outputs, Tensor):
            return plan.wrap_as_dtensor(outputs, spec.output_layouts[0])
        return tuple(
            None if output is None else plan.wrap_as_dtensor(output, layout)
            for output, layout in zip(outputs, spec.output_layouts, strict=True)
        )

    torch.library.register_torch_dispatch(op.overload, DTensor, run_on_shards)


for _op, _rule in SHARDING_RULES.items():
    _register_sharding_rule(_op, _rule)
