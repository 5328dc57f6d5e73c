"""Valid inputs of the kinds that have broken other attention libraries."""

import pytest
import torch

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import assert_within_tolerance, compute_results

parametrize_head_dim = pytest.mark.parametrize("head_dim", [64, 128, 192] if DEVICE == "cuda" else [64, 128])


def assert_finite(results):
    for name, result in results.items():
        assert result.isfinite().all(), name


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(8, 4), (400, 130)])
def test_fully_masked_rows(backend, seqlen_q, seqlen_k):
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=1)
    d_out = make_output_gradient(*qkv)
    masked_rows = slice(seqlen_q - seqlen_k)
    actual = assert_attention_close(qkv, d_out, causal=True)
    assert not actual["out"][:, masked_rows].any()
    assert not actual["dq"][:, masked_rows].any()
    assert (actual["lse"][..., masked_rows] == -torch.inf).all()

    d_out[:, masked_rows] *= 100
    d_lse = torch.zeros_like(actual["lse"])
    d_lse[..., masked_rows] = torch.nan  # the gradient that `logsumexp` produces for such rows
    assert_same_bits(actual, run_attention(qkv, d_out, d_lse, causal=True))


@parametrize_head_dim
def test_large_negative_scores(backend, head_dim):
    q, k, v = make_qkv(192, batch_size=1, head_dim=head_dim)
    q[..., 0] = 8
    k[..., 0] = -128
    assert_finite(assert_attention_close((q, k, v), dropout_p=0.1))


@parametrize_head_dim
@pytest.mark.parametrize("scale", [None, -1.0])
@pytest.mark.parametrize(
    ("dtype", "std"),
    [(torch.float16, 1e3), (torch.bfloat16, 1e3), (torch.bfloat16, 1e12), (torch.float32, 1e3)],
    ids=str,
)
def test_large_scores(backend, head_dim, scale, dtype, std):
    if not is_supported(backend, dtype, head_dim):
        pytest.skip(f"{backend} does not support {dtype} on this machine")
    q, k, v = make_qkv(seqlen_q=head_dim, seqlen_k=300, batch_size=1, head_dim=head_dim, dtype=dtype)
    one_hot = torch.eye(head_dim, dtype=dtype, device=DEVICE)[None, :, None].expand_as(q)
    actual = run_attention((q * std, k * std, v), one_hot, scale=scale)
    assert_finite(actual)
    probs = actual["dv"].float()  # with a one-hot `d_out`, dV holds the probabilities as [batch, key, head, query]
    assert probs.max() <= 1
    if backend == "portable" and DEVICE == "cpu":
        return  # NumPy rounds a matmul and its transpose differently, which matters at this magnitude
    assert (probs.sum(1) - 1).abs().max() <= torch.finfo(dtype).eps
    recomputed_out = torch.einsum("bjhi,bjhd->bihd", probs, v.float())
    assert (actual["out"] - recomputed_out).abs().max() <= torch.finfo(dtype).eps * v.abs().max()


def test_large_equal_scores_keep_softmax_denominator(backend):
    """A single saved log-sum-exp would lose the log of 200 when it is added to scores of 2**27."""
    q, k, v = make_qkv(64, 200, batch_size=1)
    for x in (q, k):
        x.zero_()
        x[..., 0] = 2**15
    actual = run_attention((q, k, v), torch.ones_like(q))
    assert (actual["dv"].float() / (64 / 200) - 1).abs().max() <= torch.finfo(HALF_DTYPE).eps


@pytest.mark.parametrize("scale", [0, -1])
def test_zero_and_negative_scale(backend, scale):
    q, k, v = make_qkv(140, batch_size=1)
    actual = assert_attention_close((q, k, v), causal=True, scale=scale)
    if scale == 0:
        running_mean = v.double().cumsum(1) / torch.arange(1, 141, device=DEVICE)[:, None, None]
        torch.testing.assert_close(actual["out"], running_mean.to(HALF_DTYPE))


def test_window_bounds_are_inclusive(backend):
    q, k, _ = make_qkv(128, batch_size=1, num_heads=1, head_dim=128)
    identity = torch.eye(128, dtype=HALF_DTYPE, device=DEVICE)
    probs = bb.attention(q * 0, k, identity[None, :, None], causal=True, window=(3, 0))[0, :, 0]
    expected_probs = torch.ones_like(identity).tril().triu(-3) / 4
    assert torch.equal(probs[3:], expected_probs[3:])


@parametrize_head_dim
def test_no_out_of_bounds_reads(backend, head_dim):
    """Each input is a view with NaN before and after it in the batch, token and head dimensions, and after each row."""
    storage = torch.full((4, 3, 300, 3, head_dim), torch.nan, dtype=HALF_DTYPE, device=DEVICE)
    *qkv, d_out = storage[:, 1:2, 5:134, 1:2, : head_dim - 8].normal_()
    assert_finite(assert_attention_close(qkv, d_out, causal=True, dropout_p=0.1))


def test_nan_does_not_reach_other_heads(backend):
    qkv = make_qkv(140)
    d_out = make_output_gradient(*qkv)
    results_without_nan = run_attention(qkv, d_out)
    for x in qkv:
        x[0, 3, 1] = torch.nan
    for name, result in run_attention(qkv, d_out).items():
        actual, expected = (x if name == "lse" else x.transpose(1, 2) for x in (result, results_without_nan[name]))
        assert actual[0, 1].isnan().all()
        assert torch.equal(actual[1], expected[1])
        assert torch.equal(actual[0, 0], expected[0, 0])


@pytest.mark.parametrize(
    "shape",
    [{"batch_size": 0}, {"seqlen_q": 0, "seqlen_k": 5}, {"seqlen_q": 5, "seqlen_k": 0}, {"num_heads": 0}],
    ids=str,
)
def test_empty_tensors(backend, shape):
    q, k, v = make_qkv(**shape, head_dim_v=32)
    actual = run_attention((q, k, v), make_output_gradient(q, k, v), causal=True, dropout_p=0.1)
    assert actual["out"].shape == (*q.shape[:-1], 32)
    assert (actual.pop("lse") == -torch.inf).all()
    assert not any(result.any() for result in actual.values())


@pytest.mark.large
def test_input_size_exceeds_int32(kernel_backend):
    batch_size = 2**31 // (256 * 16 * 64) + 1
    x = randn(batch_size, 256, 16, 64)
    last_entry = x[-1:].clone()
    options = {"causal": True, "scale": 0.01}
    actual = {name: result[-1:].clone() for name, result in run_attention([x] * 3, x, **options).items()}
    assert_same_bits(actual, assert_attention_close([last_entry] * 3, last_entry, **options))


@pytest.mark.large
def test_workspace_size_exceeds_int32(kernel_backend):
    """The float32 dQ accumulator pads a head dimension of 8 to 64."""
    q = randn(1, 2**24 + 5, 2, 8)
    k, v = randn(2, 1, 200, 2, 8)
    actual = run_attention((q, k, v), q)
    last_rows = {name: actual[name][:, -300:] for name in ("out", "dq")}
    assert_within_tolerance(last_rows, (q[:, -300:], k, v), q[:, -300:])
    assert_finite(actual)


@pytest.mark.large
def test_strided_offsets_exceed_int32(kernel_backend):
    x = torch.empty(2**31 + 2**20, dtype=HALF_DTYPE, device=DEVICE).as_strided((1, 129, 2, 64), (0, 2**24, 64, 1))
    x.copy_(randn(1, 129, 2, 64))
    assert_attention_close([x] * 3, scale=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [{"batch_size": 65536, "num_heads": 1}, {"batch_size": 1, "num_heads": 65536}], ids=str
)
def test_sizes_beyond_cuda_grid_limit(backend, shape):
    assert_attention_close(make_qkv(4, **shape), causal=True, dropout_p=0.1)


@pytest.mark.gpu
@pytest.mark.measures_memory
def test_training_step_at_seqlen_131072(kernel_backend):
    q, k, v = make_qkv(2**17, batch_size=1, num_heads=4, head_dim=128)
    d_out = make_output_gradient(q, k, v)
    options = {"causal": True, "dropout_p": 0.1, "seed": 3}
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    actual = run_attention((q, k, v), d_out, **options)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 7 * q.nbytes
    assert_finite(actual)
    first_rows = {name: actual[name][:, :500] for name in ("out", "dq")}
    assert_within_tolerance(first_rows, [x[:, :500] for x in (q, k, v)], d_out[:, :500], **options)

    actual = run_attention((q, k, v), d_out, causal=True)  # only the last queries attend to the last keys
    last_rows = {name: actual[name][:, -100:] for name in ("out", "dq")}
    assert_within_tolerance(last_rows, (q[:, -100:], k, v), d_out[:, -100:], causal=True)


@pytest.mark.parametrize("layout", ["broadcast", "transposed"])
def test_noncontiguous_output_gradient(backend, layout):
    qkv = make_qkv(70)
    d_out = randn().expand(2, 70, 2, 64) if layout == "broadcast" else randn(64, 2, 70, 2).permute(3, 2, 1, 0)
    assert_same_bits(run_attention(qkv, d_out), run_attention(qkv, d_out.contiguous()))


def test_gradient_shared_with_residual_is_not_overwritten(backend):
    x = randn(2, 70, 2, 64).requires_grad_()
    d_out = torch.randn_like(x)
    original_d_out = d_out.clone()
    (dx,) = torch.autograd.grad(bb.attention(x, x * 1, x * 1), x, d_out)
    (dx_with_residual,) = torch.autograd.grad(x + bb.attention(x, x * 1, x * 1), x, d_out)
    assert torch.equal(d_out, original_d_out)
    tolerance = 2 * torch.finfo(HALF_DTYPE).eps * dx_with_residual.abs().max()
    assert (dx_with_residual - dx - original_d_out).abs().max() <= tolerance


def test_lse_gradient_without_output_gradient(backend):
    qkv = make_qkv(140, batch_size=1)
    d_lse = torch.ones((), device=DEVICE).expand(1, 2, 140)
    actual = assert_attention_close(qkv, d_lse=d_lse, causal=True, dropout_p=0.2)
    assert actual["lse"].dtype == torch.float32
    assert actual["dq"].any()
    assert not actual["dv"].any()


@pytest.mark.gpu
def test_identical_heads_get_different_dropout_masks_at_seqlen_65536(kernel_backend):
    q, k, v = (x.expand(-1, -1, 2, -1) for x in make_qkv(65536, batch_size=1, num_heads=1))
    first_head, second_head = bb.attention(q, k, v, dropout_p=0.5)[0].unbind(1)
    assert (first_head != second_head).any(1).all()


def test_double_backward_raises(backend):
    q, k, v = (x.requires_grad_() for x in make_qkv(20))
    (dq,) = torch.autograd.grad(bb.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.gpu
@parametrize_head_dim
@pytest.mark.parametrize(
    ("options", "bias_shape"),
    [
        ({"causal": True, "dropout_p": 0.1, "seed": 1}, None),
        ({"window": (300, 100)}, None),
        ({}, None),
        ({"dropout_p": 0.1, "seed": 1}, (1, 8, 2048, 2048)),
        ({"dropout_p": 0.1, "seed": 1}, (4, 1, 1, 2048)),
    ],
    ids=str,
)
def test_gradients_are_deterministic_with_concurrent_kernels(kernel_backend, head_dim, options, bias_shape):
    """The other stream occupies some SMs throughout, and repeatedly occupies and releases the others."""
    if not is_supported(kernel_backend, HALF_DTYPE, head_dim, has_bias=bias_shape is not None):
        pytest.skip(f"{kernel_backend} does not support a bias with head_dim={head_dim}")
    qkv = make_qkv(2048, batch_size=4, num_heads=8, num_kv_heads=2, head_dim=head_dim)
    d_out = make_output_gradient(*qkv)
    matrix = randn(2048, 2048)
    bias = None if bias_shape is None else randn(*bias_shape)
    tensors = *qkv, None, bias
    expected = run_attention(tensors, d_out, deterministic=True, **options)
    other_stream = torch.cuda.Stream()
    other_stream.wait_stream(torch.cuda.current_stream())
    for _ in range(50):
        with torch.cuda.stream(other_stream):
            torch.cuda._sleep(200_000)
            matrix @ matrix
            compute_results(lambda *x: bb.attention(*x, return_lse=True), [x[:1, :900] for x in qkv], d_out[:1, :900])
        assert_same_bits(expected, run_attention(tensors, d_out, deterministic=True, **options))
    torch.cuda.synchronize()
