"""`apply_rotary` and the validation of its arguments."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backburn.ops.norm.interface import normalize_eps
from backburn.ops.rotary.args import RotaryArgs, RotaryOptions
from backburn.ops.rotary.op import rotary_function, rotary_op
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.fast_path import make_fast_path
from backburn.runtime.sharding import has_dtensor
from backburn.runtime.validation import (
    validate_bool,
    validate_device,
    validate_float_tensor,
    validate_matching_tensor,
    validate_shape,
)


def apply_rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `q` and `k` with the rotary position embedding applied, as new contiguous tensors.

    Each pair `(a, b)` of the first `R` channels of a head becomes `(a * cos - b * sin, b * cos + a * sin)`. The
    channels from `R` on are not rotated.

    Args:
        q: `[B, S, H, D]`, or `[S, H, D]` for packed tokens. Views are read in place.
        k: Like `q`, with any number of heads.
        cos: `[S, R / 2]` or `[B or 1, S, R / 2]` with `R <= D`, in any floating-point dtype. It gets no gradient.
        sin: Like `cos`.
        interleaved: Pair `i` is channels `(2i, 2i + 1)` instead of `(i, i + R / 2)`.
        q_weight: `[D]`. If it is set, `q` first gets `rms_norm` over all `D` channels. It may be float32.
        k_weight: The same for `k`.
        eps: The `eps` of both norms.
        zero_centered: The norms multiply by `1 + weight` instead of `weight`.
    """
    if has_dtensor(q, k, cos, sin, q_weight, k_weight):
        from backburn.ops.rotary.sharding import apply_sharded_rotary  # deferred, since DTensor is slow to import

        return apply_sharded_rotary(_run_rotary, q, k, cos, sin, interleaved, q_weight, k_weight, eps, zero_centered)
    y_q, y_k = _run_rotary(q, k, cos, sin, interleaved, q_weight, k_weight, eps, zero_centered)
    assert y_k is not None
    return y_q, y_k


def apply_channel_rotary(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    zero_centered: bool,
) -> tuple[Tensor, Tensor | None]:
    """`apply_rotary` for the tables of transformers, which are `[S, R]` or `[B or 1, S, R]`. `k` may be None.

    The pair `(a, b)` at channels `(i, j)` becomes `(a * cos[i] - b * sin[i], b * cos[j] + a * sin[j])`, so the result
    matches the model's even if the two entries of a pair differ.
    """
    y_q, y_k = _run_channel_rotary(q, k, cos, sin, interleaved, q_weight, k_weight, eps, zero_centered)
    return y_q, y_k


def _validate_q(q: Tensor) -> None:
    validate_float_tensor("q", q)
    if q.dim() not in (3, 4):
        raise ValueError(
            f"q must be [batch, tokens, heads, head_dim] or [tokens, heads, head_dim], got shape {tuple(q.shape)}"
        )


def _validate_k(k: Tensor, q: Tensor) -> None:
    validate_float_tensor("k", k)
    if k.dim() != q.dim():
        raise ValueError(f"k must have {q.dim()} dimensions like q, got shape {tuple(k.shape)}")
    validate_matching_tensor("k", k, (*q.shape[:-2], k.shape[-2], q.shape[-1]), q, allow_float32=False)


def validate_tables(
    cos: Tensor, sin: Tensor, q_shape: Sequence[int], device: torch.device, has_channel_tables: bool
) -> None:
    for name, table in ("cos", cos), ("sin", sin):
        validate_float_tensor(name, table)
        validate_device(name, table.device, device)
        if table.requires_grad:
            raise ValueError(f"{name} is a constant, so it must not require a gradient; pass {name}.detach()")
    batch_size = q_shape[0] if len(q_shape) == 4 else 1
    seqlen = q_shape[-3]
    head_dim = q_shape[-1]
    has_valid_batch = cos.dim() == 2 or (cos.dim() == 3 and (cos.shape[0] == 1 or cos.shape[0] == batch_size))
    if not has_valid_batch or cos.shape[-2] != seqlen:
        columns = "channels" if has_channel_tables else "pairs"
        raise ValueError(
            f"cos must be [tokens, {columns}] or [batch or 1, tokens, {columns}], where q has batch size {batch_size} "
            f"and {seqlen} tokens, got shape {tuple(cos.shape)}"
        )
    if has_channel_tables:
        if cos.shape[-1] % 2 != 0 or cos.shape[-1] > head_dim:
            raise ValueError(f"cos must have an even number of columns up to {head_dim}, got {cos.shape[-1]}")
    elif 2 * cos.shape[-1] > head_dim:
        raise ValueError(
            f"cos must have one column for each pair of channels, so at most {head_dim // 2} for head dimension "
            f"{head_dim}, got {cos.shape[-1]}; if the table holds each angle twice, pass only one copy"
        )
    validate_shape("sin", sin, cos.shape)


def _make_rotary_args(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    zero_centered: bool,
    *,
    has_channel_tables: bool = False,
) -> RotaryArgs:
    _validate_q(q)
    if k is not None or not has_channel_tables:  # only `apply_channel_rotary` accepts None
        _validate_k(k, q)
    elif k_weight is not None:
        raise ValueError("k_weight must be None, because k is None")
    validate_tables(cos, sin, q.shape, q.device, has_channel_tables)
    for name, weight in ("q_weight", q_weight), ("k_weight", k_weight):
        if weight is not None:
            validate_matching_tensor(name, weight, q.shape[-1:], q, allow_float32=True)
    validate_bool("interleaved", interleaved)
    validate_bool("zero_centered", zero_centered)
    if zero_centered and q_weight is None and k_weight is None:
        raise ValueError("zero_centered=True multiplies by 1 + weight, so q_weight or k_weight must not be None")
    options = RotaryOptions(interleaved, has_channel_tables, normalize_eps(eps), zero_centered, get_forced_backend())
    return RotaryArgs(q, k, cos, sin, q_weight, k_weight, options)


_run_rotary = make_fast_path(rotary_op, rotary_function, _make_rotary_args)
_run_channel_rotary = make_fast_path(
    rotary_op, rotary_function, functools.partial(_make_rotary_args, has_channel_tables=True)
)
