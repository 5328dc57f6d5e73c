"""Attention's FLOP formulas, for `FlopCounterMode` and for the compiler's choice of what to recompute.

They follow PyTorch's formulas for its own attention, so that totals are comparable: masked scores are included, and the
forward has two matmuls and the backward has five.
"""

from typing import cast

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from backburn.attn import qkv_packed  # noqa: F401 (the import defines the packed backward operators)
from backburn.attn.args import AttentionArgs, BackwardArgs, ForwardArgs
from backburn.attn.op import attention_op, backward_op


def _count_scores_per_head(q: Tensor, k: Tensor, args: AttentionArgs) -> int:
    from torch._subclasses.fake_tensor import is_fake  # a private name must not be able to break `import backburn`

    cu_seqlens_q, cu_seqlens_k = args.cu_seqlens_q, args.cu_seqlens_k
    if cu_seqlens_q is None or cu_seqlens_k is None:
        return q.shape[0] * q.shape[1] * k.shape[1]
    if any(x.is_meta or is_fake(x) for x in (cu_seqlens_q, cu_seqlens_k)):
        # The sequence lengths are unknown, so assume that they are equal.
        sequence_count = cast(int, torch.sym_max(cu_seqlens_q.shape[0] - 1, 1))
        return q.shape[1] * k.shape[1] // sequence_count
    return int((cu_seqlens_q.cpu().long().diff() * cu_seqlens_k.cpu().diff()).sum())


def _count_flops(args: ForwardArgs | BackwardArgs, qk_sized_matmul_count: int, pv_sized_matmul_count: int) -> int:
    total_head_dim = qk_sized_matmul_count * args.q.shape[3] + pv_sized_matmul_count * args.v.shape[3]
    return 2 * total_head_dim * args.q.shape[2] * _count_scores_per_head(args.q, args.k, args.attention_args)


@register_flop_formula(torch.ops.backburn.attention, get_raw=True)
def _count_forward_flops(*values: object, out_val: object = None) -> int:
    return _count_flops(attention_op.schema.unflatten_args(values), qk_sized_matmul_count=1, pv_sized_matmul_count=1)


@register_flop_formula(
    [
        torch.ops.backburn.attention_backward,
        torch.ops.backburn.attention_kv_backward,
        torch.ops.backburn.attention_qkv_backward,
    ],
    get_raw=True,
)
def _count_backward_flops(*values: object, out_val: object = None) -> int:
    return _count_flops(backward_op.schema.unflatten_args(values), qk_sized_matmul_count=3, pv_sized_matmul_count=2)
