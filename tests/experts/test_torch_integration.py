"""Both operators with autograd, `torch.compile`, autocast, checkpointing, replay and CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from tests.utils import replay_checks
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.references.experts import (
    GPT_OSS_GATE,
    compute_results,
    make_grouped_gemm_inputs,
    make_moe_inputs,
    make_output_gradient,
)

each_operator = pytest.mark.parametrize("operator", [bb.grouped_gemm, bb.moe], ids=["grouped_gemm", "moe"])


def make_inputs(operator, token_count=9, seed=1, **options):
    torch.manual_seed(seed)
    if operator is bb.moe:
        return make_moe_inputs(token_count, expert_count=2, **options)
    return make_grouped_gemm_inputs([seed, token_count - seed], **options)


def compute_seeded_results(function, operator, *arguments, **options):
    inputs = make_inputs(operator, *arguments, **options)
    return compute_results(function, inputs, make_output_gradient(inputs))


@pytest.mark.parametrize("options", [{}, GPT_OSS_GATE], ids=["plain", "gpt_oss"])
def test_moe_gradcheck(options):
    inputs = make_moe_inputs(3, 2, 2, 2, has_bias=True, dtype=torch.float64)
    expert_indices = inputs.pop("expert_indices")

    def run_moe(*leaves):
        return bb.moe(**dict(zip(inputs, leaves, strict=True)), expert_indices=expert_indices, **options)

    assert torch.autograd.gradcheck(run_moe, [x.requires_grad_() for x in inputs.values()], fast_mode=True)


@each_operator
def test_second_derivative_raises(operator):
    inputs = make_inputs(operator, dtype=torch.float64)
    x = inputs["x"].requires_grad_()
    (dx,) = torch.autograd.grad(operator(**inputs).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{operator.__name__} has no second derivative"):
        dx.sum().backward()


@each_operator
def test_meta_tensors_give_the_result_layouts(operator):
    inputs = make_inputs(operator, is_transposed=True)
    dy = make_output_gradient(inputs)
    expected = compute_results(operator, inputs, dy)
    actual = compute_results(operator, {name: x.to("meta") for name, x in inputs.items()}, dy.to("meta"))
    assert [(x.shape, x.stride()) for x in actual.values()] == [(x.shape, x.stride()) for x in expected.values()]


@pytest.mark.parametrize(
    ("operator", "fp8"), [(bb.moe, None), mark_slow(bb.moe, True), mark_slow(bb.grouped_gemm, None)], indirect=["fp8"]
)
@pytest.mark.manual_replay  # outside deterministic mode, the padding of the pre-activation differs between calls
def test_compilation_matches_eager_without_recompiling(operator, fp8):
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    torch.compiler.reset()

    def function(**inputs):
        return operator(**inputs, fp8=fp8)

    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for token_count in 9, 35:
            expected = compute_seeded_results(function, operator, token_count, is_transposed=True)
            assert_same_bits(compute_seeded_results(compiled, operator, token_count, is_transposed=True), expected)


@each_operator
def test_autocast_casts_the_gemm_operands(operator):
    inputs = make_inputs(operator, dtype=torch.float32)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = operator(**inputs)
    cast_inputs = {name: x.to(HALF_DTYPE) for name, x in inputs.items() if name == "x" or name.endswith("weight")}
    assert torch.equal(actual, operator(**inputs | cast_inputs))


@each_operator
def test_checkpointing(operator):
    checkpointed = functools.partial(checkpoint, operator, use_reentrant=False)
    assert_same_bits(compute_seeded_results(checkpointed, operator), compute_seeded_results(operator, operator))


@each_operator
@pytest.mark.manual_replay
def test_replay_follows_new_routing(kernel_backend, operator, monkeypatch):
    expected = compute_seeded_results(operator, operator, seed=3)
    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=1)
    compute_seeded_results(operator, operator, seed=2)
    assert_same_bits(compute_seeded_results(operator, operator, seed=3), expected)


@each_operator
@pytest.mark.gpu
def test_cuda_graph_follows_new_routing(kernel_backend, operator, fp8):
    function = functools.partial(operator, fp8=fp8)
    inputs = make_inputs(operator)
    dy = make_output_gradient(inputs)
    compute_results(function, inputs, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the capture fails if the call synchronizes
        actual = compute_results(function, inputs, dy)
    for name, x in make_inputs(operator, seed=5).items():
        inputs[name].copy_(x)
    graph.replay()
    assert_same_bits(actual, compute_results(function, inputs, dy))
