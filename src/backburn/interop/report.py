"""The report that `optimize_model` returns."""

from collections.abc import Mapping
from typing import NamedTuple

from torch.nn import Module

from backburn.nn.conversion_report import group_names

_MAX_LABEL_COUNT = 4  # for each row of the printed table


class OptimizationReport(NamedTuple):
    """The result of `optimize_model`. Both tables are indexed by a pattern or a reason, and list module names.

    Attributes:
        replaced: The modules in which each pattern now runs on backburn's kernels.
        left: The modules that were left, wholly or in part, for each reason.
        fp8_fraction: The fraction of the model's parameter elements that run in FP8.
    """

    replaced: dict[str, list[str]]
    left: dict[str, list[str]]
    fp8_fraction: float

    def __str__(self) -> str:
        replaced = {pattern: _format_names(names) for pattern, names in self.replaced.items()}
        lines = ["Replaced" if replaced else "Nothing was replaced", *_format_rows(replaced)]
        if self.left:
            lines += ["Left", *(f"  {_format_names(names)}: {reason}" for reason, names in self.left.items())]
        if self.fp8_fraction:
            lines.append(f"{self.fp8_fraction:.1%} of the parameters run in FP8")
        return "\n".join(lines)


def _format_names(names: list[str]) -> str:
    labels = list(group_names(name or "the model" for name in names))
    hidden_count = len(labels) - _MAX_LABEL_COUNT
    return ", ".join(labels[:_MAX_LABEL_COUNT]) + (f" and {hidden_count} more" if hidden_count > 0 else "")


def _format_rows(rows: Mapping[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"  {first:<{width}}  {second}" for first, second in rows.items()]


class ReportBuilder:
    """Collects the tables of a report. `names` has the name of each module."""

    def __init__(self, names: Mapping[Module, str]) -> None:
        self.names = names
        self.replaced: dict[str, list[str]] = {}
        self.left: dict[str, list[str]] = {}

    def add(self, module: Module | str, *patterns: str, reason: str | None = None) -> None:
        name = module if isinstance(module, str) else self.names[module]
        for pattern in patterns:
            self.replaced.setdefault(pattern, []).append(name)
        if reason is not None:
            self.left.setdefault(reason, []).append(name)

    def add_outcomes(self, pattern: str, reasons: Mapping[str, str | None]) -> None:
        """`reasons` is None for each module name in which `pattern` was replaced."""
        for name, reason in reasons.items():
            if reason is None:
                self.add(name, pattern)
            else:
                self.add(name, reason=f"it keeps its own {pattern}, since {reason}")
