"""Evaluate the expression graph, with a fused operator wherever a pattern matches."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.blocks.interface import NormParams, RotaryParams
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
    Normalize,
    Project,
    Reshape,
    Rotate,
    Slice,
    Subtract,
    Transpose,
    Value,
    make_constant_value,
)
from backburn.fusion.layers import BlockInput, run_mlp, run_projections
from backburn.fusion.norms import Residual, run_norm
from backburn.fusion.tape import call_operator
from backburn.ops.activation.interface import gelu, run_gated_activation
from backburn.ops.dropout.interface import dropout
from backburn.ops.rotary.interface import apply_channel_rotary

type Pattern = Literal["residual add", "input norm", "projections", "QK-norm", "RoPE", "MLP", "activation", "dropout"]


class DeferralError(RuntimeError):
    """A `forward` did something that deferred evaluation cannot reproduce."""

    def __init__(self, action: str) -> None:
        super().__init__(f"a converted module {action}; exclude that module with `skip` in bb.optimize_model")
        self.action = action


class Evaluator:
    """`patterns` collects the patterns that have matched, and `layer_groups` the linear layers that ran together."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.patterns: set[Pattern] = set()
        self.layer_groups: list[list[torch.nn.Linear]] = []

    def evaluate(self, value: Value) -> Tensor:
        while not isinstance(expression := value.expression, Constant):
            self._run_expression(value)
        if expression.is_modified:
            raise DeferralError("writes in place to the input of an operation that is deferred")
        return expression.tensor

    def evaluate_operand(self, value: Value, dtype: torch.dtype) -> Tensor:
        """Return `value` in `dtype`, without the transposes and upcasts that cancel. It may alias an earlier value."""
        value = self._lower_rotation(patterns.remove_upcast(value))
        match value.expression:
            case Cast():
                if (source := patterns.remove_upcast(value)) is not value:
                    return self.evaluate_operand(source, dtype)
            case Transpose(x, dims):
                inner = self._lower_rotation(x).expression
                if isinstance(inner, Transpose) and inner.dims == dims:
                    return self.evaluate_operand(inner.x, dtype)
                if dtype != value.dtype:
                    return self.evaluate_operand(x, dtype).transpose(*dims)
        tensor = self.evaluate(value)
        return tensor if tensor.dtype == dtype else tensor.to(dtype)

    def _call(self, like: Any, function: Callable[..., Any], *args: Any) -> Any:
        return call_operator(like, self.device, function, *args)

    def _lower_rotation(self, value: Value) -> Value:
        if isinstance(value.expression, Rotate):
            self._run_rotation(value, value.expression)
        return value

    def _run_expression(self, value: Value) -> None:
        """Replace the expression of `value` by a constant, or by a view or cast of one."""
        match value.expression:
            case Reshape(x):
                value.assign(self.evaluate(x).reshape(value.shape))
            case Transpose(x, dims):
                value.assign(self.evaluate(x).transpose(*dims))
            case Project():
                if mlp := patterns.match_mlp(value):
                    self._run_mlp(value, mlp, adds_skip=False)
                else:
                    self._run_projections([value])
            case Add(left, right):
                self._run_add(value, left, right)
            case Normalize(x, norm):
                self._run_norm(value, x, norm)
            case Rotate() as rotation:
                self._run_rotation(value, rotation)
            case Multiply(left, right):
                gating = patterns.match_gating(value)
                value.assign(self._run_gating(value, gating) if gating else self.evaluate(left) * self.evaluate(right))
            case Activate(x, "silu"):
                value.assign(F.silu(self.evaluate(x)).to(value.dtype))
            case Activate(x, function):
                self.patterns.add("activation")
                approximate = "none" if function == "gelu" else "tanh"
                value.assign(self._call(x, gelu, self.evaluate(x), None, approximate).to(value.dtype))
            case Dropout(x, p, seed):
                self.patterns.add("dropout")
                value.assign(call_operator(value, self.device, dropout, self.evaluate(x), p, seed=seed))
            case Slice(x, channels):
                self._run_slice(value, x, channels)
            case Cast(Value(Rotate()) as x):  # a model that rotates in float32 casts back to the kernel's dtype
                value.assign(self.evaluate_operand(x, value.dtype))
            case Cast(x):
                value.assign(self.evaluate(x).to(value.dtype))
            case Subtract(left, right):
                value.assign(self.evaluate(left) - self.evaluate(right))
            case Negate(x):
                value.assign(-self.evaluate(x))
            case Concatenate(parts, is_stack):
                value.assign((torch.stack if is_stack else torch.cat)([*map(self.evaluate, parts)], -1))

    def _run_slice(self, value: Value, x: Value, channels: range) -> None:
        """Slices that partition `x` become one `split`, whose backward pass concatenates instead of adding."""
        slices = {part.expression.channels: part for part in x.consumers if isinstance(part.expression, Slice)}
        ranges = sorted(slices, key=lambda part: part.start)
        bounds = [0, *itertools.accumulate(map(len, ranges))]
        is_partition = bounds[-1] == x.shape[-1] and ranges == [*itertools.starmap(range, itertools.pairwise(bounds))]
        if is_partition and slices[channels] is value:
            for part, tensor in zip(ranges, self.evaluate(x).split([*map(len, ranges)], -1), strict=True):
                slices[part].assign(tensor)
        else:
            value.assign(self.evaluate(x)[..., channels.start : channels.stop : channels.step])

    def _run_add(self, value: Value, left: Value, right: Value) -> None:
        for branch, residual in (right, left), (left, right):
            mlp = patterns.match_mlp(branch)
            input_norm = mlp and patterns.match_input_norm(mlp.x, mlp.projections)
            is_skip_connection = input_norm and input_norm.x is residual and branch.shape == residual.shape
            if mlp and is_skip_connection and residual.dtype == value.dtype:
                self._run_mlp(value, mlp, adds_skip=True)
                return
        # The branch runs first, since it may provide the skip connection.
        self.evaluate(right)
        self.evaluate(left)
        value.assign(self._evaluate_residual(left) + self._evaluate_residual(right))

    def _evaluate_residual(self, value: Value) -> Tensor:
        tensor = self.evaluate(value)
        return tensor if value.skip_connection is None else value.skip_connection

    def _run_norm(self, value: Value, x: Value, norm: NormParams) -> None:
        if x.dtype != value.dtype or not (operands := patterns.match_residual_add(x)):
            value.assign(self._call((value, None), run_norm, self.evaluate(x), norm, value.dtype)[0])
            return
        branch, residual = operands
        dropout_options: tuple = ()
        if isinstance(branch.expression, Dropout):
            self.patterns.add("dropout")
            branch, *dropout_options = branch.expression  # type: ignore[assignment]
        self.patterns.add("residual add")
        branch_tensor = self.evaluate(branch)
        residual_term = Residual(self._evaluate_residual(residual), *dropout_options)
        y, h = self._call((value, x), run_norm, branch_tensor, norm, value.dtype, residual_term)
        x.assign(h)
        value.assign(y)

    def _run_gating(self, value: Value, gating: patterns.Gating) -> Tensor:
        self.patterns.add("activation")
        gate = self.evaluate(gating.gate)
        up = None if gating.up is None else self.evaluate(gating.up)
        return self._call(value, run_gated_activation, gate, up, gating.function)

    def _evaluate_block_input(self, x: Value, projections: list[Value]) -> tuple[BlockInput, Value | None]:
        """Return the input of a block, and the value that its norm reads."""
        if not (input_norm := patterns.match_input_norm(x, projections)):
            return BlockInput(self.evaluate(x)), None
        self.patterns.add("input norm")
        source, norm = input_norm
        operands = patterns.match_residual_add(source)
        # The norm's output has the dtype of the branch, which is then that of the GEMMs.
        if operands and operands[0].dtype in (source.dtype, projections[0].dtype):
            self.patterns.add("residual add")
            return BlockInput(self.evaluate(operands[0]), self._evaluate_residual(operands[1]), norm), source
        return BlockInput(self.evaluate(source), None, norm), source

    def _run_projections(
        self, first_values: list[Value], rotary: RotaryParams | None = None, heads: Sequence[Value] = ()
    ) -> Sequence[Tensor]:
        """Run `first_values` with their siblings. Return the rotated outputs, like `heads`, and assign the others."""
        values = patterns.find_sibling_projections(first_values)
        projections = [value.expression for value in values if isinstance(value.expression, Project)]
        layers = [projection.layer for projection in projections]
        block_input, norm_input = self._evaluate_block_input(projections[0].x, values)
        unrotated_values = values[len(heads) :]
        like = *heads, *unrotated_values, norm_input
        *outputs, h = self._call(like, run_projections, block_input, layers, rotary)
        _assign_norm_input(norm_input, block_input, h)
        if len(values) > 1:
            self.patterns.add("projections")
            self.layer_groups.append(layers)
        for value, output in zip(unrotated_values, outputs[len(heads) :], strict=True):
            value.assign(output)
        return outputs[: len(heads)]

    def _run_mlp(self, value: Value, mlp: patterns.Mlp, adds_skip: bool) -> None:
        self.patterns.add("MLP")
        self.layer_groups.append(mlp.layers)
        block_input, norm_input = self._evaluate_block_input(mlp.x, mlp.projections)
        options = mlp.function, mlp.is_gated, adds_skip
        y, h = self._call((value, norm_input), run_mlp, block_input, mlp.gate, mlp.up, mlp.down, *options)
        _assign_norm_input(norm_input, block_input, h)
        value.assign(y)

    def _run_rotation(self, value: Value, rotation: Rotate) -> None:
        operands = patterns.find_rotary_operands(value, rotation)
        _, token_count, head_dim = operands[0].shape
        cos, sin = (self.evaluate(t).view(-1, token_count, t.shape[-1]) for t in (rotation.cos, rotation.sin))
        if rotation.has_pair_tables:
            cos, sin = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
        q_norm, k_norm, *_ = *(operand.norm for operand in operands), None
        norm = q_norm or k_norm
        self.patterns.update(("RoPE", "QK-norm") if norm else ("RoPE",))
        weights = q_norm and q_norm.weight, k_norm and k_norm.weight
        norm_options = (norm.eps, norm.zero_centered) if norm else (0.0, False)
        outputs: Sequence[Any]
        if projections := patterns.match_projected_heads(operands):
            rotary = RotaryParams(cos, sin, head_dim, rotation.interleaved, *weights, *norm_options)
            outputs = self._run_projections(projections, rotary, [operand.x for operand in operands])
        else:
            q, k, *_ = *map(self._evaluate_heads, operands), None
            options = rotation.interleaved, *weights, *norm_options
            outputs = self._call((q, k), apply_channel_rotary, q, k, cos, sin, *options)
        for operand, output in zip(operands, outputs, strict=False):
            assert output is not None
            _assign_heads(operand.result, output, is_transposed=rotation.head_axis == 1)

    def _evaluate_heads(self, operand: patterns.RotaryOperand) -> Tensor:
        x = self.evaluate(operand.x)
        return x.transpose(1, 2) if operand.is_transposed else x


def _assign_heads(result: Value, heads: Tensor, is_transposed: bool) -> None:
    """The transpose and the upcast to the stock dtype stay deferred, since attention needs neither."""
    value = make_constant_value(heads)
    if heads.dtype != result.dtype:
        value = Value(Cast(value), value.shape, result.dtype, value.device)
    result.expression = Transpose(value, (1, 2)) if is_transposed else value.expression


def _assign_norm_input(norm_input: Value | None, block_input: BlockInput, h: Tensor) -> None:
    if norm_input is not None and block_input.residual is None:
        norm_input.skip_connection = h
    elif norm_input is not None:
        norm_input.assign(h)
