"""Every attention kernel compiles for its real targets and fits their shared memory. No GPU is needed."""

import json

import pytest

from tests.utils.environment import mark_slow, run_python

pytest.importorskip("triton")

TARGET_NAMES = "sm_80", "sm_86", "sm_90", "sm_100", "gfx942", "gfx1100", "gfx1250"
MANY_FEATURES = "dropout:score_mod:all_masks"
HOPPER_VARIANTS = [
    mark_slow("bfloat16:64:64"),
    mark_slow("bfloat16:64:64:dropout:documents:bias:shard"),
    mark_slow(f"float16:64:8:{MANY_FEATURES}:varlen:key_bias"),
    mark_slow("bfloat16:128:128:split_kv"),
    pytest.param("bfloat16:128:128:dropout:documents:bias", id="common"),
    mark_slow(f"float16:128:8:{MANY_FEATURES}:varlen:float32_bias"),
    mark_slow("bfloat16:192:128"),
    mark_slow("float16:192:128:dropout:all_masks:varlen"),
    mark_slow(f"float16:192:256:{MANY_FEATURES}:varlen"),
    mark_slow(f"float16:192:256:{MANY_FEATURES}:shard"),
]


def compile_variants(target_name, backend, *variants):
    """Return the report of each kernel, after checking that it fits in shared memory."""
    output = run_python("-m", "tests.utils.scripts.compile_attention", target_name, backend, *variants)
    reports = [json.loads(line) for line in output.splitlines()]
    assert sum(report["kernel"] == "forward_kernel" for report in reports) == len(variants)
    for report in reports:
        assert report["shared_memory_bytes"] <= report["shared_memory_limit"], report
    return reports


def assert_tma_buffers_are_fenced(reports, variant):
    """A TMA-filled buffer that is read with ordinary loads is released only after a proxy fence."""
    has_bias = "bias" in variant
    counts_per_warpgroup = {}
    for report in reports:
        counts_per_warpgroup.setdefault(report["kernel"], []).append(report["fenced_arrivals"] / 2)
    # The forward reads the bias in its prologue and in its main loop. Without one, it reads a Q of 64 columns.
    assert counts_per_warpgroup["forward_kernel"] == [2 if has_bias else variant.split(":")[1] == "64"]
    if variant.split(":")[1] == "192":
        # The first pass, which computes dQ, reads no row statistics from shared memory.
        dq_count, *dk_dv_counts = counts_per_warpgroup["large_head_dim_backward_kernel"]
        assert (dq_count, set(dk_dv_counts)) == (0, {1})
    else:
        # The fences are for dS with the row statistics, and for the bias. The dQ store warps fence the dQ tiles.
        assert counts_per_warpgroup["backward_kernel"] == [2 if has_bias else 1]
    if has_bias and "key_bias" not in variant:
        assert counts_per_warpgroup["bias_gradient_kernel"] == [1]


@pytest.mark.parametrize("variant", HOPPER_VARIANTS)
def test_hopper_variant_compiles(variant):
    reports = compile_variants("sm_90", "hopper", variant)
    assert_tma_buffers_are_fenced(reports, variant)
    for report in reports:
        # When ptxas cannot track the asynchronous WGMMAs, it waits after each one.
        assert report["wgmma_wait_count"] <= report["wgmma_count"] / 4, report
        # A barrier that only some warps reach would deadlock.
        expected_barrier_counts = [0, 0] if report["kernel"] == "forward_kernel" else []
        assert report["barriers_in_divergent_branches"] == expected_barrier_counts, report
        # One thread arrives on an mbarrier for its whole partition, so a thread barrier must precede every arrival.
        assert 0 not in report["barriers_before_arrivals"], report
        if report["kernel"] == "forward_kernel":  # neither Triton nor `sync_and_arrive` adds a second one
            assert report["barriers_before_arrivals"] == [1], report


def assert_portable_variants_compile(target_name, *variants):
    for report in compile_variants(target_name, "portable", *variants):
        if target_name in ("sm_80", "sm_86", "sm_90"):  # only these are disassembled
            assert report["spill_bytes"] < 1024, report  # tiles that suit one GPU can overflow another's registers


@pytest.mark.slow
@pytest.mark.parametrize("target_name", TARGET_NAMES)
def test_portable_features_compile(target_name):
    assert_portable_variants_compile(target_name, f"float16:20:64:{MANY_FEATURES}:varlen:float32_bias")


@pytest.mark.slow
@pytest.mark.parametrize("target_name", TARGET_NAMES)
def test_portable_head_dims_compile(target_name):
    # sm_86 runs wider float32 heads on the reference backend.
    widest_variant = "float32:256:256" if target_name == "sm_86" else "float32:512:512"
    assert_portable_variants_compile(
        target_name,
        "bfloat16:128:128:dropout:shard",
        "bfloat16:256:256:dropout:float32_bias",
        "float16:512:512:dropout",
        "float32:64:64:dropout",
        "float32:128:128:bias",
        widest_variant,
    )


@pytest.mark.slow
def test_register_limit_is_not_passed_to_amd_compiler():
    assert_portable_variants_compile("gfx1250", "bfloat16:64:64")


@pytest.mark.slow
@pytest.mark.parametrize("target_name", ["sm_80", "sm_86", "sm_90", "sm_100"])
def test_portable_tf32_compiles(target_name):
    variants = ["float32:64:64:tf32:dropout", "float32:128:128:tf32:bias", "float32:256:256:tf32"]
    if target_name != "sm_86":
        variants.append("float32:512:512:tf32")
    assert_portable_variants_compile(target_name, *variants)
