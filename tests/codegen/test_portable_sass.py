"""Check the machine code for the compiler decisions that the portable kernels' speed depends on."""

import json

import pytest

from tests.utils.environment import run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def compile_variant(target, variant, *flags):
    """Return the report of each kernel that `variant` launches."""
    output = run_python("-m", "tests.utils.scripts.compile_attention", target, "portable", variant, *flags)
    return [json.loads(line) for line in output.splitlines()]


def compile_to_sass(target, variant, output_directory):
    """Return the report and the SASS of each kernel that has a main loop."""
    reports = compile_variant(target, variant, "--sass", output_directory)
    kernels = [
        (report, path.read_text())
        for report, path in zip(reports, sorted(output_directory.iterdir()), strict=True)
        if report["kernel"] != "backward_preprocess_kernel"
    ]
    assert [report["kernel"] for report, _ in kernels] == ["forward_kernel", "dq_kernel", "dk_dv_kernel"]
    return kernels


@pytest.mark.parametrize("head_dim", [64, 128])
def test_hopper_wgmmas_are_not_serialized(head_dim, tmp_path):
    for report, sass in compile_to_sass("sm_90", f"bfloat16:{head_dim}:{head_dim}:dropout", tmp_path):
        assert report["wgmma_wait_count"] <= 3, report
        assert "R2P" in sass, report  # this instruction tests several dropout bits at once


def test_ampere_probabilities_stay_in_registers(tmp_path):
    for report, sass in compile_to_sass("sm_80", "bfloat16:64:64:dropout", tmp_path):
        main_loop = sass[sass.index("HMMA") : sass.rindex("HMMA")]
        assert " STS" not in main_loop, report


@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_100"])
def test_mask_fits_in_shared_memory_with_all_stages(target):
    """A bias removes a pipeline stage, so the variant without one uses the most shared memory."""
    for report in compile_variant(target, "bfloat16:128:128:dropout:all_masks"):
        assert report["shared_memory_bytes"] <= report["shared_memory_limit"], report
