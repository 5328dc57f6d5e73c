"""Compile attention's kernels for a GPU that this machine need not have, and print one JSON report for each.

    python -m tests.utils.scripts.compile_attention sm_90 hopper bfloat16:128:128:dropout --sass /tmp

A variant is `dtype:head_dim:head_dim_v`, followed by any of these features:

    dropout, bias, float32_bias, key_bias, tf32
    score_mod   a tensor q_offset, a negative scale, softcap, ALiBi and sinks
    documents   a mask of intervals
    all_masks   a mask with every kind of component
    varlen      packed sequences
    shard       attention_forward and attention_backward
    split_kv    few queries and many keys
"""

import argparse
import itertools
import json
import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import triton

import backburn as bb
from backburn.attn.common.combine import launch_accumulate
from backburn.masks.kernels.build import launch_pack_bits
from tests.utils.offline_compiler import TARGETS, install_offline_compiler

SEQLEN = 256
NUM_HEADS = 4


def make_leaf(*shape, dtype):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def make_options(feature, dtype):
    """Return the options of `bb.attention` that enable `feature`."""
    segment_ids = torch.arange(SEQLEN)[None] // 64
    match feature:
        case "dropout":
            return {"dropout_p": 0.1, "seed": 1}
        case "bias":
            return {"bias": make_leaf(1, NUM_HEADS, SEQLEN, SEQLEN, dtype=dtype)}
        case "float32_bias":
            return {"bias": make_leaf(1, NUM_HEADS, SEQLEN, SEQLEN, dtype=torch.float32)}
        case "key_bias":
            return {"bias": make_leaf(1, NUM_HEADS, 1, SEQLEN, dtype=dtype)}
        case "score_mod":
            per_head = {"alibi_slopes": torch.ones(NUM_HEADS), "sinks": make_leaf(NUM_HEADS, dtype=torch.float32)}
            return {"q_offset": torch.tensor([1]), "scale": -0.1, "softcap": 30.0, **per_head}
        case "documents":
            return {"mask": bb.masks.documents(segment_ids)}
        case "all_masks":
            dense_mask = bb.masks.from_dense(torch.eye(SEQLEN) > 0)
            return {
                "mask": bb.masks.shared_prompt(segment_ids, segment_ids % 2)
                & bb.masks.global_window(4, 30)
                & dense_mask
            }
        case "tf32" | "varlen" | "shard" | "split_kv":
            return {}
    raise ValueError(f"unknown feature {feature!r}")


def run_variant(variant):
    """Call both passes of attention with the features of `variant`."""
    dtype_name, head_dim, head_dim_v, *features = variant.split(":")
    dtype = getattr(torch, dtype_name)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in features else "ieee"
    seqlen_k = 16 * SEQLEN if "split_kv" in features else SEQLEN
    q = make_leaf(1, SEQLEN, NUM_HEADS, int(head_dim), dtype=dtype)
    k = make_leaf(1, seqlen_k, NUM_HEADS, int(head_dim), dtype=dtype)
    v = make_leaf(1, seqlen_k, NUM_HEADS, int(head_dim_v), dtype=dtype)
    options = {"causal": True}
    for feature in features:
        options |= make_options(feature, dtype)
    if "all_masks" in features:
        launch_pack_bits(torch.eye(SEQLEN)[None, None] > 0)  # the public calls pack CPU tensors with PyTorch
    if "shard" in features:
        out, lse = bb.attention_forward(q, k, v, offsets=(1, 1, 0, 0), **options)
        bb.attention_backward(out, q, k, v, out, torch.zeros_like(lse), offsets=(1, 1, 0, 0), **options)
        # Ring attention, which needs a process group, launches these.
        stats = torch.empty(1, NUM_HEADS, 2, SEQLEN)
        launch_accumulate(out, v.detach())
        launch_accumulate(out, out, stats, stats, 1.0)
        return
    if "varlen" in features:
        outputs = bb.varlen_attention(q[0], k[0], v[0], torch.tensor([0, SEQLEN]), return_lse=True, **options)
    else:
        outputs = [bb.attention(q, k, v, **options)]
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


def disassemble_kernel(kernel):
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.check_output(command, text=True)


def find_warp_divergent_branches(sass):
    """Yield the code that each warp of a warpgroup may skip independently, after a vote."""
    for vote in re.finditer(r"VOTE\.ANY (P\d), .*?@!\1\s+BRA 0x(\w+)", sass, re.DOTALL):
        yield sass[vote.end() : sass.index(f"/*{int(vote[2], 16):04x}*/", vote.end())]


def count_fenced_arrivals(ttgir):
    """Count the mbarrier arrivals that follow a proxy fence with no shared-memory access or other arrival between."""
    operations = re.findall(r"fence_async_shared|arrive_barrier|wait_barrier|local_load|local_store|async_tma", ttgir)
    return list(itertools.pairwise(operations)).count(("fence_async_shared", "arrive_barrier"))


def count_barriers_before_arrivals(ptx):
    """Return the distinct numbers of thread barriers that directly precede an mbarrier arrival."""
    operations = re.findall(
        r"\b(?:bar(?:rier)?\.[\w.]*sync|mbarrier\.[\w.]+|wgmma|fence|[ls][dt]\.shared|[ls][dt]matrix)", ptx
    )
    counts = set()
    barrier_count = 0
    for operation in operations:
        if operation.startswith("mbarrier.arrive") and "expect_tx" not in operation:
            counts.add(barrier_count)
        barrier_count = barrier_count + 1 if operation.startswith("bar") else 0
    return sorted(counts)


def summarize_sass(sass):
    return {
        "spill_bytes": int(re.search(r"STACK:(\d+)", sass)[1]),
        "wgmma_count": sass.count("HGMMA"),
        "wgmma_wait_count": sass.count("WARPGROUP.DEPBAR"),
        "barriers_in_divergent_branches": [code.count("BAR.") for code in find_warp_divergent_branches(sass)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("backend", choices=["hopper", "portable"])
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--sass", type=Path, metavar="DIRECTORY", help="write NVIDIA machine code here")
    arguments = parser.parse_args()
    target = TARGETS[arguments.target]
    kernels = []
    install_offline_compiler(target, kernels.append)
    for variant in arguments.variants:
        kernels.clear()
        with bb.backend(arguments.backend):
            run_variant(variant)
        for index, kernel in enumerate(dict.fromkeys(kernels)):
            report = {
                "variant": variant,
                "kernel": kernel.name,
                "shared_memory_bytes": kernel.metadata.shared,
                "shared_memory_limit": target.shared_memory_bytes,
                "fenced_arrivals": count_fenced_arrivals(kernel.asm["ttgir"]),
            }
            if arguments.target in ("sm_80", "sm_86", "sm_90"):
                sass = disassemble_kernel(kernel)
                report |= summarize_sass(sass)
                report["barriers_before_arrivals"] = count_barriers_before_arrivals(kernel.asm["ptx"])
                if arguments.sass:
                    (arguments.sass / f"{index}-{kernel.name}-{variant.replace(':', '-')}.sass").write_text(sass)
            print(json.dumps(report))


if __name__ == "__main__":
    main()
