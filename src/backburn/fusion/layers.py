"""Run linear layers as blocks. A layer's FP8 state changes between calls, so only these functions read it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Linear

from backburn.blocks.interface import LinearParams, NormParams, RotaryParams, apply_mlp, apply_projections
from backburn.fp8.recipes import Recipe
from backburn.nn.fp8_base import Fp8LinearBase
from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import Granularity


class BlockInput(NamedTuple):
    x: Tensor
    residual: Tensor | None = None
    norm: NormParams | None = None


def get_recipe(layer: Linear) -> Recipe | None:
    return layer.recipe if isinstance(layer, Fp8LinearBase) else None


def run_projections(
    block_input: BlockInput, layers: Sequence[Linear], rotary: RotaryParams | None
) -> tuple[Tensor | None, ...]:
    """Return the output of each of `layers`, and then the input of the norm."""
    x, residual, norm = block_input
    granularity = _get_granularity(layers[0])
    if len(layers) == 1 and norm is None and granularity is None:
        return F.linear(x, layers[0].weight, layers[0].bias), None
    params = [*map(_get_linear_params, layers)]
    outputs, h = apply_projections(x, params, residual=residual, norm=norm, rotary=rotary, granularity=granularity)
    return *outputs, h


def run_mlp(
    block_input: BlockInput, gate: Linear, up: Linear | None, down: Linear, activation: ActivationFunction,
    is_gated: bool, adds_skip: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Return the output of `down`, and the input of the norm."""
    x, residual, norm = block_input
    up_params = None if up is None else _get_linear_params(up)
    return apply_mlp(
        x, _get_linear_params(gate), up_params, _get_linear_params(down), activation,
        is_gated=is_gated, residual=residual, norm=norm, adds_skip=adds_skip, granularity=_get_granularity(down),
    )  # fmt: skip


def _get_linear_params(layer: Linear) -> LinearParams:
    return layer._get_linear_params() if isinstance(layer, Fp8LinearBase) else LinearParams(layer.weight, layer.bias)


def _get_granularity(layer: Linear) -> Granularity | None:
    recipe = get_recipe(layer)
    return None if recipe is None else recipe.granularity
