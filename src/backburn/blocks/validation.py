"""Validate a block's tensors. Any submodule may have been replaced, and FP8's padding would hide a mismatch."""

from typing import get_args

from torch import Tensor

from backburn.blocks.args import BlockConfig, BlockInputs, BlockParameters
from backburn.ops.activation.args import ActivationFunction
from backburn.ops.norm.interface import normalize_eps
from backburn.ops.rotary.interface import validate_tables
from backburn.quantization.formats import validate_high_precision_tensor
from backburn.runtime.validation import validate_device, validate_float_tensor, validate_matching_tensor, validate_shape

_ACTIVATIONS = get_args(ActivationFunction)


def validate_activation(activation: object) -> None:
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'gelu' or 'gelu_tanh', got {activation!r}")


def validate_block(
    parameters: BlockParameters, inputs: BlockInputs, states: tuple[Tensor | None, ...], config: BlockConfig
) -> None:
    x = inputs.x
    _validate_dtypes_and_devices(parameters, inputs, config)
    for tensor in states:
        if tensor is not None:
            validate_device("a layer's FP8 state", tensor.device, x.device)
    for weight, bias in zip(parameters.weights, inputs.biases, strict=False):
        _validate_layer(weight, bias, x.shape)
    if config.has_norm:
        _validate_norm(parameters, inputs, config)
    elif inputs.residual is not None:
        raise ValueError("residual requires a norm, got norm=None")
    if parameters.down_weight is not None:
        _validate_mlp(parameters, inputs, config)
    if parameters.cos is not None:
        _validate_rotary(parameters, x, config)


def _validate_dtypes_and_devices(parameters: BlockParameters, inputs: BlockInputs, config: BlockConfig) -> None:
    x = inputs.x
    is_fp8 = config.granularity is not None
    if config.granularity not in (None, "tensor", "row", "block"):
        raise ValueError(f"granularity must be None, 'tensor', 'row' or 'block', got {config.granularity!r}")
    validate_dtype = validate_high_precision_tensor if is_fp8 else validate_float_tensor
    validate_dtype("input", x)
    gemm_operands = *parameters[:4], *inputs.biases, inputs.down_bias
    for parameter in (*gemm_operands, parameters.norm_weight, inputs.norm_bias):
        if parameter is not None:
            validate_dtype("each parameter", parameter)
            validate_device("input", x.device, parameter.device)
    for operand in gemm_operands:
        if not is_fp8 and operand is not None and operand.dtype != config.dtype:
            raise TypeError(f"each weight and bias must have the input's dtype, {config.dtype}, got {operand.dtype}")


def _validate_layer(weight: Tensor, bias: Tensor | None, input_shape: tuple[int, ...]) -> None:
    if weight.dim() != 2:
        raise ValueError(f"weight must be [output features, input features], got shape {tuple(weight.shape)}")
    if weight.shape[1:] != input_shape[-1:]:
        raise ValueError(f"the input's last dimension must be {weight.shape[1]}, got shape {tuple(input_shape)}")
    if bias is not None:
        validate_shape("bias", bias, weight.shape[:1])


def _validate_norm(parameters: BlockParameters, inputs: BlockInputs, config: BlockConfig) -> None:
    x = inputs.x
    if inputs.residual is not None:
        validate_matching_tensor("residual", inputs.residual, x.shape, x, allow_float32=True)
    for name, vector in ("the norm's weight", parameters.norm_weight), ("the norm's bias", inputs.norm_bias):
        if vector is not None:
            validate_shape(name, vector, x.shape[-1:])
    normalize_eps(config.norm_eps)
    if config.is_norm_zero_centered and parameters.norm_weight is None:
        raise ValueError("zero_centered=True multiplies by 1 + weight, so the norm's weight must not be None")


def _validate_mlp(parameters: BlockParameters, inputs: BlockInputs, config: BlockConfig) -> None:
    down_weight = parameters.down_weight
    assert down_weight is not None
    validate_activation(config.activation)
    size = parameters.weight0.shape[0]
    if parameters.weight1 is not None:
        if not config.is_gated:
            raise ValueError("up must be None, because is_gated is False")
        validate_shape("the weight of up", parameters.weight1, parameters.weight0.shape)
    elif config.is_gated:
        if size % 2:
            raise ValueError(f"a gated activation requires an even number of features, got {size}")
        size //= 2
    _validate_layer(down_weight, inputs.down_bias, (*inputs.x.shape[:-1], size))
    if config.adds_skip and down_weight.shape[0] != inputs.x.shape[-1]:
        raise ValueError(f"adds_skip requires {inputs.x.shape[-1]} output features, got {down_weight.shape[0]}")


def _validate_rotary(parameters: BlockParameters, x: Tensor, config: BlockConfig) -> None:
    head_dim = config.head_dim
    if x.dim() != 3:
        raise ValueError(f"rotary requires an input of [batch, tokens, features], got shape {tuple(x.shape)}")
    if parameters.weight1 is None:
        raise ValueError("rotary requires at least 2 layers, got 1")
    if head_dim < 1 or any(width % head_dim for width in parameters.widths[:2]):
        raise ValueError(f"head_dim must divide the widths of Q and K, {parameters.widths[:2]}, got {head_dim}")
    assert parameters.cos is not None
    assert parameters.sin is not None
    validate_tables(parameters.cos, parameters.sin, (*x.shape[:2], 1, head_dim), x.device, has_channel_tables=True)
    for name, weight in ("q_weight", parameters.q_weight), ("k_weight", parameters.k_weight):
        if weight is not None:
            validate_float_tensor(name, weight)
            validate_shape(name, weight, (head_dim,))
            validate_device(name, weight.device, x.device)
    normalize_eps(config.qk_norm_eps)
