"""Format benchmark results as text. The terminal and the docs share these rows and titles."""

from backburn.bench.case import BACKBURN, EAGER
from backburn.bench.results import BenchmarkRun, CaseResult, compute_mean_speedup


def format_speedup(speedup: float | None) -> str:
    return "no baseline" if speedup is None else f"{speedup:.2f}x"


def _format_mebibytes(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.0f}"


def format_row(result: CaseResult) -> dict[str, str]:
    """Return the table cells of `result` by column name.

    The baseline's speed is in TFLOP/s if the case counts FLOPs. Memory is the saved bytes if eager PyTorch is a
    baseline, and otherwise the peak bytes.
    """
    measurement = result.measurements[BACKBURN]
    baseline = result.fastest_baseline
    row = {"Case": result.name, "Time (µs)": f"{measurement.microseconds:,.0f}"}
    if result.flop_count:
        row["TFLOP/s"] = f"{result.compute_tflops(BACKBURN):.0f}"
        row["Fastest baseline"] = baseline or ""
        row["Baseline TFLOP/s"] = f"{result.compute_tflops(baseline):.0f}" if baseline else ""
    else:
        row["Fastest baseline"] = baseline or ""
        row["Baseline time (µs)"] = f"{result.measurements[baseline].microseconds:,.0f}" if baseline else ""
    row["Speedup"] = format_speedup(result.speedup)
    if EAGER in result.measurements:
        row["Saved (MiB)"] = _format_mebibytes(measurement.saved_bytes)
        row["Eager saved (MiB)"] = _format_mebibytes(result.measurements[EAGER].saved_bytes)
    else:
        row["Peak (MiB)"] = _format_mebibytes(measurement.peak_bytes)
        row["Baseline peak (MiB)"] = _format_mebibytes(result.measurements[baseline].peak_bytes) if baseline else ""
    row["Skipped baselines"] = ", ".join(result.skip_reasons)
    return row


def format_suite_title(suite: str, results: list[CaseResult]) -> str:
    return f"{suite}: {format_speedup(compute_mean_speedup(results))}"


def format_machine(run: BenchmarkRun) -> str:
    return ", ".join(value if name == "GPU" else f"{name} {value}" for name, value in run.machine.items())
