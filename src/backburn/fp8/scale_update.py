"""`bb.fp8.update_scales`: the delayed-scaling update for state that the caller manages."""

from types import NoneType
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from backburn.fp8 import reference
from backburn.fp8.recipes import AmaxAlgorithm, ScalePolicy, normalize_scale_policy
from backburn.quantization.formats import FP8_MAX, validate_fp8_dtype
from backburn.runtime.backends import BackendName, get_forced_backend, make_device_guard, should_use_triton
from backburn.runtime.library import define_op
from backburn.runtime.schema import MUTATED
from backburn.runtime.validation import validate_device, validate_output, validate_shape, validate_tensor


class UpdateScalesArgs(NamedTuple):
    history: Annotated[Tensor, MUTATED]
    scale: Annotated[Tensor, MUTATED]
    scale_inv: Annotated[Tensor, MUTATED]
    refresh: Tensor | None
    fp8_max: float
    policy: ScalePolicy
    backend: BackendName | None


def update_scales(
    history: Tensor,
    scale: Tensor,
    scale_inv: Tensor,
    dtype: torch.dtype,
    margin: float = 0,
    amax: AmaxAlgorithm = "max",
    refresh: Tensor | None = None,
) -> None:
    """Update the scales of many tensors and roll their amax history, in place and in one kernel launch.

    The new scale is `finfo(dtype).max / amax / 2 ** margin`. An amax of 0, inf or NaN keeps the old scale.

    Args:
        history: float32 `[length, tensors]`, with the current amax in row 0. `[current, a, b, c]` becomes
            `[0, b, c, current]`. A non-finite `current` is stored as 0, and a non-finite value in another row counts
            as 0.
        scale: float32 `[tensors]`.
        scale_inv: float32 `[tensors]`, which receives `1 / scale`.
        dtype: The FP8 format of the tensors.
        amax: "max" uses the maximum of all rows, and "most_recent" uses row 0.
        refresh: bool `[tensors]`, True where `scale_inv` is written. None writes all of it.
    """
    validate_tensor("history", history, (torch.float32,), "a float32 tensor")
    if history.dim() != 2 or not len(history):
        raise ValueError(f"history must be [length, tensors] with a length of at least 1, got {tuple(history.shape)}")
    validate_output("history", history, (torch.float32,), history.shape, history.device)
    for name, vector in (("scale", scale), ("scale_inv", scale_inv)):
        validate_output(name, vector, (torch.float32,), history.shape[1:], history.device)
    if refresh is not None:
        validate_tensor("refresh", refresh, (torch.bool,), "a bool tensor")
        validate_device("refresh", refresh.device, history.device)
        validate_shape("refresh", refresh, scale.shape)
    validate_fp8_dtype(dtype)
    policy = normalize_scale_policy(margin, amax)
    args = UpdateScalesArgs(history, scale, scale_inv, refresh, FP8_MAX[dtype], policy, get_forced_backend())
    with torch.no_grad():
        update_scales_op(args)


def _run_update(args: UpdateScalesArgs) -> None:
    history, scale, scale_inv, refresh, fp8_max, policy, backend = args
    with make_device_guard(history):
        if should_use_triton(backend, history.device, history.dtype) and history.numel():
            from backburn.fp8.kernels import update

            update.update_scales(history, scale, scale_inv, refresh, fp8_max, policy)
        else:
            reference.update_scales(history, scale, scale_inv, refresh, fp8_max, policy)
    torch.autograd.graph.increment_version((history, scale, scale_inv))


update_scales_op = define_op("fp8_update_scales", UpdateScalesArgs, NoneType, _run_update, lambda args: None)
