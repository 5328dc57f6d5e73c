"""Plot benchmark results. This module needs matplotlib, which is optional, so import it only to draw a chart."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from backburn.bench.report import format_machine, format_speedup, format_suite_title
from backburn.bench.results import BenchmarkRun, CaseResult


def _get_speedups(results: list[CaseResult]) -> dict[str, float]:
    """Return the speedup of each case that has a baseline, by case name."""
    return {result.name: result.speedup for result in results if result.speedup is not None}


def _get_color(speedup: float) -> str:
    return "#d95f02" if speedup >= 1 else "#7f7f7f"


def _format_axis_label(run: BenchmarkRun) -> str:
    return f"Speedup over the fastest baseline\n{format_machine(run)}"


def draw_case_chart(run: BenchmarkRun, path: Path) -> None:
    """Draw a panel for each suite, with a bar from 1x to each case's speedup, so that slowdowns point left."""
    results_by_suite = run.group_by_suite()
    panel_heights = [len(_get_speedups(results)) + 0.5 for results in results_by_suite.values()]
    figure_height = 0.17 * sum(panel_heights) + 0.35 * len(panel_heights) + 0.8
    figure = Figure(figsize=(8, figure_height), layout="constrained")
    panels = figure.subplots(len(panel_heights), sharex=True, squeeze=False, height_ratios=panel_heights)[:, 0]
    for axes, (suite, results) in zip(panels, results_by_suite.items(), strict=True):
        speedups = _get_speedups(results)
        bar_widths = [speedup - 1 for speedup in speedups.values()]
        colors = [_get_color(speedup) for speedup in speedups.values()]
        bars = axes.barh(list(speedups), bar_widths, left=1, color=colors)
        axes.bar_label(bars, [format_speedup(speedup) for speedup in speedups.values()], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(format_suite_title(suite, results), loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(speedups) - 0.25, -0.75)
        axes.tick_params(labelsize=8, left=False, bottom=axes is panels[-1])
        axes.spines[:].set_visible(False)
        axes.use_sticky_edges = False
        axes.margins(x=0.1)
    panels[-1].set_xlabel(_format_axis_label(run), fontsize=9)
    save_figure(figure, path)


def draw_summary_chart(run: BenchmarkRun, path: Path) -> None:
    """Draw a row for each suite, with a point at each case's speedup on a logarithmic axis."""
    results_by_suite = run.group_by_suite()
    suite_count = len(results_by_suite)
    figure = Figure(figsize=(8, 0.19 * suite_count + 0.9), layout="constrained")
    axes = figure.subplots()
    for suite, results in results_by_suite.items():
        speedups = list(_get_speedups(results).values())
        row_labels = [format_suite_title(suite, results)] * len(speedups)
        colors = [_get_color(speedup) for speedup in speedups]
        axes.scatter(speedups, row_labels, s=14, c=colors, alpha=0.7, linewidths=0)
    ticks = [2.0**exponent for exponent in range(-3, 6)]
    axes.set(xscale="log", xticks=ticks, xticklabels=[f"{tick:g}x" for tick in ticks], ylim=(suite_count, -1))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.grid(axis="y", linewidth=0.3)
    axes.tick_params(labelsize=8, left=False)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(_format_axis_label(run), fontsize=9)
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure`. An SVG file gets a fixed hash salt and no date, so the same results give the same bytes."""
    with rc_context({"svg.hashsalt": "backburn", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
