"""A CPU tensor argument counts with its value at the time of the call, in both passes."""

import pytest
import torch

import backburn as bb
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn

# Each case has a function of `x` and the CPU argument, the argument's value, and the value that overwrites it.
CASES = {
    "attention seed": (lambda x, seed: bb.attention(x, x, x, dropout_p=0.5, seed=seed), 1, 2),
    "dropout seed": (lambda x, seed: bb.dropout(x, seed=seed), 1, 2),
    "norm seed": (lambda x, seed: bb.add_rms_norm(x, x, dropout_p=0.5, seed=seed)[0], 1, 2),
    "q_offset": (lambda x, q_offset: bb.attention(x, x, x, causal=True, q_offset=q_offset), [0], [7]),
    "cu_seqlens": (lambda x, cu_seqlens: bb.varlen_attention(x[0], x[0], x[0], cu_seqlens), [0, 5, 32], [0, 20, 32]),
}


def compute_results(function, x, argument, overwrite_argument=lambda: None):
    y = function(x, argument)
    overwrite_argument()
    return y, *torch.autograd.grad(y, x, y.detach())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_later_write_does_not_change_results(name, is_compiled):
    function, value, later_value = CASES[name]
    if is_compiled:
        function = torch.compile(function, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    x = randn(1, 32, 2, 64).requires_grad_()
    argument = torch.tensor(value, pin_memory=DEVICE == "cuda")
    expected = compute_results(function, x, argument)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)  # keeps the stream busy until the argument is overwritten
    actual = compute_results(function, x, argument, lambda: argument.copy_(torch.tensor(later_value)))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_cuda_graph_keeps_captured_value(name):
    function, value, later_value = CASES[name]
    x = randn(1, 32, 2, 64)
    argument = torch.tensor(value, pin_memory=True)
    expected = function(x, argument)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = function(x, argument)
    argument.copy_(torch.tensor(later_value))
    function(x, argument)  # would reuse the staging memory if the graph did not own it
    graph.replay()
    assert torch.equal(actual, expected)
