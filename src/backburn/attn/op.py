"""Attention's forward and backward operators, and their autograd registration."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import (
    AttentionArgs,
    AttentionGradients,
    AttentionTensors,
    BackwardArgs,
    BackwardOutputs,
    ForwardArgs,
    ForwardOutputs,
)
from backburn.attn.dispatch import import_backend_module, is_decoding_call
from backburn.attn.reference import host as reference_backend
from backburn.attn.sharding import make_backward_sharding_spec, make_forward_sharding_spec
from backburn.attn.validation import validate_size_limits
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import BackendName, make_device_guard
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import get_accumulation_dtype


def make_args_contiguous(args: AttentionArgs) -> AttentionArgs:
    """Make every tensor field except the bias contiguous, since the kernels address them without strides."""
    return AttentionArgs._make(
        value.contiguous() if isinstance(value, Tensor) and name != "bias" else value
        for name, value in zip(args._fields, args, strict=True)
    )


def _has_scores(q: Tensor, k: Tensor, args: AttentionArgs) -> bool:
    """Return whether the call has any query-key pair, without which there is no kernel to launch."""
    if not (q.numel() and k.numel()):
        return False
    if not args.is_varlen:
        return True
    has_empty_mask = args.block_metadata is not None and 0 in (args.mask_seqlen_q, args.mask_seqlen_k)
    has_empty_bias = args.bias is not None and args.bias.numel() == 0
    return args.varlen_batch_size > 0 and not has_empty_mask and not has_empty_bias


def _get_backend_module(args: ForwardArgs | BackwardArgs) -> ModuleType:
    q = args.q
    head_dims = q.shape[3], args.v.shape[3]
    has_bias = args.attention_args.bias is not None
    is_decoding = isinstance(args, ForwardArgs) and is_decoding_call(q, args.k, args.attention_args)
    # The selection comes first, so that a forced backend rejects unsupported arguments even in an empty call.
    module = import_backend_module(args.backend, q.device, q.dtype, head_dims, has_bias, is_decoding)
    return module if _has_scores(q, args.k, args.attention_args) else reference_backend


def allocate_outputs(args: ForwardArgs) -> ForwardOutputs:
    q = args.q
    batch_size, seqlen_q, num_heads, _ = q.shape
    accumulation_dtype = get_accumulation_dtype(q)
    out_dtype = accumulation_dtype if args.attention_args.is_partial else q.dtype
    return ForwardOutputs(
        out=q.new_empty(batch_size, seqlen_q, num_heads, args.v.shape[3], dtype=out_dtype),
        lse=q.new_empty(batch_size, num_heads, seqlen_q, dtype=accumulation_dtype),
        stats=q.new_empty(batch_size, num_heads, 2, seqlen_q, dtype=accumulation_dtype),
    )


def _run_forward(args: ForwardArgs) -> ForwardOutputs:
    backend_module = _get_backend_module(args)
    validate_size_limits(args.q, args.k, args.attention_args.varlen_batch_size)
    outputs = allocate_outputs(args)
    tensors = AttentionTensors(args.q, args.k, args.v, outputs.out, outputs.stats)
    with make_device_guard(args.q):
        backend_module.forward(tensors, outputs.lse, make_args_contiguous(args.attention_args))
    return outputs


def allocate_sinks_and_bias_gradients(args: BackwardArgs) -> tuple[Tensor | None, Tensor | None]:
    """Allocate the gradient of the sinks, with one term for each row, and the gradient of the bias."""
    batch_size, seqlen_q, num_heads, _ = args.q.shape
    sinks = args.attention_args.sinks
    bias = args.attention_args.bias
    d_sinks = None if sinks is None else sinks.new_empty(batch_size, num_heads, seqlen_q)
    d_bias = bias.new_empty(bias.shape) if bias is not None and args.needs_bias_gradient else None
    return d_sinks, d_bias


def _allocate_gradients(args: BackwardArgs) -> BackwardOutputs:
    dq, dk, dv = (x.new_empty(x.shape) for x in (args.q, args.k, args.v))
    return BackwardOutputs(dq, dk, dv, *allocate_sinks_and_bias_gradients(args))


def fill_gradients(args: BackwardArgs, outputs: BackwardOutputs) -> BackwardOutputs:
    """Run the backward pass into the preallocated `outputs`, and return them."""
    d_out = args.d_out
    if d_out.stride(3) != 1:  # as after `sum()`; every KV block would otherwise gather it again
        d_out = d_out.contiguous()
    d_lse = None if args.d_lse is None else args.d_lse.contiguous()
    tensors = AttentionTensors(args.q, args.k, args.v, args.out, args.stats.contiguous())
    gradients = AttentionGradients(d_out, d_lse, *outputs)
    with make_device_guard(args.q):
        _get_backend_module(args).backward(tensors, gradients, make_args_contiguous(args.attention_args))
    return outputs


class SavedState(NamedTuple):
    """The state that the backward pass needs besides q, k and v."""

    out: Tensor
    stats: Tensor
    needs_bias_gradient: bool
    attention_args: AttentionArgs
    backend: BackendName | None

    @classmethod
    def from_forward(cls, args: AttentionArgs, backend: BackendName | None, outputs: ForwardOutputs) -> "SavedState":
        needs_bias_gradient = args.bias is not None and args.bias.requires_grad
        return cls(outputs.out, outputs.stats, needs_bias_gradient, args, backend)

    def make_backward_args(
        self, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor | None, d_lse: Tensor | None
    ) -> BackwardArgs:
        d_out = torch.zeros_like(self.out) if d_out is None else d_out
        return BackwardArgs(
            q, k, v, self.out, self.stats, d_out, d_lse, self.needs_bias_gradient, self.attention_args, self.backend
        )


def reduce_sinks_gradient(d_sinks: Tensor | None) -> Tensor | None:
    """Sum the `[B, H, Sq]` terms that the backward operator returns to `[H]`."""
    return None if d_sinks is None else d_sinks.sum((0, 2))


class _SavedInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    state: SavedState


def _make_saved_state(args: ForwardArgs, outputs: ForwardOutputs) -> _SavedInputs:
    return _SavedInputs(args.q, args.k, args.v, SavedState.from_forward(args.attention_args, args.backend, outputs))


def _compute_gradients(
    saved: _SavedInputs, d_out: Tensor | None, d_lse: Tensor | None, d_stats: None
) -> GradientsByName:
    args = saved.state.make_backward_args(saved.q, saved.k, saved.v, d_out, d_lse)
    dq, dk, dv, d_sinks, d_bias = call_backward_op(backward_op, args)
    return {"q": dq, "k": dk, "v": dv, "sinks": reduce_sinks_gradient(d_sinks), "bias": d_bias}


attention_op = define_op(
    "attention", ForwardArgs, ForwardOutputs, _run_forward, allocate_outputs, sharding_rule=make_forward_sharding_spec
)
backward_op = define_op(
    "attention_backward",
    BackwardArgs,
    BackwardOutputs,
    lambda args: fill_gradients(args, _allocate_gradients(args)),
    _allocate_gradients,
    sharding_rule=make_backward_sharding_spec,
)
attention_function = register_autograd(
    attention_op, _make_saved_state, _compute_gradients, non_differentiable_outputs=["stats"]
)
