"""Compile both passes of `bb.moe` without a GPU, and print one JSON report for each kernel.

python -m tests.utils.scripts.compile_experts sm_90 hopper --fp8 CurrentScaling --gpt-oss
"""

import argparse
import json
import re

import torch

import backburn as bb
from backburn.experts import backends
from tests.utils.offline_compiler import TARGETS, install_offline_compiler
from tests.utils.scripts.compile_attention import disassemble_kernel, summarize_sass

STACK_POINTER_READ = re.compile(r"(LOP3|PRMT|SHF)[^;]*\bR1\b")  # the symptom of a ptxas bug with FP8 conversions


def make_leaf(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)


def run_moe(is_gpt_oss, are_weights_frozen, recipe):
    weights = make_leaf(2, 256, 256), make_leaf(2, 256, 128)
    options = {}
    if is_gpt_oss:
        weights = make_leaf(2, 256, 256).mT, make_leaf(2, 128, 256).mT
        options = {"gate_up_bias": make_leaf(2, 256), "down_bias": make_leaf(2, 256), "interleaved": True, "limit": 7}
    weights = [weight.detach() if are_weights_frozen else weight for weight in weights]
    expert_indices = torch.zeros(16, 2, dtype=torch.long)
    bb.moe(make_leaf(16, 256), *weights, expert_indices, make_leaf(16, 2), fp8=recipe, **options).sum().backward()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("backend", choices=["hopper", "portable"])
    parser.add_argument("--fp8", choices=["CurrentScaling", "RowScaling", "BlockScaling"])
    parser.add_argument("--gpt-oss", action="store_true", help="with biases, and transposed and interleaved weights")
    parser.add_argument("--frozen", action="store_true", help="with no gradients of the weights")
    arguments = parser.parse_args()
    kernels = []
    install_offline_compiler(TARGETS[arguments.target], kernels.append)
    backends.get_device_unsupported_reason = lambda name, device: None
    with bb.backend(arguments.backend):
        run_moe(arguments.gpt_oss, arguments.frozen, arguments.fp8 and getattr(bb.fp8, arguments.fp8)())
    for kernel in dict.fromkeys(kernels):
        report = {"name": kernel.name, "shared_memory_bytes": kernel.metadata.shared}
        if kernel.name in ("gemm_kernel", "group_cast_kernel"):
            sass = disassemble_kernel(kernel)
            report |= summarize_sass(sass) | {"reads_stack_pointer_as_data": bool(STACK_POINTER_READ.search(sass))}
            report["wgmma_count"] = sass.count("GMMA")  # HGMMA for 16-bit operands, and QGMMA for FP8
        print(json.dumps(report))


if __name__ == "__main__":
    main()
