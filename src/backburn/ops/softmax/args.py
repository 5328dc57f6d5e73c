"""The arguments of the softmax operators."""

from typing import NamedTuple

from torch import Tensor

from backburn.runtime.backends import BackendName


class SoftmaxArgs(NamedTuple):
    x: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    backend: BackendName | None = None


class SoftmaxBackwardArgs(NamedTuple):
    dy: Tensor
    y: Tensor
    scale: float
    causal: bool
    backend: BackendName | None = None
