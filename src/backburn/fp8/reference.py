"""The casts and the delayed-scaling update in plain PyTorch. This is their specification, and CPU tensors run it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.fp8.cast_args import (
    CastConfig,
    CastInputs,
    CastOutputs,
    make_activation_backward_args,
    split_activation_gradients,
)
from backburn.fp8.recipes import ScalePolicy
from backburn.ops.activation.args import ActivationArgs
from backburn.ops.activation.reference import run_activation, run_activation_backward
from backburn.ops.norm.args import NormArgs, NormOutputs
from backburn.ops.norm.reference import run_norm
from backburn.quantization.formats import (
    FP8_MAX,
    MAX_SCALE,
    SCALE_GROUP_SHAPES,
    Granularity,
    expand_scales_to_elements,
    flatten_to_matrix,
    get_scale_shape,
)


def cast(outputs: CastOutputs, inputs: CastInputs, config: CastConfig, running_amax: Tensor | None) -> None:
    x = flatten_to_matrix(_compute_values(inputs, outputs))
    if outputs.column_sum is not None:
        outputs.column_sum.copy_(x.sum(0))
    row_count, column_count = config.get_padded_shape(x.shape)
    x = F.pad(x, (0, column_count - x.shape[1], 0, row_count - x.shape[0]))
    for data, scale_inv, matrix in ((outputs.data, outputs.scale_inv, x), (outputs.data_t, outputs.scale_inv_t, x.T)):
        if data is not None and scale_inv is not None:
            _quantize_matrix(data, scale_inv, matrix, config)
    if outputs.amax is not None:
        matrices = (x, x.T) if config.granularity == "row" else (x,)
        amaxes = torch.cat([_compute_amaxes(matrix, config.granularity).flatten() for matrix in matrices])
        outputs.amax.copy_(outputs.amax.maximum(amaxes))
    if running_amax is not None:
        # `.data` keeps the version counter, as the kernel does, since a backward pass may have saved this tensor.
        amax = running_amax.data.view(-1)[config.tensor_role]
        amax.copy_(amax.maximum(_compute_amaxes(x, "tensor")))


def _compute_values(inputs: CastInputs, outputs: CastOutputs) -> Tensor:
    """Return the values to cast in float32, and write the statistics of a norm to `outputs`."""
    x = inputs.x
    if inputs.second_part is not None:
        return torch.cat([part.float() for part in inputs.parts], inputs.concatenation_dim)
    if inputs.norm is None and inputs.activation is None:
        return x.float()
    y = x.new_empty(inputs.shape, dtype=torch.float32)
    if inputs.activation is None:
        assert outputs.rstd is not None
        args = NormArgs(
            x, inputs.residual, weight=inputs.weight, bias=inputs.bias, seed=None, dropout_p=0.0, eps=inputs.eps,
            is_layer_norm=inputs.norm == "layer_norm", zero_centered=inputs.zero_centered,
        )  # fmt: skip
        run_norm(NormOutputs(y, outputs.h, outputs.mean, outputs.rstd), args)
    elif inputs.dy is None:
        run_activation(y, ActivationArgs(x, inputs.up, inputs.bias, inputs.activation, inputs.is_gate_up_packed))
    else:
        run_activation_backward(split_activation_gradients(y, inputs), make_activation_backward_args(inputs))
    return y


def _quantize_matrix(data: Tensor, scale_inv: Tensor, matrix: Tensor, config: CastConfig) -> None:
    fp8_max = FP8_MAX[config.dtype]
    scale = _compute_scale(_compute_amaxes(matrix, config.granularity), fp8_max, margin=0, fallback=1.0)
    if config.scale is not None:
        provided_scale = config.scale.view(-1)[config.tensor_role]
        if config.is_delayed:
            scale = provided_scale.where((provided_scale > 0) & provided_scale.isfinite(), scale)
        else:
            scale = provided_scale
    scaled = (matrix * expand_scales_to_elements(scale, config.granularity, *matrix.shape)).clamp(-fp8_max, fp8_max)
    data.copy_(scaled.where(matrix.isfinite(), torch.nan).reshape(data.shape))
    scale_inv.copy_(1 / scale)


def round_to_fp8(matrix: Tensor, dtype: torch.dtype, granularity: Granularity) -> Tensor:
    """Return the values that the float32 `matrix` has after a cast with current scales."""
    fp8_max = FP8_MAX[dtype]
    scale = _compute_scale(_compute_amaxes(matrix, granularity), fp8_max, margin=0, fallback=1.0)
    scales = expand_scales_to_elements(scale, granularity, *matrix.shape)
    rounded = (matrix * scales).clamp(-fp8_max, fp8_max).to(dtype).float() / scales
    return rounded.where(matrix.isfinite(), torch.nan)


def _compute_amaxes(matrix: Tensor, granularity: Granularity) -> Tensor:
    """Return the amax of each group of elements that share a scale."""
    row_count, column_count = matrix.shape
    scale_shape = get_scale_shape(granularity, row_count, column_count)
    if not matrix.numel():
        return matrix.new_zeros(scale_shape)
    if granularity == "tensor":
        return matrix.abs().amax()
    row_groups, column_groups = scale_shape
    group_rows, group_columns = (size or column_count for size in SCALE_GROUP_SHAPES[granularity])
    padded = F.pad(
        matrix.abs(), (0, column_groups * group_columns - column_count, 0, row_groups * group_rows - row_count)
    )
    return padded.reshape(row_groups, group_rows, column_groups, group_columns).amax((1, 3))


def _compute_scale(amax: Tensor, fp8_max: Tensor | float, margin: float, fallback: Tensor | float) -> Tensor:
    # The dividend is a tensor, because PyTorch rounds twice when it divides a number by a tensor.
    scale = (torch.zeros_like(amax) + fp8_max) / amax * 2.0**-margin
    return torch.where((amax > 0) & amax.isfinite(), scale.clamp(max=MAX_SCALE), fallback)


def update_history_and_scale(
    history: Tensor, scale: Tensor, current_amax: Tensor, fp8_max: Tensor | float, policy: ScalePolicy
) -> None:
    # An inf or NaN from a checkpoint must not freeze the scale.
    earlier_amaxes = history[1:].where(history[1:].isfinite(), 0)
    amax = current_amax if policy.use_most_recent else torch.cat([current_amax[None], earlier_amaxes]).amax(0)
    scale.copy_(_compute_scale(amax, fp8_max, policy.margin, fallback=scale))
    history.copy_(torch.cat([earlier_amaxes, current_amax.where(current_amax.isfinite(), 0)[None]]))
    history[0] = 0


def update_scales(
    history: Tensor, scale: Tensor, scale_inv: Tensor, refresh: Tensor | None, fp8_max: float, policy: ScalePolicy
) -> None:
    update_history_and_scale(history, scale, history[0], fp8_max, policy)
    scale_inv.copy_(1 / scale if refresh is None else (1 / scale).where(refresh, scale_inv))
