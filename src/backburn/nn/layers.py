"""Subclasses of `torch.nn.LayerNorm`, `RMSNorm` and `Dropout` that run backburn's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backburn.ops.dropout.interface import dropout
from backburn.ops.norm.interface import layer_norm, rms_norm
from backburn.runtime.tensor_utils import get_accumulation_dtype


class LayerNorm(torch.nn.LayerNorm):
    """A drop-in replacement for `torch.nn.LayerNorm`. Under autocast, its output keeps the dtype of the input."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:  # `torch.nn.TransformerEncoder` creates nested tensors for inference
            return super().forward(input)
        x = _flatten_normalized_dims(input, self.normalized_shape)
        y = layer_norm(x, _flatten_parameter(self.weight), _flatten_parameter(self.bias), self.eps)
        return _restore_shape(y, input.shape)


class RMSNorm(torch.nn.RMSNorm):
    """A drop-in replacement for `torch.nn.RMSNorm`. Under autocast, its output keeps the dtype of the input."""

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(get_accumulation_dtype(x)).eps if self.eps is None else self.eps
        y = rms_norm(_flatten_normalized_dims(x, self.normalized_shape), _flatten_parameter(self.weight), eps)
        return _restore_shape(y, x.shape)


class Dropout(torch.nn.Dropout):
    """A drop-in replacement for `torch.nn.Dropout` that saves no mask. Its random mask differs from PyTorch's."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return super().forward(input)
        output = dropout(input, self.p, self.training)
        return input.copy_(output) if self.inplace and output is not input else output


def _flatten_normalized_dims(x: Tensor, normalized_shape: Sequence[int]) -> Tensor:
    if x.shape[-len(normalized_shape) :] != normalized_shape:
        raise ValueError(
            f"the input's shape must end in normalized_shape, {tuple(normalized_shape)}, got {tuple(x.shape)}"
        )
    return x.flatten(-len(normalized_shape))


def _flatten_parameter(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()


def _restore_shape(y: Tensor, input_shape: Sequence[int]) -> Tensor:
    return y if y.dim() == len(input_shape) else y.view(input_shape)
