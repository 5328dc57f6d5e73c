"""Generate the tables and charts in the README and the docs from the committed benchmark results."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from backburn.bench import (
    adapters,
    attention,
    charts,
    decoding,
    fp8,
    layers,
    losses,
    mlp,
    models,
    moe,
    registry,
    report,
    ring,
    rotary,
)
from backburn.bench.case import Case
from backburn.bench.results import BenchmarkRun, CaseResult, compute_mean_speedup
from backburn.bench.runner import IsolatedCase
from backburn.bench.steps import suites as steps
from backburn.bench.steps.summary import format_summary_rows

ROOT = Path(__file__).parents[1]
GENERATED_TEXT_PATTERN = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
BFLOAT16_CURVE_NAME = "plain"  # the key of the loss curve without FP8
FINAL_LOSS_STEP_COUNT = 100
SMOOTHING_STEP_COUNT = 20


class Section(NamedTuple):
    """A section of docs/results.md, with one chart and a table for each suite."""

    title: str
    chart_file_name: str
    cases: Sequence[Case | IsolatedCase]

    def select_results(self, run: BenchmarkRun) -> BenchmarkRun:
        suites = {case.suite for case in self.cases}
        return BenchmarkRun(run.machine, [result for result in run.results if result.suite in suites])


SECTIONS = [
    Section("Whole training steps", "h100-steps.svg", steps.CASES),
    Section("Attention", "h100-attention.svg", [*attention.CASES, *adapters.CASES, *decoding.CASES]),
    Section("Layer operators", "h100-layers.svg", layers.CASES),
    Section("FP8", "h100-fp8.svg", fp8.CASES),
    Section("Models and rings", "h100-models.svg", [*models.CASES, *ring.CASES]),
    Section("Losses, gated MLP and RoPE", "h100-decoder.svg", [*losses.CASES, *mlp.CASES, *rotary.CASES]),
    Section("Mixture of experts", "h100-moe.svg", moe.CASES),
]
# The suites in the README, each with the condition under which its speedup holds.
HEADLINES = {
    "steps": "Whole training steps with `optimize_model`, in bfloat16",
    "steps-fp8": "The same in FP8, with the head in bfloat16, for dense models",
    "steps-fp8-head": "The same in FP8, including the head, for dense models",
    "steps-fp8-over-liger": "Whole training steps in FP8, including the head, over Liger in bfloat16",
    "grid-dropout": "Attention with dropout 0.1",
    "grid": "Attention without dropout (FlashAttention 3 and 4 are faster baselines; see below)",
    "deterministic": "Attention with dropout and deterministic gradients",
    "wide": "Attention with head dimensions of 192 and 256",
    "families": "Attention with twelve mask families",
    "bias": "Attention with a trainable bias",
    "layers": "Dropout, norms, activations and softmax",
    "loss": "Linear cross-entropy, including cases with per-token losses and with 60% of the labels ignored",
    "gated-mlp": "Gated MLP",
    "rotary": "RoPE, without and with QK-norm",
    "fp8": "FP8 casts and MLPs, with backburn not compiled",
    "models": "Training steps in transformers, with dropout 0.1 and only attention replaced",
}


def load_committed_run() -> BenchmarkRun:
    return BenchmarkRun.load_json(ROOT / "benchmarks/h100.json")


def load_loss_curves() -> dict[str, list[float]]:
    return json.loads((ROOT / "benchmarks/h100-fp8-loss.json").read_text())


def format_table(headers: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    separator = ["---"] * len(headers)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, separator, *rows))


def find_unmeasured_cases(run: BenchmarkRun) -> list[Case | IsolatedCase]:
    measured = {(result.suite, result.name) for result in run.results}
    return [case for case in registry.CASES if (case.suite, case.name) not in measured]


def find_measured_sections(run: BenchmarkRun) -> list[Section]:
    return [section for section in SECTIONS if section.select_results(run).results]


def format_all_results(run: BenchmarkRun) -> str:
    paragraphs = [f"Measured on {report.format_machine(run)}."]
    if unmeasured_cases := find_unmeasured_cases(run):
        case_counts = Counter(case.suite for case in unmeasured_cases)
        suites = ", ".join(f"`{suite}` ({count})" for suite, count in case_counts.items())
        paragraphs.append(f"These suites have cases that have not been measured yet: {suites}.")
    for section in find_measured_sections(run):
        paragraphs.append(f"## {section.title}")
        paragraphs.append(f"![{section.title}: speedup over the fastest baseline by case]({section.chart_file_name})")
        for suite, results in section.select_results(run).group_by_suite().items():
            rows = [report.format_row(result) for result in results]
            paragraphs.append(f"### {report.format_suite_title(suite, results)}")
            paragraphs.append(format_table(list(rows[0]), (row.values() for row in rows)))
    return "\n\n".join(paragraphs)


def format_step_summary(run: BenchmarkRun) -> str:
    headers, *rows = format_summary_rows(run)
    return format_table(headers, rows)


def format_headlines(run: BenchmarkRun) -> str:
    results_by_suite = run.group_by_suite()
    rows = []
    for suite, description in HEADLINES.items():
        results = results_by_suite[suite]
        baselines = ", ".join(dict.fromkeys(result.fastest_baseline for result in results if result.fastest_baseline))
        mean_speedup = report.format_speedup(compute_mean_speedup(results))
        speedups = [result.speedup for result in results if result.speedup]
        speedup_range = f"{report.format_speedup(min(speedups))} to {report.format_speedup(max(speedups))}"
        rows.append([description, baselines, f"**{mean_speedup}**", speedup_range])
    return format_table(("Workload", "Fastest baseline timed", "Speedup", "Range"), rows)


def find_break_even_size(results: list[CaseResult], recipe_name: str) -> str:
    """Return the smallest size from which the recipe is faster than bfloat16 in every case. Sizes must ascend."""
    break_even_size = "none"
    for result in reversed(results):
        case_recipe_name, size = result.name.split()
        if case_recipe_name != recipe_name:
            continue
        if result.speedup <= 1:
            break
        break_even_size = size
    return break_even_size


def format_recipe_table(run: BenchmarkRun) -> str:
    results_by_suite = run.group_by_suite()
    final_losses = {name: fmean(curve[-FINAL_LOSS_STEP_COUNT:]) for name, curve in load_loss_curves().items()}
    bfloat16_loss = final_losses[BFLOAT16_CURVE_NAME]
    headers = (
        "Recipe",
        "`Linear` is faster from width",
        "`NormMLP` is faster from size",
        "Final loss",
        f"Change from bfloat16 ({bfloat16_loss:.3f})",
    )
    rows = [
        [
            recipe_name,
            find_break_even_size(results_by_suite["fp8-linear"], recipe_name),
            find_break_even_size(results_by_suite["fp8-mlp"], recipe_name),
            f"{final_losses[recipe_name]:.3f}",
            f"{final_losses[recipe_name] / bfloat16_loss - 1:+.1%}",
        ]
        for recipe_name in fp8.RECIPES
    ]
    return format_table(headers, rows)


def render_pages(run: BenchmarkRun) -> dict[Path, str]:
    """Return the text of each page, with the part between its two `figures` markers regenerated."""
    generated_texts = {
        ROOT / "README.md": f"{format_step_summary(run)}\n\n{format_headlines(run)}",
        ROOT / "docs/results.md": format_all_results(run),
        ROOT / "docs/fp8.md": format_recipe_table(run),
    }
    return {
        path: GENERATED_TEXT_PATTERN.sub(text + "\n", path.read_text("utf-8")) for path, text in generated_texts.items()
    }


def draw_loss_chart(path: Path) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, curve in load_loss_curves().items():
        mean_losses = np.reshape(curve, (-1, SMOOTHING_STEP_COUNT)).mean(1)
        steps = SMOOTHING_STEP_COUNT * np.arange(1, len(mean_losses) + 1)
        if name == BFLOAT16_CURVE_NAME:
            axes.plot(steps, mean_losses, color="black", label="bfloat16")
        else:
            axes.plot(steps, mean_losses, linewidth=0.9, label=name)
    axes.set(xlabel="Step", ylabel=f"Loss, averaged over {SMOOTHING_STEP_COUNT} steps")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    charts.save_figure(figure, path)


def main() -> None:
    run = load_committed_run()
    for path, text in render_pages(run).items():
        path.write_text(text, "utf-8")
    for section in find_measured_sections(run):
        charts.draw_case_chart(section.select_results(run), ROOT / "docs" / section.chart_file_name)
    charts.draw_summary_chart(run, ROOT / "docs/h100.svg")
    draw_loss_chart(ROOT / "docs/h100-fp8-loss.svg")


if __name__ == "__main__":
    main()
