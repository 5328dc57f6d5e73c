"""The arguments and outputs of the operators of `grouped_gemm` and `moe`.

An *assignment* is one element of `expert_indices`. The assignments are sorted by expert, and each has one row in the
intermediate matrices. The rows of one expert are a *group*.
"""

from typing import NamedTuple

from torch import Tensor

from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import Granularity
from backburn.runtime.backends import BackendName


class GroupedGemmArgs(NamedTuple):
    x: Tensor  # [rows, input features]
    weight: Tensor  # [groups, output features, input features]
    offsets: Tensor  # [groups]
    fp8_granularity: Granularity | None
    backend: BackendName | None


class GroupedGemmSavedState(NamedTuple):
    args: GroupedGemmArgs
    needs_dx: bool
    needs_d_weight: bool
    is_weight_transposed: bool  # the gradient gets the same layout, so that autograd need not copy it


class GroupedGemmBackwardArgs(NamedTuple):
    dy: Tensor
    saved: GroupedGemmSavedState


class GroupedGemmGradients(NamedTuple):
    dx: Tensor | None
    d_weight: Tensor | None


class GateOptions(NamedTuple):
    """The hidden state is `activation(alpha * gate) / alpha * (up + up_offset)`, after any clamping to `limit`."""

    activation: ActivationFunction
    alpha: float
    limit: float | None
    up_offset: float
    interleaved: bool

    @property
    def is_plain(self) -> bool:
        """Whether the hidden state is `activation(gate) * up`."""
        return self.alpha == 1 and self.limit is None and self.up_offset == 0


class MoeArgs(NamedTuple):
    x: Tensor  # [tokens, hidden size]
    gate_up_weight: Tensor  # [experts, 2 * intermediate size, hidden size]
    down_weight: Tensor  # [experts, hidden size, intermediate size]
    expert_indices: Tensor  # [tokens, top_k]
    expert_weights: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate: GateOptions
    fp8_granularity: Granularity | None
    saves_preactivation: bool
    backend: BackendName | None


class Routing(NamedTuple):
    row_assignments: Tensor  # int64 [rows]: indices into the flattened `expert_indices`
    assignment_rows: Tensor  # int32 [tokens, top_k]: the inverse, with -1 for an index that selects no expert
    offsets: Tensor  # int32 [experts]: the end of each group


class ForwardAmaxes(NamedTuple):
    """With per-tensor FP8 scales, each expert's amaxes or upper bounds of them. The backward casts with them again."""

    x: Tensor | None = None
    hidden: Tensor | None = None
    gate_up_weight: Tensor | None = None
    down_weight: Tensor | None = None


class MoeOutputs(NamedTuple):
    y: Tensor
    preactivation: Tensor | None  # [rows, padded 2 * intermediate size]. The padding is never read.
    row_assignments: Tensor
    assignment_rows: Tensor
    offsets: Tensor
    amaxes: Tensor | None  # float32 [fields of `ForwardAmaxes`, experts]


class GradientFlags(NamedTuple):
    """One flag for each field of `MoeGradients`."""

    needs_dx: bool
    needs_d_gate_up_weight: bool
    needs_d_down_weight: bool
    needs_d_expert_weights: bool
    needs_d_gate_up_bias: bool
    needs_d_down_bias: bool


class MoeSavedState(NamedTuple):
    args: MoeArgs
    preactivation: Tensor
    routing: Routing
    amaxes: Tensor | None
    flags: GradientFlags
    is_gate_up_weight_transposed: bool
    is_down_weight_transposed: bool


class MoeBackwardArgs(NamedTuple):
    dy: Tensor
    saved: MoeSavedState


class MoeGradients(NamedTuple):
    dx: Tensor | None
    d_gate_up_weight: Tensor | None
    d_down_weight: Tensor | None
    d_expert_weights: Tensor | None
    d_gate_up_bias: Tensor | None
    d_down_bias: Tensor | None
