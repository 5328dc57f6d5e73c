"""Run a differentiable function of plain tensors on this rank's shards of DTensors.

Unlike the rules of `runtime.dtensor`, this works above autograd. So the function needs no rule for its backward pass,
its saved tensors stay local, and the call on the shards takes the eager fast path.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from backburn.runtime.dtensor import ShardingPlan
from backburn.runtime.sharding import Layout, TensorDim, WorkDim

# Maps each work dimension that a tensor has to its dimension in that tensor, which may be negative.
type DimMap = Mapping[WorkDim, int]


def get_token_dims(x: object) -> dict[WorkDim, int]:
    """Return all dimensions of `x` but the last. Each is the work dimension with the same index."""
    return {dim: dim for dim in range(x.dim() - 1)} if isinstance(x, Tensor) else {}


class ShardedCall:
    """The sharding of one call. Its errors depend only on global shapes and placements, so every rank raises them.

    Args:
        inputs: Each tensor argument and its dimensions, by name. A mesh dimension splits the work dimension along which
            the first of them is sharded. A value that is no tensor is left to the function's own validation.
        independent_dims: The work dimensions whose size may differ between the inputs.
    """

    def __init__(self, inputs: Mapping[str, tuple[Any, DimMap]], independent_dims: Collection[WorkDim] = ()) -> None:
        self.inputs = {name: x for name, (x, _) in inputs.items()}
        self.layouts = {name: _make_layout(name, x, dims) for name, (x, dims) in inputs.items()}
        _validate_sizes(self.layouts, independent_dims)
        dtensors = {name: x for name, x in self.inputs.items() if isinstance(x, DTensor)}
        mesh = next(iter(dtensors.values())).device_mesh
        for name, x in dtensors.items():
            if x.device_mesh != mesh:
                raise ValueError(f"{name} must be on the other inputs' mesh, {mesh}, got {x.device_mesh}")
        self.plan = ShardingPlan(mesh, [self._select_split_dim(dtensors, mesh_dim) for mesh_dim in range(mesh.ndim)])

    @property
    def mesh(self) -> DeviceMesh:
        return self.plan.mesh

    def _select_split_dim(self, dtensors: Mapping[str, DTensor], mesh_dim: int) -> WorkDim | None:
        for name, x in dtensors.items():
            placement = x.placements[mesh_dim]
            for work_dim, (dim, _) in self.layouts[name].items():
                if placement in (Shard(dim), Shard(dim - x.dim())):
                    return work_dim
        return None

    def get_mesh_dims(self, work_dim: WorkDim) -> list[int]:
        """Return the mesh dimensions that split `work_dim` among several ranks."""
        return [
            index for index, dim in enumerate(self.plan.split_dims) if dim == work_dim and self.mesh.size(index) > 1
        ]

    def get_shard_range(self, name: str, work_dim: WorkDim) -> tuple[int, int]:
        """Return the start and the size of this rank's shard of the input `name`."""
        return self.plan.get_shard_range(work_dim, self.layouts[name][work_dim].size)

    def get_local_input(self, name: str) -> Any:
        """Return this rank's shard. Its gradient is a partial sum over each split work dimension that it lacks."""
        x = self.inputs[name]
        layout = self.layouts[name]
        if not isinstance(x, DTensor):
            return self.plan.get_local_shard(name, x, layout) if isinstance(x, Tensor) else x
        placements = tuple(self.plan.get_placements(layout, Replicate()))
        if x.placements != placements:  # otherwise a partial gradient stays partial, and others can be added to it
            x = x.redistribute(placements=placements)
        return x.to_local(grad_placements=self.plan.get_placements(layout, Partial()))

    def get_local_inputs(self) -> dict[str, Any]:
        return {name: self.get_local_input(name) for name in self.inputs}

    def wrap_output(self, y: Tensor, dims: DimMap, reduced_dim: WorkDim | None = None) -> DTensor:
        """Return the global output, which is a partial sum over each split work dimension that is missing in `dims`.

        Args:
            reduced_dim: A work dimension over which the function has reduced `y` already.
        """
        sizes = {work_dim: size for layout in self.layouts.values() for work_dim, (_, size) in layout.items()}
        return self._wrap(y, {x: TensorDim(dim % y.dim(), sizes[x]) for x, dim in dims.items()}, reduced_dim)

    def wrap_output_like(self, y: Tensor, name: str) -> DTensor:
        """Return the global output that has the work dimensions of the input `name`."""
        return self._wrap(y, self.layouts[name], None)

    def _wrap(self, y: Tensor, layout: Layout, reduced_dim: WorkDim | None) -> DTensor:
        placements: list[Placement] = [
            Replicate() if work_dim == reduced_dim else placement
            for work_dim, placement in zip(
                self.plan.split_dims, self.plan.get_placements(layout, Partial()), strict=True
            )
        ]
        return self.plan.wrap_with_placements(y.contiguous(), layout, placements)


def _make_layout(name: str, x: object, dims: DimMap) -> Layout:
    if not isinstance(x, Tensor):
        return {}
    if not all(-x.dim() <= dim < x.dim() for dim in dims.values()):
        raise ValueError(f"{name} has too few dimensions, got shape {tuple(x.shape)}")
    return {work_dim: TensorDim(dim % x.dim(), x.shape[dim]) for work_dim, dim in dims.items()}


def _validate_sizes(layouts: Mapping[str, Layout], independent_dims: Collection[WorkDim]) -> None:
    """A mismatch of global sizes may affect the shards of only some ranks, and the others would then block."""
    first_names: dict[WorkDim, str] = {}
    for name, layout in layouts.items():
        for work_dim, (dim, size) in layout.items():
            first_name = first_names.setdefault(work_dim, name)
            first_dim, expected_size = layouts[first_name][work_dim]
            if size != expected_size and work_dim not in independent_dims:
                raise ValueError(
                    f"dimension {dim} of {name} must have the size of dimension {first_dim} of {first_name}, "
                    f"{expected_size}, got {size}"
                )
