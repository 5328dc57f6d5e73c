"""The run-time parameters that every attention kernel receives."""

from typing import NamedTuple

from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionTensors
from backburn.masks.kernels.evaluate import NO_MASK, MaskParams, make_mask_params
from backburn.random.spec import DropoutThreshold, get_attention_threshold
from backburn.runtime.launch import Int64


class VarlenInfo(NamedTuple):
    """The layout of the queries or the keys of a varlen call. `seqlen_info.py` defines the padded blocks."""

    cu_seqlens: Tensor  # int32 [sequence_count + 1], validated
    block_to_sequence: (
        Tensor  # int32 [padded_block_count, 2]: each block's sequence, and its first row in that sequence
    )
    padded_block_count: int


class KernelParams(NamedTuple):
    """The device-side form of `AttentionArgs`, which documents the window and the scale factors.

    A kernel is specialized only on whether each field is None, so other values never cause a recompilation.
    Kernels name this parameter `kernel_params`, because `params` collides with a local in Triton's argument binder.
    """

    num_heads: int
    gqa_group_size: int
    seqlen_q: int  # the total over all sequences in a varlen call, as is `seqlen_k`
    seqlen_k: int
    varlen_q: VarlenInfo | None
    varlen_k: VarlenInfo | None
    mask: MaskParams
    window_left: Int64
    window_right: Int64
    q_offset: Int64 | None
    q_offsets: Tensor | None  # int64 [B], added to `q_offset`
    scale: float
    qk_prescale: float | None  # None if the factor is 1
    softcap: float | None
    pre_bias_scale: float | None  # None without a bias, so kernels test this field to detect one
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    score_scale: float
    scale_log2: float
    dropout_scale: float
    seed: Tensor | None  # None without dropout
    dropout_threshold: DropoutThreshold | None
    dropout_origin: tuple[int, int, int, int] | None  # a shard's first batch index, head, word row and word column


def _get_dropout_origin(args: AttentionArgs) -> tuple[int, int, int, int] | None:
    """Convert a shard's offsets to coordinates of dropout words, each of which covers 2 queries by 16 keys."""
    if args.seed is None or args.dropout_offsets is None:
        return None
    batch_offset, head_offset, q_start, kv_start = args.dropout_offsets
    return batch_offset, head_offset, q_start // 2, kv_start // 16


def make_kernel_params(
    tensors: AttentionTensors,
    args: AttentionArgs,
    varlen_q: VarlenInfo | None = None,
    varlen_k: VarlenInfo | None = None,
) -> KernelParams:
    _, seqlen_q, num_heads, _ = tensors.q.shape
    _, seqlen_k, num_kv_heads, _ = tensors.k.shape
    block_mask = args.block_mask
    return KernelParams(
        num_heads=num_heads,
        gqa_group_size=num_heads // num_kv_heads,
        seqlen_q=seqlen_q,
        seqlen_k=seqlen_k,
        varlen_q=varlen_q,
        varlen_k=varlen_k,
        mask=NO_MASK if block_mask is None else make_mask_params(block_mask, num_heads),
        window_left=Int64(args.window_left),
        window_right=Int64(args.window_right),
        q_offset=None if args.q_offset is None else Int64(args.q_offset),
        q_offsets=args.batch_q_offsets,
        scale=args.scale,
        qk_prescale=None if args.qk_prescale == 1 else args.qk_prescale,
        softcap=args.softcap,
        pre_bias_scale=None if args.bias is None else args.pre_bias_scale,
        alibi_slopes=args.alibi_slopes,
        sinks=args.sinks,
        score_scale=args.score_scale,
        scale_log2=args.scale_log2,
        dropout_scale=args.dropout_scale,
        seed=args.seed,
        dropout_threshold=None if args.seed is None else get_attention_threshold(args.dropout_p),
        dropout_origin=_get_dropout_origin(args),
    )
