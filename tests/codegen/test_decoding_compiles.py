"""Compile the decoding kernels without a GPU, and check the machine code for what their speed depends on."""

import json

import pytest

from tests.utils.environment import run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def compile_variants(target, *variants):
    """Return the report of each distinct kernel that `variants` launch at two batch sizes and lengths."""
    output = run_python("-m", "tests.utils.scripts.compile_decoding", target, *variants)
    return [json.loads(line) for line in output.splitlines()]


def test_common_variants_are_pipelined_and_compile_once():
    variants = ["64:1", "256:1", "128:1:key_mask", "128:1:pages16", "128:8:pages256", "128:16:cache"]
    reports = compile_variants("sm_90", *(f"bfloat16:{variant}" for variant in variants))
    decode_reports = [report for report in reports if report["kernel"] == "decode_kernel"]
    assert len(decode_reports) == len(variants)
    for report in decode_reports:
        assert report["spill_bytes"] == 0, report
        assert report["async_copy_count"] > 0, report


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_90", "sm_100", "gfx942", "gfx1100", "gfx1250"])
def test_largest_tiles_fit_in_shared_memory(target):
    variants = [
        "float16:128:16:options",
        "bfloat16:256:16:pages48",
        "bfloat16:512:1",
        "float32:128:16",
        "float32:256:1",
    ]
    if target != "sm_86":  # which has too little shared memory for any float32 kernel of this size
        variants.append("float32:512:1")
    for report in compile_variants(target, *variants):
        assert report["shared_memory_bytes"] <= report["shared_memory_limit"], report
