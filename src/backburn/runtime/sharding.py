"""How an operator describes its sharding. `runtime.dtensor` applies the description to DTensors.

The *work dimensions* of a call are the dimensions of its main input, such as `q` or `x`. Each mesh dimension splits at
most one of them. `runtime.sharded_call` also has work dimensions with names, such as "expert". This module does not
import DTensor, which is slow to import.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

type WorkDim = int | str


def has_dtensor(*values: object) -> bool:
    for x in values:  # noqa: SIM110 (a generator takes twice as long)
        if type(x).__name__ == "DTensor":
            return True
    return False


class TensorDim(NamedTuple):
    dim: int
    size: int


# Maps a work dimension to the matching dimension of one tensor. An input is broadcast along a work dimension that is
# missing here, and an output is a partial sum over it.
type Layout = dict[WorkDim, TensorDim]
# Takes a work dimension and its global size, and returns the start and the size of this rank's shard.
type ShardRangeGetter = Callable[[int, int], tuple[int, int]]


def make_layout(x: Tensor | None, dim_by_work_dim: Mapping[WorkDim, int]) -> Layout:
    """Return the layout of `x`, in which dimensions of size 1 count as broadcast."""
    if x is None:
        return {}
    return {work_dim: TensorDim(dim, x.shape[dim]) for work_dim, dim in dim_by_work_dim.items() if x.shape[dim] > 1}


class ShardingSpec(NamedTuple):
    """The sharding of one call."""

    # The inputs whose placements are kept where `can_split` allows it. Earlier ones take priority.
    deciding_inputs: Sequence[Tensor]
    # Takes a work dimension and a number of shards.
    can_split: Callable[[int, int], bool]
    input_layouts: Mapping[str, Layout]
    output_layouts: Sequence[Layout]
    # Takes the seed that all ranks share, and returns the arguments that locate this rank's shard for dropout.
    make_dropout_arguments: Callable[[Tensor, ShardRangeGetter], dict[str, Any]]


# Takes the flattened arguments of a call and the declared dimensions of its tensor arguments, both by name.
type ShardingRule = Callable[[Mapping[str, Any], Mapping[str, Any]], ShardingSpec]
