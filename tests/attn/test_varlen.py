"""Variable-length sequences, on every backend."""

import itertools
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import PATTERNS, get_flashmask_pattern
from tests.utils.references.attention import assert_within_tolerance, compute_results

ON_GPU = DEVICE == "cuda"
HEAD_DIMS = [64, 128] if ON_GPU else [16]
PER_TOKEN_RESULT_NAMES = "out", "dq", "dk", "dv"


def make_cu_seqlens(seqlens, start=0):
    return torch.tensor([*itertools.accumulate(seqlens, initial=start)], dtype=torch.int32, device=DEVICE)


def make_varlen_qkv(seqlens_q, seqlens_k=None, *, leading_padding=0, trailing_padding=0, **shape):
    """Return q, k and v, and their pair of `cu_seqlens`. The padding tokens belong to no sequence."""
    cu_seqlens_q = make_cu_seqlens(seqlens_q, start=leading_padding)
    cu_seqlens_k = make_cu_seqlens(seqlens_q if seqlens_k is None else seqlens_k, start=leading_padding)
    total_q, total_k = (int(x[-1]) + trailing_padding for x in (cu_seqlens_q, cu_seqlens_k))
    shape.setdefault("head_dim", HEAD_DIMS[0])
    return [x[0] for x in make_qkv(total_q, total_k, batch_size=1, **shape)], (cu_seqlens_q, cu_seqlens_k)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("causal", [mark_slow(False), True])
def test_self_attention(backend, head_dim, causal):
    seqlens = [700, 1, 128, 0, 255, 1300, 129] if ON_GPU else [130, 1, 0, 128, 20]
    qkv, cu_seqlens = make_varlen_qkv(seqlens, head_dim=head_dim)
    d_out = make_output_gradient(*qkv)
    options = {"causal": causal, "dropout_p": 0.2, "seed": 1234}
    expected = assert_attention_close(qkv, d_out, cu_seqlens=cu_seqlens, **options)
    cpu_cu_seqlens_q = cu_seqlens[0].cpu().long()
    assert_same_bits(expected, run_attention(qkv, d_out, cu_seqlens=[cpu_cu_seqlens_q], **options))


@pytest.mark.parametrize("head_dim", [HEAD_DIMS[0], 256])
@pytest.mark.parametrize(
    ("seqlens_q", "seqlens_k", "zero_result_names"),
    [([0, 12, 8, 0], [25, 17, 8, 30], ("dk", "dv")), ([25, 17, 8, 30], [0, 12, 8, 0], ("out", "dq"))],
    ids=["no_queries", "no_keys"],
)
def test_empty_sequences(backend, head_dim, seqlens_q, seqlens_k, zero_result_names):
    if not is_supported(backend, HALF_DTYPE, head_dim):
        pytest.skip(f"{backend} does not support head_dim={head_dim}")
    qkv, cu_seqlens = make_varlen_qkv(seqlens_q, seqlens_k, head_dim=head_dim)
    actual = assert_attention_close(qkv, cu_seqlens=cu_seqlens, dropout_p=0.1)
    for name in zero_result_names:
        assert not actual[name][:25].any()
        assert not actual[name][-30:].any()


@pytest.mark.parametrize(
    ("seqlens_q", "seqlens_k"), [([], []), ([0, 0], [0, 0]), ([3, 0], [0, 0]), ([0], [4])], ids=str
)
@pytest.mark.parametrize("trailing_padding", [0, 5])
def test_call_without_scores(backend, seqlens_q, seqlens_k, trailing_padding):
    qkv, cu_seqlens = make_varlen_qkv(seqlens_q, seqlens_k, trailing_padding=trailing_padding)
    actual = run_attention(qkv, make_output_gradient(*qkv), cu_seqlens=cu_seqlens, dropout_p=0.1)
    assert (actual.pop("lse") == -torch.inf).all()
    assert not any(result.any() for result in actual.values())


@pytest.mark.parametrize("leading_padding", [mark_slow(0), 131])
def test_padding_gets_zeros_and_nan_does_not_reach_other_sequences(backend, leading_padding):
    num_heads = 4 if ON_GPU else 2
    qkv, cu_seqlens = make_varlen_qkv(
        [5, 140, 7], leading_padding=leading_padding, trailing_padding=4, num_heads=num_heads, num_kv_heads=1
    )
    tensors = *qkv, randn(num_heads)
    d_out = make_output_gradient(*qkv)
    d_lse = randn(num_heads, len(d_out), dtype=torch.float32)
    options = {"cu_seqlens": cu_seqlens, "dropout_p": 0.1, "seed": 1}
    expected = assert_attention_close(tensors, d_out, d_lse, **options)

    is_padding = torch.ones(len(d_out), dtype=torch.bool, device=DEVICE)
    is_padding[leading_padding:-4] = False
    for x in (*qkv, d_out, d_lse.T):
        x[is_padding] = torch.nan
    assert_same_bits(expected, run_attention(tensors, d_out, d_lse, **options))
    assert not any(expected[name][is_padding].any() for name in PER_TOKEN_RESULT_NAMES)

    is_middle_sequence = torch.zeros_like(is_padding)
    is_middle_sequence[leading_padding + 5 : leading_padding + 145] = True
    for x in (*qkv, d_out):
        x[is_middle_sequence] = torch.nan
    actual = run_attention(tensors, d_out, d_lse, **options)
    for name in PER_TOKEN_RESULT_NAMES:
        assert torch.equal(actual[name][~is_middle_sequence], expected[name][~is_middle_sequence]), name


@pytest.mark.parametrize(
    "name", ["key_padding", *map(mark_slow, ["prefix_lm", "global_window", "flashmask_2", "every_rule", "tensor"])]
)
def test_mask_is_indexed_within_each_sequence(backend, name):
    seqlens = [600, 0, 30, 257] if ON_GPU else [140, 0, 30]
    mask_seqlen = max(seqlens) + 9
    make_pattern = PATTERNS["from_dense" if name == "tensor" else name]
    mask, dense_mask = make_pattern(len(seqlens), 2, mask_seqlen, mask_seqlen)
    if name == "tensor":
        mask = dense_mask
    qkv, (cu_seqlens_q, cu_seqlens_k) = make_varlen_qkv(seqlens)
    # Passing one tensor twice marks self-attention, in which the mask's key length also bounds the queries.
    for cu_seqlens in ((cu_seqlens_q, cu_seqlens_k), (cu_seqlens_q, cu_seqlens_q)):
        assert_attention_close(qkv, cu_seqlens=cu_seqlens, mask=mask, dense_mask=dense_mask, dropout_p=0.1)


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda x: bb.masks.key_padding(x > 0),
        lambda x: bb.masks.prefix_lm(x[:, 0]),
        lambda x: bb.masks.from_flashmask(x[:, None, :, None], causal=True),
        lambda x: bb.masks.from_dense(x[:, :1, None, None] > 0),
    ],
    ids=["key_padding", "prefix_lm", "flashmask", "from_dense"],
)
def test_per_sequence_block_metadata_does_not_grow_with_token_count(make_mask):
    mask = make_mask(torch.empty(2048, 1024, dtype=torch.int32, device="meta"))
    q = torch.empty(2**17, 2, 8, device="meta", requires_grad=True)
    cu_seqlens = torch.empty(2049, dtype=torch.int32, device="meta")
    saved_byte_counts = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_byte_counts.append(x.nbytes), lambda _: None):
        bb.varlen_attention(q, q, q, cu_seqlens, cu_seqlens.clone(), mask=mask)
    assert max(saved_byte_counts) <= 16 * 2048 * 1024  # the size of the mask's own intervals


FULL_BIAS_SHAPE = 3, 2, 145, 150
BROADCAST_BIAS_SHAPES = [
    (1, 2, 145, 150), (1, 1, 145, 150), (3, 1, 1, 150), (1, 2, 1, 150), (3, 2, 145, 1), (1, 1, 145, 1), (1, 2, 1, 1),
]  # fmt: skip


@pytest.mark.parametrize("bias_shape", [FULL_BIAS_SHAPE, *map(mark_slow, BROADCAST_BIAS_SHAPES)], ids=str)
def test_bias_is_indexed_within_each_sequence(backend, bias_shape):
    qkv, cu_seqlens = make_varlen_qkv([140, 0, 30], [20, 5, 150], leading_padding=2, trailing_padding=3)
    bias = randn(*bias_shape)
    if bias_shape == FULL_BIAS_SHAPE:  # the elements beyond each sequence's lengths may hold any value
        bias[0, :, 140:] = bias[0, :, :, 20:] = bias[1] = bias[2, :, 30:] = torch.nan
    d_lse = randn(2, len(qkv[0]), dtype=torch.float32)
    sinks = randn(2)
    assert_attention_close((*qkv, sinks, bias), make_output_gradient(*qkv), d_lse, cu_seqlens=cu_seqlens, dropout_p=0.1)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("uses_all_options", [False, True], ids=["window", "all_options"])
@pytest.mark.parametrize("backend", ["hopper", mark_slow("portable"), "reference"], indirect=True)
@settings(max_examples=20 if ON_GPU else 3)
@given(data=st.data())
def test_random_option_combinations(backend, head_dim, uses_all_options, data):
    max_seqlen = 500 if ON_GPU else 140
    seqlens = st.integers(0, max_seqlen) | st.sampled_from([0, 1, 128])
    window_bounds = st.none() | st.integers(0, max_seqlen)
    seqlen_pairs = [*data.draw(st.lists(st.tuples(seqlens, seqlens), max_size=6 if ON_GPU else 2)), (30, 40)]
    batch_size = len(seqlen_pairs)
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.tuples(window_bounds, window_bounds)),
        "dropout_p": data.draw(st.sampled_from([0.1, 0.6])),
    }
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    padding = {name: data.draw(st.sampled_from([0, 3, 200])) for name in ("leading_padding", "trailing_padding")}
    num_kv_heads = data.draw(st.sampled_from([1, 2]))
    seqlens_q, seqlens_k = zip(*seqlen_pairs, strict=True)
    tensors, cu_seqlens = make_varlen_qkv(seqlens_q, seqlens_k, **padding, num_kv_heads=num_kv_heads, head_dim=head_dim)
    if uses_all_options:
        make_pattern = get_flashmask_pattern(causal=False, bound_count=4)
        options["mask"], options["dense_mask"] = make_pattern(batch_size, num_kv_heads, max_seqlen, max_seqlen)
        options["q_offset"] = torch.randint(-20, 20, (batch_size,))
        options["softcap"] = 5.0
        options["alibi_slopes"] = torch.rand(batch_size, 2, device=DEVICE) / 8
        tensors = *tensors, randn(2), randn(1, 2, max_seqlen, max_seqlen)
    assert_attention_close(tensors, cu_seqlens=cu_seqlens, **options)


def test_backward_uses_cpu_cu_seqlens_from_time_of_call():
    qkv, cu_seqlens = make_varlen_qkv([5, 9], [8, 6])
    cu_seqlens = [x.cpu().long() for x in cu_seqlens]
    d_out = make_output_gradient(*qkv)
    expected = run_attention(qkv, d_out, cu_seqlens=cu_seqlens)

    def attend_then_overwrite(q, k, v):
        results = bb.varlen_attention(q, k, v, *cu_seqlens, return_lse=True)
        for x in cu_seqlens:
            x.numpy()[1] = 2  # NumPy bypasses autograd's version counter
        return results

    assert_same_bits(expected, compute_results(attend_then_overwrite, qkv, d_out))


def test_gradcheck():
    def call_attention(q, k, v, bias):
        return bb.varlen_attention(q, k, v, *cu_seqlens, bias=bias, causal=True, dropout_p=0.3, seed=5)

    qkv, cu_seqlens = make_varlen_qkv([3, 2, 3], [4, 0, 4], trailing_padding=1, head_dim=3, dtype=torch.float64)
    bias = randn(3, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(call_attention, [x.requires_grad_() for x in (*qkv, bias)])


def test_65536_sequences_match_batched_reference(backend):
    if backend == "portable" and not ON_GPU:
        pytest.skip("the grid is too large for the interpreter")
    qkv = make_qkv(4, batch_size=65536, num_heads=1, head_dim=64 if ON_GPU else 2)
    d_out = make_output_gradient(*qkv)
    options = {"causal": True, "dropout_p": 0.1, "seed": 1}
    actual = run_attention(
        [x.flatten(0, 1) for x in qkv], d_out.flatten(0, 1), cu_seqlens=[make_cu_seqlens([4] * 65536)], **options
    )
    batched_results = {name: actual[name].view_as(d_out) for name in PER_TOKEN_RESULT_NAMES}
    assert_within_tolerance(batched_results, qkv, d_out, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.measures_memory
def test_one_long_sequence_among_many_short_ones(kernel_backend, head_dim):
    seqlens = [20] * 2000 + [3000] + [20] * 2000
    qkv, cu_seqlens = make_varlen_qkv(seqlens, num_heads=8, num_kv_heads=2, head_dim=head_dim)
    d_out = make_output_gradient(*qkv)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    actual = run_attention(qkv, d_out, cu_seqlens=cu_seqlens, causal=True)
    # Padding every sequence to the longest would take 145 times the size of `d_out` for each tensor.
    assert torch.cuda.max_memory_allocated() - initial_bytes < 10 * d_out.nbytes
    for rows, batch_size in ((slice(40_000, 43_000), 1), (slice(43_000, None), 2000)):
        *batched_qkv, batched_d_out = (x[rows].unflatten(0, (batch_size, -1)) for x in (*qkv, d_out))
        batched_results = {name: actual[name][rows].unflatten(0, (batch_size, -1)) for name in PER_TOKEN_RESULT_NAMES}
        assert_within_tolerance(batched_results, batched_qkv, batched_d_out, causal=True)
    for _ in range(10):
        assert_same_bits(actual, run_attention(qkv, d_out, cu_seqlens=cu_seqlens, causal=True))


@pytest.mark.gpu
def test_few_queries_and_many_keys(kernel_backend):
    qkv, cu_seqlens = make_varlen_qkv([70, 30], [9000, 3000], trailing_padding=9)
    assert_attention_close(qkv, cu_seqlens=cu_seqlens, dropout_p=0.1)


def attend_causally(q, k, v, cu_seqlens):
    return bb.varlen_attention(q, k, v, cu_seqlens, causal=True, dropout_p=0.1, seed=1, return_lse=True)


def compute_varlen_results(function, qkv, cu_seqlens, d_out):
    return compute_results(lambda q, k, v: function(q, k, v, cu_seqlens), qkv, d_out)


def test_new_sequence_lengths_do_not_recompile():
    compiled = torch.compile(attend_causally, fullgraph=True, dynamic=True)
    for seqlens in ([5, 9, 20], [30, 1, 0, 7, 7]):
        qkv, (cu_seqlens, _) = make_varlen_qkv(seqlens)
        d_out = make_output_gradient(*qkv)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = compute_varlen_results(compiled, qkv, cu_seqlens, d_out)
        assert_same_bits(actual, compute_varlen_results(attend_causally, qkv, cu_seqlens, d_out))


@pytest.mark.gpu
def test_cuda_graph_replay_reads_updated_cu_seqlens(kernel_backend):
    """The capture would fail if the call synchronized with the GPU."""
    qkv, (cu_seqlens, _) = make_varlen_qkv([300, 300, 300])
    d_out = make_output_gradient(*qkv)
    compute_varlen_results(attend_causally, qkv, cu_seqlens, d_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = compute_varlen_results(attend_causally, qkv, cu_seqlens, d_out)
    cu_seqlens.copy_(make_cu_seqlens([700, 0, 55]))
    graph.replay()
    assert_same_bits(actual, compute_varlen_results(attend_causally, qkv, cu_seqlens, d_out))


# Each case has the `cu_seqlens` for 16 tokens, the source code of an option, and a part of the error message.
INVALID_CU_SEQLENS_CASES = {
    "decreasing": ([0, 9, 5, 16], "", "must not decrease"),
    "past_last_token": ([0, 5, 17], "", "must not decrease, and must stay from 0"),
    "negative": ([-1, 5, 16], "", "must not decrease, and must stay from 0"),
    "beyond_int32": ([0, 2**32 + 5], "", "must not decrease, and must stay from 0"),
    "short_bias": ([0, 5, 16], "bias=x[:10, 0, :10]", "must cover the longest sequence"),
    "short_mask": ([0, 5, 16], "mask=x[0, 0, :10] > 0", "must cover the longest sequence"),
}


@pytest.mark.parametrize("case", INVALID_CU_SEQLENS_CASES)
def test_invalid_cpu_cu_seqlens_raise(backend, case):
    cu_seqlens, option_source, message = INVALID_CU_SEQLENS_CASES[case]
    x = randn(16, 2, 64)
    with pytest.raises(ValueError, match=message):
        bb.varlen_attention(x, x, x, torch.tensor(cu_seqlens), **eval(f"dict({option_source})"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["decreasing", "beyond_int32", "short_bias"])
def test_invalid_gpu_cu_seqlens_fail_device_assertion(case):
    """The call runs in a subprocess, since a failed device-side assertion invalidates the CUDA context."""
    cu_seqlens, option_source, message = INVALID_CU_SEQLENS_CASES[case]
    script = f"""
import torch, backburn as bb
x = torch.randn(16, 2, 64, dtype=torch.bfloat16, device="cuda")
bb.varlen_attention(x, x, x, torch.tensor({cu_seqlens}, device="cuda"), {option_source}).cpu()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode != 0
    assert message in process.stderr + process.stdout
    assert "illegal" not in process.stderr


X = torch.zeros(6, 2, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": X[None]}, ValueError, r"q must be \[tokens, heads, head_dim\]"),
        ({"v": X[:5]}, ValueError, "v must have k's token count and head count"),
        ({"k": X[:5], "v": X[:5]}, ValueError, "cu_seqlens_k is required, since q has 6 tokens and k has 5"),
        ({"cu_seqlens_q": [0, 6]}, TypeError, "cu_seqlens_q must be an int32 or int64 tensor, got list"),
        ({"cu_seqlens_q": torch.zeros(0).int()}, ValueError, r"cu_seqlens_q must be \[sequences \+ 1\]"),
        ({"cu_seqlens_k": torch.zeros(2).int()}, ValueError, "as many elements as cu_seqlens_q, got 2 and 3"),
        ({"cu_seqlens_k": torch.zeros(3).int().to("meta")}, ValueError, "cu_seqlens_k must be on cpu"),
        ({"bias": torch.zeros(3, 1, 6, 6)}, ValueError, r"bias must be broadcastable to \[2, 2, max_seqlen_q"),
    ],
)
@pytest.mark.parametrize("function", [bb.varlen_attention, bb.explain])
def test_invalid_arguments_raise(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": X, "k": X, "v": X, "cu_seqlens_q": torch.tensor([0, 2, 6]), **arguments})
