"""Print the report of `backburn check`, as JSON or as tables."""

import json
import math
from collections.abc import Mapping

from rich import box
from rich.table import Column, Table
from rich.text import Text

from backburn.cli.console import make_console
from backburn.cli.info import get_device_name, get_versions
from backburn.precision.case import CheckCase
from backburn.precision.report import CheckTable, Report


def _get_case_info(case: CheckCase) -> dict[str, object]:
    return {
        **{name: list(x.shape) for name, x in zip("qkv", case.qkv, strict=True)},
        "dtype": str(case.q.dtype).removeprefix("torch."),
        **case.options,
        "mask": case.pattern.name if case.pattern else None,
    }


def _get_machine_info(case: CheckCase) -> dict[str, str | None]:
    return {"device": get_device_name(case.q.device), **get_versions()}


def _replace_nonfinite(values: dict[str, float]) -> dict[str, float | None]:
    """Replace inf and NaN, which JSON cannot represent, with None."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _serialize_table(table: CheckTable) -> dict[str, object]:
    rows = {
        row.name: {
            "ours": row.is_backburn,
            "passed": not table.get_failed_columns(row),
            "values": _replace_nonfinite(row.values),
        }
        for row in table.rows
    }
    return {"title": table.title, "allowed": _replace_nonfinite(table.tolerances), "rows": rows}


def print_json(case: CheckCase, report: Report) -> None:
    """Print the report in the format of docs/check.md. Users parse it, so the keys must not change."""
    document = {
        "passed": report.passed,
        "machine": _get_machine_info(case),
        "problem": _get_case_info(case),
        "checks": {key: _serialize_table(table) for key, table in report.tables.items()},
        "not_run": report.skip_reasons,
    }
    print(json.dumps(document, indent=2))


def _format_fields(fields: Mapping[str, object]) -> str:
    """Join `fields` as "name value". A field that is True prints only its name, and None or False prints nothing."""
    return ", ".join(
        name if value is True else f"{name} {value}"
        for name, value in fields.items()
        if value is not None and value is not False
    )


def _format_number(value: float, is_rate: bool) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.5f}" if is_rate else f"{value:.2e}"


def _render_table(table: CheckTable) -> Table:
    value_columns = (Column(name, justify="right", overflow="fold") for name in table.tolerances)
    rendered = Table("", *value_columns, "", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    is_rate = bool(table.expected_values)
    for row in table.rows:
        failed_columns = table.get_failed_columns(row)
        failure_style = "bold red" if row.is_backburn else "yellow"
        failure_label = "FAIL" if row.is_backburn else "over"
        cells = (
            Text(_format_number(value, is_rate), failure_style if column in failed_columns else "")
            for column, value in row.values.items()
        )
        status = Text(failure_label, failure_style) if failed_columns else Text("ok", "green")
        rendered.add_row(row.name, *cells, status)
    tolerance_cells = (_format_number(tolerance, is_rate) for tolerance in table.tolerances.values())
    rendered.add_row("tolerance ±" if is_rate else "tolerance", *tolerance_cells, style="dim")
    return rendered


def print_tables(case: CheckCase, report: Report) -> None:
    console = make_console()
    console.print(_format_fields(_get_machine_info(case)))
    console.print(_format_fields(_get_case_info(case)))
    for table in report.tables.values():
        console.print(f"\n{table.title}", style="bold")
        console.print(_render_table(table))
    console.print()
    for name, reason in report.skip_reasons.items():
        console.print(f"{name} was not run: {reason}", style="dim")
    if report.passed:
        console.print("PASSED: every backburn result is within its tolerance", style="bold green")
    else:
        console.print("FAILED: a backburn result exceeds its tolerance", style="bold red")
