"""Benchmark backburn against its baselines on this machine's GPU."""

import argparse
import functools
import importlib.util
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Column, Table

from backburn.bench import registry, report, runner
from backburn.bench.case import Case
from backburn.bench.results import BenchmarkRun
from backburn.cli.console import make_console

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patterns", nargs="*", help="suite names, or glob patterns for suite/case (default: all cases)")
    parser.add_argument("--list", action="store_true", help="print the case names instead of running the cases")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all measurements to FILE")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help=f"plot the speedups to FILE ({', '.join(_CHART_SUFFIXES)})"
    )
    parser.set_defaults(run_command=functools.partial(_run_command, parser))


def _run_command(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    try:
        cases = registry.select_cases(args.patterns)
        _validate_output_paths(args)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print(*(case.full_name for case in cases), sep="\n")
        return
    if not torch.cuda.is_available():
        parser.error("the benchmark requires a GPU, but torch.cuda.is_available() is False")
    run = _measure_cases(cases)
    print_tables(run)
    if args.json:
        run.save_json(args.json)
    if args.chart:
        from backburn.bench.charts import draw_case_chart  # imports matplotlib, which is optional

        draw_case_chart(run, args.chart)


def _validate_output_paths(args: argparse.Namespace) -> None:
    """Validate `--json` and `--chart` before the run, so that a bad path does not lose its results."""
    for path in filter(None, (args.json, args.chart)):
        if args.list:
            raise ValueError("--list cannot be combined with --json or --chart, because it runs no case")
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path} must name a file in a directory that exists")
    if args.chart and args.chart.suffix not in _CHART_SUFFIXES:
        raise ValueError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}, got {args.chart}")
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart requires matplotlib: pip install matplotlib")


def _measure_cases(cases: list[Case | runner.IsolatedCase]) -> BenchmarkRun:
    run = BenchmarkRun(runner.get_machine_info(), results=[])
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Automatic refresh uses a background thread, which would add to the measured CPU overhead.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for completed_count, case in enumerate(cases):
            progress.update(task, description=case.full_name, completed=completed_count, refresh=True)
            run.results.append(runner.measure_case(case))
    return run


def print_tables(run: BenchmarkRun) -> None:
    console = make_console()
    console.print(report.format_machine(run))
    for suite, results in run.group_by_suite().items():
        rows = [report.format_row(result) for result in results]
        case_header, *value_headers = rows[0]
        table = Table(
            Column(case_header, overflow="fold"),
            *(Column(header, justify="right", overflow="fold") for header in value_headers),
            title=report.format_suite_title(suite, results),
            title_justify="left",
            box=box.SIMPLE_HEAD,
        )
        for row in rows:
            table.add_row(*row.values())
        console.print(table)
