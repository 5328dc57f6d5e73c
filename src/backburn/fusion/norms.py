"""Run a proven norm on backburn's kernels, with the stock module's output dtype."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from backburn.blocks.interface import NormParams
from backburn.fusion.expressions import is_plain_tensor
from backburn.fusion.proofs import ProvenNorm, prove_module
from backburn.fusion.subclass import is_transformed
from backburn.ops.norm.interface import add_layer_norm, add_rms_norm, layer_norm, rms_norm


class Residual(NamedTuple):
    """A norm's input is `dropout(x) + tensor`."""

    tensor: Tensor
    dropout_p: float = 0.0
    seed: Tensor | None = None


def forward_norm(module: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The `ForwardWrapper` of a norm. Pickled modules refer to it by its path."""
    if is_transformed() or kwargs or len(args) != 1 or not is_plain_tensor(x := args[0]):
        return forward(module, *args, **kwargs)
    proof = prove_module(module, x.shape[-1], x.dtype, x.device)
    if not isinstance(proof, ProvenNorm) or (norm := proof.get_params(module)) is None:
        return forward(module, x)
    y, _ = run_norm(x, norm, proof.out_dtype)
    return y


def accepts_parameter(parameter: Tensor | None, x_dtype: torch.dtype) -> bool:
    """Return whether the norm kernels take `parameter` with an input of `x_dtype`."""
    return (
        parameter is None or parameter.dtype == x_dtype or (parameter.dtype == torch.float32 and x_dtype.itemsize < 4)
    )


def run_norm(
    x: Tensor, norm: NormParams, out_dtype: torch.dtype, residual: Residual | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output of the norm and its input."""
    if x.dtype != out_dtype:
        x = x.to(torch.promote_types(x.dtype, out_dtype))
    weight, bias = (
        p if p is None or accepts_parameter(p, x.dtype) else p.to(x.dtype) for p in (norm.weight, norm.bias)
    )
    if residual is None and norm.is_layer_norm:
        y, h = layer_norm(x, weight, bias, norm.eps, zero_centered=norm.zero_centered), x
    elif residual is None:
        y, h = rms_norm(x, weight, norm.eps, zero_centered=norm.zero_centered), x
    else:
        options: Any = {"dropout_p": residual.dropout_p, "seed": residual.seed, "zero_centered": norm.zero_centered}
        if norm.is_layer_norm:
            y, h = add_layer_norm(x, residual.tensor, weight, bias, norm.eps, **options)
        else:
            y, h = add_rms_norm(x, residual.tensor, weight, norm.eps, **options)
    return y if y.dtype == out_dtype else y.to(out_dtype), h
