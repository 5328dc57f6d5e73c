"""The report of `backburn check`: one table per check, with a row per implementation and a tolerance per column."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from backburn.precision.implementations import Implementation


class Row(NamedTuple):
    name: str
    is_backburn: bool
    values: dict[str, float]  # by column name


@dataclass
class CheckTable:
    """A value passes if it is finite and within its column's tolerance of the expected value, which defaults to 0."""

    title: str
    tolerances: dict[str, float]
    expected_values: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def add_row(self, implementation: Implementation, values: dict[str, float]) -> None:
        self.rows.append(Row(implementation.name, implementation.is_backburn, values))

    def get_failed_columns(self, row: Row) -> list[str]:
        return [column for column, value in row.values.items() if not self._is_within_tolerance(column, value)]

    def _is_within_tolerance(self, column: str, value: float) -> bool:
        return math.isfinite(value) and abs(value - self.expected_values.get(column, 0)) <= self.tolerances[column]


class Report(NamedTuple):
    tables: dict[str, CheckTable]  # by the key in the JSON output
    skip_reasons: dict[str, str]  # by the name of each implementation that did not run

    @property
    def passed(self) -> bool:
        """Whether every backburn row passed. The baselines do not affect the result."""
        return not any(
            row.is_backburn and table.get_failed_columns(row) for table in self.tables.values() for row in table.rows
        )
