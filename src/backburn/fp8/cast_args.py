"""The arguments and outputs of a cast to FP8, as every backend receives them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from backburn.fp8.recipes import INPUT
from backburn.ops.activation.args import ActivationBackwardArgs, ActivationFunction, ActivationGradients
from backburn.quantization.formats import Granularity, Quantized, get_matrix_shape, get_scale_shape
from backburn.runtime.tensor_utils import allocate_like, cdiv

NormName = Literal["layer_norm", "rms_norm"]


class CastInputs(NamedTuple):
    """The values to cast: `x` itself, or a concatenation, norm or activation of it, which is never stored."""

    x: Tensor
    norm: NormName | None = None
    activation: ActivationFunction | None = None  # None if `norm` is set
    weight: Tensor | None = None
    bias: Tensor | None = None
    up: Tensor | None = None
    # If this is set, the values are the activation's input gradients: the gate's columns, then those of `up`.
    dy: Tensor | None = None
    is_gate_up_packed: bool = False  # whether the last dimension of `x` holds the gate and then `up`
    eps: float = 0.0
    zero_centered: bool = False
    residual: Tensor | None = None  # the norm's input is `x + residual`, which is stored in `CastOutputs.h`
    # Matrices that follow the matrix `x` along `concatenation_dim`.
    second_part: Tensor | None = None
    third_part: Tensor | None = None
    concatenation_dim: int = 0

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.x, self.second_part, self.third_part) if part is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values to cast."""
        if self.second_part is not None:
            size = sum(part.shape[self.concatenation_dim] for part in self.parts)
            return (size, self.x.shape[1]) if self.concatenation_dim == 0 else (self.x.shape[0], size)
        if self.dy is None and self.is_gate_up_packed:
            return *self.x.shape[:-1], self.x.shape[-1] // 2
        if self.dy is not None and self.up is not None:
            return *self.x.shape[:-1], self.x.shape[-1] * 2
        return self.x.shape


def concatenate_inputs(matrices: Sequence[Tensor], dim: int) -> CastInputs:
    """Return the inputs of a cast of `torch.cat(matrices, dim)`, for up to three matrices."""
    first, second, third, *_ = *([x for x in matrices if x.shape[dim]] or matrices[:1]), None, None
    assert first is not None
    return CastInputs(first, second_part=second, third_part=third, concatenation_dim=dim)


class CastConfig(NamedTuple):
    """How to scale the values, and which outputs to produce."""

    dtype: torch.dtype
    granularity: Granularity
    needs_rowwise: bool = True  # whether to produce `data`
    needs_transposed: bool = False  # whether to produce `data_t`
    column_sum_dtype: torch.dtype | None = None  # None omits `column_sum`
    size_multiple: int = 1  # both dimensions of the FP8 outputs are padded with zeros to a multiple of this
    scale: Tensor | None = None  # None computes the scale from the amax
    is_delayed: bool = False  # whether an element of `scale` that is not positive and finite counts as None
    tensor_role: int = INPUT  # the index into `scale` and into the running amax
    known_amax: Tensor | None = None  # the `amax` output of an earlier cast of the same values

    @property
    def needs_amax_pass(self) -> bool:
        """Whether a separate pass must compute the amax. A block fits in one tile, so it needs no such pass."""
        may_lack_scale = self.scale is None or self.is_delayed
        return may_lack_scale and self.known_amax is None and self.granularity in ("tensor", "row")

    def get_padded_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        row_count, column_count = get_matrix_shape(shape)
        multiple = self.size_multiple
        return cdiv(row_count, multiple) * multiple, cdiv(column_count, multiple) * multiple


class CastOutputs(NamedTuple):
    data: Tensor | None = None
    scale_inv: Tensor | None = None
    data_t: Tensor | None = None
    scale_inv_t: Tensor | None = None
    column_sum: Tensor | None = None
    # The amax pass updates this maximum: one for the tensor, or one for each row and then one for each column.
    amax: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None
    h: Tensor | None = None


class PendingCast(NamedTuple):
    """A cast whose outputs are allocated and not yet written."""

    outputs: CastOutputs
    inputs: CastInputs
    config: CastConfig
    running_amax: Tensor | None


def make_quantized(data: Tensor | None, scale_inv: Tensor | None, granularity: Granularity) -> Quantized:
    """Wrap a pair of optional outputs that the cast is known to have produced."""
    assert data is not None
    assert scale_inv is not None
    return Quantized(data, scale_inv, granularity)


def allocate_outputs(inputs: CastInputs, config: CastConfig, provided: CastOutputs | None = None) -> CastOutputs:
    """Return `provided` with each missing output allocated. Only `amax` is initialized, to 0."""
    x = inputs.x
    shape = inputs.shape
    row_count, column_count = config.get_padded_shape(shape)
    data, scale_inv, data_t, scale_inv_t, column_sum, amax, mean, rstd, h = provided or CastOutputs()
    if config.needs_rowwise and data is None:
        data = x.new_empty((row_count, column_count), dtype=config.dtype)
    if config.needs_rowwise and scale_inv is None:
        scale_inv = allocate_scale_inv(x, config.granularity, row_count, column_count)
    if config.needs_transposed and data_t is None:
        data_t = x.new_empty((column_count, row_count), dtype=config.dtype)
    if config.needs_transposed and scale_inv_t is None:
        scale_inv_t = allocate_scale_inv(x, config.granularity, column_count, row_count)
    if config.column_sum_dtype is not None and column_sum is None:
        _, unpadded_column_count = get_matrix_shape(shape)
        column_sum = x.new_empty(unpadded_column_count, dtype=config.column_sum_dtype)
    if config.needs_amax_pass and amax is None:
        amax = x.new_zeros((row_count + column_count if config.granularity == "row" else 1,), dtype=torch.float32)
    if inputs.norm == "layer_norm" and mean is None:
        mean = x.new_empty(x.shape[:-1], dtype=torch.float32)
    if inputs.norm is not None and rstd is None:
        rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    if h is None:
        h = allocate_like(inputs.residual)
    return CastOutputs(data, scale_inv, data_t, scale_inv_t, column_sum, amax, mean, rstd, h)


def allocate_scale_inv(x: Tensor, granularity: Granularity, row_count: int, column_count: int) -> Tensor:
    shape = get_scale_shape(granularity, row_count, column_count)
    if granularity == "block":  # cuBLAS requires these scales in column-major order
        return x.new_empty_strided(shape, (1, row_count), dtype=torch.float32)
    return x.new_empty(shape, dtype=torch.float32)


def make_activation_backward_args(inputs: CastInputs) -> ActivationBackwardArgs:
    """Return the arguments of the unfused activation backward that computes the values of `inputs`."""
    assert inputs.activation is not None
    assert inputs.dy is not None
    return ActivationBackwardArgs(
        inputs.dy, inputs.x, inputs.up, inputs.bias, inputs.activation, inputs.is_gate_up_packed
    )


def split_activation_gradients(gradients: Tensor, inputs: CastInputs) -> ActivationGradients:
    """Return the views of `gradients`, a tensor of `inputs.shape`, that the unfused activation backward writes."""
    dx, d_up = (gradients, None) if inputs.up is None else gradients.tensor_split(2, -1)
    return ActivationGradients(dx, d_up, d_bias=None)
