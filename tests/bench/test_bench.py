"""The benchmark's command, reports and result verification. No test asserts a speed."""

import pytest
import torch

from backburn.bench import attention, charts, registry
from backburn.bench.attention_config import SDPA_BASELINES
from backburn.bench.case import assert_relative_error
from backburn.bench.results import BenchmarkRun, CaseResult, Measurement, compute_mean_speedup
from backburn.cli.bench import print_tables
from backburn.cli.main import main
from tests.utils.environment import DEVICE, ROOT


def make_measurement(microseconds, peak_bytes=0):
    return Measurement(microseconds, peak_bytes, saved_bytes=0)


def make_result(name, measurements, skipped_baselines=()):
    skip_reasons = dict.fromkeys(skipped_baselines, "no kernel")
    return CaseResult("suite", name, flop_count=1e9, measurements=measurements, skip_reasons=skip_reasons)


FAST = make_measurement(100.0, peak_bytes=2**20)
SLOW = make_measurement(400.0, peak_bytes=2**21)
RUN = BenchmarkRun(
    machine={"GPU": "Some GPU", "torch": "2"},
    results=[
        make_result("faster", {"backburn": FAST, "a": SLOW, "b": make_measurement(800.0)}),
        make_result("slower", {"backburn": SLOW, "b": make_measurement(300.0)}, skipped_baselines=["a"]),
        make_result("unmatched", {"backburn": FAST}, skipped_baselines=["a", "b"]),
    ],
)


def test_speedup_uses_fastest_baseline_and_ignores_skipped_ones():
    assert [result.speedup for result in RUN.results] == [4, 0.75, None]
    assert compute_mean_speedup(RUN.results) == pytest.approx(3**0.5)


def test_table_has_a_row_per_case(capsys):
    print_tables(RUN)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["faster", "100", "10", "a", "2", "4.00x", "1", "2"] in rows
    assert ["unmatched", "100", "10", "no", "baseline", "1", "a,", "b"] in rows


def test_json_round_trip(tmp_path):
    RUN.save_json(tmp_path / "run.json")
    assert BenchmarkRun.load_json(tmp_path / "run.json") == RUN


def test_json_format_matches_committed_results(tmp_path):
    committed_path = ROOT / "benchmarks/h100.json"
    BenchmarkRun.load_json(committed_path).save_json(tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == committed_path.read_text()


def test_chart_labels_speedups(tmp_path):
    charts.draw_case_chart(RUN, tmp_path / "run.svg")
    assert "0.75x" in (tmp_path / "run.svg").read_text()


def test_cases_are_selected_by_suite_or_pattern(capsys):
    assert len({case.full_name for case in registry.CASES}) == len(registry.CASES)
    assert len(registry.select_cases(["grid"])) == 12
    main(["bench", "--list", "grid*/2x8192x16x128 causal*"])
    assert capsys.readouterr().out == "grid-dropout/2x8192x16x128 causal p=0.1\ngrid/2x8192x16x128 causal p=0\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gird"], "no case matches 'gird'; the suites are steps, steps-fp8"),
        (["--json", "missing_directory/run.json"], "in a directory that exists"),
        (["--chart", "run.txt"], "--chart must end in one of"),
        (["--list", "--json", "run.json"], "--list cannot be combined with --json or --chart"),
        pytest.param([], "requires a GPU", marks=pytest.mark.skipif(DEVICE == "cuda", reason="needs no GPU")),
    ],
)
def test_invalid_arguments_exit_with_usage_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_verification_rejects_large_or_nan_error(factor):
    expected = torch.ones(4)
    assert_relative_error("out", 1.005 * expected, expected, tolerance=0.01)
    with pytest.raises(AssertionError, match="out is wrong"):
        assert_relative_error("out", factor * expected, expected, tolerance=0.01)


@pytest.mark.gpu
def test_run_records_backburn_and_every_baseline(tmp_path):
    main(["bench", "untuned/1x4096x32:1x128*", "--json", str(tmp_path / "run.json")])
    (result,) = BenchmarkRun.load_json(tmp_path / "run.json").results
    assert {*result.measurements, *result.skip_reasons} == {"backburn", *SDPA_BASELINES}


@pytest.mark.gpu
def test_wrong_result_is_not_timed(monkeypatch):
    correct_attention = attention.attention

    def run_inaccurate_attention(q, k, v, **options):
        is_reference = q.dtype == torch.float32
        return correct_attention(q, k, v, **options) * (1 if is_reference else 1.02)

    monkeypatch.setattr(attention, "attention", run_inaccurate_attention)
    with pytest.raises(AssertionError, match="out is wrong"):
        main(["bench", "host"])
