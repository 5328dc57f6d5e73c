"""Compile the Hopper GEMM for sm_90 without a GPU, and print one JSON report for each kernel.

    python -m tests.utils.scripts.compile_gemm mlp:silu store:bfloat16:float32:a_transposed --sass /tmp

These are the variants:

    mlp:ACTIVATION[:FEATURE...]       `bb.gated_mlp`, with fp8, float16, transposed_weights, frozen_down_weight or
                                      no_grad
    loss[:FEATURE...]                 `bb.linear_cross_entropy`, with fp8 or no_grad
    store:DTYPE:DTYPE[:FEATURE...]    `store_gemm` with these operand and output dtypes, and with a_transposed,
                                      b_transposed, scale, bias, residual, accumulates, device_m, device_k,
                                      three_terms, promotes_accumulation, a_scales or a_e5m2

Each runs on the 128 x 256 tile, or with a final `:narrow` on the 128 x 128 tile.
"""

import argparse
import json
from pathlib import Path

import torch

import backburn as bb
from backburn.losses.linear.interface import linear_cross_entropy
from backburn.matmul import dispatch
from backburn.matmul.hopper import host
from backburn.matmul.hopper.host import GemmProblem, store_gemm
from tests.utils.offline_compiler import TARGETS, install_offline_compiler
from tests.utils.scripts.compile_attention import count_fenced_arrivals, disassemble_kernel, summarize_sass

SIZE = 256
TARGET = TARGETS["sm_90"]


def make_matrix(dtype=torch.bfloat16, is_transposed=False):
    matrix = torch.ones(SIZE, SIZE).to(dtype)
    return matrix.T if is_transposed else matrix


def run_mlp(activation, *features):
    assert set(features) <= {"float16", "fp8", "transposed_weights", "frozen_down_weight", "no_grad"}, features
    dtype = torch.float16 if "float16" in features else torch.bfloat16
    x = make_matrix(dtype).requires_grad_()
    weights = [make_matrix(dtype, "transposed_weights" in features).requires_grad_() for _ in range(3)]
    weights[2].requires_grad_("frozen_down_weight" not in features)
    with torch.set_grad_enabled("no_grad" not in features):
        y = bb.gated_mlp(x, *weights, activation=activation, fp8=True if "fp8" in features else None)
    if y.requires_grad:
        y.backward(make_matrix(dtype))


def run_loss(*features):
    assert set(features) <= {"fp8", "no_grad"}, features
    x = make_matrix().requires_grad_()
    weight = make_matrix().requires_grad_()
    with torch.set_grad_enabled("no_grad" not in features):
        target = torch.zeros(SIZE, dtype=torch.long)
        loss = linear_cross_entropy(x, weight, target, fp8=True if "fp8" in features else None)
    if loss.requires_grad:
        loss.backward()


def run_store(operand_dtype_name, output_dtype_name, *features):
    row_count = torch.tensor(SIZE, dtype=torch.int32)
    problem_options = {"device_m": row_count, "device_k": row_count, "promotes_accumulation": True}
    problem_options["a_scales"] = torch.ones(1, SIZE)
    epilogue_options = {
        "scale": torch.ones(()),
        "bias": make_matrix()[0],
        "residual": make_matrix(),
        "accumulates": True,
    }
    assert set(features) <= {
        "a_transposed",
        "b_transposed",
        "three_terms",
        "a_e5m2",
        *problem_options,
        *epilogue_options,
    }

    def select_options(options):
        return {name: value for name, value in options.items() if name in features}

    dtype = getattr(torch, operand_dtype_name)
    a_dtype = torch.float8_e5m2 if "a_e5m2" in features else dtype
    term = make_matrix(a_dtype, "a_transposed" in features), make_matrix(dtype, "b_transposed" in features)
    problem = GemmProblem([term] * (3 if "three_terms" in features else 1), **select_options(problem_options))
    store_gemm(make_matrix(getattr(torch, output_dtype_name)), problem, **select_options(epilogue_options))


VARIANT_RUNNERS = {"mlp": run_mlp, "loss": run_loss, "store": run_store}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--sass", type=Path, metavar="DIRECTORY", help="write the machine code here")
    arguments = parser.parse_args()
    kernels = []
    install_offline_compiler(TARGET, kernels.append)
    dispatch.get_device_unsupported_reason = lambda name, device: None
    for variant in arguments.variants:
        kernels.clear()
        runner_name, *parameters = variant.removesuffix(":narrow").split(":")
        block_n = 128 if variant.endswith(":narrow") else 256
        host.select_block_n = lambda *sizes, block_n=block_n: block_n
        with bb.backend("hopper"):
            VARIANT_RUNNERS[runner_name](*parameters)
        for index, kernel in enumerate(kernel for kernel in dict.fromkeys(kernels) if kernel.name == "gemm_kernel"):
            sass = disassemble_kernel(kernel)
            report = {
                "variant": variant,
                "shared_memory_bytes": kernel.metadata.shared,
                "shared_memory_limit": TARGET.shared_memory_bytes,
                "fenced_arrivals": count_fenced_arrivals(kernel.asm["ttgir"]),
                **summarize_sass(sass),
                "wgmma_count": sass.count("GMMA"),  # HGMMA for 16-bit operands, and QGMMA for FP8
            }
            if arguments.sass:
                (arguments.sass / f"{index}-gemm-{variant.replace(':', '-')}.sass").write_text(sass)
            print(json.dumps(report))


if __name__ == "__main__":
    main()
