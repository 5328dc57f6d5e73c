"""`record_calls` counts every operator call, and reports the backend that ran it."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from backburn.ops.rotary.op import MAX_KERNEL_HEAD_DIM
from backburn.runtime.recording import CallRecord
from tests.utils import replay_checks
from tests.utils.environment import DEVICE, HALF_DTYPE, get_skip_reason
from tests.utils.inputs import make_qkv, randn

FLOAT64_REASON = "the kernels do not support torch.float64"


def get_call_counts(calls):
    return {(record.operator, record.backend): record.call_count for record in calls}


def make_mlp_inputs(token_count, dtype=HALF_DTYPE):
    return [randn(*shape, dtype=dtype) for shape in [(token_count, 64), (128, 64), (128, 64), (64, 128)]]


def test_both_passes_are_counted_inside_the_block_only(layer_backend):
    x = randn(2, 16).requires_grad_()
    bb.rms_norm(x)
    with bb.record_calls() as calls:
        bb.rms_norm(bb.rms_norm(x)).sum().backward()
        bb.softmax(x)
    bb.rms_norm(x)
    expected_counts = {"norm": 2, "norm_backward": 2, "softmax": 1}
    passed_over = {"portable": "reference is forced"} if layer_backend == "reference" else {}
    assert list(calls) == [CallRecord(name, layer_backend, n, passed_over) for name, n in expected_counts.items()]


def test_replayed_function_is_counted_and_keeps_its_bits(monkeypatch, layer_backend):
    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=2)
    x = randn(2, 16).requires_grad_()
    *_, expected = (bb.rms_norm(x) for _ in range(4))
    with bb.record_calls() as calls:
        results = [bb.rms_norm(x) for _ in range(3)]
    assert get_call_counts(calls) == {("norm", layer_backend): 3}
    assert all(torch.equal(y, expected) for y in results)
    assert bb.rms_norm(x).grad_fn.call is expected.grad_fn.call  # the replay is still cached


def test_attention_agrees_with_explain(backend):
    qkv = make_qkv(5, num_heads=1)
    with bb.record_calls() as calls:
        explanation = bb.explain(*qkv)
        bb.attention(*qkv)
    assert list(calls) == [CallRecord("attention", backend, 1, explanation.passed_over)]


def test_other_threads_and_checkpoint_recomputation_are_counted(layer_backend):
    x = randn(2, 16).requires_grad_()
    thread = threading.Thread(target=bb.softmax, args=(x,))
    with bb.record_calls() as calls:
        thread.start()
        thread.join()  # Triton's interpreter cannot run two kernels at once
        checkpoint(lambda x: bb.rms_norm(x).square(), x, use_reentrant=False).sum().backward()
    assert {record.operator: record.call_count for record in calls} == {"softmax": 1, "norm": 2, "norm_backward": 1}


@pytest.mark.parametrize(("token_count", "head_dim"), [(0, 8), (1, MAX_KERNEL_HEAD_DIM + 2)])
def test_size_fallback_is_reported(token_count, head_dim):
    if reason := get_skip_reason("portable"):
        pytest.skip(reason)
    q = randn(token_count, 1, head_dim)
    table = randn(token_count, 4)
    with bb.backend("portable"), bb.record_calls() as calls:
        bb.apply_rotary(q, q, table, table)
    (record,) = calls
    assert record.backend == "reference"
    assert record.passed_over == {"portable": "an input is empty, or its size is outside the range of the kernels"}


def test_operators_inside_another_are_not_counted(layer_backend):
    with bb.record_calls() as calls:
        bb.gated_mlp(*make_mlp_inputs(3))
    assert get_call_counts(calls) == {("block_forward", layer_backend): 1}


@pytest.mark.gpu
def test_cublas_fallback_is_reported():
    if reason := get_skip_reason("hopper"):
        pytest.skip(reason)
    inputs = make_mlp_inputs(3)
    with bb.record_calls() as calls:
        bb.gated_mlp(*inputs)
        with bb.backend("hopper"):
            bb.gated_mlp(*inputs)
    assert list(calls) == [
        CallRecord("block_forward", "portable", 1, {"hopper": "cuBLAS is faster for a GEMM of this size"}),
        CallRecord("block_forward", "hopper", 1, {}),
    ]


def test_table_merges_equal_reasons():
    with bb.record_calls() as calls:
        for _ in range(10):
            bb.softmax(randn(2, 4, dtype=torch.float64))
        with bb.backend("reference"):
            bb.attention(*make_qkv(3, num_heads=1, dtype=torch.float16))
    title, softmax_row, attention_row = str(calls).splitlines()
    assert title == "operator   backend    calls  why not a faster backend"
    assert softmax_row == f"softmax    reference     10  not portable: {FLOAT64_REASON}"
    assert attention_row.startswith("attention  reference      1  not hopper")
    assert attention_row.count("reference is forced") == 1


def test_nested_blocks_and_failed_calls():
    x = randn(2, 4, dtype=torch.float64)
    with bb.record_calls() as outer_calls:
        with bb.backend("portable"), pytest.raises(ValueError, match=FLOAT64_REASON), bb.record_calls() as failed_calls:
            bb.softmax(x)
        with bb.record_calls() as inner_calls:
            bb.softmax(x)
        bb.softmax(x)
    assert not failed_calls
    assert get_call_counts(inner_calls) == {("softmax", "reference"): 1}
    assert get_call_counts(outer_calls) == {("softmax", "reference"): 2}


def test_compiled_function_counts_each_run_without_recompiling():
    compiled = torch.compile(lambda x: bb.softmax(x), fullgraph=True, backend="aot_eager")
    x = torch.ones(2, 4, dtype=torch.float64, device=DEVICE)
    with bb.record_calls() as first_calls:
        compiled(x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiled(x)
        with bb.record_calls() as later_calls:
            compiled(x)
            compiled(x)
    assert get_call_counts(first_calls) == {("softmax", "reference"): 1}
    assert get_call_counts(later_calls) == {("softmax", "reference"): 2}
