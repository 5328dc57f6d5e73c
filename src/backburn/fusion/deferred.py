"""The tensor that a converted module's `forward` sees in place of a result that has not been computed yet.

It records the few operations that continue a pattern. Any other operation evaluates it and runs as usual.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.fusion import patterns
from backburn.fusion.expressions import (
    Activate,
    Add,
    Cast,
    Concatenate,
    Constant,
    Dropout,
    Multiply,
    Negate,
    Reshape,
    Slice,
    Subtract,
    Transpose,
    Value,
    make_constant_value,
)
from backburn.fusion.graph import Graph
from backburn.fusion.tape import call_operator
from backburn.ops.activation.interface import normalize_gelu_approximation
from backburn.random.seeds import make_seed_tensor
from backburn.runtime.validation import FLOAT_DTYPES

# Code that bypasses `__torch_function__` sees this, and so fails instead of reading wrong data.
_PLACEHOLDER = torch.empty(0, device="meta")
_SEED = torch.empty((), dtype=torch.int64, device="meta")

# A recorder takes the graph and the arguments of a PyTorch function. It returns None if it cannot defer that call.
type Recorder = Callable[..., Value | tuple[Value, ...] | None]


class DeferredTensor(Tensor):
    graph: Graph
    _value: Value

    def get_value(self) -> Value:
        value = self._value
        if isinstance(value.expression, Constant) and value.expression.is_modified:
            # Earlier consumers keep the old value, and fail if they have not run.
            value = self._value = make_constant_value(value.expression.tensor)
        return value

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.get_value().shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._value.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._value.device

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.get_value().shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if (recorder := _RECORDERS.get(function)) and (graph := _find_graph(args)) and graph.can_defer():
            try:
                result = recorder(graph, *args, **kwargs)
            except TypeError:  # an overload or an option that the recorder does not know
                result = None
            if isinstance(result, Value):
                return defer(graph, result)
            if result is not None:
                return tuple(defer(graph, value) for value in result)
            return call_opaque(graph, function, *args, **kwargs)
        return function(*materialize(args), **materialize(kwargs))


def call_opaque(graph: Graph, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with real tensors. Its outputs are deferred again, so that a pattern can start at them."""

    def defer_output(x: Any) -> Any:
        value = graph.get_constant(x) if graph.can_defer() else None
        return x if value is None else defer(graph, value)

    outputs = function(*materialize(args), **materialize(kwargs))
    return tuple(map(defer_output, outputs)) if type(outputs) is tuple else defer_output(outputs)


def defer(graph: Graph, value: Value) -> DeferredTensor:
    tensor = Tensor._make_subclass(DeferredTensor, _PLACEHOLDER, True)
    tensor.graph = graph
    tensor._value = value
    graph.handles.append(weakref.ref(tensor))
    return tensor


def materialize(values: Any) -> Any:
    """Return `values` with each deferred tensor in it evaluated. A container without one keeps its identity."""
    if type(values) is DeferredTensor:
        return values.graph.evaluate(values.get_value())
    if isinstance(values, (tuple, list)):
        elements = [materialize(x) if isinstance(x, _TRAVERSED_TYPES) else x for x in values]
        if any(new is not old for new, old in zip(elements, values, strict=True)):
            return values._make(elements) if hasattr(values, "_make") else type(values)(elements)
    elif isinstance(values, dict):
        for key, old in [*values.items()]:
            if isinstance(old, _TRAVERSED_TYPES) and (new := materialize(old)) is not old:
                values[key] = new
    return values


_TRAVERSED_TYPES = DeferredTensor, tuple, list, dict


def materialize_survivors(graph: Graph) -> None:
    """Turn each deferred tensor that the `forward` has stored or returned in an object into a plain tensor."""
    survivors = [tensor for handle in graph.handles if (tensor := handle()) is not None]
    graph.handles.clear()  # `swap_tensors` rejects a tensor that has a weak reference
    for tensor in survivors:
        alias = materialize(tensor)[...]
        with torch._C.DisableTorchFunctionSubclass():
            torch.utils.swap_tensors(tensor, alias)


def materialize_matmul_operand(x: Tensor) -> Tensor:
    """Evaluate `x` for a consumer that only reads it, and that applies autocast as a matmul does."""
    if torch.compiler.is_compiling() or type(x) is not DeferredTensor:
        return x
    graph = x.graph
    return graph.evaluate(x.get_value(), graph.get_matmul_dtype(x.dtype)) if graph.can_defer() else materialize(x)


def get_operand(graph: Graph, x: object) -> Value | None:
    if type(x) is DeferredTensor:
        return x.get_value() if x.graph is graph else graph.get_constant(materialize(x))
    return graph.get_constant(x)


def _require_operand(graph: Graph, x: object) -> Value:
    if type(x) is DeferredTensor and x.graph is graph:
        return x.get_value()
    if (value := get_operand(graph, x)) is None:
        raise TypeError
    return value


def _find_graph(args: Sequence) -> Graph | None:
    operands = args[0] if args and isinstance(args[0], (tuple, list)) else args
    for x in operands:
        if type(x) is DeferredTensor:
            return x.graph
    return None


def _record_elementwise(
    expression_type: type[Add | Subtract | Multiply], graph: Graph, x: Tensor, other: object
) -> Value | None:
    left, right = _require_operand(graph, x), _require_operand(graph, other)
    shape = left.shape
    if right.shape != shape:
        size_pairs = [*itertools.zip_longest(reversed(shape), reversed(right.shape), fillvalue=1)]
        if any(a != b and a != 1 and b != 1 for a, b in size_pairs):
            return None
        shape = tuple([b if a == 1 else a for a, b in reversed(size_pairs)])
    dtype = torch.promote_types(left.dtype, right.dtype)
    expression = expression_type(left, right)
    if isinstance(expression, Add) and (rotation := patterns.match_rotation(expression)):
        return graph.add_value(rotation, shape, dtype, rotation.x, rotation.cos)
    return graph.add_value(expression, shape, dtype, left, right)


def _record_negate(graph: Graph, x: Tensor) -> Value:
    value = _require_operand(graph, x)
    return graph.add_value(Negate(value), value.shape, value.dtype, value)


def _record_cast(graph: Graph, x: Tensor, dtype: object) -> Value | None:
    value = _require_operand(graph, x)
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_DTYPES:
        return None
    return value if dtype == value.dtype else graph.add_value(Cast(value), value.shape, dtype, value)


def _record_reshape(graph: Graph, x: Tensor, *sizes: Any) -> Value | None:
    value = _require_operand(graph, x)
    shape = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
    if not shape or not all(type(size) is int and (size > 0 or size == -1) for size in shape):
        return None
    element_count = math.prod(value.shape)
    if shape.count(-1) == 1:
        shape = tuple([element_count // -math.prod(shape) if size == -1 else size for size in shape])
    if -1 in shape or math.prod(shape) != element_count:
        return None
    return graph.add_value(Reshape(value), shape, value.dtype, value)


def _record_flatten(graph: Graph, x: Tensor, start_dim: int) -> Value | None:
    return _record_reshape(graph, x, *x.shape[:start_dim], -1) if -x.ndim <= start_dim < x.ndim else None


def _record_transpose(graph: Graph, x: Tensor, dim0: int, dim1: int) -> Value | None:
    value = _require_operand(graph, x)
    shape = list(value.shape)
    if not all(-len(shape) <= dim < len(shape) for dim in (dim0, dim1)):
        return None
    first, second = sorted((dim0 % len(shape), dim1 % len(shape)))
    shape[first], shape[second] = shape[second], shape[first]
    return graph.add_value(Transpose(value, (first, second)), tuple(shape), value.dtype, value)


def _add_slice(graph: Graph, value: Value, channels: range) -> Value:
    if len(channels) == value.shape[-1]:
        return value
    return graph.add_value(Slice(value, channels), (*value.shape[:-1], len(channels)), value.dtype, value)


def _record_index(graph: Graph, x: Tensor, index: object) -> Value | None:
    match index:
        case tuple([first, slice(start=int() | None, stop=int() | None, step=None | 1 | 2) as last]) if first is ...:
            value = _require_operand(graph, x)
            return _add_slice(graph, value, range(value.shape[-1])[last])
    return None


def _record_chunk(graph: Graph, x: Tensor, chunks: int, dim: int = 0) -> tuple[Value, ...] | None:
    value = _require_operand(graph, x)
    width = value.shape[-1]
    if dim not in (-1, len(value.shape) - 1) or not 0 < chunks <= width or width % chunks:
        return None
    size = width // chunks
    return tuple(_add_slice(graph, value, range(start, start + size)) for start in range(0, width, size))


def _record_concatenate(is_stack: bool, graph: Graph, tensors: Sequence[Tensor], dim: int = 0) -> Value | None:
    if dim != -1 or len(tensors) != 2:
        return None
    first, second = parts = tuple(_require_operand(graph, x) for x in tensors)
    if first.shape[:-1] != second.shape[:-1] or (is_stack and first.shape != second.shape):
        return None
    shape = (*first.shape, 2) if is_stack else (*first.shape[:-1], first.shape[-1] + second.shape[-1])
    dtype = torch.promote_types(first.dtype, second.dtype)
    expression = Concatenate(parts, is_stack)
    if rotation := patterns.match_concatenated_rotation(expression):
        if first in rotation.cos.consumers:
            rotation.cos.consumers.remove(first)  # so that it is not rotated beside its replacement
        return graph.add_value(rotation, shape, dtype, rotation.x, rotation.cos)
    return graph.add_value(expression, shape, dtype, first, second)


def _record_silu(graph: Graph, x: Tensor, inplace: bool = False) -> Value | None:
    value = _require_operand(graph, x)
    return None if inplace else graph.add_value(Activate(value, "silu"), value.shape, value.dtype, value)


def _record_gelu(graph: Graph, x: Tensor, approximate: str = "none") -> Value:
    value = _require_operand(graph, x)
    return graph.add_value(Activate(value, normalize_gelu_approximation(approximate)), value.shape, value.dtype, value)


def record_dropout(graph: Graph, x: Tensor, p: float, training: bool, inplace: bool) -> Value | None:
    value = get_operand(graph, x)
    if value is None or p == 0 or not training:
        return value
    if inplace or not 0 < p < 1:
        return None
    seed = call_operator(_SEED, graph.device, make_seed_tensor, None, graph.device)
    return graph.add_value(Dropout(value, p, seed), value.shape, value.dtype, value)


_record_add = functools.partial(_record_elementwise, Add)
_record_multiply = functools.partial(_record_elementwise, Multiply)
_RECORDERS: dict[Callable, Recorder] = {
    **dict.fromkeys((Tensor.add, Tensor.__add__, torch.add), _record_add),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, torch.mul), _record_multiply),
    **dict.fromkeys((Tensor.sub, Tensor.__sub__), functools.partial(_record_elementwise, Subtract)),
    **dict.fromkeys((Tensor.neg, Tensor.__neg__), _record_negate),
    **dict.fromkeys((Tensor.view, Tensor.reshape), _record_reshape),
    **dict.fromkeys((Tensor.chunk, torch.chunk), _record_chunk),
    # These always run at once, but a pattern often continues after them.
    **dict.fromkeys((Tensor.unbind, Tensor.split, torch.split, Tensor.permute), lambda *_, **__: None),
    Tensor.to: _record_cast,
    Tensor.float: lambda graph, x: _record_cast(graph, x, torch.float32),
    Tensor.type_as: lambda graph, x, other: _record_cast(graph, x, _require_operand(graph, other).dtype),
    Tensor.flatten: _record_flatten,
    Tensor.transpose: _record_transpose,
    Tensor.__getitem__: _record_index,
    torch.cat: functools.partial(_record_concatenate, False),
    torch.stack: functools.partial(_record_concatenate, True),
    F.silu: _record_silu,
    F.gelu: _record_gelu,
    F.dropout: record_dropout,
}
