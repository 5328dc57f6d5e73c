"""Keep the linear layers that tensor parallelism has sharded in their fused patterns, by reproducing their hooks.

The patterns then match on this rank's shards. Column-wise layers that read one input also share the all-reduce of its
gradient, so a decoder layer takes four all-reduces instead of seven.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from backburn import nn
from backburn.fusion.deferred import defer, get_operand
from backburn.fusion.expressions import Value
from backburn.fusion.graph import Graph
from backburn.fusion.leaves import LINEAR_TYPES, record_leaf
from backburn.fusion.subclass import has_global_hooks
from backburn.nn.tensor_parallel import get_call_hooks, get_parallel_style

# For each graph, maps an input and a mesh to the alias whose gradient is reduced over that mesh.
_reduced_inputs: weakref.WeakKeyDictionary[Graph, dict[tuple, Tensor]] = weakref.WeakKeyDictionary()


def get_sharded_dim(layer: Any) -> int | None:
    """Return the sharded dimension of a linear layer's weight, if the layer has only the hooks of Megatron's scheme."""
    if type(layer) not in LINEAR_TYPES or (style := get_parallel_style(layer)) is None:
        return None
    if has_global_hooks() or any(hook not in style.hooks for hook in get_call_hooks(layer)):
        return None
    from torch.distributed.tensor import Replicate, Shard  # deferred, since DTensor is slow to import

    conversions = style.name, style.input_placement, style.output_placement
    weight_placements = getattr(layer.weight, "placements", None)
    if conversions == ("ColwiseParallel", Replicate(), Shard(-1)) and weight_placements == (Shard(0),):
        return 0
    is_rowwise = conversions == ("RowwiseParallel", Shard(-1), Replicate())
    return 1 if is_rowwise and weight_placements in ((Shard(1),), (Shard(-1),)) else None


def call_sharded_layer(graph: Graph, layer: Any, args: tuple) -> Tensor | None:
    """Return `layer(*args)` as a deferred tensor, or None if the layer must be called as usual."""
    if len(args) != 1 or not graph.can_defer() or (sharded_dim := get_sharded_dim(layer)) is None:
        return None
    if (operand := get_operand(graph, args[0])) is None:
        return None
    from torch.distributed.tensor import DTensor, Partial

    mesh = layer.weight.device_mesh
    if sharded_dim == 0:
        output = record_leaf(graph, _make_local_layer(layer, layer.bias), _reduce_gradient(graph, operand, mesh))
        return None if output is None else defer(graph, output)
    if (output := record_leaf(graph, _make_local_layer(layer, bias=None), args[0])) is None:
        return None
    y = DTensor.from_local(graph.evaluate(output), mesh, [Partial()]).full_tensor()
    if layer.bias is not None:
        y = y + layer.bias.to_local().to(y.dtype)
    constant = graph.get_constant(y)
    return y if constant is None else defer(graph, constant)


def _reduce_gradient(graph: Graph, x: Value, mesh: Any) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    aliases = _reduced_inputs.setdefault(graph, {})
    if (x, mesh) not in aliases:
        replicated = DTensor.from_local(graph.evaluate(x), mesh, [Replicate()])
        aliases[x, mesh] = replicated.to_local(grad_placements=[Partial()])
    return aliases[x, mesh]


def _make_local_layer(layer: Any, bias: Any) -> torch.nn.Linear:
    """Return a view of `layer` whose parameters are this rank's shards. Its FP8 state remains that of `layer`."""
    local_layer = object.__new__(type(layer))
    parameters = {"weight": layer.weight.to_local(), "bias": None if bias is None else bias.to_local()}
    vars(local_layer).update(vars(layer), _parameters=parameters)
    if isinstance(layer, nn.Linear):
        vars(local_layer)["_get_fp8_state"] = layer._get_fp8_state
    return local_layer
