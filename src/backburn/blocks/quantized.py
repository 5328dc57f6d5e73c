"""The GEMMs of a block in FP8. `blocks.high_precision` has the same functions.

The projections are one `Fp8Linear`, so they share their quantized input and each of their three GEMMs.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.blocks.args import BlockArgs, BlockBackwardArgs, BlockGradients, BlockOutputs, BlockSpec
from backburn.blocks.norm import get_norm_input, make_cast_inputs
from backburn.blocks.rotary import backpropagate_rotary
from backburn.fp8 import linear
from backburn.fp8.cast_args import CastInputs, CastOutputs, PendingCast, concatenate_inputs, make_quantized
from backburn.fp8.cast_op import write_casts
from backburn.fp8.linear import Fp8Linear, Fp8LinearState, allocate_operand, cast_operand, get_rowwise, prepare_cast
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT
from backburn.matmul.cublas import FP8_SIZE_MULTIPLE
from backburn.mlp.args import BACKWARD_WORKSPACE_SIZE, BackwardCasts, HiddenAmaxes
from backburn.quantization.formats import Quantized, get_matrix_shape


class _Layers(NamedTuple):
    """A block's layers, and the views of `BlockOutputs.amaxes`. One buffer for those takes one launch to clear."""

    first: Fp8Linear
    down: Fp8Linear
    # Only per-tensor recipes have these.
    input_amax: Tensor | None = None
    hidden_amaxes: HiddenAmaxes | None = None
    backward_zeros: Tensor | None = None  # see `_get_gradient_amaxes`


def _get_amax_sizes(spec: BlockSpec) -> list[int]:
    """Return the sizes of the amaxes of both weights, of the input, of `HiddenAmaxes`, and of the backward pass."""
    parameters = spec.parameters
    granularity = spec.config.granularity
    assert granularity is not None
    if granularity == "tensor":
        return [*[1] * (3 + len(HiddenAmaxes._fields)), 1 + BACKWARD_WORKSPACE_SIZE]
    down_weight = parameters.down_weight
    down_size = 0 if down_weight is None else linear.get_weight_amax_size([down_weight], granularity)
    return [linear.get_weight_amax_size(parameters.weights, granularity), down_size]


def _make_layers(spec: BlockSpec, amaxes: Tensor | None) -> _Layers:
    parameters, state, down_state, config, _ = spec
    granularity = config.granularity
    assert granularity is not None
    views = (None, None) if amaxes is None else amaxes.split_with_sizes(_get_amax_sizes(spec))
    down_weights = [] if parameters.down_weight is None else [parameters.down_weight]
    first = Fp8Linear(parameters.weights, state, granularity, config.backend, views[0])
    down = Fp8Linear(down_weights, Fp8LinearState(*down_state), granularity, config.backend, views[1])
    if len(views) == 2:
        return _Layers(first, down)
    return _Layers(first, down, views[2], HiddenAmaxes(*views[3:-1]), views[-1])


def _is_mlp_fused(spec: BlockSpec, row_count: int) -> bool:
    """Return whether the MLP casts in the epilogues of the Hopper GEMM. It then recomputes the hidden."""
    down_weight = spec.parameters.down_weight
    assert down_weight is not None
    has_delayed_scales = spec.state.scale is not None or spec.down_state.down_scale is not None
    if not spec.config.is_gated or has_delayed_scales or spec.config.has_projection_bias:
        return False
    if row_count == 0 or 0 in (*down_weight.shape, *spec.parameters.weight0.shape):
        return False
    if down_weight.shape[1] % FP8_SIZE_MULTIPLE:
        return False
    return linear.supports_hopper_gemm(_make_layers(spec, amaxes=None).first, spec.config.dtype)


def allocate_outputs(outputs: BlockOutputs, args: BlockArgs) -> BlockOutputs:
    """Return `outputs` with the tensors that depend on the precision."""
    x = args.inputs.x
    parameters, _, _, config, plan = args.spec
    granularity = config.granularity
    assert granularity is not None
    row_count, column_count = get_matrix_shape(x.shape)
    if granularity != "block":
        outputs = outputs._replace(amaxes=x.new_zeros(sum(_get_amax_sizes(args.spec)), dtype=torch.float32))
    if plan.d_weight_dtype is not None:
        input_t = allocate_operand(x, column_count, row_count, granularity, INPUT)
        outputs = outputs._replace(saved_input=input_t.data, saved_input_scale_inv=input_t.scale_inv)
    if parameters.down_weight is not None:
        outputs = outputs._replace(preactivation=x.new_empty((row_count, sum(parameters.widths)), dtype=config.dtype))
        if plan.d_down_weight_dtype is not None and not _is_mlp_fused(args.spec, row_count):
            hidden_t = allocate_operand(x, parameters.down_weight.shape[1], row_count, granularity, INPUT)
            outputs = outputs._replace(hidden_t=hidden_t.data, hidden_scale_inv_t=hidden_t.scale_inv)
    return outputs


def _concatenate_biases(args: BlockArgs) -> Tensor | None:
    weights = args.spec.parameters.weights
    biases = args.inputs.biases[: len(weights)]
    if len(biases) == 1 or all(bias is None for bias in biases):
        return biases[0]
    pairs = zip(weights, biases, strict=True)
    return torch.cat([weight.new_zeros(weight.shape[0]) if bias is None else bias for weight, bias in pairs])


def _cast_input_and_weights(outputs: BlockOutputs, args: BlockArgs) -> tuple[Quantized, _Layers]:
    layers = _make_layers(args.spec, outputs.amaxes)
    provided = CastOutputs(
        data_t=outputs.saved_input,
        scale_inv_t=outputs.saved_input_scale_inv,
        amax=layers.input_amax,
        mean=outputs.mean,
        rstd=outputs.rstd,
        h=outputs.h,
    )
    casts = [prepare_cast(layers.first, make_cast_inputs(args), INPUT, provided)]
    first = linear.prepare_weight_cast(layers.first, casts)
    down = linear.prepare_weight_cast(layers.down, casts) if layers.down.weights else layers.down
    write_casts(casts, first.backend)
    return get_rowwise(casts[0].outputs, first), layers._replace(first=first, down=down)


def _make_activation_inputs(spec: BlockSpec, preactivation: Tensor, d_hidden: Tensor | None = None) -> CastInputs:
    config = spec.config
    return CastInputs(preactivation, activation=config.activation, dy=d_hidden, is_gate_up_packed=config.is_gated)


def compute_projections(outputs: BlockOutputs, args: BlockArgs) -> None:
    x, layers = _cast_input_and_weights(outputs, args)
    linear.compute_output(outputs.y0, layers.first, x, _concatenate_biases(args))


def compute_mlp(outputs: BlockOutputs, args: BlockArgs) -> None:
    config = args.spec.config
    x, layers = _cast_input_and_weights(outputs, args)
    preactivation = outputs.preactivation
    amaxes = layers.hidden_amaxes
    assert preactivation is not None
    assert config.activation is not None
    if amaxes is not None and _is_mlp_fused(args.spec, preactivation.shape[0]):
        from backburn.mlp.fp8_forward import compute_hidden

        hidden = compute_hidden(preactivation, x, linear.get_weight(layers.first), amaxes, config.activation)
    else:
        linear.compute_output(preactivation, layers.first, x, _concatenate_biases(args))
        hidden_amax = None if amaxes is None else amaxes.exact
        provided = CastOutputs(data_t=outputs.hidden_t, scale_inv_t=outputs.hidden_scale_inv_t, amax=hidden_amax)
        hidden_inputs = _make_activation_inputs(args.spec, preactivation)
        hidden = get_rowwise(cast_operand(layers.down, hidden_inputs, INPUT, provided), layers.down)
    del x
    h = get_norm_input(outputs, args) if config.adds_skip else None
    linear.compute_output(outputs.y0, layers.down, hidden, args.inputs.down_bias, residual=h)


def _prepare_gradient_cast(
    layer: Fp8Linear,
    inputs: CastInputs,
    provided: CastOutputs,
    needs_input_gradient: bool,
    d_weight: Tensor | None,
    known_amax: Tensor | None = None,
) -> tuple[list[PendingCast], Fp8Linear]:
    """Return the casts of a layer's backward pass, starting with the output gradient's, and the layer to run it on."""
    cast = prepare_cast(
        layer, inputs, GRAD_OUTPUT, provided,
        needs_rowwise=needs_input_gradient, needs_transposed=d_weight is not None, known_amax=known_amax,
    )  # fmt: skip
    casts = [cast]
    return casts, linear.prepare_transposed_weight_cast(layer, casts) if needs_input_gradient else layer


def _get_gradient_operands(outputs: CastOutputs, layer: Fp8Linear) -> tuple[Quantized | None, Quantized | None]:
    """Return the operand of the input gradient, and the transposed operand of the weight gradient."""
    dy = None if outputs.data is None else get_rowwise(outputs, layer)
    return dy, None if outputs.data_t is None else linear.get_transposed(outputs, layer)


def _run_projection_gemms(
    gradients: BlockGradients,
    d_input: Tensor | None,
    args: BlockBackwardArgs,
    layer: Fp8Linear,
    dy: Quantized | None,
    dy_t: Quantized | None,
) -> None:
    if gradients.d_weight is not None and dy_t is not None:
        x_t = make_quantized(args.saved.saved_input, args.saved.saved_input_scale_inv, layer.granularity)
        linear.compute_weight_gradient(gradients.d_weight, layer, dy_t, x_t, args.spec.plan.is_trainable)
    if d_input is not None and dy is not None:  # this is last, so that the norm's backward finds `d_input` in L2
        linear.compute_input_gradient(d_input, layer, dy)


def _backpropagate_cast_inputs(
    gradients: BlockGradients,
    d_input: Tensor | None,
    args: BlockBackwardArgs,
    layer: Fp8Linear,
    inputs: CastInputs,
    amax: Tensor | None,
    is_amax_known: bool = False,
) -> None:
    provided = CastOutputs(column_sum=gradients.d_bias, amax=None if is_amax_known else amax)
    known_amax = amax if is_amax_known else None
    casts, layer = _prepare_gradient_cast(layer, inputs, provided, d_input is not None, gradients.d_weight, known_amax)
    write_casts(casts, layer.backend)
    _run_projection_gemms(gradients, d_input, args, layer, *_get_gradient_operands(casts[0].outputs, layer))


def _get_gradient_amaxes(args: BlockBackwardArgs, layers: _Layers) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return zeros for the amax of the block's output gradient, and for the workspace of an MLP."""
    zeros = layers.backward_zeros
    if zeros is None:
        return None, None
    if not args.may_overwrite_saved:  # a later backward pass needs them too
        zeros = torch.zeros_like(zeros)
    return zeros[:1], zeros[1:]


def backpropagate_projections(gradients: BlockGradients, d_input: Tensor | None, args: BlockBackwardArgs) -> None:
    layers = _make_layers(args.spec, args.saved.amaxes)
    amax, _ = _get_gradient_amaxes(args, layers)
    has_fused_amax = amax is not None and args.spec.parameters.cos is not None
    dys = backpropagate_rotary(gradients, args, amax)
    if not args.spec.plan.needs_projection_gradients:
        return
    if has_fused_amax and len(dys) > 2:  # attention wrote the gradient of V, so only that needs a pass
        cast_operand(layers.first, CastInputs(dys[2]), GRAD_OUTPUT, CastOutputs(amax=amax), needs_rowwise=False)
    inputs = concatenate_inputs(dys, 1)
    _backpropagate_cast_inputs(gradients, d_input, args, layers.first, inputs, amax, is_amax_known=has_fused_amax)


def backpropagate_mlp(gradients: BlockGradients, d_input: Tensor | None, args: BlockBackwardArgs) -> None:
    saved = args.saved
    spec = args.spec
    layers = _make_layers(spec, saved.amaxes)
    preactivation = saved.preactivation
    assert preactivation is not None
    is_fused = _is_mlp_fused(spec, preactivation.shape[0])
    dy_amax, workspace = _get_gradient_amaxes(args, layers)
    provided = CastOutputs(column_sum=gradients.d_down_bias, amax=dy_amax)
    casts, down = _prepare_gradient_cast(
        layers.down, CastInputs(args.dy0), provided, spec.plan.needs_projection_gradients, gradients.d_down_weight
    )
    first = layers.first
    if is_fused and d_input is not None:  # the fused path has no later cast launch to share
        first = linear.prepare_transposed_weight_cast(first, casts)
    write_casts(casts, down.backend)
    dy, dy_t = _get_gradient_operands(casts[0].outputs, down)
    del casts
    if is_fused:
        layers = layers._replace(first=first, down=down)
        _backpropagate_fused_mlp(gradients, d_input, args, layers, dy, dy_t, workspace)
        return
    if gradients.d_down_weight is not None and dy_t is not None:
        hidden_t = make_quantized(saved.hidden_t, saved.hidden_scale_inv_t, down.granularity)
        linear.compute_weight_gradient(gradients.d_down_weight, down, dy_t, hidden_t)
    if dy is not None:
        d_hidden = preactivation.new_empty(preactivation.shape[0], down.weights[0].shape[1])
        linear.compute_input_gradient(d_hidden, down, dy)
        del dy, dy_t, down
        inputs = _make_activation_inputs(spec, preactivation, d_hidden)
        amax = None if workspace is None else workspace[:1]
        _backpropagate_cast_inputs(gradients, d_input, args, first, inputs, amax)


def _backpropagate_fused_mlp(
    gradients: BlockGradients,
    d_input: Tensor | None,
    args: BlockBackwardArgs,
    layers: _Layers,
    dy: Quantized | None,
    dy_t: Quantized | None,
    workspace: Tensor | None,
) -> None:
    from backburn.mlp.fp8_backward import cast_preactivation_gradient

    first, down, _, amaxes, _ = layers
    preactivation = args.saved.preactivation
    activation = args.spec.config.activation
    assert amaxes is not None
    assert workspace is not None
    assert preactivation is not None
    assert activation is not None
    row_count, packed_size = preactivation.shape
    if dy is None and dy_t is None:
        return
    if dy is None:
        inputs = _make_activation_inputs(args.spec, preactivation)
        outputs = cast_operand(down, inputs, INPUT, needs_rowwise=False, needs_transposed=True, known_amax=amaxes.exact)
        casts = BackwardCasts(None, None, linear.get_transposed(outputs, down))
    else:
        allocate = functools.partial(allocate_operand, preactivation)
        casts = BackwardCasts(
            None if d_input is None else allocate(row_count, packed_size, "tensor", GRAD_OUTPUT),
            None if gradients.d_weight is None else allocate(packed_size, row_count, "tensor", GRAD_OUTPUT),
            None if dy_t is None else allocate(packed_size // 2, row_count, "tensor", INPUT),
        )
        down_weight_t = linear.get_transposed_weight(down)
        cast_preactivation_gradient(casts, dy, down_weight_t, preactivation, amaxes.exact, workspace, activation)
    if gradients.d_down_weight is not None and dy_t is not None and casts.hidden_t is not None:
        linear.compute_weight_gradient(gradients.d_down_weight, down, dy_t, casts.hidden_t)
    _run_projection_gemms(gradients, d_input, args, first, casts.gradient, casts.gradient_t)
