"""The autograd node of a block, whose forward and backward bodies are replayed.

It does not use `runtime.autograd`, which saves only an operator's outputs and saves all of them through autograd. Here
the intermediates are no outputs of the node, and the FP8 state must bypass saved-tensor hooks.

A replayed function takes no tensor inside a tuple, so the named tuples are passed to the bodies element by element.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backburn.blocks.args import (
    BlockArgs,
    BlockBackwardArgs,
    BlockConfig,
    BlockGradients,
    BlockInputs,
    BlockOutputs,
    BlockParameters,
    BlockSpec,
    DownState,
    GradientPlan,
    SavedTensors,
    pad_projections,
)
from backburn.blocks.op import backward_op, forward_op
from backburn.blocks.rotary import split_projections
from backburn.blocks.validation import validate_block
from backburn.fp8.linear import Fp8LinearState
from backburn.runtime.autograd import call_without_double_backward
from backburn.runtime.donation import donate_saved_tensors
from backburn.runtime.library import define_composite_op
from backburn.runtime.replay.cache import enable_replay, needs_dispatcher

type _Tensors = tuple[Tensor | None, ...]

_PARAMETER_COUNT = len(BlockParameters._fields)
_TENSOR_COUNT = _PARAMETER_COUNT + len(BlockInputs._fields)
_STATE_SIZE = len(Fp8LinearState._fields)


class BlockResults(NamedTuple):
    y0: Tensor
    y1: Tensor | None
    y2: Tensor | None
    h: Tensor | None


class _BackwardConfig(NamedTuple):
    config: BlockConfig
    plan: GradientPlan
    has_bias_gradient: tuple[bool, ...]  # for each projection


class _CompositeArgs(NamedTuple):
    parameters: BlockParameters
    inputs: BlockInputs
    state: Fp8LinearState
    down_state: DownState
    config: BlockConfig


def _make_plan(parameters: BlockParameters, inputs: BlockInputs, is_grad_enabled: bool) -> GradientPlan:
    def get_dtype(*tensors: Tensor | None) -> torch.dtype | None:
        dtypes = {x.dtype for x in tensors if is_grad_enabled and x is not None and x.requires_grad}
        return torch.float32 if len(dtypes) > 1 else next(iter(dtypes), None)

    return GradientPlan(
        get_dtype(inputs.x),
        get_dtype(inputs.residual),
        get_dtype(*parameters.weights),
        get_dtype(*inputs.biases),
        get_dtype(parameters.down_weight),
        get_dtype(inputs.down_bias),
        get_dtype(parameters.norm_weight),
        get_dtype(inputs.norm_bias),
        get_dtype(parameters.q_weight),
        get_dtype(parameters.k_weight),
        is_trainable=tuple([is_grad_enabled and weight.requires_grad for weight in parameters.weights]),
    )


def _make_spec(parameters: BlockParameters, states: _Tensors, config: BlockConfig, plan: GradientPlan) -> BlockSpec:
    return BlockSpec(parameters, Fp8LinearState(*states[:_STATE_SIZE]), DownState(*states[_STATE_SIZE:]), config, plan)


def _select_saved_tensors(args: BlockArgs, outputs: BlockOutputs, projections: Sequence[Tensor]) -> SavedTensors:
    x = args.inputs.x
    parameters, _, _, config, plan = args.spec
    saves_x = plan.d_weight_dtype is not None and outputs.saved_input is None
    saves_norm = config.has_norm and plan.needs_input_gradient
    return SavedTensors(
        h=(x if outputs.h is None else outputs.h) if saves_norm else None,
        mean=outputs.mean,
        rstd=outputs.rstd,
        saved_input=x if saves_x else outputs.saved_input,
        saved_input_scale_inv=outputs.saved_input_scale_inv,
        preactivation=outputs.preactivation,
        hidden_t=outputs.hidden_t,
        hidden_scale_inv_t=outputs.hidden_scale_inv_t,
        amaxes=outputs.amaxes,
        q=None if parameters.q_weight is None else projections[0],
        k=None if parameters.k_weight is None else projections[1],
    )


@enable_replay
def _run_forward_body(config: BlockConfig, is_grad_enabled: bool, *tensors: Any) -> tuple[_Tensors, _Tensors, tuple]:
    """Return the node's outputs, the tensors to save, and the `_BackwardConfig`.

    `tensors` are the fields of `BlockParameters`, of `BlockInputs` and, unless they are all None, of both states.
    """
    parameters = BlockParameters(*tensors[:_PARAMETER_COUNT])
    inputs = BlockInputs(*tensors[_PARAMETER_COUNT:_TENSOR_COUNT])
    states = tensors[_TENSOR_COUNT:]
    validate_block(parameters, inputs, states, config)
    plan = _make_plan(parameters, inputs, is_grad_enabled)
    args = BlockArgs(inputs, _make_spec(parameters, states, config, plan))
    outputs = forward_op(args)

    projections = [outputs.y0] if parameters.down_weight is not None else split_projections(outputs, args.spec)
    saved = _select_saved_tensors(args, outputs, projections)
    if outputs.rotated_q is not None and outputs.rotated_k is not None:
        projections[:2] = outputs.rotated_q, outputs.rotated_k
    y0, y1, y2 = pad_projections(projections)
    h = inputs.x if config.has_norm and outputs.h is None else outputs.h
    # A saved output connects the gradients to the inputs that are not saved, so that a second derivative raises.
    candidates = saved.rstd, saved.amaxes, saved.saved_input_scale_inv, saved.preactivation
    saved_output = next((x for x in candidates if x is not None), None)
    has_bias_gradient = tuple([bias is not None and bias.requires_grad for bias in inputs.biases])
    return (y0, y1, y2, h, saved_output), (*parameters, *saved), _BackwardConfig(config, plan, has_bias_gradient)


def _fill_missing_gradients(dys: _Tensors, spec: BlockSpec) -> list[Tensor | None]:
    """Return `dys` with zeros for each projection whose output is unused."""
    template = next(dy for dy in dys if dy is not None)
    has_rotary = spec.parameters.cos is not None
    head_dim = spec.config.head_dim
    token_shape = template.shape[:2] if has_rotary else template.shape[:-1]
    filled = list(dys)
    for index, width in enumerate(spec.parameters.widths if spec.parameters.down_weight is None else ()):
        if dys[index] is None:
            feature_shape = (width // head_dim, head_dim) if has_rotary and index < 2 else (width,)
            filled[index] = template.new_zeros(*token_shape, *feature_shape)
    return filled


def _split_rows(packed: Tensor | None, widths: Sequence[int], is_included: Sequence[bool]) -> list[Tensor | None]:
    """Return the rows of `packed` for each of three projections, or None for one that `packed` does not include."""
    if packed is None or len(widths) == 1:
        return pad_projections([packed])
    parts = iter(packed.split_with_sizes([width for width, flag in zip(widths, is_included, strict=True) if flag]))
    return pad_projections([next(parts) if flag else None for flag in is_included])


def _order_gradients(gradients: BlockGradients, dys: _Tensors, spec: BlockSpec, has_bias_gradient: tuple) -> _Tensors:
    """Return one gradient for each field of `BlockParameters` and `BlockInputs`."""
    plan = spec.plan
    widths = spec.parameters.widths
    is_used = [dy is not None or spec.parameters.down_weight is not None for dy in dys]
    d_weights = _split_rows(gradients.d_weight, widths, plan.is_trainable)
    d_biases = _split_rows(gradients.d_bias, widths, [True] * len(widths))
    dx = gradients.dh if gradients.dx is None else gradients.dx
    return (
        *(d_weights[index] if is_used[index] else None for index in range(3)),
        gradients.d_down_weight,
        gradients.d_norm_weight,
        gradients.d_q_weight if is_used[0] else None,
        gradients.d_k_weight if is_used[1] else None,
        None,
        None,
        None if plan.dx_dtype is None else dx,
        None if plan.d_residual_dtype is None else gradients.dh,
        *(d_biases[index] if is_used[index] and has_bias_gradient[index] else None for index in range(3)),
        gradients.d_down_bias,
        gradients.d_norm_bias,
    )


@enable_replay
def _run_backward_body(backward_config: _BackwardConfig, may_overwrite_saved: bool, *tensors: Any) -> _Tensors:
    """`tensors` are the gradients of `BlockResults`, the saved tensors, and the states."""
    config, plan, has_bias_gradient = backward_config
    *dys, dh = tensors[: len(BlockResults._fields)]
    saved_start = len(BlockResults._fields) + _PARAMETER_COUNT
    state_start = saved_start + len(SavedTensors._fields)
    if all(dy is None for dy in dys):
        d_inputs = [None if dtype is None else dh for dtype in (plan.dx_dtype, plan.d_residual_dtype)]
        return (*[None] * _PARAMETER_COUNT, *d_inputs, *[None] * (len(BlockInputs._fields) - 2))
    parameters = BlockParameters(*tensors[len(BlockResults._fields) : saved_start])
    spec = _make_spec(parameters, tensors[state_start:], config, plan)
    dy0, dy1, dy2 = _fill_missing_gradients(tuple(dys), spec)
    assert dy0 is not None
    saved = SavedTensors(*tensors[saved_start:state_start])
    gradients = backward_op(BlockBackwardArgs(dy0, dy1, dy2, dh, saved, spec, may_overwrite_saved))
    return _order_gradients(gradients, tuple(dys), spec, has_bias_gradient)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, config: BlockConfig, is_grad_enabled: bool, states: _Tensors, *tensors: Any) -> _Tensors:
        outputs, saved_tensors, ctx.backward_config = _run_forward_body(config, is_grad_enabled, *tensors, *states)
        ctx.save_for_backward(*saved_tensors)
        ctx.states = states  # not saved through autograd, since a hook could then replace the scale state by a copy
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> _Tensors:
        tensors = *output_gradients[:-1], *ctx.saved_tensors, *ctx.states
        options = ctx.backward_config, donate_saved_tensors(ctx, tensors)
        gradients = call_without_double_backward("A fused layer", _run_backward_body, *options, *tensors)
        return None, None, None, *gradients


def _apply_composite(args: _CompositeArgs) -> BlockResults:
    parameters, inputs, state, down_state, config = args
    *results, _ = _Block.apply(config, torch.is_grad_enabled(), (*state, *down_state), *parameters, *inputs)
    return BlockResults(*results)


_block_op = define_composite_op("block", _CompositeArgs, BlockResults, _apply_composite)
# `Function.apply` only adds support for function transforms, and `needs_dispatcher` rules those out.
_apply_node: Callable[..., tuple] = super(torch.autograd.Function, _Block).apply


def apply_block(config: BlockConfig, tensors: tuple, states: _Tensors) -> tuple:
    """Return a tuple that starts with the fields of `BlockResults`. `_run_forward_body` describes the tensors."""
    if not needs_dispatcher(tensors):
        return _apply_node(config, torch.is_grad_enabled(), states, *tensors)
    parameters = BlockParameters(*tensors[:_PARAMETER_COUNT])
    inputs = BlockInputs(*tensors[_PARAMETER_COUNT:])
    state = Fp8LinearState(*states[:_STATE_SIZE])
    return _block_op(_CompositeArgs(parameters, inputs, state, DownState(*states[_STATE_SIZE:]), config))
