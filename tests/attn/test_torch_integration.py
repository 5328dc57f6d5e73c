"""Attention with PyTorch's other features: seeding, compilation, checkpointing, autocast, streams and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import backburn as bb
from backburn.attn.args import AttentionArgs
from backburn.runtime.backends import BACKEND_NAMES
from tests.utils.attention_checks import assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, get_skip_reason, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import assert_within_tolerance, compute_results


@pytest.fixture(autouse=True)
def reset_compiler():
    torch._dynamo.reset()


def attend_with_dropout(q, k, v):
    return bb.attention(q, k, v, dropout_p=0.5, return_lse=True)


def make_identity_inputs():
    """Return `(q, k, v)` and `d_out` for which the output is nonzero where dropout keeps, and dV is its transpose."""
    identity = torch.eye(64, dtype=HALF_DTYPE, device=DEVICE)[None, :, None]
    return (identity * 0, identity * 0, identity), identity


def assert_same_dropout_mask_in_both_passes(results):
    forward_mask = results["out"][0, :, 0] != 0
    backward_mask = results["dv"][0, :, 0].T != 0
    assert 0.4 < forward_mask.float().mean() < 0.6
    assert torch.equal(forward_mask, backward_mask)


def test_manual_seed_reproduces_dropout(backend):
    qkv = make_qkv(20)

    def seed_and_call_twice():
        torch.manual_seed(7)
        return attend_with_dropout(*qkv)[0], attend_with_dropout(*qkv)[0]

    outputs = seed_and_call_twice()
    assert not torch.equal(*outputs)
    assert all(map(torch.equal, outputs, seed_and_call_twice()))


def test_only_unseeded_dropout_advances_generator():
    qkv = make_qkv(20)
    get_rng_state = torch.cuda.get_rng_state if DEVICE == "cuda" else torch.get_rng_state
    initial_state = get_rng_state()
    bb.attention(*qkv)
    bb.attention(*qkv, dropout_p=0.5, seed=1)
    bb.explain(*qkv, dropout_p=0.5)
    assert torch.equal(get_rng_state(), initial_state)
    bb.attention(*qkv, dropout_p=0.5)
    assert not torch.equal(get_rng_state(), initial_state)


def test_int_and_tensor_seeds_match():
    qkv = make_qkv(20)
    seeds = [-2, 2**64 - 2, torch.tensor(-2), torch.tensor([-2], device=DEVICE)]
    expected, *outputs = (bb.attention(*qkv, dropout_p=0.5, seed=seed) for seed in seeds)
    assert all(torch.equal(out, expected) for out in outputs)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_recomputes_same_dropout_mask(backend, use_reentrant):
    (q, k, v), d_out = make_identity_inputs()
    v = v.clone().requires_grad_()
    out, _ = checkpoint(attend_with_dropout, q, k, v, use_reentrant=use_reentrant)
    out.backward(d_out)
    assert_same_dropout_mask_in_both_passes({"out": out, "dv": v.grad})


def test_checkpoint_can_recompute_on_another_backend(backend):
    """The backward of `backend` receives the softmax statistics of every backend's forward, over several KV blocks."""
    qkv = make_qkv(40, 400, batch_size=1)
    d_out = make_output_gradient(*qkv)
    for recompute_backend in (name for name in BACKEND_NAMES if not get_skip_reason(name)):
        leaves = [x.clone().requires_grad_() for x in qkv]
        out = checkpoint(lambda *x: bb.attention(*x, scale=-0.3), *leaves, use_reentrant=False)
        with bb.backend(recompute_backend):
            dq, dk, dv = torch.autograd.grad(out, leaves, d_out)
        assert_within_tolerance({"dq": dq, "dk": dk, "dv": dv}, qkv, d_out, scale=-0.3)


def test_selective_checkpointing_can_save_every_operator():
    def make_contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    def call_attention(*qkv):
        return checkpoint(attend_with_dropout, *qkv, use_reentrant=False, context_fn=make_contexts)

    assert_same_dropout_mask_in_both_passes(compute_results(call_attention, *make_identity_inputs()))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_batch_size_and_seqlen(strict):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return bb.attention(q, k, v, causal=True)

    dynamic_dims = {0: torch.export.Dim("batch_size"), 1: torch.export.Dim("seqlen")}
    program = torch.export.export(Attention(), make_qkv(20), dynamic_shapes=[dynamic_dims] * 3, strict=strict)
    qkv = make_qkv(33, batch_size=3)
    assert torch.equal(program.module()(*qkv), Attention()(*qkv))


@pytest.mark.parametrize(
    ("uses_checkpoint", "memory_budget"), [(False, 0.0), (True, 1.0), mark_slow(False, 1.0), mark_slow(True, 0.0)]
)
def test_compiled_recomputation_uses_same_dropout_mask(uses_checkpoint, memory_budget):
    def call_attention(*qkv):
        if uses_checkpoint:
            return checkpoint(attend_with_dropout, *qkv, use_reentrant=False)
        return attend_with_dropout(*qkv)

    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    with torch._functorch.config.patch(activation_memory_budget=memory_budget):
        compiled = torch.compile(call_attention, fullgraph=True)
        first_results, second_results = (compute_results(compiled, *make_identity_inputs()) for _ in range(2))
    assert_same_dropout_mask_in_both_passes(first_results)
    assert_same_dropout_mask_in_both_passes(second_results)
    assert not torch.equal(first_results["out"], second_results["out"])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiler_does_not_merge_two_dropout_calls(requires_grad):
    def call_twice(*qkv):
        return attend_with_dropout(*qkv)[0], attend_with_dropout(*qkv)[0]

    qkv = [x.requires_grad_(requires_grad) for x in make_qkv(20)]
    first_out, second_out = torch.compile(call_twice, fullgraph=True)(*qkv)
    assert not torch.equal(first_out, second_out)


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "dropout_p": 0.2}, mark_slow({"window": (9, None), "scale": 0.2, "q_offset": 3})],
    ids=str,
)
@pytest.mark.parametrize("backend", ["hopper", mark_slow("portable"), "reference"], indirect=True)
def test_dynamic_shapes_compile_once_and_match_eager(backend, options):
    def call_attention(q, k, v):
        return bb.attention(q, k, v, return_lse=True, **options)

    compiled = torch.compile(call_attention, fullgraph=True, dynamic=True)
    for seqlen_q, seqlen_k in [(20, 31), (45, 33), (70, 70), (37, 130)]:
        qkv = make_qkv(seqlen_q, seqlen_k, batch_size=3, num_heads=4, num_kv_heads=2)
        d_out = make_output_gradient(*qkv)
        d_lse = randn(3, 4, seqlen_q, dtype=torch.float32)
        torch.manual_seed(1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = compute_results(compiled, qkv, d_out, d_lse)
        torch.manual_seed(1)
        assert_same_bits(actual, compute_results(call_attention, qkv, d_out, d_lse))


def test_compile_with_tensor_q_offset_and_changing_seeds():
    def call_attention(q, k, v, q_offset, seed):
        return bb.attention(q, k, v, causal=True, q_offset=q_offset, dropout_p=0.5, seed=seed)

    qkv = make_qkv(20)
    compiled = torch.compile(call_attention, fullgraph=True)
    for seed in (*range(12), 2**40, torch.tensor(8, device=DEVICE)):  # more seeds than the recompilation limit
        q_offset = torch.randint(-5, 5, (2,), device=DEVICE)
        assert torch.equal(compiled(*qkv, q_offset, seed), call_attention(*qkv, q_offset, seed))


def test_compiled_call_follows_forced_backend():
    qkv = make_qkv(20, dtype=torch.float64)
    compiled = torch.compile(bb.attention, backend="aot_eager", fullgraph=True)
    compiled(*qkv)
    with bb.backend("hopper"), pytest.raises(ValueError, match="hopper"):
        compiled(*qkv)


@pytest.mark.parametrize("backend", ["hopper", mark_slow("portable"), "reference"], indirect=True)
def test_operators_pass_opcheck(backend):
    qkv = [x.requires_grad_() for x in make_qkv(20, 30, num_heads=4, num_kv_heads=2, head_dim_v=32)]
    args = AttentionArgs(
        window_left=5,
        window_right=0,
        q_offset=0,
        scale=0.2,
        batch_q_offsets=torch.tensor([3, 9], device=DEVICE),
        softcap=30.0,
        alibi_slopes=torch.rand(2, 4, device=DEVICE),
        sinks=torch.rand(4, device=DEVICE, requires_grad=True),
        dropout_p=0.3,
        seed=torch.tensor(1, device=DEVICE),
        bias=randn(1, 4, 20, 30).requires_grad_(),
        dropout_offsets=[1, 2, 16, 32],
    )
    mask = bb.masks.from_dense(randn(20, 30) > 0)
    args = args.with_block_mask(mask._get_block_mask(20, 30, mask.device))
    torch.library.opcheck(torch.ops.backburn.attention, (*qkv, *args, backend))

    qkv = [x.detach() for x in qkv]
    args = args._replace(sinks=args.sinks.detach(), bias=args.bias.detach())
    out, lse, stats = torch.ops.backburn.attention(*qkv, *args, backend)
    d_out, d_lse = out * 2, lse * 2
    needs_bias_gradient = True
    torch.library.opcheck(
        torch.ops.backburn.attention_backward, (*qkv, out, stats, d_out, d_lse, needs_bias_gradient, *args, backend)
    )


def test_meta_tensors_infer_output_shape():
    q, k, v = (x.to("meta") for x in make_qkv(20, 30, head_dim_v=32))
    assert bb.attention(q, k, v, dropout_p=0.1).shape == (2, 20, 2, 32)


def test_autocast(backend):
    q, k, v = make_qkv(40, dtype=torch.float32)
    v = v.bfloat16()
    d_out = randn(2, 40, 2, 64)
    with pytest.raises(TypeError, match=r"torch.float32, torch.float32 and torch.bfloat16"):
        bb.attention(q, k, v)
    expected = run_attention([x.to(HALF_DTYPE) for x in (q, k, v)], d_out)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = run_attention((q, k, v), d_out)
        assert actual["out"].dtype == F.scaled_dot_product_attention(q, k, v).dtype
    assert_same_bits(actual, {name: expected[name].to(actual[name].dtype) for name in actual})


def test_autocast_does_not_cast_float64():
    with torch.autocast(DEVICE, HALF_DTYPE):
        assert bb.attention(*make_qkv(20, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.gpu
def test_cuda_graph_draws_new_dropout_mask_for_each_replay(backend):
    qkv, d_out = make_identity_inputs()
    compute_results(attend_with_dropout, qkv, d_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = compute_results(attend_with_dropout, qkv, d_out)
    outputs = []
    for _ in range(3):
        graph.replay()
        assert_same_dropout_mask_in_both_passes(results)
        outputs.append(results["out"].clone())
    assert len(torch.stack(outputs).unique(dim=0)) == 3


@pytest.mark.gpu
def test_reduce_overhead_mode_draws_new_dropout_mask_for_each_call():
    compiled = torch.compile(attend_with_dropout, mode="reduce-overhead", fullgraph=True)
    outputs = []
    for _ in range(4):
        results = compute_results(compiled, *make_identity_inputs())
        assert_same_dropout_mask_in_both_passes(results)
        outputs.append(results["out"].clone())
    assert len(torch.stack(outputs).unique(dim=0)) == 4


@pytest.mark.gpu
def test_kernels_run_on_current_stream(kernel_backend):
    qkv = make_qkv(500)
    d_out = make_output_gradient(*qkv)
    delayed_qkv = [torch.zeros_like(x) for x in qkv]
    expected = run_attention(qkv, d_out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read the zeros
        for destination, source in zip(delayed_qkv, qkv, strict=True):
            destination.copy_(source)
        actual = run_attention(delayed_qkv, d_out)
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_non_current_device(kernel_backend):
    qkv = make_qkv()
    d_out = make_output_gradient(*qkv)
    actual = run_attention([x.to("cuda:1") for x in qkv], d_out.to("cuda:1"))
    assert_same_bits({name: result.to("cuda:0") for name, result in actual.items()}, run_attention(qkv, d_out))


@pytest.mark.gpu
def test_no_device_synchronization(kernel_backend):
    qkv = make_qkv(num_heads=4, num_kv_heads=1)
    d_out = make_output_gradient(*qkv)
    q_offset = torch.tensor([1, 2], device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [
            run_attention(qkv, d_out, causal=True, q_offset=q_offset, dropout_p=0.1, seed=seed) for seed in (None, 3)
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result["dq"].isfinite().all() for result in results)


@pytest.mark.gpu
def test_new_seqlen_window_or_dropout_p_does_not_recompile_kernels(kernel_backend):
    from backburn.runtime.launch import _compile_kernel

    def run_step(seqlen):
        is_even = seqlen % 2 == 0
        qkv = make_qkv(seqlen, batch_size=1 + seqlen % 3, num_heads=2 if is_even else 4, num_kv_heads=2)
        run_attention(
            qkv, make_output_gradient(*qkv), causal=is_even, window=(seqlen - 100, None), dropout_p=seqlen / 300
        )

    run_step(299)
    kernel_count = _compile_kernel.cache_info().currsize
    for seqlen in range(100, 300):
        run_step(seqlen)
    assert _compile_kernel.cache_info().currsize == kernel_count


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("seqlen", [512, 2048, 8192])
@pytest.mark.measures_memory
def test_peak_memory_does_not_exceed_cudnn(hopper_backend, head_dim, seqlen):
    qkv = make_qkv(seqlen, batch_size=16384 // seqlen, num_heads=2048 // head_dim, head_dim=head_dim)
    d_out = make_output_gradient(*qkv)

    def measure_peak_bytes(function):
        torch.cuda.reset_peak_memory_stats()
        leaves = [x.detach().requires_grad_() for x in qkv]
        torch.autograd.grad(function(*leaves), leaves, d_out)
        return torch.cuda.max_memory_allocated()

    def call_cudnn(*qkv):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), dropout_p=0.1).transpose(1, 2)

    torch.use_deterministic_algorithms(False)  # PyTorch rejects cuDNN attention in deterministic mode
    assert measure_peak_bytes(lambda *x: bb.attention(*x, dropout_p=0.1)) <= measure_peak_bytes(call_cudnn)
