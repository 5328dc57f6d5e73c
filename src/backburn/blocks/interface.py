"""The sublayer operators. Each call is one autograd node.

`h` is `x + residual`, or `x`. The GEMMs read `norm(h)`, or `h` if there is no norm. With a norm, `h` is an output of
the node even if it equals `x`, so that the norm's backward kernel adds the gradient of a skip connection. `granularity`
is that of an FP8 recipe, or None for the inputs' own precision. Autocast applies as it does to `F.linear`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from backburn.blocks.args import BlockConfig, pad_projections
from backburn.blocks.autograd import apply_block
from backburn.blocks.validation import validate_activation
from backburn.fp8.linear import Fp8LinearState, LinearParams
from backburn.ops.activation.args import ActivationFunction
from backburn.ops.activation.interface import run_gated_activation
from backburn.ops.rotary.interface import apply_channel_rotary
from backburn.quantization.formats import Granularity
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.tensor_utils import apply_autocast, get_autocast_dtype
from backburn.runtime.validation import validate_shape

__all__ = ["LinearParams", "NormParams", "RotaryParams", "apply_mlp", "apply_projections"]

_NO_STATE = Fp8LinearState()


class NormParams(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    is_layer_norm: bool
    zero_centered: bool


class RotaryParams(NamedTuple):
    """The arguments of `apply_channel_rotary`. The tables are `[B or 1, S, R]`, with one angle for each channel."""

    cos: Tensor
    sin: Tensor
    head_dim: int
    interleaved: bool
    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float
    zero_centered: bool


_NO_NORM = NormParams(weight=None, bias=None, eps=0.0, is_layer_norm=False, zero_centered=False)
_NO_ROTARY = RotaryParams(
    cos=None, sin=None,  # type: ignore[arg-type]
    head_dim=0, interleaved=False, q_weight=None, k_weight=None, eps=0.0, zero_centered=False,
)  # fmt: skip


def apply_projections(
    x: Tensor,
    layers: Sequence[LinearParams],
    *,
    residual: Tensor | None = None,
    norm: NormParams | None = None,
    rotary: RotaryParams | None = None,
    granularity: Granularity | None = None,
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Return the outputs of one to three layers that share an input, and `h` if there is a norm.

    The outputs of several layers may be views of one buffer. With `rotary`, `x` is `[B, S, H]`, and the first two get
    QK-norm and RoPE and are `[B, S, heads, head_dim]`.

    In FP8, several layers share the scales of their weights and gradients, and do not use their cached weights.
    """
    if not 1 <= len(layers) <= 3:
        raise ValueError(f"layers must have 1 to 3 elements, got {len(layers)}")
    if len(layers) > 1 and any(layer.state.scale is not None for layer in layers):
        return _apply_separately(x, layers, residual, norm, rotary, granularity)
    results = _apply_block(x, layers, None, residual, norm, rotary, granularity)
    return results[: len(layers)], results[3]


def apply_mlp(
    x: Tensor,
    gate: LinearParams,
    up: LinearParams | None,
    down: LinearParams,
    activation: ActivationFunction,
    *,
    is_gated: bool = True,
    residual: Tensor | None = None,
    norm: NormParams | None = None,
    adds_skip: bool = False,
    granularity: Granularity | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `down(activation(gate(input)) * up(input))`, and `h` if there is a norm.

    Every precision supports biases and `is_gated=False`, although the activation is then no GEMM's epilogue.

    Args:
        up: None if there is no gating, or if `gate` holds the rows of the gate and then those of `up`.
        adds_skip: Add `h` to the first result, which then has the dtype of `h`.
    """
    if up is not None and is_gated and (gate.state.scale is not None or up.state.scale is not None):
        validate_activation(activation)
        (gate_output, up_output), h = _apply_separately(x, (gate, up), residual, norm, None, granularity)
        hidden = run_gated_activation(gate_output, up_output, activation)
        (y,), _ = apply_projections(hidden, (down,), granularity=granularity)
    else:
        layers = (gate,) if up is None else (gate, up)
        fuses_skip = adds_skip and norm is not None
        y, _, _, h, *_ = _apply_block(
            x, layers, down, residual, norm, None, granularity, activation, is_gated, fuses_skip
        )
        if fuses_skip:
            return y, h
    if adds_skip:
        skip = x if h is None else h
        validate_shape("the MLP's output, because adds_skip is True,", y, skip.shape)
        y = (y + skip).to(skip.dtype)
    return y, h


def _apply_block(
    x: Tensor,
    layers: Sequence[LinearParams],
    down: LinearParams | None,
    residual: Tensor | None,
    norm: NormParams | None,
    rotary: RotaryParams | None,
    granularity: Granularity | None,
    activation: ActivationFunction | None = None,
    is_gated: bool = False,
    adds_skip: bool = False,
) -> tuple:
    """Flatten the arguments for `apply_block`. No replay skips this function, so it is written for low overhead."""
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, got {type(x).__name__}")
    dtype = get_autocast_dtype(x)
    weights = pad_projections([layer.weight for layer in layers])
    biases = pad_projections([layer.bias for layer in layers])
    has_projection_bias = any(bias is not None for bias in biases)
    weights.append(None if down is None else down.weight)
    biases.append(None if down is None else down.bias)
    state = layers[0].state if len(layers) == 1 else _NO_STATE
    down_state = _NO_STATE if down is None else down.state
    has_state = not (state.scale is state.weight_data is down_state.scale is down_state.weight_data is None)
    if granularity is None:
        if has_state:
            raise ValueError("a layer with FP8 state requires a granularity, got granularity=None")
        weights = [weight if weight is None or weight.dtype == dtype else apply_autocast(weight) for weight in weights]
        biases = [bias if bias is None or bias.dtype == dtype else apply_autocast(bias) for bias in biases]
        x = x if norm is not None or x.dtype == dtype else x.to(dtype)

    norm_weight, norm_bias, norm_eps, is_layer_norm, zero_centered = norm or _NO_NORM
    cos, sin, head_dim, interleaved, q_weight, k_weight, qk_eps, is_qk_zero_centered = rotary or _NO_ROTARY
    config = BlockConfig(
        dtype, granularity, get_forced_backend(), has_projection_bias, norm is not None, norm_eps, is_layer_norm,
        zero_centered, head_dim, interleaved, qk_eps, is_qk_zero_centered, activation, is_gated, adds_skip,
    )  # fmt: skip
    tensors = *weights, norm_weight, q_weight, k_weight, cos, sin, x, residual, *biases, norm_bias
    return apply_block(config, tensors, (*state, *down_state) if has_state else ())


def _apply_separately(
    x: Tensor,
    layers: Sequence[LinearParams],
    residual: Tensor | None,
    norm: NormParams | None,
    rotary: RotaryParams | None,
    granularity: Granularity | None,
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """Run one block for each layer, since layers with their own delayed scales cannot share an operand."""
    (first_output,), h = apply_projections(x, layers[:1], residual=residual, norm=norm, granularity=granularity)
    outputs = [first_output]
    for layer in layers[1:]:
        (output,), _ = apply_projections(x if h is None else h, (layer,), norm=norm, granularity=granularity)
        outputs.append(output.to(first_output.dtype))
    if rotary is not None:
        cos, sin, head_dim, interleaved, q_weight, k_weight, eps, zero_centered = rotary
        q, k = (output.unflatten(-1, (-1, head_dim)) for output in outputs[:2])
        rotated_q, rotated_k = apply_channel_rotary(q, k, cos, sin, interleaved, q_weight, k_weight, eps, zero_centered)
        assert rotated_k is not None
        outputs[:2] = rotated_q, rotated_k
    return tuple(outputs), h
