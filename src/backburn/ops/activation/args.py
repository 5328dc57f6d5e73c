"""The arguments and outputs of the activation operators."""

from typing import Literal, NamedTuple

from torch import Tensor

from backburn.ops.define import InputTensor, OptionalColumnTensor, OptionalInputTensor, RowTensor
from backburn.runtime.backends import BackendName

ActivationFunction = Literal["gelu", "gelu_tanh", "silu"]
GeluApproximation = Literal["none", "tanh"]


class ActivationArgs(NamedTuple):
    x: InputTensor
    up: OptionalInputTensor
    bias: OptionalColumnTensor
    function: ActivationFunction
    is_gate_up_packed: bool  # whether the last dimension of `x` holds the gate followed by `up`
    backend: BackendName | None = None


class ActivationBackwardArgs(NamedTuple):
    dy: RowTensor
    x: InputTensor
    up: OptionalInputTensor
    bias: OptionalColumnTensor
    function: ActivationFunction
    is_gate_up_packed: bool
    backend: BackendName | None = None
    recomputes_output: bool = False


class ActivationGradients(NamedTuple):
    dx: Tensor
    d_up: Tensor | None
    d_bias: Tensor | None
    y: Tensor | None = None  # the output of the forward pass, for a caller that did not save it


def split_gate_up(x: Tensor, up: Tensor | None, is_gate_up_packed: bool) -> tuple[Tensor, Tensor | None]:
    """Return the gate and `up`. They are views of the two halves of `x` if `is_gate_up_packed`."""
    if not is_gate_up_packed:
        return x, up
    gate, up = x.tensor_split(2, -1)
    return gate, up
