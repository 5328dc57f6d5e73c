"""Both losses with autograd, `torch.compile`, autocast, checkpointing and CUDA graphs, and their errors."""

import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE, get_skip_reason, mark_slow, run_python
from tests.utils.inputs import randn
from tests.utils.references.losses import (
    EVERY_OPTION,
    assert_loss_close,
    call_loss,
    compute_loss_results,
    make_output_gradients,
    make_target,
)

VOCABULARY_SIZE = 24
# Each has the names of its inputs, its options, and the chunk size for 6 or more tokens.
CALLS = {
    "cross_entropy": (["logits"], {}, 100),
    "cross_entropy with every option": (["logits"], EVERY_OPTION | {"reduction": "none"}, 100),
    "saved logits": (["x", "weight"], {}, 100),
    "gradients in forward": (["x", "weight"], {"z_loss": 0.1}, 4),
    "recomputed logits": (["x", "weight", "bias"], EVERY_OPTION | {"reduction": "none"}, 4),
}


class LossCall:
    """Seeded arguments for one of `CALLS`."""

    def __init__(self, input_names, options):
        self.input_names = input_names
        self.options = options

    def make_arguments(self, token_count=6, dtype=HALF_DTYPE, seed=1):
        """Return the inputs by name, the target, and the output gradients by name."""
        torch.manual_seed(seed)
        shapes = {
            "logits": (token_count, VOCABULARY_SIZE),
            "x": (token_count, 72),
            "weight": (VOCABULARY_SIZE, 72),
            "bias": (VOCABULARY_SIZE,),
        }
        inputs = {name: randn(*shapes[name], dtype=dtype) / 2 for name in self.input_names}
        target = make_target((token_count,), VOCABULARY_SIZE)
        return inputs, target, make_output_gradients(target, **self.options)

    def compute_outputs(self, target, **inputs):
        return call_loss(**inputs, target=target, **self.options)

    def compute_results(self, arguments, function=None):
        return compute_loss_results(*arguments, function or self.compute_outputs)


@pytest.fixture(params=CALLS)
def call(request, set_chunk_size):
    input_names, options, chunk_size = CALLS[request.param]
    set_chunk_size(chunk_size)
    return LossCall(input_names, options)


def test_accuracy(backend, call):
    assert_loss_close(*call.make_arguments(), **call.options)


def test_gradcheck(call):
    inputs, target, _ = call.make_arguments(dtype=torch.float64)

    def compute_outputs(*leaves):
        outputs = tuple(call.compute_outputs(target, **dict(zip(inputs, leaves, strict=True))).values())
        assert all(output.dtype == torch.float64 for output in outputs)
        return outputs

    assert torch.autograd.gradcheck(compute_outputs, [x.requires_grad_() for x in inputs.values()], fast_mode=True)


def test_second_derivative_raises(call):
    inputs, target, _ = call.make_arguments()
    leaf = next(iter(inputs.values())).requires_grad_()
    (gradient,) = torch.autograd.grad(call.compute_outputs(target, **inputs)["loss"].sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_meta_tensors_give_the_output_shapes(call):
    inputs, target, _ = call.make_arguments()
    meta_outputs = call.compute_outputs(target.to("meta"), **{name: x.to("meta") for name, x in inputs.items()})
    for name, output in call.compute_outputs(target, **inputs).items():
        assert (meta_outputs[name].shape, meta_outputs[name].dtype) == (output.shape, output.dtype)


@pytest.mark.manual_replay  # without the deterministic mode, the padding of the saved tensors has arbitrary bits
@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
@pytest.mark.parametrize("is_dynamic", [mark_slow(False), True], ids=["static", "dynamic"])
@pytest.mark.slow
def test_compilation_matches_eager_without_recompiling(call, is_dynamic):
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" and is_dynamic else "aot_eager"
    compiled = torch.compile(call.compute_outputs, fullgraph=True, dynamic=is_dynamic, backend=compiler)
    # A cached graph could come from a test with another chunk size.
    with torch._dynamo.config.patch(error_on_recompile=True), torch.compiler.config.patch(force_disable_caches=True):
        # With small chunks, both counts need more than two, so the operator returns dW in the same dtype.
        for token_count in (9, 13) if is_dynamic else (7,):
            arguments = call.make_arguments(token_count)
            assert_same_bits(call.compute_results(arguments), call.compute_results(arguments, compiled))


def test_autocast_applies_only_to_the_projection(backend, call):
    inputs, target, output_gradients = call.make_arguments(dtype=torch.float32)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = call.compute_results((inputs, target, output_gradients))
    cast_inputs = {name: x if name == "logits" else x.to(HALF_DTYPE) for name, x in inputs.items()}
    expected = call.compute_results((cast_inputs, target, output_gradients))
    assert all(result.dtype == torch.float32 for result in actual.values())
    assert_same_bits({name: result.float() for name, result in expected.items()}, actual)


def test_checkpointing_gives_the_same_results(backend, call):
    def run_checkpointed(target, **inputs):
        return checkpoint(call.compute_outputs, target, **inputs, use_reentrant=False)

    arguments = call.make_arguments()
    assert_same_bits(call.compute_results(arguments), call.compute_results(arguments, run_checkpointed))


def test_logits_survive_for_a_second_consumer_and_a_second_backward(layer_backend):
    leaf = randn(6, VOCABULARY_SIZE).requires_grad_()
    logits = leaf * 1
    loss = bb.cross_entropy(logits, make_target((6,), VOCABULARY_SIZE))
    first_gradient, second_gradient = (torch.autograd.grad(loss, leaf, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first_gradient, second_gradient)
    assert torch.equal(logits, leaf)


@pytest.mark.gpu
def test_cuda_graph_follows_new_inputs_and_targets(backend, call):
    arguments = inputs, target, _ = call.make_arguments()
    call.compute_results(arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.compute_results(arguments)
    for ignored_fraction in (0, 0.7):
        for x in inputs.values():
            x.normal_(std=0.5)
        target.copy_(make_target(target.shape, VOCABULARY_SIZE, ignored_fraction))
        graph.replay()
        assert_same_bits(call.compute_results(arguments), results)


@pytest.mark.gpu
def test_results_are_reproducible_without_synchronization(backend, call):
    arguments = call.make_arguments()
    expected = call.compute_results(arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = call.compute_results(arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(expected, actual)


@pytest.mark.parametrize("input_names", [["logits"], ["x", "weight"]], ids=["cross_entropy", "linear_cross_entropy"])
@pytest.mark.parametrize(
    ("name", "error_type", "make_value"),
    [
        ("target", TypeError, lambda target: target.float()),
        ("target", TypeError, lambda target: target.tolist()),
        ("target", ValueError, lambda target: target[1:]),
        ("target", ValueError, lambda target: target.to("meta")),
        ("ignore_index", TypeError, lambda _: None),
        ("ignore_index", ValueError, lambda _: 2**63),
        ("reduction", ValueError, lambda _: "batchmean"),
        ("label_smoothing", ValueError, lambda _: 1.5),
        ("logit_scale", ValueError, lambda _: torch.nan),
        ("logit_scale", TypeError, lambda _: torch.tensor(2.0)),
        ("softcap", ValueError, lambda _: 0.0),
        ("z_loss", ValueError, lambda _: -1.0),
        ("return_entropy", TypeError, lambda _: 1),
    ],
)
def test_errors_name_the_shared_argument(input_names, name, error_type, make_value):
    inputs, target, _ = LossCall(input_names, {}).make_arguments()
    with pytest.raises(error_type, match=rf"^{name}\b"):
        call_loss(**(inputs | {"target": target} | {name: make_value(target)}))


@pytest.mark.parametrize(
    ("name", "error_type", "call_with"),
    [
        ("logits", TypeError, lambda x, target: bb.cross_entropy(x.long(), target)),
        ("logits", ValueError, lambda x, target: bb.cross_entropy(x[0, 0], target[0])),
        ("logits", ValueError, lambda x, target: bb.cross_entropy(x[:, :0], target)),
        ("x", TypeError, lambda x, target: bb.linear_cross_entropy(x.long(), x, target)),
        ("weight", TypeError, lambda x, target: bb.linear_cross_entropy(x, x.float(), target)),
        ("weight", ValueError, lambda x, target: bb.linear_cross_entropy(x, x.T, target)),
        ("weight", ValueError, lambda x, target: bb.linear_cross_entropy(x, x[:0], target)),
        ("bias", ValueError, lambda x, target: bb.linear_cross_entropy(x, x, target, x[0])),
    ],
)
def test_errors_name_the_tensor(name, error_type, call_with):
    with pytest.raises(error_type, match=rf"^{name}\b"):
        call_with(randn(3, 5), make_target((3,), 3))


@pytest.mark.parametrize("value", [-1, VOCABULARY_SIZE, 2**32])
def test_out_of_range_target_raises_on_the_cpu(call, value):
    inputs, target, _ = call.make_arguments()
    target[-1] = value
    with pytest.raises(ValueError, match=rf"^target .* got {value}$"):
        call.compute_outputs(target.cpu(), **{name: x.cpu() for name, x in inputs.items()})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend_name", "call_source"),
    [
        ("portable", "bb.cross_entropy(x, target)"),
        ("reference", "bb.cross_entropy(x, target)"),
        ("hopper", "bb.linear_cross_entropy(x, x, target)"),
    ],
)
def test_out_of_range_target_fails_a_device_assertion(backend_name, call_source):
    """The call runs in a subprocess, since a failed device-side assertion invalidates the CUDA context."""
    if reason := get_skip_reason(backend_name):
        pytest.skip(reason)
    script = f"""
import torch, backburn as bb
x = torch.randn(2, 72, dtype=torch.bfloat16, device="cuda")
target = torch.tensor([1, 2**32], device="cuda")
with bb.backend({backend_name!r}):
    {call_source}.cpu()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode != 0
    assert "target must be ignore_index" in process.stderr + process.stdout
    assert "illegal" not in process.stderr


@pytest.mark.parametrize("target", ["sm_90", mark_slow("sm_80"), mark_slow("gfx942")])
@pytest.mark.slow
def test_kernels_compile_with_vectorized_accesses(target):
    pytest.importorskip("triton")
    expected = {"sum_splits_kernel", "combine_splits_kernel", "reduce_losses_kernel", "logit_gradients_kernel"}
    assert set(run_python("-m", "tests.losses.compile_kernels", target).split()) == expected
