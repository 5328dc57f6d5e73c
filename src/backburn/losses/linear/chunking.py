"""Select the number of tokens whose logits linear cross-entropy holds at a time, and the dtype of the sum of dW.

The memory budget is that of one chunk of 16-bit logits and a float32 dW. Both scale with the vocabulary, so this
module counts bytes for each class. Whatever a call does not need of the float32 dW goes to larger chunks.
"""

import torch

from backburn.losses.linear.args import LinearLossArgs
from backburn.losses.linear.dispatch import stores_fp8_exponentials
from backburn.runtime.tensor_utils import cdiv, get_accumulation_dtype

CHUNK_BYTES = 2**30
# Every chunk adds to all of dW. With fewer rows than this, that traffic would limit the GEMM.
MIN_CHUNK_SIZE = 4096
FROZEN_CHUNK_DIVISOR = 4  # a frozen weight has no such traffic
BFLOAT16_SAVED_BYTES = 2  # for each element of dW, compared with float32
# Each further chunk rounds a bfloat16 dW again. That error is like the logits' own, and 1/16 of an FP8 cast's.
_MAX_BFLOAT16_SUM_CHUNK_COUNT = 2
_MAX_FP8_BFLOAT16_SUM_CHUNK_COUNT = 16
_CHUNK_ALIGNMENT = 128


def _get_maximum(first: int, second: int) -> int:
    """Unlike `max`, this adds no guard on a symbolic size."""
    return torch.sym_max(first, second)  # type: ignore[return-value]


def _count_tokens(args: LinearLossArgs, bytes_per_class: int) -> int:
    """Return the number of tokens whose buffers take `bytes_per_class` for each class of the vocabulary."""
    if args.fp8_granularity is None:
        return bytes_per_class // args.x.itemsize
    if stores_fp8_exponentials(args):
        return bytes_per_class * 6 // 7  # one byte, its share of the scales, and a slice of the transpose
    return bytes_per_class // (args.x.itemsize + 2)  # the logits and their gradient's two casts


def _get_high_precision_chunk_size(args: LinearLossArgs) -> int:
    return _get_maximum(MIN_CHUNK_SIZE, CHUNK_BYTES // (args.weight.shape[0] * args.x.itemsize))


def _get_max_chunk_size(args: LinearLossArgs, extra_bytes_per_feature: int = 0) -> int:
    """Return the limit if each element of the weight adds `extra_bytes_per_feature` to the chunk's memory."""
    hidden_size = args.weight.shape[1]
    chunk_size = _get_high_precision_chunk_size(args)
    if args.fp8_granularity is not None:
        # The weight's two casts count against the memory of a chunk without FP8, as long as a useful chunk remains.
        min_chunk_size = cdiv(MIN_CHUNK_SIZE * (3 if stores_fp8_exponentials(args) else 2), 4)
        chunk_size = _get_maximum(min_chunk_size, _count_tokens(args, chunk_size * args.x.itemsize - 2 * hidden_size))
    return chunk_size + _count_tokens(args, extra_bytes_per_feature * hidden_size)


def has_single_chunk(args: LinearLossArgs) -> bool:
    """A single chunk writes dW in 16 bits. Its limit is higher in FP8, which then holds one cast of the weight."""
    extra_bytes_per_feature = 0
    if args.needs_d_weight and args.x.itemsize == 2:
        extra_bytes_per_feature = BFLOAT16_SAVED_BYTES
        if args.fp8_granularity is not None:
            extra_bytes_per_feature += BFLOAT16_SAVED_BYTES // 2
        elif not args.has_scalar_result:  # several chunks would take a fourth GEMM, so dW is not counted
            extra_bytes_per_feature += BFLOAT16_SAVED_BYTES
    return bool(args.x.shape[0] <= _get_max_chunk_size(args, extra_bytes_per_feature))


def _is_vocabulary_shard(args: LinearLossArgs) -> bool:
    """`ShardLoss` sums dW in float32, and calls the operator for each chunk, which casts an FP8 weight each time."""
    return args.options.class_count is not None


def _sums_in_bfloat16(args: LinearLossArgs) -> bool:
    """float16 lacks the range for an unscaled dW."""
    if not args.needs_d_weight or args.x.dtype != torch.bfloat16 or _is_vocabulary_shard(args):
        return False
    max_count = _MAX_BFLOAT16_SUM_CHUNK_COUNT if args.fp8_granularity is None else _MAX_FP8_BFLOAT16_SUM_CHUNK_COUNT
    return bool(args.x.shape[0] <= max_count * _get_max_chunk_size(args, BFLOAT16_SAVED_BYTES))


def get_weight_sum_dtype(args: LinearLossArgs) -> torch.dtype:
    """Return the dtype in which several chunks sum dW."""
    return torch.bfloat16 if _sums_in_bfloat16(args) else get_accumulation_dtype(args.x)


def get_chunk_size(args: LinearLossArgs) -> int:
    """Divide the tokens evenly into as few chunks as the limit allows."""
    token_count = max(len(args.x), 1)
    if has_single_chunk(args):
        return token_count
    max_size = _get_max_chunk_size(args, BFLOAT16_SAVED_BYTES if _sums_in_bfloat16(args) else 0)
    if args.needs_gradients and not args.needs_d_weight and not _is_vocabulary_shard(args):
        max_size = min(max_size, _get_high_precision_chunk_size(args) // FROZEN_CHUNK_DIVISOR)
        max_size = max_size // _CHUNK_ALIGNMENT * _CHUNK_ALIGNMENT or max_size
    chunk_count = cdiv(token_count, max_size)
    return min(cdiv(token_count, chunk_count * _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT, max_size)
