"""Modules that fuse a norm and an activation with FP8 linear layers, so that their outputs are stored only in FP8."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from backburn.blocks.interface import NormParams, apply_mlp, apply_projections
from backburn.fp8.recipes import Recipe
from backburn.nn.layers import LayerNorm, RMSNorm
from backburn.nn.linear import Linear
from backburn.ops.activation.args import ActivationFunction
from backburn.ops.activation.interface import geglu, gelu, swiglu
from backburn.runtime.validation import normalize_float

type NormOption = Literal["rms", "layer"]
type ActivationOption = Literal["swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh"]


class _NormSpec(NamedTuple):
    module_class: type[LayerNorm | RMSNorm]
    default_eps: float


class _ActivationSpec(NamedTuple):
    name: ActivationFunction
    is_gated: bool
    unfused_function: Callable[[Tensor], Tensor]


_NORMS = {"rms": _NormSpec(RMSNorm, 1e-6), "layer": _NormSpec(LayerNorm, 1e-5)}
_ACTIVATIONS = {
    "swiglu": _ActivationSpec("silu", is_gated=True, unfused_function=swiglu),
    "geglu": _ActivationSpec("gelu", is_gated=True, unfused_function=geglu),
    "geglu_tanh": _ActivationSpec("gelu_tanh", is_gated=True, unfused_function=lambda x: geglu(x, approximate="tanh")),
    "gelu": _ActivationSpec("gelu", is_gated=False, unfused_function=gelu),
    "gelu_tanh": _ActivationSpec("gelu_tanh", is_gated=False, unfused_function=lambda x: gelu(x, approximate="tanh")),
}


class NormLinear(torch.nn.Module):
    """Computes `linear(norm(x))` in FP8.

    Args:
        bias: Whether `linear` has a bias. A LayerNorm always has its own.
        norm: "rms" or "layer".
        eps: None means 1e-6 for RMSNorm and 1e-5 for LayerNorm.
        recipe: None means `CurrentScaling()`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        norm: NormOption = "rms",
        eps: float | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.norm = _make_norm(norm, in_features, eps, device, dtype)
        self.linear = Linear(in_features, out_features, bias, device, dtype, recipe=recipe)

    def forward(self, x: Tensor) -> Tensor:
        norm, linear = self.norm, self.linear
        if not _can_fuse(norm, linear):
            return linear(norm(x))
        layers = (linear._get_linear_params(),)
        (y,), _ = apply_projections(x, layers, norm=_get_norm_params(norm), granularity=linear.recipe.granularity)
        return y


class NormMLP(torch.nn.Module):
    """Computes `down(activation(up(norm(x))))` in FP8. For a gated activation, the first half of `up` is the gate.

    Args:
        activation: "swiglu", "geglu", "geglu_tanh", "gelu" or "gelu_tanh". `NormLinear` describes the other options.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        norm: NormOption = "rms",
        eps: float | None = None,
        activation: ActivationOption = "swiglu",
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        is_gated = _get_option("activation", activation, _ACTIVATIONS).is_gated
        self.activation = activation
        self.norm = _make_norm(norm, hidden, eps, device, dtype)
        self.up = Linear(hidden, 2 * intermediate if is_gated else intermediate, bias, device, dtype, recipe=recipe)
        self.down = Linear(intermediate, hidden, bias, device, dtype, recipe=recipe)

    def forward(self, x: Tensor) -> Tensor:
        activation = _ACTIVATIONS[self.activation]
        norm, up, down = self.norm, self.up, self.down
        if not _can_fuse(norm, up, down):
            return down(activation.unfused_function(up(norm(x))))
        y, _ = apply_mlp(
            x,
            up._get_linear_params(),
            None,
            down._get_linear_params(),
            activation.name,
            is_gated=activation.is_gated,
            norm=_get_norm_params(norm),
            granularity=up.recipe.granularity,
        )
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _get_option[OptionT](name: str, value: object, options: Mapping[str, OptionT]) -> OptionT:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return options[value]


def _make_norm(
    norm: NormOption, feature_count: int, eps: float | None, device: Device, dtype: torch.dtype | None
) -> LayerNorm | RMSNorm:
    module_class, default_eps = _get_option("norm", norm, _NORMS)
    eps = default_eps if eps is None else normalize_float("eps", eps, 0, 1e38)
    return module_class(feature_count, eps, device=device, dtype=dtype)


def _can_fuse(norm: LayerNorm | RMSNorm, *linears: Linear) -> bool:
    """Return False if a submodule must be called because it was replaced or has a hook, as under LoRA or FSDP."""
    if type(norm) not in (LayerNorm, RMSNorm) or norm.eps is None or len(norm.normalized_shape) != 1:
        return False
    if any(
        type(linear) is not Linear or linear.recipe.granularity != linears[0].recipe.granularity for linear in linears
    ):
        return False
    return not any(_is_intercepted(module) for module in (norm, *linears))


def _is_intercepted(module: torch.nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def _get_norm_params(norm: LayerNorm | RMSNorm) -> NormParams:
    assert norm.eps is not None
    if isinstance(norm, RMSNorm):
        return NormParams(norm.weight, None, norm.eps, is_layer_norm=False, zero_centered=False)
    return NormParams(norm.weight, norm.bias, norm.eps, is_layer_norm=True, zero_centered=False)
