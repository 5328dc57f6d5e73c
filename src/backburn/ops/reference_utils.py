"""Helpers for the operators' PyTorch backends, which are the specification and run CPU and float64 tensors."""

from torch import Tensor

from backburn.runtime.tensor_utils import get_accumulation_dtype


def upcast_for_accumulation(x: Tensor) -> Tensor:
    return x.to(get_accumulation_dtype(x))


def sum_columns(x: Tensor) -> Tensor:
    """Sum `x` over all dimensions but the last."""
    return x.sum_to_size(x.shape[-1:])


def write_output(output: Tensor | None, value: Tensor) -> None:
    """Copy `value` to `output`, unless `output` is None."""
    if output is not None:
        output.copy_(value)
