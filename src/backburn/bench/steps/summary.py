"""One table of the time and peak memory of every stack on the main models, from the results of all `steps` suites."""

from backburn.bench.case import BACKBURN
from backburn.bench.results import BenchmarkRun
from backburn.bench.steps.stacks import STACKS
from backburn.bench.steps.suites import ATTENTION_SEPARATOR, COMPARISONS
from backburn.bench.steps.workloads import DENSE, MOE


def format_summary_rows(run: BenchmarkRun) -> list[list[str]]:
    """Return a header and a row for each stack. A cell is empty if the stack was not measured on that model."""
    workload_names = [workload.name for workload in (*DENSE, MOE)]
    results_by_suite = run.group_by_suite()
    cells_by_label: dict[str, dict[str, str]] = {}
    for comparison in COMPARISONS:
        for result in results_by_suite.get(comparison.suite, []):
            if result.name not in workload_names:
                continue
            for name, measurement in result.measurements.items():
                label = comparison.backburn_stack.name if name == BACKBURN else name
                cell = f"{measurement.microseconds / 1e3:.0f} ms, {measurement.peak_bytes / 2**30:.1f} GiB"
                cells_by_label.setdefault(label, {})[result.name] = cell
    labels = sorted(cells_by_label, key=lambda label: list(STACKS).index(label.partition(ATTENTION_SEPARATOR)[0]))
    rows = [[label, *(cells_by_label[label].get(name, "") for name in workload_names)] for label in labels]
    return [["Stack", *workload_names], *rows]
