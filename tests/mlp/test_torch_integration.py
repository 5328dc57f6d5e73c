"""The gated MLP with autograd, `torch.compile`, autocast, checkpointing, replay and CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from tests.utils import replay_checks
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.references.mlp import compute_mlp_results, make_mlp_inputs, make_mlp_output_gradient
from tests.utils.references.ops import ACTIVATION_CDFS


def compute_seeded_results(function, *sizes, seed=1, **options):
    torch.manual_seed(seed)
    inputs = make_mlp_inputs(*sizes, **options)
    return compute_mlp_results(function, inputs, make_mlp_output_gradient(inputs))


def make_float64_leaves():
    return [x.requires_grad_() for x in make_mlp_inputs((2,), 3, 5, 4, dtype=torch.float64).values()]


@pytest.mark.parametrize("activation", ACTIVATION_CDFS)
def test_gradcheck(activation):
    assert torch.autograd.gradcheck(functools.partial(bb.gated_mlp, activation=activation), make_float64_leaves())


def test_second_derivative_raises():
    leaves = make_float64_leaves()
    (dx,) = torch.autograd.grad(bb.gated_mlp(*leaves).sum(), leaves[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


def test_meta_tensors_give_the_result_shapes():
    inputs = make_mlp_inputs((2, 3))
    dy = make_mlp_output_gradient(inputs)
    results = compute_mlp_results(bb.gated_mlp, {name: x.to("meta") for name, x in inputs.items()}, dy.to("meta"))
    assert [result.shape for result in results.values()] == [x.shape for x in (dy, *inputs.values())]


@pytest.mark.manual_replay  # outside deterministic mode, the padding of the pre-activation differs between calls
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
def test_compilation_matches_eager_without_recompiling(kernel_backend, is_dynamic):
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(bb.gated_mlp, fullgraph=True, dynamic=is_dynamic, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for token_shape in [(3, 5), (4, 33)] if is_dynamic else [(3, 5)]:
            expected = compute_seeded_results(bb.gated_mlp, token_shape)
            assert_same_bits(compute_seeded_results(compiled, token_shape), expected)


def test_autocast_equals_explicit_casts(backend):
    def run_with_autocast(**inputs):
        with torch.autocast(DEVICE, HALF_DTYPE):
            return bb.gated_mlp(**inputs)

    def run_with_casts(**inputs):
        return bb.gated_mlp(**{name: x.to(HALF_DTYPE) for name, x in inputs.items()})

    actual = compute_seeded_results(run_with_autocast, dtype=torch.float32)
    assert (actual["y"].dtype, actual["dgate_weight"].dtype) == (HALF_DTYPE, torch.float32)
    assert_same_bits(actual, compute_seeded_results(run_with_casts, dtype=torch.float32))


def test_autocast_around_the_backward_pass_has_no_effect(layer_backend):
    def run_without_autocast(**inputs):
        with torch.autocast(DEVICE, enabled=False):
            return bb.gated_mlp(**inputs)

    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = compute_seeded_results(run_without_autocast, dtype=torch.float32)
    assert_same_bits(actual, compute_seeded_results(bb.gated_mlp, dtype=torch.float32))


def test_checkpointing_gives_the_same_bits(backend):
    def run_checkpointed(**inputs):
        return checkpoint(bb.gated_mlp, *inputs.values(), use_reentrant=False)

    assert_same_bits(compute_seeded_results(run_checkpointed), compute_seeded_results(bb.gated_mlp))


def test_output_can_be_modified_in_place():
    actual = compute_seeded_results(lambda **inputs: bb.gated_mlp(**inputs).mul_(2), (2, 5))
    assert_same_bits(actual, compute_seeded_results(lambda **inputs: bb.gated_mlp(**inputs) * 2, (2, 5)))


@pytest.mark.manual_replay
def test_replay_matches_eager_on_new_inputs(kernel_backend, monkeypatch):
    sizes = (2, 9), 20, 70, 20  # the rows of every operand are misaligned
    expected = [compute_seeded_results(bb.gated_mlp, *sizes, seed=seed) for seed in range(3)]
    replay_checks.isolate_replay_cache(monkeypatch)
    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=1)
    for seed in range(3):
        assert_same_bits(compute_seeded_results(bb.gated_mlp, *sizes, seed=seed), expected[seed])


@pytest.mark.gpu
def test_cuda_graph_reads_new_inputs(kernel_backend):
    inputs = make_mlp_inputs()
    dy = make_mlp_output_gradient(inputs)
    compute_mlp_results(bb.gated_mlp, inputs, dy)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = compute_mlp_results(bb.gated_mlp, inputs, dy)
    for name, x in make_mlp_inputs().items():
        inputs[name].copy_(x)
    graph.replay()
    assert_same_bits(results, compute_mlp_results(bb.gated_mlp, inputs, dy))


@pytest.mark.gpu
def test_neither_pass_synchronizes(kernel_backend):
    expected = compute_seeded_results(bb.gated_mlp)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_seeded_results(bb.gated_mlp)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(actual, expected)


@pytest.mark.gpu
def test_results_are_bitwise_reproducible(kernel_backend):
    sizes = (8200,), 192, 2048, 64  # short main loops, so the producer often runs a whole tile ahead
    expected = compute_seeded_results(bb.gated_mlp, *sizes)
    for _ in range(10):
        assert_same_bits(compute_seeded_results(bb.gated_mlp, *sizes), expected)
