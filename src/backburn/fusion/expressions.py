"""The expression graph of the operations that a `forward` has called but that have not run yet.

Evaluation replaces a value's expression by a `Constant`, so a pattern matches only work that is still to be done.
"""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from backburn.blocks.interface import NormParams
from backburn.fusion.tape import TracedTensor
from backburn.ops.activation.args import ActivationFunction
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES
from backburn.runtime.validation import FLOAT_DTYPES

_OPERAND_TYPES = *PLAIN_TENSOR_TYPES, TracedTensor


def is_plain_tensor(x: object) -> TypeGuard[Tensor]:
    """Return whether `x` is a dense floating-point tensor with at least one dimension, and no subclass."""
    return (
        type(x) in _OPERAND_TYPES
        and isinstance(x, Tensor)
        and x.dtype in FLOAT_DTYPES
        and x.layout is torch.strided
        and not x.is_nested
        and x.dim() > 0
    )


class Value:
    """A node of the graph."""

    __slots__ = "consumers", "device", "dtype", "expression", "shape", "skip_connection"
    __match_args__ = ("expression",)

    def __init__(
        self, expression: "Expression", shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.expression = expression
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.consumers: list[Value] = []
        # An alias of the value, from a block that has normalized it. That block adds the alias's gradient for free.
        self.skip_connection: Tensor | None = None

    def assign(self, tensor: Tensor) -> None:
        self.expression = make_constant(tensor)


class Constant(NamedTuple):
    tensor: Tensor
    version: int  # to detect an in-place write between a consumer's call and its evaluation

    @property
    def is_modified(self) -> bool:
        return _get_version(self.tensor) != self.version


def _get_version(tensor: Tensor) -> int:
    return 0 if type(tensor) is TracedTensor or tensor.is_inference() else tensor._version


def make_constant(tensor: Tensor) -> Constant:
    return Constant(tensor, _get_version(tensor))


def make_constant_value(tensor: Tensor) -> Value:
    return Value(make_constant(tensor), tensor.shape, tensor.dtype, tensor.device)


class Add(NamedTuple):
    left: Value
    right: Value


class Subtract(NamedTuple):
    left: Value
    right: Value


class Multiply(NamedTuple):
    left: Value
    right: Value


class Negate(NamedTuple):
    x: Value


class Cast(NamedTuple):
    x: Value


class Reshape(NamedTuple):
    x: Value


class Transpose(NamedTuple):
    x: Value
    dims: tuple[int, int]  # ascending


class Slice(NamedTuple):
    """A range of the last dimension."""

    x: Value
    channels: range


class Concatenate(NamedTuple):
    """Along the last dimension, or with `is_stack` along a new last dimension."""

    parts: tuple[Value, ...]
    is_stack: bool


class Activate(NamedTuple):
    x: Value
    function: ActivationFunction


class Dropout(NamedTuple):
    x: Value
    p: float
    seed: Tensor  # drawn at the call, so that every evaluation drops the same elements


class Normalize(NamedTuple):
    x: Value
    norm: NormParams


class Project(NamedTuple):
    x: Value
    layer: torch.nn.Linear  # a plain or FP8 layer with no hooks


class Rotate(NamedTuple):
    """RoPE on the first channels of a 4-D value."""

    x: Value
    cos: Value
    sin: Value
    interleaved: bool
    head_axis: int  # 1 or 2; the tokens are along the other
    has_pair_tables: bool = False  # whether a column of the tables is for a pair of channels, and not for one


type Expression = (
    Constant | Add | Subtract | Multiply | Negate | Cast | Reshape | Transpose | Slice | Concatenate
    | Activate | Dropout | Normalize | Project | Rotate
)  # fmt: skip
