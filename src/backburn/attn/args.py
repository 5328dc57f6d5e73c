"""The arguments of an attention call: the public keyword options, and the validated form that backends receive.

The operators' schemas, their DTensor sharding and the reference's per-sequence slicing all derive from the
declarations here. See `runtime.schema`.

Backends store each score divided by `AttentionArgs.score_scale`, and apply that factor inside the exponential, where it
costs no extra instruction. The factor is positive, so the division preserves the row maximum and leaves -inf unchanged.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypedDict

import torch
from torch import Tensor

from backburn.masks.block_layout import BlockMask
from backburn.masks.mask import Mask
from backburn.masks.rules import Rules
from backburn.random.spec import get_dropout_scale
from backburn.runtime.backends import BackendName
from backburn.runtime.schema import get_arguments
from backburn.runtime.score_scale import get_score_scale

# The value of a window bound that is None. Query offsets are clamped to half of it, so no sum overflows 64 bits.
UNBOUNDED = 2**61
MAX_DECODE_QUERY_COUNT = 16  # `attention` runs the decoding kernel for at most this many queries

Window = tuple[int | None, int | None]  # (left, right)
CuSeqlensPair = tuple[Tensor, Tensor | None]  # (cu_seqlens_q, cu_seqlens_k)


class AttentionOptions(TypedDict, total=False):
    """The keyword parameters of `bb.attention`, except `return_lse`."""

    causal: bool
    window: Window | None
    mask: Mask | Tensor | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    scale: float | None
    q_offset: int | Tensor | None
    dropout_p: float
    seed: int | Tensor | None
    deterministic: bool | None


class AttentionOptionsWithLse(AttentionOptions, total=False):
    """All keyword parameters of `bb.attention`."""

    return_lse: bool


@dataclass(frozen=True)
class Dims:
    """The batch and head dimensions of a tensor argument. DTensor sharding and the reference's slicing follow them."""

    batch: int | None = None
    head: int | None = None


_TokenMajorTensor = Annotated[Tensor, Dims(batch=0, head=2)]  # [B, S, H, D]
_OptionalHeadMajorTensor = Annotated[Tensor | None, Dims(batch=0, head=1)]  # [B, H, ...]
_OptionalReplicatedTensor = Annotated[Tensor | None, Dims()]


class AttentionArgs(NamedTuple):
    """The validated options of one call.

    Query `i` of batch entry `b` can attend to key `j` if
    `-window_left <= j - (i + q_offset + batch_q_offsets[b]) <= window_right`. A causal mask is `window_right = 0`.

    In a varlen call, q, k and v have a batch size of 1, and the batch dimension `B` here counts the sequences.
    """

    window_left: int
    window_right: int
    q_offset: int | None  # None aligns each sequence's last query with its last key
    scale: float
    batch_q_offsets: Annotated[Tensor | None, Dims(batch=0)] = None  # int64 [B]
    softcap: float | None = None
    alibi_slopes: _OptionalHeadMajorTensor = None  # [B, H], in the accumulation dtype
    sinks: Annotated[Tensor | None, Dims(head=0)] = None  # [H], in the accumulation dtype
    dropout_p: float = 0.0
    seed: _OptionalReplicatedTensor = None  # None without dropout
    bias: _OptionalHeadMajorTensor = None  # 4-D, with any strides
    cu_seqlens_q: _OptionalReplicatedTensor = None  # the backend validates the values
    cu_seqlens_k: _OptionalReplicatedTensor = None
    # The fields of a `BlockMask`, flattened because an operator's arguments cannot nest.
    masked_intervals: _OptionalHeadMajorTensor = None
    mask_windows: _OptionalHeadMajorTensor = None
    segment_ids: _OptionalHeadMajorTensor = None
    bitmask: _OptionalHeadMajorTensor = None
    block_metadata: _OptionalHeadMajorTensor = None
    mask_seqlen_q: int | None = None
    mask_seqlen_k: int = 0
    # The global indices of a shard's first batch entry, head, query and key, which only dropout reads. The query and
    # key indices are multiples of 16.
    dropout_offsets: list[int] | None = None
    # Whether the call covers only some of the keys of its queries. The output then stays in the accumulation dtype, and
    # the backward receives the merged output.
    is_partial: bool = False

    @property
    def is_varlen(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def varlen_batch_size(self) -> int:
        """The number of sequences in a varlen call, and 0 in any other."""
        return 0 if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def block_mask(self) -> BlockMask | None:
        if self.block_metadata is None:
            return None
        rules = Rules(self.masked_intervals, self.mask_windows, self.segment_ids, self.bitmask)
        return BlockMask(rules, self.block_metadata, self.mask_seqlen_q, self.mask_seqlen_k)

    def with_block_mask(self, block_mask: BlockMask) -> "AttentionArgs":
        """Return a copy that holds the fields of `block_mask`."""
        rules = block_mask.rules
        return self._replace(
            masked_intervals=rules.masked_intervals,
            mask_windows=rules.windows,
            segment_ids=rules.segment_ids,
            bitmask=rules.bitmask,
            block_metadata=block_mask.block_metadata,
            mask_seqlen_q=block_mask.seqlen_q,
            mask_seqlen_k=block_mask.seqlen_k,
        )

    @property
    def dropout_scale(self) -> float:
        """The factor on the probabilities that dropout keeps."""
        return get_dropout_scale(self.dropout_p)

    @property
    def qk_prescale(self) -> float:
        """The first factor applied to `q . k`. It is +1 or -1 unless there is a softcap or `scale` is near zero."""
        return self.scale / self.pre_bias_scale

    @property
    def pre_bias_scale(self) -> float:
        """The positive factor that remains to be applied after `qk_prescale` and the softcap's tanh."""
        return self.softcap or get_score_scale(self.scale)

    @property
    def score_scale(self) -> float:
        """The positive factor from a stored score to its true value.

        It is 1 with a bias, which can span the whole float32 range and so could overflow if it were divided.
        """
        return self.pre_bias_scale if self.bias is None else 1.0

    @property
    def scale_log2(self) -> float:
        """The factor from a stored score to the argument of `exp2`."""
        return self.score_scale * math.log2(math.e)


# The names of the tensor fields whose first dimension is the batch.
PER_BATCH_FIELD_NAMES = [x.name for x in get_arguments(AttentionArgs) if x.dims is not None and x.dims.batch == 0]


class ForwardArgs(NamedTuple):
    """The arguments of `torch.ops.backburn.attention`."""

    q: _TokenMajorTensor
    k: _TokenMajorTensor
    v: _TokenMajorTensor
    attention_args: AttentionArgs
    backend: BackendName | None


class ForwardOutputs(NamedTuple):
    out: Tensor
    lse: Tensor
    stats: Tensor  # see `AttentionTensors.stats`


class BackwardArgs(NamedTuple):
    """The arguments of `torch.ops.backburn.attention_backward`."""

    q: _TokenMajorTensor
    k: _TokenMajorTensor
    v: _TokenMajorTensor
    out: _TokenMajorTensor
    stats: Annotated[Tensor, Dims(batch=0, head=1)]
    d_out: _TokenMajorTensor
    d_lse: _OptionalHeadMajorTensor
    needs_bias_gradient: bool
    attention_args: AttentionArgs
    backend: BackendName | None


class BackwardOutputs(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_sinks: Tensor | None  # [B, H, Sq]: one term for each row
    d_bias: Tensor | None


class AttentionTensors(NamedTuple):
    """A backend's forward reads `q`, `k` and `v`, and writes `out` and `stats`, which are contiguous and not empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    # The softmax statistics, [B, H, 2, Sq]: `row_max`, a stored score at or near the row's maximum, and `log2_sum`, the
    # log2 of the softmax denominator relative to that score. A single log-sum-exp would lose the denominator when the
    # scores are huge; `row_max` is then the exact maximum. A fully masked row has 0 and inf. Every backend's backward
    # must accept the statistics of every backend's forward, since a checkpoint may recompute on another backend.
    stats: Tensor


class AttentionGradients(NamedTuple):
    """A backend's backward reads the gradients `out` and `lse`, and writes the others."""

    out: Tensor
    lse: Tensor | None  # contiguous
    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None  # [B, H, Sq]: one term for each row
    bias: Tensor | None


class KvCacheLayout(NamedTuple):
    """Where the keys of each batch entry are in a KV cache. The integer tensors are on the cache's device.

    The backend validates their values. `block_table` excludes `batch_indices` and `left_padding`.
    """

    seqlens: Tensor  # [B]: the index after the last key
    block_table: Tensor | None = None  # [B, max_pages]
    batch_indices: Tensor | None = None  # [B]: indices into the first dimension of the cache
    left_padding: Tensor | None = None  # [B]: the index of the first key
    max_split_count: int | None = None  # limits the splits into which the kernels divide a sequence

    def get_capacity(self, cache: Tensor) -> int:
        """Return the number of keys that one batch entry can have in `cache`."""
        return cache.shape[1] * (1 if self.block_table is None else self.block_table.shape[1])


def convert_lse_to_stats(lse: Tensor, args: AttentionArgs) -> Tensor:
    """Return softmax statistics for rows of which only the log-sum-exp is known."""
    is_fully_masked = lse == -torch.inf
    row_max = (lse / args.score_scale).masked_fill_(is_fully_masked, 0)
    log2_sum = torch.zeros_like(lse).masked_fill_(is_fully_masked, torch.inf)
    return torch.stack([row_max, log2_sum], dim=2)


def convert_stats_to_lse(stats: Tensor, args: AttentionArgs) -> Tensor:
    """Return the natural log-sum-exp of each row, which is -inf for a fully masked row."""
    row_max, log2_sum = stats.unbind(2)
    return (row_max * args.score_scale + log2_sum * math.log(2)).masked_fill_(log2_sum == torch.inf, -torch.inf)
