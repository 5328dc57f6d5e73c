"""The operands of the MLP's steps. The *hidden* is the activation's output, which the down projection reads."""

from typing import NamedTuple

from torch import Tensor

from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import Quantized
from backburn.runtime.backends import BackendName

BACKWARD_WORKSPACE_SIZE = 6  # an amax and a row count for each of the three launches of `mlp.fp8_backward`


class MlpParams(NamedTuple):
    gate_weight: Tensor  # [intermediate size, input features]
    up_weight: Tensor | None  # None if the activation is not gated
    down_weight: Tensor  # [output features, intermediate size]
    activation: ActivationFunction
    backend: BackendName | None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None


class Preactivation(NamedTuple):
    """The inputs of the activation, or their gradients. Each is [tokens, intermediate size]."""

    gate: Tensor
    up: Tensor | None


class HiddenAmaxes(NamedTuple):
    """The amaxes of the hidden that the FP8 forward pass records, each as one float32."""

    exact: Tensor
    sampled: Tensor  # over a sample of the tokens, on the fused path only


class BackwardCasts(NamedTuple):
    """The operands that the fused FP8 backward pass casts. Each is None if no GEMM needs it."""

    gradient: Quantized | None  # of the packed pre-activation
    gradient_t: Quantized | None
    hidden_t: Quantized | None
