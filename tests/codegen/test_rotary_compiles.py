"""Compile the rotary kernels without a GPU, and check the machine code for what their speed depends on."""

import json

import pytest

from tests.utils.environment import run_python

pytest.importorskip("triton")

OPTION_VARIANTS = [
    "bfloat16:3:1:37:10:k_norm:frozen_q",
    "float16:4:2:64:64:q_norm:k_norm:unused_k:expanded_gradient",
    "float16:28:4:128:128:q_norm:interleaved",
    "float32:8:8:2048:2048:q_norm:k_norm",
]


def compile_variants(target, *variants):
    """Return the report of each distinct kernel that `variants` launch at two token counts."""
    output = run_python("-m", "tests.utils.scripts.compile_rotary", target, *variants)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.slow
def test_tuned_layout_is_vectorized_and_compiles_once():
    reports = compile_variants("sm_90", "bfloat16:32:8:128:128", "bfloat16:32:8:128:128:q_norm:k_norm")
    rope, forward, backward = reports  # without a norm, both passes launch the same compiled kernel
    assert backward["kernel"] == "rotary_backward_kernel"
    for report in reports:
        assert report["spill_bytes"] == 0, report
    for report in rope, forward:
        assert report["access_counts"].keys() == {"128"}, report
        assert report["shared_memory_bytes"] == 0, report
    assert backward["access_counts"].keys() <= {"128", "32"}
    assert backward["access_counts"]["32"] <= 4  # the stores of the weights' partial gradients


@pytest.mark.slow
def test_channel_tables_are_vectorized():
    features = ["", ":few_tokens", ":interleaved", ":q_norm:k_norm", ":q_norm:k_norm:few_tokens"]
    for report in compile_variants("sm_90", *(f"bfloat16:32:8:128:128:channel_tables{x}" for x in features)):
        assert report["spill_bytes"] == 0, report
        if report["kernel"] == "rotary_kernel":
            assert report["access_counts"].keys() == {"128"}, report


@pytest.mark.slow
def test_common_layouts_are_vectorized():
    layouts = ["12:12:64:64", "32:32:80:32", "32:32:96:96", "8:1:256:64", "8:2:512:512", "32:2:128:64:interleaved"]
    for report in compile_variants("sm_90", *(f"bfloat16:{layout}:float32_tables" for layout in layouts)):
        assert report["access_counts"].keys() == {"128"}, report
        assert report["spill_bytes"] == 0, report


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "gfx942"])
def test_every_option_compiles(target):
    reports = compile_variants(target, *OPTION_VARIANTS)
    assert [report["kernel"] for report in reports] == ["rotary_kernel", "rotary_backward_kernel"] * 4
    for report in reports:
        assert report["shared_memory_bytes"] <= report["shared_memory_limit"], report
