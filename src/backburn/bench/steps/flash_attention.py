"""FlashAttention 4 for the baselines, without the overheads of `attn_implementation="flash_attention_4"`.

That path of transformers synchronizes in every layer if the batch is padded or has one row, and it breaks the graph of
a compiled layer, because Dynamo cannot trace FlashAttention 4. Importing this module requires `flash-attn-4`.
"""

from typing import Any

import torch
from flash_attn.cute import interface
from torch import Tensor


@torch.library.custom_op("backburn_bench::flash_attention_forward", mutates_args=())
def _run_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, window_left: int | None) -> tuple[Tensor, Tensor]:
    out, lse, *_ = interface._flash_attn_fwd(
        q, k, v, softmax_scale=scale, causal=True, window_size_left=window_left, return_lse=True
    )
    return out, lse


@torch.library.custom_op("backburn_bench::flash_attention_backward", mutates_args=())
def _run_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, d_out: Tensor, lse: Tensor, scale: float, window_left: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = _allocate_gradients(q, k, v)
    interface._flash_attn_bwd(
        q, k, v, out, d_out, lse, scale, causal=True, window_size_left=window_left, dq=dq, dk=dk, dv=dv
    )
    return dq, dk, dv


def _allocate_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch_size, seqlen, head_count, _head_dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch_size, head_count, seqlen), dtype=torch.float32)


def _allocate_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.options = inputs[3:]


def _compute_gradients(ctx: Any, d_out: Tensor, _d_lse: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse = ctx.saved_tensors
    return *_run_backward(q, k, v, out, d_out, lse, *ctx.options), None, None


_run_forward.register_fake(_allocate_outputs)
_run_backward.register_fake(_allocate_gradients)
_run_forward.register_autograd(_compute_gradients, setup_context=_save_context)


def compute_attention(
    module: torch.nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Compute causal attention for `AttentionInterface`. No valid token sees right padding, so it needs no mask."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    window_left = None if sliding_window is None else sliding_window - 1
    if torch.compiler.is_compiling():
        return _run_forward(q, k, v, scaling, window_left)[0], None
    # A custom operator would add to the CPU overhead of the eager baselines.
    out, _lse = interface.flash_attn_func(q, k, v, softmax_scale=scaling, causal=True, window_size=(window_left, None))
    return out, None
