"""The Hopper GEMM compiles with every epilogue, fits in shared memory and does not spill. No GPU is needed."""

import json

import pytest

from tests.utils.environment import mark_slow, run_python

pytest.importorskip("triton")

CONSUMER_COUNT = 2
SUBTILE_COUNT = 4


def compile_variant(variant, wide_promoted_kernels=(), narrow_promoted_kernels=(), max_spill_bytes=0):
    """Return the report of each GEMM kernel in launch order, after the checks that apply to every epilogue.

    The two tuples are the indices of the kernels that promote their accumulation.
    """
    reports = [json.loads(line) for line in run_python("-m", "tests.utils.scripts.compile_gemm", variant).splitlines()]
    for index, report in enumerate(reports):
        assert report["shared_memory_bytes"] <= report["shared_memory_limit"], report
        assert report["spill_bytes"] <= max_spill_bytes, report
        # A consumer issues four WGMMAs for each K block, and waits once in its main loop and once after it. When ptxas
        # cannot track the asynchronous WGMMAs, it waits after each one. With promotion, it issues four WGMMAs and waits
        # once for every 128 columns.
        wgmma_count = 8 if index in wide_promoted_kernels else 4
        wait_count = 1 if index in narrow_promoted_kernels else 2
        assert report["wgmma_count"] == wgmma_count * CONSUMER_COUNT, report
        assert report["wgmma_wait_count"] == wait_count * CONSUMER_COUNT, report
        # A barrier that only some warps reach would deadlock.
        assert not any(report["barriers_in_divergent_branches"]), report
    return reports


@pytest.mark.parametrize(
    "variant",
    [
        "mlp:silu",
        mark_slow("mlp:gelu:transposed_weights"),
        mark_slow("mlp:gelu_tanh:float16"),
        pytest.param(
            "mlp:gelu:float16:frozen_down_weight",
            marks=[pytest.mark.slow, pytest.mark.xfail(reason="Triton 3.9 spills 8 bytes outside the main loop")],
        ),
    ],
)
def test_gated_mlp_epilogues_compile(variant):
    # Only the activation's backward reads TMA-filled stages with ordinary loads. It releases each after a proxy fence.
    assert [report["fenced_arrivals"] for report in compile_variant(variant)] == [0, SUBTILE_COUNT * CONSUMER_COUNT, 0]


@pytest.mark.slow
def test_fp8_gated_mlp_epilogues_compile():
    # The backward's epilogue spills a few loop invariants, outside the main loop.
    assert len(compile_variant("mlp:silu:fp8", wide_promoted_kernels=(4,), max_spill_bytes=64)) == 5


def test_loss_epilogue_compiles():
    logits_report, _, _ = compile_variant("loss")
    assert len(logits_report["barriers_in_divergent_branches"]) == CONSUMER_COUNT  # the branch that masks the target


@pytest.mark.slow
def test_fp8_loss_compiles():
    assert len(compile_variant("loss:fp8", wide_promoted_kernels=(1, 2))) == 3


@pytest.mark.slow
def test_narrow_tile_compiles_with_promotion_and_a_residual():
    variant = "store:float8_e4m3fn:bfloat16:promotes_accumulation:a_e5m2:residual:narrow"
    (report,) = compile_variant(variant, narrow_promoted_kernels=(0,))
    assert report["fenced_arrivals"] == SUBTILE_COUNT // 2 * CONSUMER_COUNT


@pytest.mark.slow
def test_narrow_gated_mlp_epilogues_compile():
    assert len(compile_variant("mlp:silu:narrow")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        "mlp:silu:no_grad",
        "loss:no_grad",
        "loss:fp8:no_grad",
        "store:bfloat16:float32:residual",
        "store:bfloat16:bfloat16:scale:bias:device_m",
        "store:float16:float16:b_transposed:three_terms:accumulates",
        "store:bfloat16:float32:a_transposed:b_transposed:device_m:device_k:accumulates",
        "store:float8_e4m3fn:bfloat16:scale",
    ],
)
def test_single_gemm_compiles(variant):
    assert len(compile_variant(variant)) == 1
