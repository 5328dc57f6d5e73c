"""`prefix_lm` and `global_window` follow `q_offset`. All other masks count from query 0."""

import itertools
import pickle

import pytest
import torch

import backburn as bb
from tests.utils.attention_checks import assert_attention_close, assert_same_bits
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv
from tests.utils.mask_patterns import (
    RECTANGULAR_PATTERNS,
    make_global_window_mask,
    make_position_grid,
    make_prefix_lm_mask,
)
from tests.utils.references.attention import assert_within_tolerance, compute_results

ON_GPU = DEVICE == "cuda"
HEAD_DIM = 64 if ON_GPU else 16
MASK_NAMES = "prefix_lm", "global_window"


def make_mask(name):
    """Return a mask that applies to any batch size and any lengths."""
    return bb.masks.prefix_lm(torch.tensor([4], device=DEVICE)) if name == "prefix_lm" else bb.masks.global_window(2, 3)


def make_expected_mask(name, seqlen_q, seqlen_k, q_offset=None):
    """Return the definition of `make_mask(name)` as a bool tensor."""
    q_position, kv_idx = make_position_grid(seqlen_q, seqlen_k, q_offset)
    if name == "prefix_lm":
        return (kv_idx <= q_position) | (kv_idx < 4)
    return (q_position < 2) | (kv_idx < 2) | ((q_position - kv_idx).abs() <= 3)


def make_cu_seqlens(seqlens, device=DEVICE):
    return torch.tensor([0, *itertools.accumulate(seqlens)], dtype=torch.int32, device=device)


def forbid_building_block_metadata(monkeypatch):
    monkeypatch.delattr("backburn.masks.mask.build_block_mask")


@pytest.mark.parametrize(("name", "expected"), [("prefix_lm", range(12)), ("global_window", [0, 1, 8, 9, 10, 11])])
def test_single_query_uses_last_row(name, expected):
    k = torch.zeros(1, 12, 1, 12, device=DEVICE)
    q = k[:, :1]
    v = torch.eye(12, device=DEVICE)[None, :, None]  # the output is then the row of attention probabilities
    original_mask = make_mask(name).to(DEVICE)
    for mask in (original_mask, pickle.loads(pickle.dumps(original_mask))):
        assert bb.attention(q, k, v, mask=mask).flatten().nonzero().flatten().tolist() == list(expected)
        assert mask.to_dense(1, 12).flatten().nonzero().flatten().tolist() == list(expected)


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("q_offset", [None, -7, 2**40, [131, -(2**40)]], ids=str)
def test_mask_follows_q_offset(backend, name, q_offset):
    q_offset = torch.tensor(q_offset, device=DEVICE) if isinstance(q_offset, list) else q_offset
    seqlen_q, seqlen_k = (300, 700) if ON_GPU else (20, 270)
    dense_mask = make_expected_mask(name, seqlen_q, seqlen_k, q_offset)
    qkv = make_qkv(seqlen_q, seqlen_k, num_heads=1, head_dim=HEAD_DIM)
    assert_attention_close(qkv, mask=make_mask(name), dense_mask=dense_mask, q_offset=q_offset)


@pytest.mark.parametrize("name", sorted(RECTANGULAR_PATTERNS.keys() - MASK_NAMES))
def test_other_components_of_intersection_do_not_shift(name):
    other_mask, other_dense = RECTANGULAR_PATTERNS[name](2, 1, 9, 30)
    prefix_mask, prefix_dense = make_prefix_lm_mask(2, 1, 9, 30)
    window_mask, window_dense = make_global_window_mask(2, 1, 9, 30)
    mask = prefix_mask & other_mask & window_mask
    dense_mask = prefix_dense & other_dense & window_dense
    assert torch.equal(mask.to_dense(9, 30), dense_mask)
    with bb.backend("reference"):
        assert_attention_close(make_qkv(9, 30, head_dim=HEAD_DIM), mask=mask, dense_mask=dense_mask)


def test_density_and_repr_align_last_query_with_last_key():
    is_valid = torch.ones(1, 4, dtype=torch.bool)
    mask = bb.masks.padding(is_valid[:, :2], is_valid) & bb.masks.prefix_lm(torch.tensor([1]))
    assert mask.density == 7 / 8
    assert repr(mask).splitlines()[1:] == ["██████·", "████████"]


@pytest.mark.parametrize("length", [None, 20])
def test_cached_block_metadata_depends_on_q_offset(monkeypatch, length):
    mask = bb.masks.global_window(2, 3, length=length).to(DEVICE)
    qkv = make_qkv(20, head_dim=HEAD_DIM)
    for q_offset in (None, 5, -2, 0):
        dense_mask = make_expected_mask("global_window", 20, 20, q_offset)
        assert_attention_close(qkv, mask=mask, dense_mask=dense_mask, q_offset=q_offset)
    forbid_building_block_metadata(monkeypatch)
    assert_attention_close(qkv, mask=mask, dense_mask=make_expected_mask("global_window", 20, 20))


def test_varlen_self_attention_reuses_block_metadata(monkeypatch):
    mask = make_mask("global_window")
    x = make_qkv(20, batch_size=1, head_dim=HEAD_DIM)[0].squeeze(0)
    cu_seqlens = make_cu_seqlens([8, 12], "cpu")
    expected = bb.varlen_attention(x, x, x, cu_seqlens, mask=mask)
    forbid_building_block_metadata(monkeypatch)
    assert torch.equal(bb.varlen_attention(x, x, x, cu_seqlens, cu_seqlens, mask=mask), expected)


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("q_offset", [None, 3])
def test_each_sequence_has_its_own_default_offset(backend, name, q_offset):
    seqlens_q = [1, 9, 0, 12]
    seqlens_k = [140, 9, 3, 5]
    expected_offsets = torch.tensor(seqlens_k) - torch.tensor(seqlens_q) if q_offset is None else q_offset
    dense_mask = make_expected_mask(name, 12, 140, expected_offsets)
    qkv = [x.squeeze(0) for x in make_qkv(sum(seqlens_q), sum(seqlens_k), batch_size=1, num_heads=1, head_dim=HEAD_DIM)]
    cu_seqlens = make_cu_seqlens(seqlens_q), make_cu_seqlens(seqlens_k, "cpu")
    assert_attention_close(qkv, cu_seqlens=cu_seqlens, mask=make_mask(name), dense_mask=dense_mask, q_offset=q_offset)


def test_varlen_without_sequences():
    x = make_qkv(5, batch_size=1, head_dim=HEAD_DIM)[0].squeeze(0)
    out = bb.varlen_attention(x, x, x, make_cu_seqlens([]), make_cu_seqlens([]), mask=make_mask("global_window"))
    assert not out.any()


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("q_offset", [11, [-4, 7]], ids=str)
def test_shards_apply_q_offset_once(name, q_offset):
    q_offset = torch.tensor(q_offset, device=DEVICE) if isinstance(q_offset, list) else q_offset
    mask = make_mask(name)
    dense_mask = make_expected_mask(name, 25, 40, q_offset)
    q, k, v = qkv = make_qkv(25, 40, head_dim=HEAD_DIM, dtype=torch.float64)
    d_out = make_output_gradient(*qkv)
    options = {"q_offset": q_offset, "dropout_p": 0.2, "seed": 1}
    expected = compute_results(lambda *x: bb.attention(*x, mask=dense_mask, return_lse=True, **options), qkv, d_out)
    shards = [
        ((q[:, 3:], k[:, start:stop], v[:, start:stop]), {"offsets": (0, 0, 3, start), "mask": mask, **options})
        for start, stop in ((0, 19), (19, 40))
    ]
    out, lse = bb.merge_attention(*(bb.attention_forward(*tensors, **kwargs) for tensors, kwargs in shards))
    dq = sum(bb.attention_backward(d_out[:, 3:], *tensors, out, lse, **kwargs).q for tensors, kwargs in shards)
    torch.testing.assert_close((out, dq), (expected["out"][:, 3:], expected["dq"][:, 3:]))


@pytest.mark.parametrize("has_tensor_offset", [False, True])
@pytest.mark.slow
def test_one_compiled_graph_supports_every_offset(has_tensor_offset):
    mask = make_mask("prefix_lm") & make_mask("global_window")

    def run_attention(q, k, v, q_offset):
        return bb.attention(q, k, v, mask=mask, q_offset=q_offset)

    torch._dynamo.reset()
    compiled = torch.compile(run_attention, fullgraph=True, dynamic=True, backend="inductor" if ON_GPU else "aot_eager")
    for seqlen_q, seqlen_k in ((7, 30), (21, 21), (25, 9)):
        qkv = make_qkv(seqlen_q, seqlen_k, num_heads=3, head_dim=HEAD_DIM)
        q_offset = torch.tensor([seqlen_q, -3], device=DEVICE) if has_tensor_offset else None
        prefix_dense, window_dense = (make_expected_mask(name, seqlen_q, seqlen_k, q_offset) for name in MASK_NAMES)
        with torch._dynamo.config.patch(error_on_recompile=True):
            out = compiled(*qkv, q_offset)
        assert_within_tolerance({"out": out}, qkv, make_output_gradient(*qkv), mask=prefix_dense & window_dense)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MASK_NAMES)
def test_cuda_graph_follows_tensor_offset(name):
    """The capture would fail on a device synchronization."""
    qkv = make_qkv(100, 500)
    d_out = make_output_gradient(*qkv)
    mask = make_mask(name)
    q_offset = torch.tensor([0, 400], device=DEVICE)

    def run_step():
        return compute_results(lambda *x: bb.attention(*x, mask=mask, q_offset=q_offset, return_lse=True), qkv, d_out)

    run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_step()
    q_offset.copy_(torch.tensor([300, -20]))
    graph.replay()
    assert_same_bits(actual, run_step())
    assert_within_tolerance(actual, qkv, d_out, mask=make_expected_mask(name, 100, 500, q_offset))
