"""The arguments and outputs of the rotary operators.

`y_q` and `y_k` are the rotated `q` and `k`. The *tables* are `cos` and `sin`, and an *operand* is `q` or `k`.
"""

from typing import NamedTuple

from torch import Tensor

from backburn.runtime.backends import BackendName


class RotaryOptions(NamedTuple):
    interleaved: bool
    # The tables have one column for each rotated channel instead of each pair. The pair `(a, b)` at channels `(i, j)`
    # then becomes `(a * cos[i] - b * sin[i], b * cos[j] + a * sin[j])`.
    has_channel_tables: bool
    eps: float
    zero_centered: bool
    backend: BackendName | None


class RotaryArgs(NamedTuple):
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    options: RotaryOptions


class RotaryOutputs(NamedTuple):
    y_q: Tensor
    y_k: Tensor | None


class GradientFlags(NamedTuple):
    needs_dq: bool
    needs_dk: bool
    needs_d_q_weight: bool
    needs_d_k_weight: bool


class RotarySavedState(NamedTuple):
    # An operand and its weight are both None unless it is normalized and one of the two requires a gradient.
    q: Tensor | None
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    flags: GradientFlags
    options: RotaryOptions


class RotaryBackwardArgs(NamedTuple):
    # The backward skips an operand whose output gradient is None. At least one of the two is a tensor.
    dy_q: Tensor | None
    dy_k: Tensor | None
    saved: RotarySavedState


class RotaryGradients(NamedTuple):
    dq: Tensor | None
    dk: Tensor | None
    d_q_weight: Tensor | None
    d_k_weight: Tensor | None


def get_rotated_pair_count(cos: Tensor, options: RotaryOptions) -> int:
    return cos.shape[-1] // 2 if options.has_channel_tables else cos.shape[-1]
