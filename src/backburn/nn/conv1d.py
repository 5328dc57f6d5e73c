"""transformers' `Conv1D` in FP8. transformers is optional, so `to_fp8` imports this module only to convert one."""

import torch
from torch import Tensor
from transformers import pytorch_utils

from backburn.fp8.linear import LinearParams
from backburn.fp8.recipes import Recipe, normalize_recipe
from backburn.nn.fp8_base import Fp8LinearBase


class Conv1D(Fp8LinearBase, pytorch_utils.Conv1D):
    """A linear layer with the recipes and state of `Linear`, whose weight is `[in_features, out_features]`.

    It must not be a `torch.nn.Linear`, because PEFT and transformers infer the weight layout from that type. PEFT would
    then merge a transposed update into a square weight without an error.
    """

    def __init__(self, nf: int, nx: int, *, recipe: Recipe | None = None) -> None:
        super().__init__(nf, nx)
        self.in_features = nx
        self.out_features = nf
        self._init_fp8_state(normalize_recipe(recipe))

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_linear(x)

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.weight, std=0.02)
        torch.nn.init.zeros_(self.bias)
        self._reset_fp8_state()

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.out_features}, nx={self.in_features}, recipe={self.recipe})"

    def _get_linear_params(self) -> LinearParams:
        """Return the transposed weight, and the state with the cached weight and its cached transpose swapped."""
        state = self._get_fp8_state()
        transposed_state = state._replace(
            weight_data=state.weight_data_t,
            weight_scale_inv=state.weight_scale_inv_t,
            weight_data_t=state.weight_data,
            weight_scale_inv_t=state.weight_scale_inv,
        )
        return LinearParams(self.weight.T, self.bias, transposed_state)
