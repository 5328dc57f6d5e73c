"""The kernels of the experts compile and fit in shared memory. No GPU is needed."""

import json

import pytest

from tests.utils.environment import run_python

pytest.importorskip("triton")

from tests.utils.offline_compiler import TARGETS

MAX_SPILL_BYTES = 64  # the gate's epilogues spill a few registers
MAX_INTERLEAVED_SPILL_BYTES = 576  # the deferred store of an interleaved gate's result needs 32 more addresses


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        "sm_90 hopper",
        "sm_90 hopper --gpt-oss",
        "sm_90 hopper --fp8 CurrentScaling",
        "sm_90 hopper --fp8 CurrentScaling --frozen",
        "sm_90 hopper --fp8 RowScaling --gpt-oss",
        "sm_90 portable --fp8 BlockScaling",
        "sm_86 portable --gpt-oss",
        "gfx942 portable",
    ],
)
def test_both_passes_compile(variant):
    target, backend, *options = variant.split()
    output = run_python("-m", "tests.utils.scripts.compile_experts", target, backend, *options)
    reports = [json.loads(line) for line in output.splitlines()]
    assert max(report["shared_memory_bytes"] for report in reports) <= TARGETS[target].shared_memory_bytes
    assert not any(report.get("reads_stack_pointer_as_data") for report in reports)
    gemm_reports = [report for report in reports if report["name"] == "gemm_kernel"]
    assert bool(gemm_reports) == (backend == "hopper")
    for report in gemm_reports:
        max_spill_bytes = MAX_INTERLEAVED_SPILL_BYTES if options == ["--gpt-oss"] else MAX_SPILL_BYTES
        assert report["spill_bytes"] <= max_spill_bytes, report
        # Each loop over K has four WGMMAs and two waits, so the WGMMAs are not serialized.
        assert 2 * report["wgmma_wait_count"] == report["wgmma_count"], report
        assert not any(report["barriers_in_divergent_branches"]), report
