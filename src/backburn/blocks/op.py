"""The forward and backward operators of a block. `blocks.autograd` connects them.

They are opaque to the compiler, so their steps may write into each other's buffers, and none pays for the dispatcher.
"""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from backburn.blocks import high_precision, quantized
from backburn.blocks.args import (
    BlockArgs,
    BlockBackwardArgs,
    BlockConfig,
    BlockGradients,
    BlockOutputs,
    pad_projections,
)
from backburn.blocks.norm import backpropagate_norm
from backburn.blocks.rotary import rotate_projections
from backburn.runtime.backends import make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like, get_accumulation_dtype


def _select_arithmetic(config: BlockConfig) -> ModuleType:
    return high_precision if config.granularity is None else quantized


def _allocate_outputs(args: BlockArgs) -> BlockOutputs:
    x, residual, *_ = args.inputs
    parameters, _, _, config, plan = args.spec
    token_shape = x.shape[:-1]
    widths = parameters.widths
    dtype = config.dtype
    if parameters.down_weight is not None:
        widths = [parameters.down_weight.shape[0]]
        if config.adds_skip:
            dtype = x.dtype if residual is None else residual.dtype
    elif config.granularity is not None:
        widths = [sum(widths)]
    y0, y1, y2 = pad_projections([x.new_empty((*token_shape, width), dtype=dtype) for width in widths])
    assert y0 is not None
    rotated_q = rotated_k = mean = rstd = None
    if plan.needs_backward and (parameters.q_weight is not None or parameters.k_weight is not None):
        rotated_q, rotated_k = (
            y0.new_empty(*token_shape, width // config.head_dim, config.head_dim) for width in parameters.widths[:2]
        )
    if config.has_norm:
        rstd = x.new_empty(token_shape, dtype=get_accumulation_dtype(x))
        mean = allocate_like(rstd) if config.is_layer_norm else None
    outputs = BlockOutputs(y0, y1, y2, rotated_q, rotated_k, allocate_like(residual), mean, rstd)
    return _select_arithmetic(config).allocate_outputs(outputs, args)


def _run_forward(args: BlockArgs) -> BlockOutputs:
    spec = args.spec
    arithmetic = _select_arithmetic(spec.config)
    outputs = _allocate_outputs(args)
    with make_device_guard(args.inputs.x):
        if spec.parameters.down_weight is not None:
            arithmetic.compute_mlp(outputs, args)
        else:
            arithmetic.compute_projections(outputs, args)
        if spec.parameters.cos is not None:
            rotate_projections(outputs, spec)
    return outputs


def _allocate_gradients(args: BlockBackwardArgs) -> BlockGradients:
    parameters, _, _, config, plan = args.spec

    def allocate(shape: Sequence[int], dtype: torch.dtype | None) -> Tensor | None:
        return None if dtype is None else args.dy0.new_empty(shape, dtype=dtype)

    input_size = parameters.weight0.shape[1]
    input_shape = *args.token_shape, input_size
    dh_dtype = args.saved.h.dtype if args.saved.h is not None else None
    widths = parameters.widths
    trainable_width = sum(width for width, is_trainable in zip(widths, plan.is_trainable, strict=True) if is_trainable)
    down_shape = () if parameters.down_weight is None else parameters.down_weight.shape
    return BlockGradients(
        dh=allocate(input_shape, dh_dtype),
        dx=allocate(input_shape, None if plan.dx_dtype == dh_dtype else plan.dx_dtype),
        d_weight=allocate((trainable_width, input_size), plan.d_weight_dtype),
        d_bias=allocate((sum(widths),), plan.d_bias_dtype),
        d_down_weight=allocate(down_shape, plan.d_down_weight_dtype),
        d_down_bias=allocate(down_shape[:1], plan.d_down_bias_dtype),
        d_norm_weight=allocate((input_size,), plan.d_norm_weight_dtype),
        d_norm_bias=allocate((input_size,), plan.d_norm_bias_dtype),
        d_q_weight=allocate((config.head_dim,), plan.d_q_weight_dtype),
        d_k_weight=allocate((config.head_dim,), plan.d_k_weight_dtype),
    )


def _run_backward(args: BlockBackwardArgs) -> BlockGradients:
    parameters, _, _, config, _ = args.spec
    arithmetic = _select_arithmetic(config)
    gradients = _allocate_gradients(args)
    d_input = allocate_like(gradients.dh, config.dtype) if config.has_norm else gradients.dx
    with make_device_guard(args.dy0):
        if parameters.down_weight is not None:
            arithmetic.backpropagate_mlp(gradients, d_input, args)
        else:
            arithmetic.backpropagate_projections(gradients, d_input, args)
        if config.has_norm and d_input is not None:
            backpropagate_norm(gradients, args, d_input)
    return gradients


forward_op = define_op("block_forward", BlockArgs, BlockOutputs, _run_forward, _allocate_outputs)
backward_op = define_op("block_backward", BlockBackwardArgs, BlockGradients, _run_backward, _allocate_gradients)
