"""Record a call to a linear layer, a norm, an activation or a dropout layer in the expression graph."""

import torch
from torch import Tensor
from torch.nn import Module

from backburn import nn
from backburn.fusion.deferred import DeferredTensor, get_operand, record_dropout
from backburn.fusion.expressions import Activate, Normalize, Project, Value, is_plain_tensor
from backburn.fusion.graph import Graph
from backburn.fusion.norms import forward_norm
from backburn.fusion.proofs import ProvenActivation, ProvenNorm, find_guarded_proof, prove_module
from backburn.fusion.subclass import get_forward_wrapper

LINEAR_TYPES = torch.nn.Linear, nn.Linear
_DROPOUT_TYPES = torch.nn.Dropout, nn.Dropout


def record_leaf(graph: Graph, module: Module, x: DeferredTensor | Tensor) -> Value | None:
    """Return the value of `module(x)`, or None if that call cannot be deferred."""
    if (value := get_operand(graph, x)) is None:
        return None
    if type(module) in LINEAR_TYPES:
        return _record_linear(graph, module, value)  # type: ignore[arg-type]
    if type(module) in _DROPOUT_TYPES:
        return record_dropout(graph, x, module.p, module.training, module.inplace)  # type: ignore[arg-type]
    if type(module) is torch.nn.Identity:
        return value
    is_stateless = not (module._parameters or module._buffers or module._modules)
    if type(module).__call__ is not Module.__call__ or not (
        is_stateless or get_forward_wrapper(module) is forward_norm
    ):
        return None
    match prove_module(module, value.shape[-1], value.dtype, graph.device):
        case ProvenNorm() as proof if norm := proof.get_params(module):
            graph.watch_parameters(norm.weight, norm.bias)
            return graph.add_value(Normalize(value, norm), value.shape, proof.out_dtype, value)
        case ProvenActivation(function, out_dtype):
            return graph.add_value(Activate(value, function), value.shape, out_dtype, value)
    return None


def list_leaf_attributes(graph: Graph, module: Module, x: DeferredTensor | Tensor) -> list[str]:
    """Return the attributes of `module` that a successful `record_leaf`, and the evaluation of its value, depend on."""
    if type(module) in LINEAR_TYPES:
        return ["weight", "bias", "recipe"] if type(module) is nn.Linear else ["weight", "bias"]
    if type(module) in _DROPOUT_TYPES:
        return ["p", "training", "inplace"]
    guards, _ = find_guarded_proof(module, x.shape[-1], x.dtype, graph.device)
    return [*guards]


def _record_linear(graph: Graph, layer: torch.nn.Linear, x: Value) -> Value | None:
    """Defer only a call that PyTorch would accept, so that a wrong one raises PyTorch's error at the same line."""
    dtype = graph.get_matmul_dtype(x.dtype)
    weight, bias = layer.weight, layer.bias
    for parameter in (weight,) if bias is None else (weight, bias):
        is_usable = is_plain_tensor(parameter) and parameter.device == graph.device
        if not is_usable or graph.get_matmul_dtype(parameter.dtype) != dtype:
            return None
    if weight.shape[1:] != x.shape[-1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    graph.watch_parameters(weight, bias)
    return graph.add_value(Project(x, layer), (*x.shape[:-1], weight.shape[0]), dtype, x)
