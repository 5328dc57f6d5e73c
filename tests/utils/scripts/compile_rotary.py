"""Compile the rotary kernels for a GPU that this machine need not have, and print a JSON report for each kernel.

A variant is `dtype:q_heads:k_heads:head_dim:rotary_dim`, followed by any of the features `interleaved`, `q_norm`,
`k_norm`, `channel_tables`, `float32_tables`, `float32_weights`, `frozen_q`, `unused_k`, `expanded_gradient` and
`few_tokens`.

Usage: python -m tests.utils.scripts.compile_rotary sm_90 bfloat16:32:8:128:128:q_norm:k_norm
"""

import argparse
import collections
import json
import re
from pathlib import Path

import torch

import backburn as bb
from backburn.ops.rotary import kernels as rotary_kernels
from backburn.ops.rotary.interface import apply_channel_rotary
from tests.utils.offline_compiler import TARGETS, install_offline_compiler
from tests.utils.scripts.compile_attention import disassemble_kernel, summarize_sass
from tests.utils.scripts.compile_ops import assert_pdl_matches_wait

TOKEN_SHAPES = (2, 48), (1, 75)  # (batch_size, seqlen); both must launch the same compiled kernels


def run_variant(variant, batch_size, seqlen):
    """Call both passes with the features of `variant`, on slices of a packed projection."""
    dtype_name, *fields = variant.split(":")
    dtype = getattr(torch, dtype_name)
    q_head_count, k_head_count, head_dim, rotary_dim = map(int, fields[:4])
    features = fields[4:]
    qkv = torch.ones(batch_size, seqlen, q_head_count + 2 * k_head_count, head_dim, dtype=dtype, requires_grad=True)
    q, k, _ = qkv.split([q_head_count, k_head_count, k_head_count], dim=2)
    has_channel_tables = "channel_tables" in features
    column_count = rotary_dim if has_channel_tables else rotary_dim // 2
    table = torch.ones(seqlen, column_count, dtype=torch.float32 if "float32_tables" in features else dtype)
    weight = torch.ones(head_dim, dtype=torch.float32 if "float32_weights" in features else dtype, requires_grad=True)
    outputs = (apply_channel_rotary if has_channel_tables else bb.apply_rotary)(
        q.detach() if "frozen_q" in features else q,
        k,
        table,
        table,
        interleaved="interleaved" in features,
        q_weight=weight if "q_norm" in features else None,
        k_weight=weight if "k_norm" in features else None,
        eps=1e-6,
        zero_centered=False,
    )
    outputs = outputs[:1] if "unused_k" in features else outputs
    gradients = [y.new_ones(()).expand_as(y) if "expanded_gradient" in features else y.detach() for y in outputs]
    torch.autograd.backward(outputs, gradients)


def count_global_accesses(sass):
    """Count the global loads and stores by their width in bits."""
    modifiers = re.findall(r"\b(?:LDGSTS|LDG|STG)(\.\S*)", sass)
    return collections.Counter((re.findall(r"\.[US]?(\d+)\b", x) or ["32"])[0] for x in modifiers)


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
        # Overriding the threshold selects the kernel for long sequences without allocating them.
        rotary_kernels._MIN_WARPS_PER_SM = 32 if "few_tokens" in variant else 0
        for batch_size, seqlen in TOKEN_SHAPES:
            with bb.backend("portable"):
                run_variant(variant, batch_size, seqlen)
        for kernel in dict.fromkeys(kernel for kernel in kernels if kernel.name.startswith("rotary")):
            report = {
                "variant": variant,
                "kernel": kernel.name,
                "shared_memory_bytes": kernel.metadata.shared,
                "shared_memory_limit": target.shared_memory_bytes,
            }
            if arguments.target in ("sm_80", "sm_86", "sm_90"):
                assert_pdl_matches_wait(kernel)
                sass = disassemble_kernel(kernel)
                report["register_count"] = int(re.search(r"REG:(\d+)", sass)[1])
                report["spill_bytes"] = summarize_sass(sass)["spill_bytes"]
                report["access_counts"] = count_global_accesses(sass)
                if arguments.sass:
                    (arguments.sass / f"{kernel.name}-{variant.replace(':', '-')}.sass").write_text(sass)
            print(json.dumps(report))


if __name__ == "__main__":
    main()
