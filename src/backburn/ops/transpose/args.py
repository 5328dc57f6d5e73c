"""The arguments of the transpose operator, which is also its own backward."""

from typing import NamedTuple

from torch import Tensor

from backburn.runtime.backends import BackendName


class TransposeArgs(NamedTuple):
    x: Tensor
    backend: BackendName | None = None
