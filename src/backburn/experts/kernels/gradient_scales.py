"""The scales with which the backward's epilogue casts the pre-activation's gradient, before its amax is known.

Each expert's bound is predicted from the amaxes of the epilogue's inputs. The epilogue records the true amax, and the
experts whose bound was too low or far too high are computed again with the exact one.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from backburn.experts.kernels.cast import invert_scale
from backburn.primitives.pdl import PdlConfig, wait_for_grid_dependency
from backburn.quantization.formats import E4M3, E5M2, FP8_MAX
from backburn.quantization.scale_kernels import compute_scale
from backburn.runtime.launch import launch_kernel
from backburn.runtime.tensor_utils import cdiv

_BLOCK_SIZE = tl.constexpr(128)
_E4M3_MAX = tl.constexpr(FP8_MAX[E4M3])
_E5M2_MAX = tl.constexpr(FP8_MAX[E5M2])
_MAX_HEADROOM = tl.constexpr(2.0**12)  # this leaves 18 of E5M2's 30 normal binades, and E4M3 has 15


class InputAmaxes(NamedTuple):
    """Like the fields of `GradientScales`, each is float32 `[experts]`."""

    weighted_dy: Tensor
    down_weight: Tensor
    hidden: Tensor


class GradientScales(NamedTuple):
    bounds: Tensor
    amaxes: Tensor
    needs_retry: Tensor
    scale_inv: Tensor
    hidden_scale_inv: Tensor


@triton.jit
def predict_bounds_kernel(
    scales: GradientScales, inputs: InputAmaxes, sqrt_k: tl.tensor, group_count: tl.tensor, config: tl.constexpr
) -> None:
    """For Gaussian operands the bound is about 30 times the amax, which leaves room for correlated ones."""
    wait_for_grid_dependency()
    groups = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    in_bounds = groups < group_count
    hidden_amax = tl.load(inputs.hidden + groups, in_bounds, other=0.0)
    dy_amax = tl.load(inputs.weighted_dy + groups, in_bounds, other=0.0)
    d_hidden_bound = dy_amax * tl.load(inputs.down_weight + groups, in_bounds, other=0.0) * sqrt_k
    # The hidden state is a product of two factors, and its derivative by one of them is about the other.
    bound = d_hidden_bound * tl.sqrt(hidden_amax)
    # An empty expert's weight gradient must be 0, so its scale must be finite even if its weights are not.
    tl.store(scales.bounds + groups, tl.where(dy_amax == 0, 0.0, bound), in_bounds)
    tl.store(scales.amaxes + groups, 0.0, in_bounds)
    hidden_scale_inv = invert_scale(compute_scale(hidden_amax, _E4M3_MAX), hidden_amax)
    tl.store(scales.hidden_scale_inv + groups, hidden_scale_inv, in_bounds)


@triton.jit
def correct_bounds_kernel(scales: GradientScales, group_count: tl.tensor, config: tl.constexpr) -> None:
    wait_for_grid_dependency()
    groups = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    in_bounds = groups < group_count
    bound = tl.load(scales.bounds + groups, in_bounds, other=0.0)
    amax = tl.load(scales.amaxes + groups, in_bounds, other=0.0)
    needs_retry = (amax > bound) | ((amax > 0) & (amax * _MAX_HEADROOM < bound))
    bound = tl.where(needs_retry, amax, bound)
    tl.store(scales.bounds + groups, bound, in_bounds)
    tl.store(scales.needs_retry + groups, needs_retry.to(tl.float32), in_bounds)
    tl.store(scales.scale_inv + groups, invert_scale(compute_scale(bound, _E5M2_MAX), bound), in_bounds)


def predict_bounds(inputs: InputAmaxes, hidden_size: int) -> GradientScales:
    """Return scales whose `needs_retry` and `scale_inv` are left for `correct_bounds`."""
    group_count = len(inputs.hidden)
    scales = GradientScales(*inputs.hidden.new_empty(len(GradientScales._fields), group_count))
    grid_size = cdiv(group_count, _BLOCK_SIZE.value)
    launch_kernel(predict_bounds_kernel, grid_size, PdlConfig(), scales, inputs, hidden_size**0.5, group_count)
    return scales


def correct_bounds(scales: GradientScales) -> None:
    group_count = len(scales.bounds)
    launch_kernel(correct_bounds_kernel, cdiv(group_count, _BLOCK_SIZE.value), PdlConfig(), scales, group_count)
