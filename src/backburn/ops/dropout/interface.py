"""Dropout whose mask is a function of a seed and each element's index, so the backward recomputes it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.ops.define import define_rowwise_op, make_sharding_rule
from backburn.ops.dropout import reference
from backburn.ops.dropout.args import DropoutArgs, DropoutOutputs
from backburn.random.reference import fill_element_keep_mask
from backburn.random.seeds import make_seed_tensor, resolve_seed, validate_seed
from backburn.random.spec import get_dropout_scale
from backburn.runtime.autograd import GradientsByName, register_autograd
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.tensor_utils import allocate_like
from backburn.runtime.validation import (
    normalize_float,
    normalize_int,
    validate_bool,
    validate_device,
    validate_float_tensor,
    validate_tensor,
)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, *, seed: int | Tensor | None = None) -> Tensor:
    """Zero each element with probability `p`, even a non-finite one, and multiply the others by `1 / (1 - p)`.

    Only the seed is saved for the backward pass. If `p` is 0 or `training` is False, the result is `x` itself.

    Args:
        seed: An int or an int64 tensor. None draws a seed from PyTorch's generator for the device of `x`.
    """
    validate_bool("training", training)
    outputs = _run_dropout_if_active(x, p, training, seed, return_mask=False)
    return x if outputs is None else outputs.y


def dropout_mask(
    seed: int | Tensor, shape: Sequence[int], p: float, device: torch.device | str | None = None
) -> Tensor:
    """Return a bool tensor that is True where `dropout` keeps an element for this `seed` and `p`.

    `device` defaults to the device of a tensor `seed`, and otherwise to PyTorch's default device.
    """
    if not isinstance(shape, (tuple, list)) or any(normalize_int("shape", size, "ints") < 0 for size in shape):
        raise ValueError(f"shape must be a sequence of ints that are at least 0, got {shape!r}")
    p = normalize_float("p", p, 0, 1)
    if device is None and isinstance(seed, Tensor):
        device = seed.device
    keep_mask = torch.empty(shape, dtype=torch.bool, device=device)
    validate_seed(seed, keep_mask.device)
    return fill_element_keep_mask(make_seed_tensor(seed, keep_mask.device), p, keep_mask)


def native_dropout(x: Tensor, p: float, train: bool | None = True) -> tuple[Tensor, Tensor]:
    """Return the output and a bool mask that is True where an element is kept, like `torch.native_dropout`.

    `train=None` means True.
    """
    if train is not None:
        validate_bool("train", train)
    outputs = _run_dropout_if_active(x, p, training=train is not False, seed=None, return_mask=True)
    if outputs is None:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    assert outputs.mask is not None
    return outputs.y, outputs.mask


def native_dropout_backward(dy: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Return `dy * scale` where the bool `mask` is True and 0 elsewhere, like ATen's `native_dropout_backward`."""
    validate_float_tensor("dy", dy)
    validate_tensor("mask", mask, (torch.bool,), "a bool tensor")
    if mask.shape != dy.shape:
        raise ValueError(f"mask must have dy's shape, {tuple(dy.shape)}, got {tuple(mask.shape)}")
    validate_device("mask", mask.device, dy.device)
    scale = normalize_float("scale", scale, -1e38, 1e38)
    backend = get_forced_backend()
    args = DropoutArgs(dy, seed=None, mask=mask, dropout_p=0.0, scale=scale, return_mask=False, backend=backend)
    return _dropout_op(args).y


def normalize_dropout_args(
    name: str, dropout_p: float, seed: int | Tensor | None, device: torch.device
) -> tuple[float, Tensor | None]:
    """Return the probability and the seed tensor, which is None if it is 0. `name` names the probability in errors."""
    dropout_p = normalize_float(name, dropout_p, 0, 1)
    return dropout_p, resolve_seed(seed, dropout_p, device)


def _run_dropout_if_active(
    x: Tensor, p: float, training: bool, seed: int | Tensor | None, return_mask: bool
) -> DropoutOutputs | None:
    """Run the operator. If dropout is the identity, only validate the arguments and return None."""
    if normalize_float("p", p, 0, 1) > 0 and training:
        return _run_dropout(x, p, seed, return_mask)
    validate_float_tensor("x", x)
    if seed is not None:
        validate_seed(seed, x.device)
    return None


def _make_args(x: Tensor, p: float, seed: int | Tensor | None, return_mask: bool) -> DropoutArgs:
    validate_float_tensor("x", x)
    p, seed_tensor = normalize_dropout_args("p", p, seed, x.device)
    return DropoutArgs(
        x,
        seed=seed_tensor,
        mask=None,
        dropout_p=p,
        scale=get_dropout_scale(p),
        return_mask=return_mask,
        backend=get_forced_backend(),
    )


def _allocate_outputs(args: DropoutArgs) -> DropoutOutputs:
    return DropoutOutputs(allocate_like(args.x), allocate_like(args.x, torch.bool) if args.return_mask else None)


class _SavedState(NamedTuple):
    seed: Tensor | None
    mask: Tensor | None
    dropout_p: float
    scale: float
    backend: BackendName | None


def _make_saved_state(args: DropoutArgs, outputs: DropoutOutputs) -> _SavedState:
    return _SavedState(args.seed, args.mask, args.dropout_p, args.scale, args.backend)


def _compute_gradients(saved: _SavedState, dy: Tensor | None, d_mask: None) -> GradientsByName:
    if dy is None:
        return {}
    args = DropoutArgs(
        dy, saved.seed, saved.mask, saved.dropout_p, saved.scale, return_mask=False, backend=saved.backend
    )
    return {"x": _dropout_op(args).y}


_dropout_op = define_rowwise_op(
    "dropout",
    DropoutArgs,
    DropoutOutputs,
    _allocate_outputs,
    reference=reference.run_dropout,
    kernel_module="backburn.ops.dropout.kernels",
    sharding_rule=make_sharding_rule("x", "x"),
)
_dropout_function = register_autograd(_dropout_op, _make_saved_state, _compute_gradients)
_run_dropout = make_fast_path(_dropout_op, _dropout_function, _make_args)
