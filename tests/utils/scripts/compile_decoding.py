"""Compile the decoding kernels for a GPU that this machine need not have, and print a JSON report for each kernel.

A variant is `dtype:head_dim:queries`, with 4 query heads per KV head. It may be followed by `cache`, by `pages` and a
page size as in `pages16`, by `key_mask`, or by `options`, which enables every score modifier and a block mask.

Usage: python -m tests.utils.scripts.compile_decoding sm_90 bfloat16:128:1:pages16
"""

import argparse
import json
from pathlib import Path

import torch

import backburn as bb
from backburn.attn.args import KvCacheLayout
from backburn.attn.kv_cache.op import AppendArgs, append_op
from backburn.attn.kv_cache.step import StepAttention, make_step_key_padding
from tests.utils.offline_compiler import TARGETS, install_offline_compiler
from tests.utils.scripts.compile_attention import disassemble_kernel, summarize_sass
from tests.utils.scripts.compile_ops import assert_pdl_matches_wait

CACHE_SHAPES = (2, 4096), (3, 48)  # (batch_size, seqlen_k); both must launch the same compiled kernels


def run_variant(variant, batch_size, seqlen_k):
    dtype_name, head_dim, seqlen_q, *features = variant.split(":")
    feature = "".join(features)
    q = torch.zeros(batch_size, int(seqlen_q), 4, int(head_dim), dtype=getattr(torch, dtype_name))
    k = q.new_zeros(batch_size, seqlen_k, 1, q.shape[3])
    is_valid = torch.ones(batch_size, seqlen_k, dtype=torch.bool)
    seqlens = torch.zeros(batch_size, dtype=torch.int32)
    if feature == "cache":
        bb.attention_with_kv_cache(q, k, k, seqlens)
    elif feature.startswith("pages"):
        pages = k.new_zeros(1, int(feature.removeprefix("pages")), *k.shape[2:])
        block_table = seqlens.new_zeros(batch_size, seqlen_k // 16)
        append_op(AppendArgs(pages, pages, k[:, :1], k[:, :1], KvCacheLayout(seqlens, block_table), "portable"))
        bb.attention_with_kv_cache(q, pages, pages, seqlens, block_table=block_table)
    elif feature == "key_mask":
        StepAttention().try_decode(q, k, k, mask=make_step_key_padding(is_valid, q.shape[1]))
    elif feature == "options":
        per_head = torch.zeros(4)
        options = {"bias": q.new_zeros(1, seqlen_k), "alibi_slopes": per_head, "sinks": per_head, "softcap": 30.0}
        bb.attention(q, k, k, mask=bb.masks.key_padding(is_valid), **options)
    else:
        bb.attention(q, k, k)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--sass", type=Path, metavar="DIRECTORY", help="write NVIDIA machine code here")
    arguments = parser.parse_args()
    kernels = []
    target = TARGETS[arguments.target]
    install_offline_compiler(target, kernels.append)
    for variant in arguments.variants:
        kernels.clear()
        for batch_size, seqlen_k in CACHE_SHAPES:
            with bb.backend("portable"), torch.no_grad():
                run_variant(variant, batch_size, seqlen_k)
        for kernel in dict.fromkeys(kernels):
            report = {
                "variant": variant,
                "kernel": kernel.name,
                "shared_memory_bytes": kernel.metadata.shared,
                "shared_memory_limit": target.shared_memory_bytes,
            }
            if arguments.target in ("sm_80", "sm_86", "sm_90") and kernel.name == "decode_kernel":
                assert_pdl_matches_wait(kernel)
                sass = disassemble_kernel(kernel)
                report["spill_bytes"] = summarize_sass(sass)["spill_bytes"]
                report["async_copy_count"] = sass.count("LDGSTS.E.BYPASS.128")
                if arguments.sass:
                    (arguments.sass / f"{kernel.name}-{variant.replace(':', '-')}.sass").write_text(sass)
            print(json.dumps(report))


if __name__ == "__main__":
    main()
