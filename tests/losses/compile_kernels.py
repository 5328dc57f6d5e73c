"""Compile the cross-entropy kernels for a GPU that this machine need not have, and print each kernel's name.

Usage: python -m tests.losses.compile_kernels sm_90
"""

import re
import sys

import torch

import backburn as bb
from tests.utils.offline_compiler import TARGETS, install_offline_compiler
from tests.utils.scripts.compile_ops import assert_pdl_matches_wait, make_leaf


def run_losses():
    target = torch.zeros(3, dtype=torch.int64)
    bb.cross_entropy(make_leaf(3, 50257), target).backward()
    outputs = bb.cross_entropy(make_leaf(3, 50257), target, softcap=30.0, label_smoothing=0.1, return_entropy=True)
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


def assert_accesses_are_vectorized(kernel):
    """The rows of the logits are not aligned, and each thread must still have four 16-byte loads in flight."""
    if kernel.name in ("sum_splits_kernel", "logit_gradients_kernel"):
        assert len(re.findall(r"ld\.global\S*\.v4\.b32", kernel.asm["ptx"])) == 4, kernel.name
    if kernel.name == "logit_gradients_kernel":
        assert len(re.findall(r"st\.global\S*\.v4\.b32", kernel.asm["ptx"])) == 8  # four are for an ignored row


def main(target):
    def check_kernel(kernel):
        if target.triton_target.backend == "cuda":
            assert_pdl_matches_wait(kernel)
            assert_accesses_are_vectorized(kernel)
        print(kernel.name)

    install_offline_compiler(target, check_kernel)
    run_losses()


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
