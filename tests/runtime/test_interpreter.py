"""The kernels run in Triton's interpreter as users get it, without this suite's patches."""

import pytest

from tests.utils.environment import run_python

pytest.importorskip("triton")

PROGRAM = """
import torch
import backburn as bb

def compute_results():
    torch.manual_seed(0)
    x = torch.randn(4, 16, requires_grad=True)
    q = x.view(1, 4, 1, 16)
    outputs = [
        bb.dropout(x, seed=1),
        bb.layer_norm(x, x[0], x[1]),
        bb.swiglu(x),
        bb.softmax(x),
        bb.transpose(x),
        bb.attention(q, q, q, dropout_p=0.5, seed=1, mask=torch.eye(4) > 0),
    ]
    # Powers of two, since the unpatched interpreter misrounds other values on conversion to FP8.
    quantized = bb.fp8.quantize(2.0 ** torch.arange(-4, 4).view(2, 4), scale=1.0)
    return outputs, torch.autograd.grad([y.square().sum() for y in outputs], x), quantized.data.float()

expected = compute_results()
with bb.backend("portable"):
    torch.testing.assert_close(compute_results(), expected, atol=1e-4, rtol=1e-4)
"""


def test_every_kernel_family_runs_in_unpatched_interpreter():
    import numpy
    import triton

    if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter requires NumPy below 2.4")
    run_python("-c", PROGRAM, TRITON_INTERPRET="1")
