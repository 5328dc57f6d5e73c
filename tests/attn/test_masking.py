"""Attention with every kind of mask, on every backend."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from backburn.masks import block_layout
from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import (
    PATTERNS,
    RECTANGULAR_PATTERNS,
    compare_pairwise,
    get_flashmask_pattern,
    make_dense_mask,
    make_documents_mask,
    make_every_rule_mask,
    make_run_ids,
)
from tests.utils.references.attention import assert_within_tolerance, compute_results

ON_GPU = DEVICE == "cuda"
HEAD_DIMS = [64, 128] if ON_GPU else [16]
RESULT_NAMES = "out", "dq", "dk", "dv"

make_two_bound_flashmask = get_flashmask_pattern(causal=False, bound_count=2)
make_four_bound_flashmask = get_flashmask_pattern(causal=False, bound_count=4)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("name", PATTERNS)
def test_each_mask(backend, name, head_dim):
    seqlen_k = 900 if ON_GPU else 270
    seqlen_q = seqlen_k * 2 // 3 if name in RECTANGULAR_PATTERNS else seqlen_k
    batch_size = num_heads = 2 if ON_GPU else 1
    mask, dense_mask = PATTERNS[name](batch_size, 1, seqlen_q, seqlen_k)
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, head_dim=head_dim)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, dropout_p=0.2)


@pytest.mark.parametrize("num_mask_heads", [2, 4])
def test_mask_per_query_head_or_kv_head(backend, num_mask_heads):
    seqlen = 300 if ON_GPU else 140
    batch_size = 40 if ON_GPU else 1
    mask, dense_mask = make_four_bound_flashmask(batch_size, num_mask_heads, seqlen, seqlen)
    qkv = make_qkv(seqlen, batch_size=batch_size, num_heads=4, num_kv_heads=2)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, dropout_p=0.2)


@pytest.mark.parametrize("shape", [(), (50, 140), (2, 1, 1, 140), (1, 2, 50, 1), (2, 2, 50, 140)], ids=str)
def test_bool_tensor_mask(backend, shape):
    assert_attention_close(make_qkv(50, 140), mask=torch.rand(shape, device=DEVICE) < 0.7, dropout_p=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flashmask_4", "every_rule"])
@settings(max_examples=40 if ON_GPU else 3)
@given(data=st.data())
def test_random_shapes_and_options(backend, name, data):
    max_seqlen = 900 if ON_GPU else 270
    seqlens = st.integers(1, max_seqlen) | st.sampled_from([127, 128, 129, 256])
    window_sides = st.none() | st.integers(0, max_seqlen)
    batch_size, num_kv_heads, gqa_group_size = (data.draw(st.integers(1, 2)) for _ in range(3))
    num_heads = num_kv_heads * gqa_group_size
    seqlen_k = data.draw(seqlens)
    seqlen_q = data.draw(seqlens) if name in RECTANGULAR_PATTERNS else seqlen_k
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.tuples(window_sides, window_sides)),
        "q_offset": data.draw(st.none() | st.integers(-max_seqlen, max_seqlen)),
        "dropout_p": data.draw(st.sampled_from([0.1, 0.6])),
    }
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    mask_batch_size = data.draw(st.sampled_from([1, batch_size]))
    num_mask_heads = data.draw(st.sampled_from([1, num_kv_heads, num_heads]))
    mask_options = {"q_offset": options["q_offset"]} if name == "every_rule" else {}
    mask, dense_mask = PATTERNS[name](mask_batch_size, num_mask_heads, seqlen_q, seqlen_k, **mask_options)
    head_dim = data.draw(st.sampled_from(HEAD_DIMS))
    qkv = make_qkv(
        seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim
    )
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, **options)


def test_causal_flashmask_follows_q_offset(backend):
    qkv = make_qkv(40, 70, batch_size=1)
    d_out = make_output_gradient(*qkv)
    mask = bb.masks.from_flashmask(torch.full((1, 1, 70, 1), 40, device=DEVICE), causal=True)
    options = {"q_offset": 5, "dropout_p": 0.1, "seed": 1}
    assert_same_bits(run_attention(qkv, d_out, mask=mask, **options), run_attention(qkv, d_out, causal=True, **options))


def test_fully_masked_row(backend):
    qkv = make_qkv(140, batch_size=1)
    d_out = make_output_gradient(*qkv)
    visible = torch.ones(140, 140, dtype=torch.bool, device=DEVICE)
    visible[-1] = False
    options = {"mask": visible, "dropout_p": 0.1, "seed": 1}
    results = assert_attention_close(qkv, d_out, **options)
    assert not results["out"][:, -1].any()
    assert not results["dq"][:, -1].any()
    d_out[:, -1] *= 100
    assert_same_bits(results, run_attention(qkv, d_out, **options))


def test_document_ends_one_token_after_tile_boundary(backend):
    ids = torch.arange(129, device=DEVICE)[None] // 100
    qkv = make_qkv(129, batch_size=1)
    mask = bb.masks.documents(ids)
    assert_attention_close(qkv, mask=mask, dense_mask=compare_pairwise(ids), causal=True, dropout_p=0.1)


@pytest.mark.parametrize("is_built_by_reference", [False, True])
def test_empty_blocks_are_never_read(kernel_backend, is_built_by_reference):
    """A matmul on an empty block would propagate the NaN of another document, in either pass."""
    ids = torch.arange(384, device=DEVICE)[None] // 128
    with bb.backend("reference" if is_built_by_reference else kernel_backend):
        mask = bb.masks.documents(ids)
    qkv = make_qkv(384, batch_size=1, num_heads=1)
    d_out = make_output_gradient(*qkv)
    options = {"mask": mask, "dropout_p": 0.1, "seed": 1}
    expected = run_attention(qkv, d_out, **options)
    for x in (*qkv, d_out):
        x[:, 128:256] = torch.nan
    actual = run_attention(qkv, d_out, **options)
    for name in RESULT_NAMES:
        assert torch.equal(actual[name][ids != 1], expected[name][ids != 1]), name


def test_mask_blocks_span_several_tiles(kernel_backend, monkeypatch):
    monkeypatch.setattr(block_layout, "MAX_BLOCK_COUNT", 3 if ON_GPU else 2)
    seqlen_q, seqlen_k = (1500, 700) if ON_GPU else (520, 300)
    mask, dense_mask = make_two_bound_flashmask(1, 1, seqlen_q, seqlen_k)
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=1, num_heads=1)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, window=(900, 150), dropout_p=0.1)


@pytest.mark.parametrize(("batch_size", "seqlen_q", "seqlen_k"), [(0, 150, 150), (2, 0, 5), (2, 5, 0)])
def test_mask_with_zero_size(backend, batch_size, seqlen_q, seqlen_k):
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=batch_size)
    for make_mask in RECTANGULAR_PATTERNS.values():
        mask, _ = make_mask(batch_size, 2, seqlen_q, seqlen_k)
        results = run_attention(qkv, make_output_gradient(*qkv), mask=mask)
        assert not any(results[name].any() for name in RESULT_NAMES)


@pytest.mark.large
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("batch_size", "seqlen_q", "seqlen_k", "num_heads"), [(24, 700, 700, 16), (1, 5000, 5000, 4), (1, 200, 9000, 2)]
)
def test_many_work_tiles_are_deterministic(kernel_backend, head_dim, batch_size, seqlen_q, seqlen_k, num_heads):
    mask, dense_mask = make_dense_mask(batch_size, 1, seqlen_q, seqlen_k)
    qkv = make_qkv(seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, num_kv_heads=2, head_dim=head_dim)
    d_out = make_output_gradient(*qkv)
    options = {"mask": mask, "dropout_p": 0.1, "seed": 1}
    expected = assert_attention_close(qkv, d_out, dense_mask=dense_mask, **options)
    for _ in range(10):
        assert_same_bits(expected, run_attention(qkv, d_out, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("seqlen", [2**17, 2**19])
@pytest.mark.measures_memory
def test_interval_mask_trains_in_linear_memory(kernel_backend, seqlen):
    q, k, v = qkv = make_qkv(seqlen, batch_size=1, num_heads=2, head_dim=128)
    d_out = make_output_gradient(q, k, v)
    ids = make_run_ids(1, seqlen, seqlen // 1000)
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    mask = bb.masks.documents(ids)
    assert torch.cuda.memory_allocated() - initial_bytes < 100 * seqlen
    results = run_attention(qkv, d_out, mask=mask, causal=True)
    assert torch.cuda.max_memory_allocated() - initial_bytes < 7 * q.nbytes
    is_checked = ids[0] >= ids.max() - 2  # the last three documents
    assert_within_tolerance(
        {name: results[name][:, is_checked] for name in RESULT_NAMES},
        [x[:, is_checked] for x in qkv],
        d_out[:, is_checked],
        mask=compare_pairwise(ids[:, is_checked]),
        causal=True,
    )


MASK_FACTORIES = {
    "padding": lambda ids: bb.masks.padding(ids > 0, ids < 2) & bb.masks.key_padding(ids != 3),
    "documents": lambda ids: bb.masks.shared_prompt(ids // 2, ids % 2) & bb.masks.documents(ids // 3),
    "no_length": lambda ids: bb.masks.prefix_lm(ids.sum(1) % 20) & bb.masks.global_window(2, 9),
    "no_device": lambda ids: bb.masks.global_window(2, 9),
    "flashmask": lambda ids: bb.masks.from_flashmask(9 * ids[:, None, :, None], causal=True),
    "tensor": compare_pairwise,
    "function": lambda ids: bb.masks.from_function(
        lambda b, h, i, j: ids[b, i] >= ids[b, j], len(ids), None, ids.shape[1], ids.shape[1], ids.device
    ),
}


def run_two_layers(q, k, v, mask):
    q = bb.attention(q, k, v, mask=mask, dropout_p=0.1, seed=1)
    return bb.attention(q, k, v, mask=mask, dropout_p=0.1, seed=2, return_lse=True)


@pytest.mark.parametrize(
    ("name", "is_built_in_graph"),
    [
        *((name, True) if name in ("documents", "tensor") else mark_slow(name, True) for name in MASK_FACTORIES),
        *((name, False) if name == "documents" else mark_slow(name, False) for name in MASK_FACTORIES),
    ],
)
def test_one_compiled_graph_supports_every_length(name, is_built_in_graph):
    def run_model(q, k, v, ids_or_mask):
        return run_two_layers(q, k, v, MASK_FACTORIES[name](ids_or_mask) if is_built_in_graph else ids_or_mask)

    torch._dynamo.reset()
    compiler = "inductor" if ON_GPU or name == "function" else "aot_eager"  # Inductor is slow on the CPU
    compiled_model = torch.compile(run_model, fullgraph=True, dynamic=True, backend=compiler)
    for seqlen in (150, 171, 300):
        qkv = make_qkv(seqlen, batch_size=3)
        ids = make_run_ids(3, seqlen, 4)
        d_out = make_output_gradient(*qkv)
        ids_or_mask = ids if is_built_in_graph else MASK_FACTORIES[name](ids)
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = compute_results(functools.partial(compiled_model, ids_or_mask=ids_or_mask), qkv, d_out)
        expected = compute_results(functools.partial(run_model, ids_or_mask=ids_or_mask), qkv, d_out)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("is_built_by_reference", [False, True])
def test_compiled_call_rebuilds_only_conservative_metadata(kernel_backend, is_built_by_reference):
    graph_targets = []

    def record_graph(graph_module, example_inputs):
        graph_targets.extend(node.target for node in graph_module.graph.nodes)
        return graph_module

    with bb.backend("reference" if is_built_by_reference else kernel_backend):
        mask, _ = make_documents_mask(1, 1, 20, 20)
    torch._dynamo.reset()
    torch.compile(bb.attention, fullgraph=True, backend=record_graph)(*make_qkv(20, batch_size=1), mask=mask)
    assert (torch.ops.backburn.plan_mask.default in graph_targets) == is_built_by_reference


@pytest.mark.gpu
@pytest.mark.parametrize("name", MASK_FACTORIES)
def test_cuda_graph_rebuilds_mask(name):
    """The capture would fail on a device synchronization."""
    qkv = make_qkv(500)
    ids = make_run_ids(2, 500, 4)
    d_out = make_output_gradient(*qkv)

    def run_step():
        return compute_results(lambda *x: run_two_layers(*x, MASK_FACTORIES[name](ids)), qkv, d_out)

    run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_step()
    for _ in range(2):
        ids.copy_(make_run_ids(2, 500, 4))
        graph.replay()
        assert_same_bits(actual, run_step())


@pytest.mark.gpu
def test_block_metadata_from_capture_is_not_cached():
    qkv = make_qkv(500)
    mask = bb.masks.global_window(2, 9)
    expected = bb.attention(*qkv, mask=bb.masks.global_window(2, 9))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        bb.attention(*qkv, mask=mask)
    assert torch.equal(bb.attention(*qkv, mask=mask), expected)


def test_mask_supports_training_after_inference_mode():
    qkv = make_qkv(20)
    mask = bb.masks.global_window(2, 9)
    with torch.inference_mode():
        expected = bb.attention(*qkv, mask=mask)
    assert torch.equal(run_attention(qkv, make_output_gradient(*qkv), mask=mask)["out"], expected)


def test_mask_supports_real_tensors_after_fake_tensors():
    qkv = make_qkv(20)
    mask = bb.masks.global_window(2, 9)
    with torch._subclasses.FakeTensorMode():
        bb.attention(*make_qkv(20), mask=mask)
    assert torch.equal(bb.attention(*qkv, mask=mask), bb.attention(*qkv, mask=bb.masks.global_window(2, 9)))


def test_kernels_are_correct_with_conservative_metadata(kernel_backend, monkeypatch):
    """A checkpoint can recompute the metadata on the reference backend for a backward pass that runs the kernels."""
    monkeypatch.setattr("backburn.masks.build.should_use_triton", lambda *arguments: False)
    mask, dense_mask = make_every_rule_mask(1, 1, 140, 140)
    assert_attention_close(make_qkv(140, batch_size=1, num_heads=1), mask=mask, dense_mask=dense_mask, dropout_p=0.1)


def test_program_exported_with_expanded_mask_accepts_any_strides():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, visible):
            return bb.attention(q, k, v, mask=visible)

    qkv = make_qkv(40)
    visible = torch.rand(2, 1, 40, 40, device=DEVICE) < 0.5
    program = torch.export.export(Attention(), (*qkv, visible[:, :, :1].expand_as(visible)))
    assert torch.equal(program.module()(*qkv, visible), Attention()(*qkv, visible))


@pytest.mark.large
def test_mask_heads_not_aligned_with_kv_heads(kernel_backend):
    mask, dense_mask = make_four_bound_flashmask(32, 3, 512, 512)
    mask &= bb.masks.from_dense(dense_mask.new_ones(()).expand(32, 12, 512, 512))
    qkv = make_qkv(512, batch_size=32, num_heads=12, num_kv_heads=4)
    assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, dropout_p=0.1)


def test_float32_with_every_score_option():
    mask, dense_mask = make_documents_mask(1, 1, 150, 150)
    qkv = make_qkv(150, batch_size=1, dtype=torch.float32)
    sinks = randn(2, dtype=torch.float32)
    options = {"softcap": 3.0, "alibi_slopes": torch.rand(2, device=DEVICE), "dropout_p": 0.1}
    assert_attention_close((*qkv, sinks), mask=mask, dense_mask=dense_mask, **options)
