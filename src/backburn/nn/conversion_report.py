"""The report that `to_fp8` returns."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn.parameter import is_lazy

from backburn.nn.fp8_base import Fp8LinearBase

_LARGE_WEIGHT_FRACTION = 0.01


class Conversion(NamedTuple):
    """The result of `to_fp8`.

    Attributes:
        converted: The names of the layers that this call converted.
        skipped: The reason for each other linear layer, by name.
        fp8_fraction: The fraction of the model's parameter elements that belong to FP8 layers.
        large_weights: The same fraction for each large weight outside those layers, by name. Weights whose names
            differ only in indices are large if together they have at least 1% of the elements.
    """

    converted: list[str]
    skipped: dict[str, str]
    # The defaults load pickles that have only the first two fields.
    fp8_fraction: float = math.nan
    large_weights: dict[str, float] = {}  # noqa: RUF012

    def __str__(self) -> str:
        layer_count = len(self.converted) + len(self.skipped)
        summary = f"{len(self.converted)} of {layer_count} linear layers turned to FP8"
        if not math.isnan(self.fp8_fraction):
            summary += f"; {self.fp8_fraction:.1%} of the parameters are in FP8 layers"
        lines = [summary]
        for reason in dict.fromkeys(self.skipped.values()):
            names = (name or "the model" for name in self.skipped if self.skipped[name] == reason)
            lines += [f"  not {label}: {reason}" for label in group_names(names)]
        if self.large_weights:
            lines.append("Large weights that are not in FP8:")
        for label, group in group_names(self.large_weights).items():
            lines.append(f"  {label}: {sum(self.large_weights[name] for name in group):.1%}")
        return "\n".join(lines)


def build_report(model: torch.nn.Module, converted: list[str], skipped: dict[str, str]) -> Conversion:
    """Count the parameters of `model` after its conversion. A tied parameter counts once."""
    fp8_ids = {id(x) for layer in model.modules() if isinstance(layer, Fp8LinearBase) for x in layer.parameters()}
    parameters = {name: x for name, x in model.named_parameters() if not is_lazy(x)}
    element_count = max(1, sum(x.numel() for x in parameters.values()))
    fp8_element_count = sum(x.numel() for x in parameters.values() if id(x) in fp8_ids)
    fractions = {
        name: x.numel() / element_count for name, x in parameters.items() if id(x) not in fp8_ids and x.dim() >= 2
    }
    large_weights = {
        name: fractions[name]
        for group in group_names(fractions).values()
        if sum(fractions[name] for name in group) >= _LARGE_WEIGHT_FRACTION
        for name in group
    }
    return Conversion(converted, skipped, fp8_element_count / element_count, large_weights)


def group_names(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the names that differ only in indices, under a label such as `layers.*.gate (32)`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), []).append(name)
    return {group[0] if len(group) == 1 else f"{pattern} ({len(group)})": group for pattern, group in groups.items()}
