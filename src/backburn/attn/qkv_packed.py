"""Attention on a packed QKV or packed KV tensor, such as the output of a fused projection.

`bb.attention` would read slices of the packed tensor in place, but autograd would then concatenate their gradients.
Here the kernels write the gradients into one tensor. The forward calls the usual operator, so selective checkpointing
policies need no second operator name.
"""

from typing import Literal, NamedTuple, Unpack, overload

from torch import Tensor

from backburn.attn import op
from backburn.attn.args import (
    AttentionArgs,
    AttentionOptions,
    BackwardArgs,
    BackwardOutputs,
    CuSeqlensPair,
    ForwardArgs,
    ForwardOutputs,
)
from backburn.attn.sharding import make_packed_backward_sharding_spec
from backburn.attn.validation import normalize_attention_call, normalize_qkv, validate_size_limits
from backburn.random.seeds import resolve_seed
from backburn.runtime.autograd import DifferentiableFunction, GradientsByName, call_backward_op
from backburn.runtime.backends import BackendName, get_forced_backend
from backburn.runtime.fast_path import make_args_fast_path
from backburn.runtime.library import Operator, define_composite_op, define_op
from backburn.runtime.schema import Schema
from backburn.runtime.tensor_utils import apply_autocast, get_autocast_dtype
from backburn.runtime.validation import FLOAT_DTYPES, validate_tensor


class _PackedArgs(NamedTuple):
    q: Tensor | None  # None if `packed` holds it
    packed: Tensor
    attention_args: AttentionArgs
    backend: BackendName | None


class _PackedGradients(NamedTuple):
    dq: Tensor | None
    d_packed: Tensor
    d_sinks: Tensor | None
    d_bias: Tensor | None


class _SavedInputs(NamedTuple):
    q: Tensor | None
    packed: Tensor
    state: op.SavedState


@overload
def qkv_packed_attention(
    q: Tensor | None, packed: Tensor, cu_seqlens: CuSeqlensPair | None = None, *,
    return_lse: Literal[False] = False, **options: Unpack[AttentionOptions],
) -> Tensor: ...  # fmt: skip
@overload
def qkv_packed_attention(
    q: Tensor | None, packed: Tensor, cu_seqlens: CuSeqlensPair | None = None, *,
    return_lse: Literal[True], **options: Unpack[AttentionOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def qkv_packed_attention(
    q: Tensor | None, packed: Tensor, cu_seqlens: CuSeqlensPair | None = None, *,
    return_lse: bool, **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def qkv_packed_attention(
    q: Tensor | None,
    packed: Tensor,
    cu_seqlens: CuSeqlensPair | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention`, or `varlen_attention` if `cu_seqlens` is provided.

    Dimension -3 of `packed` holds k and v, or q, k and v if `q` is None.
    """
    is_varlen = cu_seqlens is not None
    _validate_packed(q, packed, is_varlen)
    packed = apply_autocast(packed)
    q_input, k, v = unpack_qkv(q, packed.detach())
    q_input, _, _, args = normalize_attention_call(q_input, k, v, cu_seqlens, return_lse=return_lse, **options)
    if args.dropout_p > 0:
        args = args._replace(seed=resolve_seed(options.get("seed"), args.dropout_p, packed.device))
    out, lse, _ = _run_packed_attention(
        _PackedArgs(None if q is None else q_input, packed[None] if is_varlen else packed, args, get_forced_backend())
    )
    if is_varlen:
        out, lse = out.squeeze(0), lse.squeeze(0)
    return (out, lse) if return_lse else out


def unpack_qkv(q: Tensor | None, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v. Those that `packed` holds are views of it."""
    q, k, v = packed.unbind(-3) if q is None else (q, *packed.unbind(-3))
    return q, k, v


def _validate_packed(q: Tensor | None, packed: Tensor, is_varlen: bool) -> None:
    name, packed_count = ("qkv", 3) if q is None else ("kv", 2)
    validate_tensor(name, packed, FLOAT_DTYPES, "a floating-point tensor")
    leading_dims, dim_count = ("tokens", 4) if is_varlen else ("batch, seqlen", 5)
    if packed.dim() != dim_count or packed.shape[-3] != packed_count:
        raise ValueError(
            f"{name} must be [{leading_dims}, {packed_count}, heads, head_dim], got shape {tuple(packed.shape)}"
        )
    if get_autocast_dtype(packed) != packed.dtype:  # the cast allocates, so the size limits are validated before it
        q, k, _ = normalize_qkv(*unpack_qkv(q, packed.detach()), is_varlen=is_varlen)
        validate_size_limits(q, k, varlen_batch_size=0)


def _define_backward_op(name: str, packed_count: int) -> Operator[BackwardArgs, _PackedGradients]:
    """Register a backward operator that packs the gradients of the last `packed_count` of q, k and v in one tensor."""

    def allocate_gradients(args: BackwardArgs) -> _PackedGradients:
        dq = None if packed_count == 3 else args.q.new_empty(args.q.shape)
        batch_size, seqlen_k, num_kv_heads, head_dim = args.k.shape
        # The tensor is contiguous, so the kernels can store to its slices.
        d_packed = args.k.new_empty(batch_size, seqlen_k, packed_count, num_kv_heads, head_dim)
        return _PackedGradients(dq, d_packed, *op.allocate_sinks_and_bias_gradients(args))

    def run_backward(args: BackwardArgs) -> _PackedGradients:
        gradients = allocate_gradients(args)
        dq, dk, dv = unpack_qkv(gradients.dq, gradients.d_packed)
        op.fill_gradients(args, BackwardOutputs(dq, dk, dv, gradients.d_sinks, gradients.d_bias))
        return gradients

    return define_op(
        name,
        BackwardArgs,
        _PackedGradients,
        run_backward,
        allocate_gradients,
        sharding_rule=make_packed_backward_sharding_spec,
    )


def _compute_outputs(args: _PackedArgs) -> ForwardOutputs:
    return op.attention_op(ForwardArgs(*unpack_qkv(args.q, args.packed.detach()), args.attention_args, args.backend))


def _make_saved_state(args: _PackedArgs, outputs: ForwardOutputs) -> _SavedInputs:
    return _SavedInputs(args.q, args.packed, op.SavedState.from_forward(args.attention_args, args.backend, outputs))


def _compute_gradients(
    saved: _SavedInputs, d_out: Tensor | None, d_lse: Tensor | None, d_stats: None
) -> GradientsByName:
    args = saved.state.make_backward_args(*unpack_qkv(saved.q, saved.packed), d_out, d_lse)
    dq, d_packed, d_sinks, d_bias = call_backward_op(_qkv_backward_op if saved.q is None else _kv_backward_op, args)
    return {"q": dq, "packed": d_packed, "sinks": op.reduce_sinks_gradient(d_sinks), "bias": d_bias}


_kv_backward_op = _define_backward_op("attention_kv_backward", packed_count=2)
_qkv_backward_op = _define_backward_op("attention_qkv_backward", packed_count=3)
_packed_function = DifferentiableFunction(
    "QkvPackedAttention",
    Schema(_PackedArgs, ForwardOutputs),
    _compute_outputs,
    _make_saved_state,
    _compute_gradients,
    non_differentiable_outputs=["stats"],
)
_packed_op = define_composite_op("qkv_packed_attention", _PackedArgs, ForwardOutputs, _packed_function)
_run_packed_attention = make_args_fast_path(_packed_op, _packed_function)
