"""The arguments and outputs of the linear cross-entropy operators, and the interface of their backends."""

from typing import NamedTuple, Protocol

from torch import Tensor

from backburn.losses.options import LossOptions, Reduction
from backburn.quantization.formats import Granularity
from backburn.runtime.backends import BackendName


class LinearLossArgs(NamedTuple):
    x: Tensor  # [tokens, hidden size]
    weight: Tensor  # [vocabulary size, hidden size]
    bias: Tensor | None
    target: Tensor  # [tokens]
    options: LossOptions
    reduction: Reduction
    returns_entropy: bool
    fp8_granularity: Granularity | None  # of the recipe; None for GEMMs in the dtype of `x`
    needs_dx: bool
    needs_d_weight: bool
    needs_d_bias: bool
    backend: BackendName | None

    @property
    def needs_gradients(self) -> bool:
        return self.needs_dx or self.needs_d_weight or self.needs_d_bias

    @property
    def has_scalar_result(self) -> bool:
        return self.reduction != "none" and not self.returns_entropy


class LinearLossOutputs(NamedTuple):
    loss: Tensor
    entropy: Tensor | None
    # The rest is for the backward pass. `losses.linear.op` explains which of these a call has.
    divisor: Tensor | None  # of a mean
    logits: Tensor | None
    stats: Tensor | None
    block_scales: Tensor | None
    weight_amax: Tensor | None
    unscaled_dx: Tensor | None
    unscaled_d_weight: Tensor | None
    unscaled_d_bias: Tensor | None


class LinearLossSavedState(NamedTuple):
    args: LinearLossArgs
    divisor: Tensor | None
    logits: Tensor | None
    stats: Tensor | None
    block_scales: Tensor | None
    weight_amax: Tensor | None
    unscaled_dx: Tensor | None
    unscaled_d_weight: Tensor | None
    unscaled_d_bias: Tensor | None


class LinearLossBackwardArgs(NamedTuple):
    d_loss: Tensor | None
    d_entropy: Tensor | None
    saved: LinearLossSavedState


class LinearLossGradients(NamedTuple):
    dx: Tensor | None
    d_weight: Tensor | None
    d_bias: Tensor | None


class TokenValues(NamedTuple):
    """One value for each token of the whole call: the losses and entropies, or their gradients."""

    loss: Tensor
    entropy: Tensor | None


class Chunk(NamedTuple):
    """A range of rows, and the buffers from its forward to its backward. The backend defines their contents."""

    chunk_index: int
    rows: slice
    logits: Tensor | None  # [rows, vocabulary size] in the dtype of `x` or E4M3; None if no gradient follows
    stats: Tensor  # [rows, STAT_COUNT]
    block_scales: Tensor | None  # of E4M3 logits


class Head(Protocol):
    """A backend. It may reorder the tokens among the rows."""

    def compute_losses(self, chunk: Chunk, outputs: TokenValues) -> None:
        """Fill the buffers of `chunk`, and the entries of `outputs` for its tokens."""

    def accumulate_gradients(
        self, chunk: Chunk, output_gradients: TokenValues, gradients: LinearLossGradients, may_overwrite_logits: bool
    ) -> None:
        """Fill the rows of dX for the tokens of `chunk`. The first chunk writes dW and dBias, and later ones add."""
