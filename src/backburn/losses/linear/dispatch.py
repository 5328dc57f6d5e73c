"""Select the backend of linear cross-entropy."""

import torch

from backburn.fp8.cast_args import CastOutputs
from backburn.losses.linear.args import Head, LinearLossArgs
from backburn.losses.linear.cublas import CublasHead
from backburn.losses.linear.fp8 import Fp8CublasHead
from backburn.matmul.dispatch import select_gemm_backend


def _is_cublas_faster(args: LinearLossArgs) -> bool:
    """Return whether the 16-bit Hopper GEMM would lose more to its blocks of 128 rows than its epilogue saves.

    With fewer tokens, reading the weight limits both. cuBLAS has only slow kernels for misaligned sizes.
    """
    is_aligned = all(size % 8 == 0 for size in args.weight.shape)
    return is_aligned and 128 < len(args.x) < 768


def _uses_hopper_gemm(args: LinearLossArgs) -> bool:
    if select_gemm_backend(args.backend, args.x.device, args.x.dtype) != "hopper" or args.x.numel() == 0:
        return False
    if args.fp8_granularity is not None:
        return args.fp8_granularity == "tensor"
    return args.backend is not None or not _is_cublas_faster(args)


def _needs_logits(args: LinearLossArgs) -> bool:
    """Return whether the gradient is more than a multiple of the products' softmax with one entry changed."""
    options = args.options
    if options.class_count is not None:  # the softmax needs the statistics of the other shards
        return True
    return options.softcap is not None or options.label_smoothing != 0 or args.returns_entropy or args.bias is not None


def stores_fp8_exponentials(args: LinearLossArgs) -> bool:
    """Return whether a chunk's logits are E4M3 exponentials with block scales."""
    if args.fp8_granularity is None or _needs_logits(args):
        return False
    return args.options.logit_scale > 0 and _uses_hopper_gemm(args)


def make_head(args: LinearLossArgs, chunk_size: int, fp8_weight: CastOutputs) -> Head:
    """`fp8_weight` has the casts that the caller's passes need, and is empty without FP8."""
    if not _uses_hopper_gemm(args):
        return CublasHead(args) if args.fp8_granularity is None else Fp8CublasHead(args, fp8_weight)
    if args.fp8_granularity is not None:
        from backburn.losses.linear.hopper.fp8.head import Fp8ExponentialHead, Fp8LogitsHead

        return (Fp8ExponentialHead if stores_fp8_exponentials(args) else Fp8LogitsHead)(args, chunk_size, fp8_weight)
    from backburn.losses.linear.hopper.head import ExponentialHead, LogitsHead

    needs_logits = _needs_logits(args) or args.x.dtype != torch.bfloat16
    return (LogitsHead if needs_logits else ExponentialHead)(args, chunk_size)
