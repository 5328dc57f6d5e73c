"""The GEMMs of a block in 16 bits, float32 or float64. `blocks.quantized` has the same functions."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from backburn.blocks.args import BlockArgs, BlockBackwardArgs, BlockGradients, BlockOutputs, BlockSpec
from backburn.blocks.norm import compute_projection_input, get_norm_input
from backburn.blocks.rotary import backpropagate_rotary
from backburn.matmul.cublas import run_gemm
from backburn.matmul.dispatch import select_gemm_backend
from backburn.matmul.layout import get_padded_width
from backburn.mlp import unfused
from backburn.mlp.args import MlpParams, Preactivation
from backburn.primitives.alignment import is_aligned
from backburn.quantization.formats import flatten_to_matrix, get_matrix_shape
from backburn.runtime.tensor_utils import allocate_like

# Where the Hopper GEMM's tiles keep less than this fraction of the SMs busy, cuBLAS is faster despite its extra passes.
_MIN_SM_UTILIZATION = 0.8
_MIN_SM_UTILIZATION_FOR_SKIP = 0.9  # a skip connection's extra pass is short


def _should_fuse(spec: BlockSpec, result_shape: Sequence[int], min_utilization: float) -> bool:
    """Return whether a GEMM runs on the Hopper GEMM."""
    row_count, column_count = result_shape
    parameters = spec.parameters
    config = spec.config
    backend = select_gemm_backend(config.backend, parameters.weight0.device, config.dtype)
    if backend != "hopper" or row_count == 0 or any(x is not None and x.numel() == 0 for x in parameters[:4]):
        return False
    from backburn.matmul.hopper.host import get_sm_utilization

    return config.backend == "hopper" or get_sm_utilization(row_count, column_count) >= min_utilization


def _make_mlp_params(spec: BlockSpec, biases: Sequence[Tensor | None] = (None, None)) -> MlpParams:
    gate_weight, up_weight, _, down_weight, *_ = spec.parameters
    gate_bias, up_bias, *_ = biases
    config = spec.config
    assert down_weight is not None
    assert config.activation is not None
    if config.is_gated and up_weight is None:
        gate_weight, up_weight = gate_weight.tensor_split(2)
        gate_bias, up_bias = (None, None) if gate_bias is None else gate_bias.tensor_split(2)
    return MlpParams(gate_weight, up_weight, down_weight, config.activation, config.backend, gate_bias, up_bias)


def _select_mlp_module(spec: BlockSpec, params: MlpParams, row_count: int, column_count: int) -> ModuleType:
    is_supported = params.up_weight is not None and params.gate_bias is None and params.up_bias is None
    if not (_should_fuse(spec, (row_count, column_count), _MIN_SM_UTILIZATION) and is_supported):
        return unfused
    from backburn.mlp import hopper

    return hopper


def _split_preactivation(packed: Tensor, params: MlpParams) -> Preactivation:
    """Each half of `packed` is padded to whole cache lines. The padding is never read."""
    size = params.gate_weight.shape[0]
    up_start = packed.shape[1] // 2
    return Preactivation(packed[:, :size], None if params.up_weight is None else packed[:, up_start : up_start + size])


def allocate_outputs(outputs: BlockOutputs, args: BlockArgs) -> BlockOutputs:
    """Return `outputs` with the tensors that depend on the precision."""
    x = args.inputs.x
    parameters, _, _, config, plan = args.spec
    if config.has_norm and plan.d_weight_dtype is not None:
        outputs = outputs._replace(saved_input=allocate_like(x, config.dtype))
    if parameters.down_weight is not None and plan.needs_backward:
        row_count, _ = get_matrix_shape(x.shape)
        width = get_padded_width(parameters.down_weight.shape[1], config.dtype) * (2 if config.is_gated else 1)
        outputs = outputs._replace(preactivation=x.new_empty((row_count, width), dtype=config.dtype))
    return outputs


def compute_projections(outputs: BlockOutputs, args: BlockArgs) -> None:
    x = flatten_to_matrix(compute_projection_input(outputs, args))
    for y, weight, bias in zip(outputs[:3], args.spec.parameters[:3], args.inputs.biases, strict=True):
        if y is not None and weight is not None:
            run_gemm(y, x, weight, bias)


def compute_mlp(outputs: BlockOutputs, args: BlockArgs) -> None:
    spec = args.spec
    params = _make_mlp_params(spec, args.inputs.biases)
    x = flatten_to_matrix(compute_projection_input(outputs, args))
    preactivation = None if outputs.preactivation is None else _split_preactivation(outputs.preactivation, params)
    module = _select_mlp_module(spec, params, x.shape[0], 2 * params.gate_weight.shape[0])
    hidden = module.compute_hidden(params, x, preactivation)
    y = flatten_to_matrix(outputs.y0)
    h = flatten_to_matrix(get_norm_input(outputs, args)) if spec.config.adds_skip else None
    if h is not None and h.dtype == hidden.dtype and _should_fuse(spec, y.shape, _MIN_SM_UTILIZATION_FOR_SKIP):
        from backburn.matmul.hopper.host import GemmProblem, store_gemm

        store_gemm(y, GemmProblem([(hidden, params.down_weight)]), bias=args.inputs.down_bias, residual=h)
        return
    run_gemm(y, hidden, params.down_weight, args.inputs.down_bias)
    if h is not None:
        y.add_(h)


def _compute_weight_gradients(d_weight: Tensor, dys: Sequence[Tensor], x: Tensor) -> None:
    for rows, dy in zip(d_weight.split_with_sizes([dy.shape[1] for dy in dys]), dys, strict=True):
        torch.mm(dy.T, x, out=rows)


def _compute_bias_gradients(d_bias: Tensor, dys: Sequence[Tensor]) -> None:
    for columns, dy in zip(d_bias.split_with_sizes([dy.shape[1] for dy in dys]), dys, strict=True):
        torch.sum(dy, 0, out=columns)


def _compute_input_gradient(dx: Tensor, spec: BlockSpec, dys: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    dx = flatten_to_matrix(dx)
    if len(dys) > 1 and dx.itemsize == 2 and _should_fuse(spec, dx.shape, _MIN_SM_UTILIZATION):
        from backburn.matmul.hopper.host import GemmProblem, store_gemm

        store_gemm(dx, GemmProblem([(dy, weight.T) for dy, weight in zip(dys, weights, strict=True)]))
        return
    torch.mm(dys[0], weights[0], out=dx)
    for dy, weight in zip(dys[1:], weights[1:], strict=True):
        dx.addmm_(dy, weight)


def backpropagate_projections(gradients: BlockGradients, d_input: Tensor | None, args: BlockBackwardArgs) -> None:
    """Write `d_input` and the gradients of the projections' parameters."""
    spec = args.spec
    dys = backpropagate_rotary(gradients, args)
    if gradients.d_weight is not None and args.saved.saved_input is not None:
        trainable_dys = [dy for dy, is_trainable in zip(dys, spec.plan.is_trainable, strict=True) if is_trainable]
        _compute_weight_gradients(gradients.d_weight, trainable_dys, flatten_to_matrix(args.saved.saved_input))
    if gradients.d_bias is not None:
        _compute_bias_gradients(gradients.d_bias, dys)
    if d_input is not None:
        _compute_input_gradient(d_input, spec, dys, spec.parameters.weights)


def backpropagate_mlp(gradients: BlockGradients, d_input: Tensor | None, args: BlockBackwardArgs) -> None:
    spec = args.spec
    packed = args.saved.preactivation
    assert packed is not None
    params = _make_mlp_params(spec)
    preactivation = _split_preactivation(packed, params)
    dy = flatten_to_matrix(args.dy0).to(spec.config.dtype)
    if gradients.d_down_bias is not None:
        _compute_bias_gradients(gradients.d_down_bias, [dy])
    if not spec.plan.needs_projection_gradients:
        if gradients.d_down_weight is not None:
            torch.mm(dy.T, unfused.apply_activation(params, preactivation), out=gradients.d_down_weight)
        return

    # Each gradient depends only on the pre-activations at its own position, so it can replace them.
    is_in_place = args.may_overwrite_saved and packed.is_contiguous() and is_aligned(packed)
    d_packed = packed if is_in_place else allocate_like(packed)
    d_preactivation = _split_preactivation(d_packed, params)
    module = _select_mlp_module(spec, params, *preactivation.gate.shape)
    needs_hidden = gradients.d_down_weight is not None
    hidden = module.compute_preactivation_gradients(d_preactivation, params, dy, preactivation, needs_hidden)
    if hidden is not None:
        torch.mm(dy.T, hidden, out=gradients.d_down_weight)
    del hidden

    dys = [x for x in d_preactivation if x is not None]
    weights = [x for x in (params.gate_weight, params.up_weight) if x is not None]
    is_contiguous = d_packed.shape[1] == sum(spec.parameters.widths)  # then one GEMM covers both halves
    if gradients.d_weight is not None and args.saved.saved_input is not None:
        if all(spec.plan.is_trainable):
            trainable_dys = [d_packed] if is_contiguous else dys
        else:
            trainable_dys = [dys[spec.plan.is_trainable.index(True)]]
        _compute_weight_gradients(gradients.d_weight, trainable_dys, flatten_to_matrix(args.saved.saved_input))
    if gradients.d_bias is not None:
        _compute_bias_gradients(gradients.d_bias, dys)
    if d_input is not None and is_contiguous and spec.parameters.weight1 is None:
        _compute_input_gradient(d_input, spec, [d_packed], spec.parameters.weights)
    elif d_input is not None:
        _compute_input_gradient(d_input, spec, dys, weights)
