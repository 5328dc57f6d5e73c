"""Match the expression graph against the patterns that have a fused operator."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from backburn.blocks.interface import NormParams
from backburn.fusion.expressions import (
    Activate,
    Add,
    Cast,
    Concatenate,
    Constant,
    Multiply,
    Negate,
    Normalize,
    Project,
    Reshape,
    Rotate,
    Slice,
    Subtract,
    Transpose,
    Value,
)
from backburn.fusion.layers import get_recipe
from backburn.fusion.norms import accepts_parameter
from backburn.fusion.tape import may_require_grad
from backburn.ops.activation.args import ActivationFunction

MAX_PROJECTION_COUNT = 3


def _iterate_orders(expression: Add | Multiply) -> Iterator[tuple[Value, Value]]:
    yield expression.left, expression.right
    yield expression.right, expression.left


def remove_upcast(value: Value) -> Value:
    match value.expression:
        case Cast(x) if torch.promote_types(x.dtype, value.dtype) == value.dtype:
            return remove_upcast(x)
    return value


def _match_quarter_turn(value: Value) -> tuple[Value, bool] | None:
    """Match `(a, b) -> (-b, a)` for each pair of channels. Return its input and whether the pairs are interleaved."""
    width = value.shape[-1]
    match value.expression:
        case Concatenate((Value(Negate(Value(Slice(x, second)))), Value(Slice(same_x, first))), False):
            interleaved, expected = False, (range(width // 2), range(width // 2, width))
        case Reshape(Value(Concatenate((Value(Negate(Value(Slice(x, second)))), Value(Slice(same_x, first))), True))):
            interleaved, expected = True, (range(0, width, 2), range(1, width, 2))
        case _:
            return None
    is_match = x is same_x and x.shape == value.shape and width % 2 == 0 and (first, second) == expected
    return (x, interleaved) if is_match else None


def _find_head_axis(x: Value, cos: Value, sin: Value) -> int | None:
    """Return the axis of `x` along which the tables are broadcast, if the kernels can take them."""
    tables = cos.expression, sin.expression
    are_constant = all(isinstance(table, Constant) and not may_require_grad(table.tensor) for table in tables)
    if not are_constant or len(x.shape) != 4 or cos.shape != sin.shape or len(cos.shape) > 4:
        return None
    batch_size, *sizes = (1,) * (4 - len(cos.shape)) + cos.shape
    _, first_size, second_size, width = x.shape
    if batch_size not in (1, x.shape[0]) or width == 0:
        return None
    return {(first_size, 1, width): 2, (1, second_size, width): 1}.get((*sizes,))  # type: ignore[arg-type]


def match_rotation(expression: Add) -> Rotate | None:
    """Match `x * cos + quarter_turn(x) * sin`."""
    for direct, crossed in _iterate_orders(expression):
        if not (isinstance(direct.expression, Multiply) and isinstance(crossed.expression, Multiply)):
            return None
        for turned, sin in _iterate_orders(crossed.expression):
            if not (quarter_turn := _match_quarter_turn(turned)):
                continue
            x, interleaved = quarter_turn
            for same_x, cos in _iterate_orders(direct.expression):
                if same_x is x and (head_axis := _find_head_axis(x, cos, sin)):
                    return Rotate(x, cos, sin, interleaved, head_axis)
    return None


def _has_factors(value: Value, first: Value, second: Value) -> bool:
    return isinstance(value.expression, Multiply) and (first, second) in _iterate_orders(value.expression)


def _match_rotated_halves(difference: Subtract, total: Add) -> Rotate | None:
    """Match `a * cos - b * sin` and `b * cos + a * sin`, where `a` and `b` are the halves of a value."""
    match difference:
        case Subtract(Value(Multiply(Value(Slice(x)) as a, cos)), Value(Multiply(b, sin))):
            is_sum = any(
                _has_factors(left, b, cos) and _has_factors(right, a, sin) for left, right in _iterate_orders(total)
            )
            if is_sum and _are_halves(a, b, x) and (head_axis := _find_head_axis(a, cos, sin)):
                return Rotate(x, cos, sin, False, head_axis, has_pair_tables=True)
    return None


def _are_halves(first: Value, second: Value, whole: Value) -> bool:
    width = first.shape[-1]
    halves = Slice(whole, range(width)), Slice(whole, range(width, 2 * width))
    return whole.shape[-1] == 2 * width and (first.expression, second.expression) == halves


def match_concatenated_rotation(expression: Concatenate) -> Rotate | None:
    """Match the two rotated halves of a value, or its rotated first channels followed by its other channels."""
    match expression:
        case Concatenate((Value(Subtract() as difference), Value(Add() as total)), False):
            return _match_rotated_halves(difference, total)
        case Concatenate((Value(Rotate(source) as rotation), Value(Slice(x, other_channels))), False):
            rotated_count = source.shape[-1]
            is_prefix = source is x or source.expression == Slice(x, range(rotated_count))
            if is_prefix and other_channels == range(rotated_count, x.shape[-1]):
                return rotation._replace(x=x)
    return None


class RotaryOperand(NamedTuple):
    result: Value
    x: Value
    is_transposed: bool  # whether `x` is `[B, heads, S, D]`
    norm: NormParams | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch size, the token count and the head dimension."""
        return self.x.shape[0], self.x.shape[2 if self.is_transposed else 1], self.x.shape[3]


def _match_rotary_operand(result: Value, rotation: Rotate) -> RotaryOperand:
    """Look through the transposes and the QK-norm in front of a rotation."""
    x = rotation.x
    is_transposed = rotation.head_axis == 1
    norm = None
    while True:
        x = remove_upcast(x)
        match x.expression:
            case Transpose(source, (1, 2)):
                is_transposed = not is_transposed
            case Normalize(source, params) if norm is None and _is_qk_norm(params, remove_upcast(source).dtype):
                norm = params
            case _:
                return RotaryOperand(result, x, is_transposed, norm)
        x = source


def _is_qk_norm(norm: NormParams, dtype: torch.dtype) -> bool:
    return not norm.is_layer_norm and norm.weight is not None and accepts_parameter(norm.weight, dtype)


def find_rotary_operands(value: Value, rotation: Rotate) -> list[RotaryOperand]:
    """Return the operand of `value` and, in call order, at most one more that the same launch can rotate."""
    operand = _match_rotary_operand(value, rotation)
    consumers = rotation.cos.consumers
    for result in consumers:
        if result is value or not isinstance(result.expression, Rotate) or result.expression[1:] != rotation[1:]:
            continue
        other = _match_rotary_operand(result, result.expression)
        norm_options = {(x.norm.eps, x.norm.zero_centered) for x in (operand, other) if x.norm is not None}
        if other.shape == operand.shape and other.x.dtype == operand.x.dtype and len(norm_options) <= 1:
            return [other, operand] if value in consumers[consumers.index(result) :] else [operand, other]
    return [operand]


def find_sibling_projections(first_values: list[Value]) -> list[Value]:
    """Return `first_values`, which project one input, and then its other projections with the same precision."""
    projection = first_values[0].expression
    assert isinstance(projection, Project)
    siblings = [
        value
        for value in projection.x.consumers
        if isinstance(value.expression, Project)
        and value not in first_values
        and get_recipe(value.expression.layer) == get_recipe(projection.layer)
    ]
    return [*first_values, *siblings][:MAX_PROJECTION_COUNT]


def match_projected_heads(operands: list[RotaryOperand]) -> list[Value] | None:
    """Return the projections of one input from which Q and K are reshaped."""
    match operands:
        case [
            RotaryOperand(x=Value(Reshape(Value(Project(x, q_layer)) as q)), is_transposed=False),
            RotaryOperand(x=Value(Reshape(Value(Project(same_x, k_layer)) as k)), is_transposed=False),
        ] if x is same_x and q is not k and get_recipe(q_layer) == get_recipe(k_layer):
            return [q, k] if x.shape[:-1] == operands[0].shape[:-1] else None
    return None


class Gating(NamedTuple):
    gate: Value
    up: Value | None  # None if `gate` holds both halves
    function: ActivationFunction


def match_gating(value: Value) -> Gating | None:
    """Match `activation(gate) * up`."""
    if not isinstance(value.expression, Multiply):
        return None
    for activated, up in _iterate_orders(value.expression):
        match activated.expression:
            case Activate(gate, function) if gate.shape == up.shape and gate.dtype == up.dtype == value.dtype:
                if isinstance(gate.expression, Slice) and _are_halves(gate, up, gate.expression.x):
                    return Gating(gate.expression.x, None, function)
                return Gating(gate, up, function)
    return None


class Mlp(NamedTuple):
    x: Value
    projections: list[Value]  # of `x`
    gate: torch.nn.Linear
    up: torch.nn.Linear | None
    down: torch.nn.Linear
    function: ActivationFunction
    is_gated: bool

    @property
    def layers(self) -> list[torch.nn.Linear]:
        return [self.gate, self.down] if self.up is None else [self.gate, self.up, self.down]


def match_mlp(value: Value) -> Mlp | None:
    """Match a gated MLP, or in FP8 also an ungated one, whose layers have one precision."""
    if not isinstance(value.expression, Project):
        return None
    hidden, down = value.expression
    match match_gating(hidden) or hidden.expression:
        case Gating(Value(Project(x, gate)) as first, Value(Project(same_x, up)) as second, function) if x is same_x:
            mlp = Mlp(x, [first, second], gate, up, down, function, is_gated=True)
        case Gating(Value(Project(x, gate)) as first, None, function):
            mlp = Mlp(x, [first], gate, None, down, function, is_gated=True)
        case Activate(Value(Project(x, gate)) as first, function):
            mlp = Mlp(x, [first], gate, None, down, function, is_gated=False)
        case _:
            return None
    layers = mlp.layers
    recipe = get_recipe(down)
    if any(get_recipe(layer) != recipe for layer in layers):
        return None
    return mlp if recipe is not None or (mlp.is_gated and all(layer.bias is None for layer in layers)) else None


def match_residual_add(value: Value) -> tuple[Value, Value] | None:
    """Match a sum that a norm kernel can compute. Return its branch and its residual, which may be float32."""
    if not isinstance(value.expression, Add):
        return None
    # The branch is usually the operand that has not run, and only the branch can have fused dropout.
    orders = sorted(_iterate_orders(value.expression), key=lambda order: isinstance(order[0].expression, Constant))
    for branch, residual in orders:
        is_supported = branch.dtype == residual.dtype or (branch.dtype.itemsize, residual.dtype) == (2, torch.float32)
        if branch.shape == residual.shape and is_supported:
            return branch, residual
    return None


def match_input_norm(x: Value, projections: list[Value]) -> Normalize | None:
    """Match a norm that a block can absorb, because nothing but its `projections` reads the norm's output."""
    if not isinstance(x.expression, Normalize) or len(x.consumers) > len(projections):
        return None
    source, norm = x.expression
    has_supported_dtypes = accepts_parameter(norm.weight, source.dtype) and accepts_parameter(norm.bias, source.dtype)
    return x.expression if has_supported_dtypes and source.dtype in (x.dtype, projections[0].dtype) else None
