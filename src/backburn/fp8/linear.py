"""The three GEMMs of a linear layer in FP8, and the casts of their operands. Every FP8 block is built from these.

Each operand is written directly in FP8 by the kernel that computes it. A layer saves its input only as the transposed
FP8 copy that the weight gradient needs. It saves no FP8 copy of its weight, which would cancel the memory savings of a
sharded model. These functions bypass the dispatcher, so they run inside an operator.

Casts are prepared and then written together, so that a pass casts its activation and its weights in one launch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backburn.fp8.cast_args import (
    CastConfig,
    CastInputs,
    CastOutputs,
    PendingCast,
    allocate_outputs,
    allocate_scale_inv,
    concatenate_inputs,
    make_quantized,
)
from backburn.fp8.cast_op import write_casts
from backburn.fp8.recipes import WEIGHT, get_fp8_dtype, get_tensor_granularity
from backburn.matmul.cublas import FP8_SIZE_MULTIPLE, run_gemm
from backburn.matmul.dispatch import select_gemm_backend
from backburn.matmul.layout import has_aligned_rows
from backburn.quantization.formats import Granularity, Quantized, flatten_to_matrix
from backburn.runtime.backends import BackendName
from backburn.runtime.tensor_utils import cdiv

# A cuBLAS call takes about 100 microseconds more CPU time than the Hopper GEMM, which is slower on the GPU. So the
# latter runs a GEMM that is about that short, unless its idle SMs would cost over a quarter of that time.
_MAX_LAUNCH_BOUND_PRODUCT_COUNT = 8e10
_MAX_IDLE_PRODUCT_COUNT = 2e10
# The Hopper GEMM saves a residual's separate pass, which is worthwhile if it keeps this fraction of the SMs busy.
_MIN_SM_UTILIZATION = 0.9


class Fp8LinearState(NamedTuple):
    """The tensors that a layer keeps between calls: its delayed-scaling state, and its cached FP8 weight."""

    scale: Tensor | None = None
    running_amax: Tensor | None = None
    weight_data: Tensor | None = None
    weight_scale_inv: Tensor | None = None
    weight_data_t: Tensor | None = None
    weight_scale_inv_t: Tensor | None = None


class LinearParams(NamedTuple):
    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None
    state: Fp8LinearState = Fp8LinearState()


class Fp8Linear(NamedTuple):
    """A linear layer whose weight is the concatenation of up to three matrices along the output features."""

    weights: Sequence[Tensor]
    state: Fp8LinearState
    granularity: Granularity  # of the recipe
    backend: BackendName | None
    # Zeros of `get_weight_amax_size`, in which the forward pass leaves the weight's amax for the backward pass.
    weight_amax: Tensor | None = None


def pad_size(size: int) -> int:
    return cdiv(size, FP8_SIZE_MULTIPLE) * FP8_SIZE_MULTIPLE


def get_weight_amax_size(weights: Sequence[Tensor], granularity: Granularity) -> int:
    if granularity == "row":
        return pad_size(sum(weight.shape[0] for weight in weights)) + pad_size(weights[0].shape[1])
    return 1 if granularity == "tensor" else 0


def allocate_operand(
    like: Tensor, row_count: int, column_count: int, granularity: Granularity, tensor_role: int
) -> Quantized:
    """Return an uninitialized padded GEMM operand for an activation or a gradient, on the device of `like`."""
    shape = pad_size(row_count), pad_size(column_count)
    data = like.new_empty(shape, dtype=get_fp8_dtype(granularity, tensor_role))
    return Quantized(data, allocate_scale_inv(like, granularity, *shape), granularity)


def prepare_cast(
    layer: Fp8Linear,
    inputs: CastInputs,
    tensor_role: int,
    provided: CastOutputs | None = None,
    *,
    needs_rowwise: bool = True,
    needs_transposed: bool = False,
    known_amax: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> PendingCast:
    """Allocate the cast of a layer's tensor that the recipe prescribes for `tensor_role`, padded for cuBLAS.

    The cast also writes every tensor of `provided`. `dtype` overrides the recipe's FP8 format.
    """
    state = layer.state
    config = CastConfig(
        dtype or get_fp8_dtype(layer.granularity, tensor_role),
        get_tensor_granularity(layer.granularity, tensor_role),
        needs_rowwise,
        needs_transposed,
        size_multiple=FP8_SIZE_MULTIPLE,
        scale=state.scale,
        is_delayed=state.scale is not None,
        tensor_role=tensor_role,
        known_amax=known_amax,
    )
    return PendingCast(allocate_outputs(inputs, config, provided), inputs, config, state.running_amax)


def cast_operand(
    layer: Fp8Linear, inputs: CastInputs, tensor_role: int, provided: CastOutputs | None = None, **options: Any
) -> CastOutputs:
    """Run the cast that `prepare_cast` returns for these arguments."""
    cast = prepare_cast(layer, inputs, tensor_role, provided, **options)
    write_casts([cast], layer.backend)
    return cast.outputs


def prepare_weight_cast(layer: Fp8Linear, casts: list[PendingCast]) -> Fp8Linear:
    """Return `layer` with the weight for the forward pass. Unless that is cached, append its cast to `casts`."""
    if layer.state.weight_data is not None:
        return layer
    cast = prepare_cast(layer, concatenate_inputs(layer.weights, 0), WEIGHT, CastOutputs(amax=layer.weight_amax))
    casts.append(cast)
    state = layer.state._replace(weight_data=cast.outputs.data, weight_scale_inv=cast.outputs.scale_inv)
    return layer._replace(state=state)


def prepare_transposed_weight_cast(layer: Fp8Linear, casts: list[PendingCast]) -> Fp8Linear:
    """`prepare_weight_cast` for the input gradient. The forward pass must have run on the same `layer.weight_amax`."""
    if layer.state.weight_data_t is not None:
        return layer
    # A cast with a known delayed scale computes no amax, and that scale may expire before the backward pass.
    known_amax = layer.weight_amax if layer.state.scale is None else None
    inputs = concatenate_inputs(layer.weights, 0)
    cast = prepare_cast(layer, inputs, WEIGHT, needs_rowwise=False, needs_transposed=True, known_amax=known_amax)
    casts.append(cast)
    state = layer.state._replace(weight_data_t=cast.outputs.data_t, weight_scale_inv_t=cast.outputs.scale_inv_t)
    return layer._replace(state=state)


def get_rowwise(outputs: CastOutputs, layer: Fp8Linear) -> Quantized:
    return make_quantized(outputs.data, outputs.scale_inv, layer.granularity)


def get_transposed(outputs: CastOutputs, layer: Fp8Linear) -> Quantized:
    return make_quantized(outputs.data_t, outputs.scale_inv_t, layer.granularity)


def get_weight(layer: Fp8Linear) -> Quantized:
    state = layer.state
    return make_quantized(state.weight_data, state.weight_scale_inv, get_tensor_granularity(layer.granularity, WEIGHT))


def get_transposed_weight(layer: Fp8Linear) -> Quantized:
    granularity = get_tensor_granularity(layer.granularity, WEIGHT)
    return make_quantized(layer.state.weight_data_t, layer.state.weight_scale_inv_t, granularity)


def supports_hopper_gemm(layer: Fp8Linear, dtype: torch.dtype) -> bool:
    """Return whether the Hopper GEMM can compute the layer's results in `dtype`."""
    if layer.granularity != "tensor" or dtype.itemsize != 2:
        return False
    return select_gemm_backend(layer.backend, layer.weights[0].device, dtype) == "hopper"


def _should_use_hopper_gemm(layer: Fp8Linear, out: Tensor, k: int, residual: Tensor | None) -> bool:
    if not (supports_hopper_gemm(layer, out.dtype) and out.numel() and k and has_aligned_rows(out)):
        return False
    from backburn.matmul.hopper.host import get_sm_utilization

    utilization = get_sm_utilization(*out.shape)
    product_count = out.numel() * k
    idle_product_count = product_count * (1 / utilization - 1)
    is_launch_bound = product_count <= _MAX_LAUNCH_BOUND_PRODUCT_COUNT and idle_product_count <= _MAX_IDLE_PRODUCT_COUNT
    if residual is None:
        return is_launch_bound
    return residual.itemsize == 2 and (is_launch_bound or utilization >= _MIN_SM_UTILIZATION)


def _run_gemm(
    layer: Fp8Linear,
    out: Tensor,
    a: Quantized,
    b: Quantized,
    *,
    use_fast_accumulation: bool,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    out = flatten_to_matrix(out)
    residual = None if residual is None else flatten_to_matrix(residual)
    if _should_use_hopper_gemm(layer, out, a.data.shape[1], residual):
        from backburn.fp8.kernels.epilogue import store_scaled_gemm

        store_scaled_gemm(out, a, b, bias, residual, promotes_accumulation=not use_fast_accumulation)
        return
    run_gemm(out, a, b, bias, use_fast_accumulation=use_fast_accumulation)
    if residual is not None:
        out.add_(residual)


def compute_output(
    y: Tensor, layer: Fp8Linear, x: Quantized, bias: Tensor | None, residual: Tensor | None = None
) -> None:
    """Write `x @ weight.T + bias + residual` to the contiguous `y`."""
    _run_gemm(layer, y, x, get_weight(layer), use_fast_accumulation=True, bias=bias, residual=residual)


def compute_input_gradient(dx: Tensor, layer: Fp8Linear, dy: Quantized) -> None:
    _run_gemm(layer, dx, dy, get_transposed_weight(layer), use_fast_accumulation=False)


def compute_weight_gradient(
    d_weight: Tensor, layer: Fp8Linear, dy_t: Quantized, x_t: Quantized, is_trainable: Sequence[bool] = (True,)
) -> None:
    """Write the gradients of the weights that `is_trainable` selects to consecutive rows of `d_weight`."""
    if all(is_trainable):
        _run_gemm(layer, d_weight, dy_t, x_t, use_fast_accumulation=False)
        return
    dy_start = out_start = 0
    for weight, needs_gradient in zip(layer.weights, is_trainable, strict=True):
        row_count = weight.shape[0]
        if needs_gradient:
            rows = slice(dy_start, dy_start + row_count)
            scale_inv = dy_t.scale_inv if dy_t.granularity == "tensor" else dy_t.scale_inv[rows]
            dy_rows = Quantized(dy_t.data[rows], scale_inv, dy_t.granularity)
            _run_gemm(layer, d_weight[out_start : out_start + row_count], dy_rows, x_t, use_fast_accumulation=False)
            out_start += row_count
        dy_start += row_count
