"""The arguments and outputs of the block operators.

A block is an optional residual add and norm, whose input is `h`, and one to three *projections* of their result. Then
follows nothing, a rotary embedding of the first two, or an activation and a down projection.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.fp8.linear import Fp8LinearState
from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import Granularity
from backburn.runtime.backends import BackendName


def pad_projections(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return one element for each of three projections, with None for those that the block lacks."""
    return [*tensors, *[None] * (3 - len(tensors))]


class BlockParameters(NamedTuple):
    """The arguments that both passes read."""

    weight0: Tensor
    weight1: Tensor | None
    weight2: Tensor | None
    down_weight: Tensor | None
    norm_weight: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None

    @property
    def weights(self) -> list[Tensor]:
        """The weights of the projections."""
        return [weight for weight in self[:3] if weight is not None]

    @property
    def widths(self) -> list[int]:
        return [weight.shape[0] for weight in self.weights]


class BlockInputs(NamedTuple):
    """The arguments that only the forward pass reads."""

    x: Tensor
    residual: Tensor | None
    bias0: Tensor | None
    bias1: Tensor | None
    bias2: Tensor | None
    down_bias: Tensor | None
    norm_bias: Tensor | None

    @property
    def biases(self) -> tuple[Tensor | None, ...]:
        return self.bias0, self.bias1, self.bias2


class DownState(NamedTuple):
    """The down projection's `Fp8LinearState`. The names in a schema must be unique."""

    down_scale: Tensor | None = None
    down_running_amax: Tensor | None = None
    down_weight_data: Tensor | None = None
    down_weight_scale_inv: Tensor | None = None
    down_weight_data_t: Tensor | None = None
    down_weight_scale_inv_t: Tensor | None = None


class BlockConfig(NamedTuple):
    dtype: torch.dtype  # of the GEMMs' results
    granularity: Granularity | None  # of the FP8 recipe
    backend: BackendName | None
    has_projection_bias: bool
    has_norm: bool
    norm_eps: float
    is_layer_norm: bool
    is_norm_zero_centered: bool
    head_dim: int
    is_interleaved: bool
    qk_norm_eps: float
    is_qk_norm_zero_centered: bool
    activation: ActivationFunction | None
    is_gated: bool
    adds_skip: bool


class GradientPlan(NamedTuple):
    """The dtype of each gradient, or None if it is not required."""

    dx_dtype: torch.dtype | None
    d_residual_dtype: torch.dtype | None
    d_weight_dtype: torch.dtype | None  # of all projections
    d_bias_dtype: torch.dtype | None
    d_down_weight_dtype: torch.dtype | None
    d_down_bias_dtype: torch.dtype | None
    d_norm_weight_dtype: torch.dtype | None
    d_norm_bias_dtype: torch.dtype | None
    d_q_weight_dtype: torch.dtype | None
    d_k_weight_dtype: torch.dtype | None
    is_trainable: Sequence[bool]  # for the weight of each projection

    @property
    def needs_input_gradient(self) -> bool:
        """Whether the backward pass needs the gradient of the projections' input."""
        return any((self.dx_dtype, self.d_residual_dtype, self.d_norm_weight_dtype, self.d_norm_bias_dtype))

    @property
    def needs_projection_gradients(self) -> bool:
        """Whether the backward pass needs the gradients of the projections' outputs."""
        return self.needs_input_gradient or any((self.d_weight_dtype, self.d_bias_dtype))

    @property
    def needs_backward(self) -> bool:
        return any(self[:-1])


class BlockSpec(NamedTuple):
    """Everything that the two passes share."""

    parameters: BlockParameters
    state: Fp8LinearState
    down_state: DownState
    config: BlockConfig
    plan: GradientPlan


class BlockArgs(NamedTuple):
    inputs: BlockInputs
    spec: BlockSpec


class BlockOutputs(NamedTuple):
    # In FP8, `y0` holds all projections side by side. Q and K are rotated in place, unless their norm saves them.
    y0: Tensor
    y1: Tensor | None = None
    y2: Tensor | None = None
    rotated_q: Tensor | None = None
    rotated_k: Tensor | None = None
    h: Tensor | None = None  # None without a residual
    mean: Tensor | None = None
    rstd: Tensor | None = None
    # The projections' input, for their weight gradients: the norm's output in 16 bits, and its transpose in FP8.
    saved_input: Tensor | None = None
    saved_input_scale_inv: Tensor | None = None
    preactivation: Tensor | None = None  # the gate, then `up`
    hidden_t: Tensor | None = None  # only for an FP8 MLP that does not recompute it
    hidden_scale_inv_t: Tensor | None = None
    amaxes: Tensor | None = None


class SavedTensors(NamedTuple):
    """The results of the forward pass that the backward pass reads. `BlockOutputs` describes them."""

    h: Tensor | None
    mean: Tensor | None
    rstd: Tensor | None
    saved_input: Tensor | None
    saved_input_scale_inv: Tensor | None
    preactivation: Tensor | None
    hidden_t: Tensor | None
    hidden_scale_inv_t: Tensor | None
    amaxes: Tensor | None
    q: Tensor | None  # the inputs of QK-norm
    k: Tensor | None


class BlockBackwardArgs(NamedTuple):
    dy0: Tensor
    dy1: Tensor | None
    dy2: Tensor | None
    upstream_dh: Tensor | None
    saved: SavedTensors
    spec: BlockSpec
    may_overwrite_saved: bool  # whether the pass may overwrite the saved tensors that are internal to the block

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self.dy0.shape[:-1] if self.spec.parameters.cos is None else self.dy0.shape[:2]


class BlockGradients(NamedTuple):
    dh: Tensor | None  # the gradient of the residual, and of `x` unless that needs another dtype
    dx: Tensor | None
    d_weight: Tensor | None  # the trainable projections' gradients, concatenated
    d_bias: Tensor | None  # all projections' gradients, concatenated
    d_down_weight: Tensor | None
    d_down_bias: Tensor | None
    d_norm_weight: Tensor | None
    d_norm_bias: Tensor | None
    d_q_weight: Tensor | None
    d_k_weight: Tensor | None
