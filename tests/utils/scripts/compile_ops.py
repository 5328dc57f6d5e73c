"""Compile the row-wise and FP8 kernels for a GPU that this machine need not have, and print each kernel's name.

Usage: python -m tests.utils.scripts.compile_ops sm_90
"""

import re
import sys

import torch

import backburn as bb
from tests.utils.offline_compiler import TARGETS, install_offline_compiler


def make_leaf(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def run_rowwise_operators():
    """Return the outputs of calls that reach every row-wise kernel."""
    x = make_leaf(99, 200)
    vector = make_leaf(200)
    residual = make_leaf(99, 200, dtype=torch.float32)
    dropped, _ = bb.native_dropout(x, 0.1)
    return [
        dropped,
        *bb.add_layer_norm(x, residual, vector, vector, dropout_p=0.1, return_stats=True),
        bb.layer_norm(make_leaf(32, 40000), make_leaf(40000)),
        *bb.layer_norm(make_leaf(2**22, 1, dtype=torch.float32), return_stats=True),
        bb.rms_norm(make_leaf(300, 16384), make_leaf(16384, dtype=torch.float32)),
        bb.gelu(x, vector),
        bb.geglu(x, approximate="tanh"),
        bb.swiglu(x, x),
        bb.softmax(x, mask=vector > 0),
        bb.softmax(make_leaf(2, 40000), causal=True),
        bb.transpose(x),
    ]


def run_fp8_operators():
    """Make calls that reach every FP8 kernel, and return the outputs that have a backward pass."""
    x = make_leaf(99, 200)
    vector = make_leaf(200)
    amax_history = torch.ones(4, 3)
    mlp = bb.nn.NormMLP(128, 128, bias=True, recipe=bb.fp8.DelayedScaling())
    bb.fp8.layer_norm(x, vector, scale=2.0, amax=amax_history[0, 0])
    bb.fp8.gelu(x, vector, granularity="row", transpose=True)
    bb.fp8.quantize(x, granularity="block", transpose=True)
    bb.fp8.quantize(x, granularity="square")
    bb.fp8.update_scales(amax_history, *torch.ones(2, 3), torch.float8_e5m2, refresh=amax_history[0] > 0)
    torch.optim.SGD(mlp.parameters()).step()
    return [mlp(make_leaf(99, 128))]


def assert_pdl_matches_wait(kernel):
    """A kernel must be launched with PDL exactly if it waits for its dependency before its first global access."""
    body = kernel.asm["ptx"].partition(".entry")[2].partition("{")[2]
    first_match = re.search(r"griddepcontrol\.wait|\.global", body)[0]
    assert kernel.metadata.launch_pdl == (first_match != ".global"), kernel.name


def main(target):
    is_cuda = target.triton_target.backend == "cuda"

    def check_kernel(kernel):
        assert kernel.metadata.shared <= target.shared_memory_bytes, (kernel.name, kernel.metadata.shared)
        if is_cuda:
            assert_pdl_matches_wait(kernel)
        print(kernel.name)

    install_offline_compiler(target, check_kernel)
    outputs = run_rowwise_operators()
    if is_cuda:
        outputs += run_fp8_operators()
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
