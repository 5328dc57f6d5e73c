"""The public gated MLP."""

import functools
from typing import Literal

from torch import Tensor

from backburn.blocks.interface import apply_mlp
from backburn.blocks.validation import validate_activation
from backburn.fp8.linear import LinearParams
from backburn.fp8.recipes import Recipe, resolve_fp8_argument
from backburn.ops.activation.args import ActivationFunction
from backburn.quantization.formats import validate_high_precision_tensor
from backburn.runtime.sharding import has_dtensor
from backburn.runtime.validation import validate_float_tensor, validate_matmul_operands, validate_shape


def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: ActivationFunction = "silu",
    fp8: Recipe | Literal[True] | None = None,
) -> Tensor:
    """Return `(activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T`.

    Besides its arguments, the backward pass needs only the pre-activation. Autocast applies as it does to `F.linear`.

    Args:
        x: `[..., input features]`.
        gate_weight: `[intermediate size, input features]`. The weights are read in place, so this and `up_weight` may
            be the halves of one packed parameter.
        up_weight: The same shape as `gate_weight`.
        down_weight: `[output features, intermediate size]`.
        activation: "silu", "gelu" or "gelu_tanh".
        fp8: True or a recipe runs every GEMM in FP8. `DelayedScaling` is rejected, since a function holds no state.
    """
    validate_activation(activation)
    recipe = resolve_fp8_argument(fp8)
    validate_float_tensor("x", x, min_dims=1)
    if recipe is not None:
        validate_high_precision_tensor("x", x)
    validate_matmul_operands(x, {"gate_weight": gate_weight, "up_weight": up_weight, "down_weight": down_weight})
    intermediate_size = gate_weight.shape[0]
    validate_shape("gate_weight", gate_weight, (intermediate_size, x.shape[-1]))
    validate_shape("up_weight", up_weight, gate_weight.shape)
    validate_shape("down_weight", down_weight, (down_weight.shape[0], intermediate_size))
    if has_dtensor(x, gate_weight, up_weight, down_weight):
        from backburn.blocks.sharding import apply_sharded_mlp  # deferred, since DTensor is slow to import

        apply_local = functools.partial(gated_mlp, activation=activation, fp8=fp8)
        return apply_sharded_mlp(apply_local, x, gate_weight, up_weight, down_weight)
    gate, up, down = (LinearParams(weight, None) for weight in (gate_weight, up_weight, down_weight))
    y, _ = apply_mlp(x, gate, up, down, activation, granularity=None if recipe is None else recipe.granularity)
    return y
