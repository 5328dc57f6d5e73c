"""A transpose of the last two dimensions with a contiguous result."""

from typing import NamedTuple

import torch
from torch import Tensor

from backburn.ops.define import define_rowwise_op
from backburn.ops.transpose import reference
from backburn.ops.transpose.args import TransposeArgs
from backburn.runtime.autograd import GradientsByName, register_autograd
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.validation import FLOAT_DTYPES, INTEGER_DTYPES, validate_min_dims, validate_tensor

_FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu
_SUPPORTED_DTYPES = (*FLOAT_DTYPES, *_FP8_DTYPES, *INTEGER_DTYPES, torch.uint16, torch.uint32, torch.bool)


def transpose(x: Tensor) -> Tensor:
    """Return a contiguous, bitwise copy of `x.mT`."""
    return _run_transpose(x)


def _make_args(x: Tensor) -> TransposeArgs:
    validate_tensor("x", x, _SUPPORTED_DTYPES, "a floating-point, integer or bool tensor")
    validate_min_dims("x", x, 2)
    return TransposeArgs(x, get_forced_backend())


def _allocate_output(args: TransposeArgs) -> Tensor:
    return args.x.new_empty(args.x.mT.shape)


class _SavedState(NamedTuple):
    backend: BackendName | None


def _make_saved_state(args: TransposeArgs, y: Tensor) -> _SavedState:
    return _SavedState(args.backend)


def _compute_gradients(saved: _SavedState, dy: Tensor | None) -> GradientsByName:
    return {} if dy is None else {"x": _transpose_op(TransposeArgs(dy, saved.backend))}


_transpose_op = define_rowwise_op(
    "transpose",
    TransposeArgs,
    Tensor,
    _allocate_output,
    reference=reference.run_transpose,
    kernel_module="backburn.ops.transpose.kernels",
)
_transpose_function = register_autograd(_transpose_op, _make_saved_state, _compute_gradients)
_run_transpose = make_fast_path(_transpose_op, _transpose_function, _make_args)
