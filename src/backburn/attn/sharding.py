"""Attention's DTensor sharding rules. Attention is sharded by batch entry and by head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from backburn.attn.args import Dims
from backburn.runtime.sharding import Layout, ShardingSpec, ShardRangeGetter, TensorDim, WorkDim, make_layout

# The work dimensions are those of `q`.
_BATCH_DIM = 0
_HEAD_DIM = 2


def _get_dim_by_work_dim(dims: Dims) -> dict[WorkDim, int]:
    return {work_dim: dim for work_dim, dim in ((_BATCH_DIM, dims.batch), (_HEAD_DIM, dims.head)) if dim is not None}


def _get_row_statistics_layout(q_layout: Layout) -> Layout:
    """Return the layout of a `[B, H, ...]` output, such as `lse`."""
    dim_by_work_dim = _get_dim_by_work_dim(Dims(batch=0, head=1))
    return {work_dim: TensorDim(dim_by_work_dim[work_dim], size) for work_dim, (_, size) in q_layout.items()}


def make_forward_sharding_spec(arguments: Mapping[str, Any], dims_by_name: Mapping[str, Dims]) -> ShardingSpec:
    batch_size, _, num_heads, _ = arguments["q"].shape
    num_kv_heads = arguments["k"].shape[_HEAD_DIM]

    def can_split(work_dim: int, shard_count: int) -> bool:
        if work_dim == _HEAD_DIM:  # each query head must stay on the same rank as its KV head
            return num_kv_heads in (1, num_heads) or num_kv_heads % shard_count == 0
        return work_dim == _BATCH_DIM

    def make_dropout_arguments(seed: Tensor, get_shard_range: ShardRangeGetter) -> dict[str, Any]:
        batch_offset, head_offset, q_start, kv_start = arguments["dropout_offsets"] or (0, 0, 0, 0)
        batch_offset += get_shard_range(_BATCH_DIM, batch_size)[0]
        head_offset += get_shard_range(_HEAD_DIM, num_heads)[0]
        return {"seed": seed, "dropout_offsets": [batch_offset, head_offset, q_start, kv_start]}

    layouts = {name: make_layout(arguments[name], _get_dim_by_work_dim(dims)) for name, dims in dims_by_name.items()}
    statistics_layout = _get_row_statistics_layout(layouts["q"])
    output_layouts = [layouts["q"], statistics_layout, statistics_layout]
    return ShardingSpec([arguments["q"]], can_split, layouts, output_layouts, make_dropout_arguments)


def make_backward_sharding_spec(arguments: Mapping[str, Any], dims_by_name: Mapping[str, Dims]) -> ShardingSpec:
    spec = make_forward_sharding_spec(arguments, dims_by_name)
    layouts = spec.input_layouts
    sinks_layout = _get_row_statistics_layout(layouts["q"])  # the sinks' gradient has one term for each row
    return spec._replace(output_layouts=[layouts["q"], layouts["k"], layouts["v"], sinks_layout, layouts["bias"]])


def make_packed_backward_sharding_spec(arguments: Mapping[str, Any], dims_by_name: Mapping[str, Dims]) -> ShardingSpec:
    """The packed gradient has the layout of dK, with one more dimension in front of the heads."""
    spec = make_backward_sharding_spec(arguments, dims_by_name)
    dq_layout, dk_layout, _, *other_layouts = spec.output_layouts
    packed_layout = {
        work_dim: TensorDim(dim + 1 if work_dim == _HEAD_DIM else dim, size)
        for work_dim, (dim, size) in dk_layout.items()
    }
    return spec._replace(output_layouts=[dq_layout, packed_layout, *other_layouts])
