"""Sharded attention in one process: the forward and backward passes, the merge, and the ring attention schedule."""

import functools
import itertools

import pytest
import torch

import backburn as bb
from backburn.attn.args import UNBOUNDED
from backburn.bench import ring as ring_benchmark
from backburn.bench.attention_config import AttentionConfig, AttentionInputs
from backburn.bench.ring import LocalRing
from backburn.parallel.ring_schedule import RingSchedule, get_step_distances
from backburn.parallel.validation import normalize_ring_call
from backburn.random.seeds import make_shard_seed
from tests.utils.attention_checks import run_attention
from tests.utils.environment import DEVICE, HALF_DTYPE, is_supported, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.references.attention import assert_within_tolerance

ON_GPU = DEVICE == "cuda"
DROPOUT_OPTIONS = {"dropout_p": 0.3, "seed": 7}


def split_range(size, split_points=()):
    return [slice(start, stop) for start, stop in itertools.pairwise((0, *split_points, size))]


def slice_broadcastable(x, slices):
    """Slice a mask or a bias, except along the dimensions that it broadcasts."""
    return x[tuple(index if size > 1 else slice(None) for index, size in zip(slices, x.shape, strict=True))]


def get_shard_options(options, sinks, bias, score_slices):
    """Return the options of the shard whose batch, head, query and key slices are `score_slices`."""
    _, head_slice, _, kv_slice = score_slices
    shard_options = options | {"offsets": [index.start for index in score_slices]}
    if sinks is not None and kv_slice.start == 0:  # exactly one of the merged shards includes the sinks
        shard_options["sinks"] = sinks[head_slice]
    if bias is not None:
        shard_options["bias"] = slice_broadcastable(bias, score_slices).detach().requires_grad_()
    if "alibi_slopes" in options:
        shard_options["alibi_slopes"] = options["alibi_slopes"][head_slice]
    if isinstance(options.get("mask"), torch.Tensor):
        shard_options["mask"] = slice_broadcastable(options["mask"], score_slices)
    return shard_options


def run_sharded_attention(tensors, d_out, d_lse, split_points, **options):
    """Run both passes over a grid of shards, and return the combined results by name.

    `split_points` maps any of "batch", "head", "q" and "kv" to the indices at which that dimension is split.
    """
    q, k, v, sinks, bias = tensors if len(tensors) == 5 else (*tensors, None, None)
    batch_size, seqlen_q, num_heads, _ = q.shape
    _, seqlen_k, num_kv_heads, _ = k.shape
    gqa_group_size = num_heads // num_kv_heads
    sizes = {"batch": batch_size, "head": num_heads, "q": seqlen_q, "kv": seqlen_k}
    slices = {name: split_range(size, split_points.get(name, ())) for name, size in sizes.items()}
    options["q_offset"] = seqlen_k - seqlen_q
    accumulation_dtype = torch.promote_types(q.dtype, torch.float32)
    templates = {"out": d_out, "lse": d_lse, "dq": q, "dk": k, "dv": v, "dsinks": sinks, "dbias": bias}
    results = {name: torch.zeros_like(x, dtype=accumulation_dtype) for name, x in templates.items() if x is not None}

    for batch_slice, head_slice, q_slice in itertools.product(slices["batch"], slices["head"], slices["q"]):
        kv_head_slice = slice(head_slice.start // gqa_group_size, head_slice.stop // gqa_group_size)
        q_index = batch_slice, q_slice, head_slice
        lse_index = batch_slice, head_slice, q_slice
        shards = []
        partials = []
        for kv_slice in slices["kv"]:
            kv_index = batch_slice, kv_slice, kv_head_slice
            score_slices = *lse_index, kv_slice
            shard_options = get_shard_options(options, sinks, bias, score_slices)
            shards.append((kv_index, score_slices, shard_options))
            partials.append(bb.attention_forward(q[q_index], k[kv_index], v[kv_index], **shard_options))
        assert all(out.dtype == lse.dtype == accumulation_dtype for out, lse in partials)
        out, lse = bb.merge_attention(*partials)
        results["out"][q_index] = out
        results["lse"][lse_index] = lse

        for kv_index, score_slices, shard_options in shards:
            gradients = bb.attention_backward(
                d_out[q_index], q[q_index], k[kv_index], v[kv_index], out, lse, d_lse=d_lse[lse_index], **shard_options
            )
            results["dq"][q_index] += gradients.q
            results["dk"][kv_index] += gradients.k
            results["dv"][kv_index] += gradients.v
            if gradients.sinks is not None:
                results["dsinks"][head_slice] += gradients.sinks
            if bias is not None:
                slice_broadcastable(results["dbias"], score_slices).add_(gradients.bias)
    return {name: x if name == "lse" else x.to(q.dtype) for name, x in results.items()}


def assert_sharded_attention_close(tensors, split_points, dense_mask=None, **options):
    """Compare `run_sharded_attention` with the unsharded reference, which uses `dense_mask` if that is provided."""
    q, k, v, *_ = tensors
    batch_size, seqlen_q, num_heads, _ = q.shape
    d_out = make_output_gradient(q, k, v)
    d_lse = randn(batch_size, num_heads, seqlen_q, dtype=q.dtype).to(torch.promote_types(q.dtype, torch.float32))
    actual = run_sharded_attention(tensors, d_out, d_lse, split_points, **options)
    reference_options = options if dense_mask is None else options | {"mask": dense_mask}
    assert_within_tolerance(actual, tensors, d_out, d_lse, **reference_options)


@pytest.fixture
def reference_backend():
    with bb.backend("reference"):
        yield


@pytest.mark.parametrize(
    ("dtype", "split_points"),
    [(HALF_DTYPE, {"q": [16], "kv": [27]}), (torch.float32, {"q": [21], "kv": [32]})],
    ids=["half", "float32"],
)
def test_unaligned_shards_match_global_dropout(backend, dtype, split_points):
    if not is_supported(backend, dtype):
        pytest.skip(f"{backend} does not support {dtype}")
    seqlens = (300, 400) if ON_GPU else (45, 60)
    qkv = make_qkv(*seqlens, batch_size=2 if ON_GPU else 1, num_kv_heads=1, head_dim=40, dtype=dtype)
    assert_sharded_attention_close(qkv, split_points, causal=True, **DROPOUT_OPTIONS)


def test_batch_and_head_shards_match_global_dropout(backend):
    qkv = make_qkv(20, head_dim=128, head_dim_v=72)
    assert_sharded_attention_close(qkv, {"batch": [1], "head": [1]}, **DROPOUT_OPTIONS)


def test_large_head_dim_shards_match_global_dropout(hopper_backend):
    qkv = make_qkv(300, 400, head_dim=192, head_dim_v=128)
    split_points = {"batch": [1], "head": [1], "q": [21], "kv": [27]}
    assert_sharded_attention_close(qkv, split_points, causal=True, **DROPOUT_OPTIONS)


@pytest.mark.parametrize("bias_shape", [(2, 4, 37, 50), (1, 4, 1, 50), (2, 1, 37, 1), (1, 1, 1, 1)])
def test_shards_with_all_options(reference_backend, bias_shape):
    tensors = *make_qkv(37, 50, num_heads=4, num_kv_heads=2, head_dim=16), randn(4), randn(*bias_shape)
    options = {"window": (20, 3), "softcap": 5.0, "alibi_slopes": torch.rand(4, device=DEVICE), **DROPOUT_OPTIONS}
    split_points = {"batch": [1], "head": [2], "q": [1, 19], "kv": [1, 16, 17, 17, 33]}
    assert_sharded_attention_close(tensors, split_points, mask=randn(2, 1, 37, 50) > -1, **options)


@pytest.mark.parametrize("bias_shape", [(1, 1, 20, 17), (1, 1, 20, 1)])
def test_bias_gradient_of_shard_with_one_key(kernel_backend, bias_shape):
    tensors = *make_qkv(20, 17, batch_size=1, num_heads=1), None, randn(*bias_shape)
    assert_sharded_attention_close(tensors, {"kv": [16]})


def make_masks(seqlen):
    document_ids = (torch.arange(seqlen, device=DEVICE) // 23).expand(2, -1)
    is_valid = randn(2, seqlen) > -1
    return {
        "documents": bb.masks.documents(document_ids),
        "key_padding": bb.masks.key_padding(is_valid),
        "padding": bb.masks.padding(is_valid.flip(1), is_valid),
        "prefix_lm": bb.masks.prefix_lm(torch.tensor([9, 40], device=DEVICE)),
        "shared_prompt": bb.masks.shared_prompt(document_ids // 2, torch.randint(3, (2, seqlen), device=DEVICE)),
        "global_window": bb.masks.global_window(3, 7),
        "dense": bb.masks.from_dense(randn(2, 2, seqlen, seqlen) > 0) & bb.masks.documents(document_ids),
        "flashmask": bb.masks.from_flashmask(torch.randint(seqlen, (2, 1, seqlen, 1), device=DEVICE), causal=True),
    }


@pytest.mark.parametrize(
    "name", ["documents", "key_padding", "padding", "prefix_lm", "shared_prompt", "global_window", "dense", "flashmask"]
)
def test_global_mask_is_sliced_for_shards_and_ring(reference_backend, name):
    mask = make_masks(72)[name]
    dense_mask = mask.to_dense(72).to(DEVICE)
    qkv = make_qkv(72, head_dim=16)
    assert_sharded_attention_close(qkv, {"q": [21, 32], "kv": [21, 48]}, dense_mask, mask=mask, **DROPOUT_OPTIONS)
    d_out = make_output_gradient(*qkv)
    actual = LocalRing(4, qkv, d_out, mask=mask).compute_results()
    assert_within_tolerance(actual, qkv, d_out, mask=dense_mask)


def test_kernels_apply_sliced_mask(kernel_backend):
    mask = bb.masks.prefix_lm(torch.tensor([40], device=DEVICE)) & bb.masks.global_window(3, 20)
    qkv = make_qkv(50, batch_size=1, num_heads=1)
    assert_sharded_attention_close(qkv, {"q": [19], "kv": [35]}, mask.to_dense(50), mask=mask)


def merge_stacked_partials(outs, lses):
    return bb.merge_attention(*zip(outs, lses, strict=True))


def test_merge_gradcheck():
    outs = randn(3, 1, 4, 2, 3, dtype=torch.float64)
    lses = randn(3, 1, 2, 4, dtype=torch.float64)
    lses[0, :, :, 1] = -torch.inf
    assert torch.autograd.gradcheck(merge_stacked_partials, (outs.requires_grad_(), lses.requires_grad_()))


def test_merge_keeps_fully_masked_rows():
    outs = torch.zeros(3, 1, 4, 2, 3, dtype=torch.float64, device=DEVICE, requires_grad=True)
    lses = torch.full((3, 1, 2, 4), -torch.inf, dtype=torch.float64, device=DEVICE, requires_grad=True)
    out, lse = merge_stacked_partials(outs, lses)
    assert not out.any()
    assert (lse == -torch.inf).all()
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum() + lse.sum(), (outs, lses)))


@pytest.mark.parametrize("bias_value", [torch.finfo(torch.float32).min, -1e9])
def test_row_with_huge_negative_bias_is_fully_masked(backend, bias_value):
    qkv = make_qkv(4, 8, batch_size=1, head_dim=40)
    bias = torch.zeros(1, 1, 4, 8, device=DEVICE)
    bias[..., 1, :] = bias[..., 2, :3] = bias_value
    d_out = make_output_gradient(*qkv)
    d_lse = randn(1, 2, 4, dtype=torch.float32)
    actual = run_sharded_attention((*qkv, None, bias), d_out, d_lse, {"kv": [3]})
    assert_within_tolerance(actual, (*qkv, None, torch.zeros_like(bias)), d_out, d_lse, mask=bias == 0)
    out, lse = bb.attention_forward(*qkv, bias=bias)
    assert not out[:, 1].any()
    assert (lse[..., 1] == -torch.inf).all()


def test_merge_and_backward_mask_huge_negative_lse_of_unsharded_call():
    qkv = make_qkv(1, 8, head_dim=40)
    bias = torch.full((1, 8), torch.finfo(torch.float32).min, device=DEVICE)
    partial = bb.attention(*qkv, bias=bias, return_lse=True)
    out, lse = bb.merge_attention(partial, partial)
    assert not out.any()
    assert (lse == -torch.inf).all()
    gradients = bb.attention_backward(make_output_gradient(*qkv), *qkv, *partial, bias=bias)
    assert not any(x.any() for x in (gradients.q, gradients.k, gradients.v))


def test_huge_positive_lse_is_rejected():
    qkv = torch.randn(3, 1, 8, 2, 16)
    bias = torch.full((8, 8), 1e9)
    out, lse = bb.attention_forward(*qkv, bias=bias)
    with pytest.raises(ValueError, match="lse must be below 8388608"):
        bb.merge_attention((out, lse), (out, lse))
    with pytest.raises(ValueError, match="lse must be below 8388608"):
        bb.attention_backward(out, *qkv, out, lse, bias=bias)


def test_ring_keeps_row_sum_of_huge_negative_scores(backend):
    q, k, v = make_qkv(24, batch_size=1, num_heads=1, head_dim=64)
    qkv = torch.full_like(q, 2**12), torch.full_like(k, -(2**12)), v
    d_out = make_output_gradient(*qkv)
    actual = LocalRing(2, qkv, d_out, causal=True).compute_results()
    # Equal scores give the same probabilities as scores of zero.
    assert_within_tolerance({name: actual[name] for name in ("out", "dv")}, (0 * q, 0 * k, v), d_out, causal=True)


def test_shard_functions_compile():
    def run_both_passes(q, k, v, seed):
        options = {"offsets": (0, 1, 37, 21), "causal": True, "dropout_p": 0.3, "seed": seed, "mask": mask}
        out, lse = bb.merge_attention(bb.attention_forward(q, k, v, **options))
        gradients = bb.attention_backward(q, q, k, v, out, lse, **options)
        return out, gradients.q, gradients.k, gradients.v

    mask = make_masks(60)["documents"]
    arguments = *make_qkv(20, head_dim=40), torch.tensor(3, device=DEVICE)
    compiled = torch.compile(run_both_passes, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), run_both_passes(*arguments))


def test_invalid_arguments_raise():
    qkv = make_qkv(8)
    out, lse = bb.attention(*qkv, return_lse=True)
    mask = bb.masks.documents(torch.zeros(2, 8, dtype=torch.int64, device=DEVICE))
    calls_by_message = {
        "dropout_p > 0 requires a seed": lambda: bb.attention_forward(*qkv, dropout_p=0.1),
        "offsets must be four ints": lambda: bb.attention_forward(*qkv, offsets=(1, 2)),
        "got 'casual'": lambda: bb.attention_forward(*qkv, casual=True),
        "got 'return_lse'": lambda: bb.attention_forward(*qkv, return_lse=True),
        r"mask must be broadcastable to \[2, 2, 12, 8\]": lambda: bb.attention_forward(
            *qkv, offsets=(0, 0, 4, 0), mask=mask
        ),
        "lse must have shape": lambda: bb.attention_backward(out, *qkv, out, lse.mT),
        "d_out must have shape": lambda: bb.attention_backward(out[:1], *qkv, out, lse),
        "pairs": lambda: bb.merge_attention([(out, lse)] * 3),
        "out must have shape": lambda: bb.merge_attention((out, lse), (out[:, :4], lse)),
    }
    for message, call in calls_by_message.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    "options",
    [mark_slow({"causal": True}), mark_slow({}), {"causal": True, **DROPOUT_OPTIONS}, {"window": (40, 9)}],
    ids=str,
)
def test_ring_of_eight_ranks_is_within_tolerance_in_bfloat16(options):
    seqlen = 2048 if ON_GPU else 256
    q, k, v = make_qkv(seqlen, batch_size=1, num_heads=4, num_kv_heads=2, head_dim=128, dtype=torch.bfloat16)
    qkv = q, k + 3, v  # a nonzero mean of `k` makes the partial sums of dQ cancel
    d_out = make_output_gradient(*qkv)
    assert_within_tolerance(LocalRing(8, qkv, d_out, **options).compute_results(), qkv, d_out, **options)


@pytest.mark.parametrize("has_fully_masked_rows", [False, True])
def test_ring_on_each_backend(backend, has_fully_masked_rows):
    seqlen = 600 if ON_GPU else 24
    qkv = make_qkv(seqlen, batch_size=1 if has_fully_masked_rows else 2, num_heads=1, head_dim=40)
    d_out = make_output_gradient(*qkv)
    mask = is_valid = None
    if has_fully_masked_rows:
        is_valid = torch.arange(seqlen, device=DEVICE)[None] > 0.6 * seqlen
        mask = bb.masks.key_padding(is_valid)
    actual = LocalRing(2, qkv, d_out, mask=mask, causal=True).compute_results()
    assert_within_tolerance(actual, qkv, d_out, mask=is_valid, causal=True)


def test_ring_recomputes_probabilities_of_huge_scores(backend):
    q, k, v = make_qkv(24, batch_size=1, num_heads=1, head_dim=40)
    qkv = 128 * (8 * q).round(), 128 * (8 * k).round(), v  # the rounding makes every `q . k` exact
    d_out = make_output_gradient(*qkv)
    actual = LocalRing(2, qkv, d_out).compute_results()
    expected = run_attention(qkv, d_out)
    assert all(x.isfinite().all() for x in actual.values())
    assert torch.equal(actual["out"], expected["out"])
    assert (actual["dv"] - expected["dv"]).norm() <= torch.finfo(HALF_DTYPE).eps * expected["dv"].norm()


@pytest.mark.parametrize("depends_on_positions", [False, True])
def test_causal_work_is_balanced_across_ranks_and_steps(depends_on_positions):
    schedule = RingSchedule(
        world_size=8, chunk_size=10, window_left=UNBOUNDED, window_right=0, depends_on_positions=depends_on_positions
    )
    for q_rank, kv_rank in itertools.product(range(8), repeat=2):
        score_counts = [
            len(pair.q_positions) * len(pair.kv_positions) / (2 if pair.is_diagonal else 1)
            for pair in schedule.get_block_pairs(q_rank, kv_rank)
        ]
        assert sum(score_counts) == 200


def make_ring_call(**options):
    """Return the call of one of 8 ranks that hold 20 tokens each."""
    return normalize_ring_call(*make_qkv(20, batch_size=1), world_size=8, options=options).call


def test_fully_masked_ring_steps_are_skipped():
    def get_distances(**options):
        return get_step_distances(make_ring_call(**options).schedule)

    positions = torch.arange(160, device=DEVICE)[None]
    assert get_distances(causal=True) == list(range(8))
    assert get_distances(window=(10, 0)) == [0, 1, 7]
    assert get_distances(window=(11, 0)) == [0, 1, 2, 6, 7]
    assert get_distances(mask=bb.masks.documents(positions // 10)) == [0]
    assert get_distances(mask=bb.masks.documents(positions // 20), causal=True) == [0, 1, 7]
    assert get_distances(mask=bb.masks.global_window(0, 10)) == [0, 1, 7]


def test_ring_under_graph_capture_does_not_read_mask_or_share_slices(monkeypatch):
    cached_mask, new_mask = (bb.masks.documents(torch.arange(160, device=DEVICE)[None] // 10) for _ in range(2))
    eager_call = make_ring_call(mask=cached_mask)
    monkeypatch.setattr("backburn.parallel.validation._is_capturing", lambda device: True)
    monkeypatch.delattr("backburn.masks.slicing.MaskSlicer.find_unmasked_keys")
    captured_call = make_ring_call(mask=cached_mask)
    assert captured_call.schedule == eager_call.schedule
    assert captured_call.mask_slicer is not eager_call.mask_slicer
    assert not make_ring_call(mask=new_mask).schedule.masked_chunk_pairs


@pytest.mark.parametrize(
    "prepare_workload",
    [ring_benchmark.prepare_ring, functools.partial(ring_benchmark.prepare_rank, rank=3)],
    ids=["ring", "rank"],
)
def test_ring_benchmark_detects_wrong_results(monkeypatch, prepare_workload):
    qkv = [x.requires_grad_() for x in make_qkv(256, batch_size=1, num_heads=8, num_kv_heads=2, head_dim=128)]
    monkeypatch.setattr(ring_benchmark, "make_inputs", lambda config: AttentionInputs(*qkv, make_output_gradient(*qkv)))
    workload = prepare_workload(AttentionConfig(batch_size=1, seqlen_q=256, num_heads=8, head_dim=128, dropout_p=0))
    workload.verify()
    for implementation in workload.implementations.values():
        implementation.run()
    monkeypatch.setattr("backburn.parallel.ring_step.accumulate_partial", lambda *_, **__: None)
    with pytest.raises(AssertionError, match="differs from the single call"):
        workload.verify()


@pytest.mark.large
@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_ring_of_eight_ranks_at_benchmark_seqlen(hopper_backend, dropout_p):
    config = AttentionConfig(
        batch_size=1,
        seqlen_q=ring_benchmark.SEQLEN,
        num_heads=8,
        head_dim=128,
        causal=True,
        dropout_p=dropout_p,
        num_kv_heads=2,
    )
    ring_benchmark.prepare_ring(config).verify()
    ring_benchmark.prepare_rank(config, rank=3).verify()


@pytest.mark.parametrize(
    ("global_shape", "shard_slices"),
    [
        ((3, 6, 32), (slice(1, 3), slice(2, 5), slice(0, 32))),
        ((3, 6, 32), (slice(0, 3), slice(3, 6), slice(8, 24))),
        ((3, 6, 30), (slice(0, 3), slice(1, 4), slice(7, 23))),
        ((300, 9), (slice(13, 300), slice(0, 9))),
    ],
)
def test_elementwise_dropout_of_shard_matches_global_mask(layer_backend, global_shape, shard_slices):
    keep = bb.dropout_mask(5, global_shape, 0.5, DEVICE)[shard_slices]
    x = torch.ones(global_shape, dtype=HALF_DTYPE, device=DEVICE)[shard_slices]
    shard_starts = [index.start for index in shard_slices]
    seed = make_shard_seed(torch.tensor(5, device=DEVICE), global_shape, shard_starts, x.shape)
    y, _ = torch.ops.backburn.dropout(
        x, seed, mask=None, dropout_p=0.5, scale=2.0, return_mask=False, backend=layer_backend
    )
    assert torch.equal(y != 0, keep)

    _, h, _, _ = torch.ops.backburn.norm(
        x=x.requires_grad_(),
        residual=torch.zeros_like(x),
        weight=None,
        bias=None,
        seed=seed,
        dropout_p=0.5,
        eps=1e-5,
        is_layer_norm=True,
        zero_centered=False,
        backend=layer_backend,
    )
    assert torch.equal(h != 0, keep)
    assert torch.equal(torch.autograd.grad(h.sum(), x)[0] != 0, keep)
