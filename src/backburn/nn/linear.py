"""A linear layer whose forward, input-gradient and weight-gradient GEMMs run in FP8."""

import torch
from torch import Tensor
from torch.types import Device

from backburn.fp8.recipes import Recipe, normalize_recipe
from backburn.nn.fp8_base import Fp8LinearBase


class Linear(Fp8LinearBase, torch.nn.Linear):
    """A drop-in for `torch.nn.Linear`. The parameters keep their dtype, and the weight is cast to FP8 for each GEMM.

    With `DelayedScaling` the layer has two buffers, `fp8_scale` and `fp8_amax_history`. Their last dimension indexes
    the input, the weight and the output gradient. They are always float32, and a scale of 0 means unknown.

    Args:
        recipe: None means `CurrentScaling()`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._init_fp8_state(normalize_recipe(recipe))

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_linear(input)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_fp8_state()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}"
