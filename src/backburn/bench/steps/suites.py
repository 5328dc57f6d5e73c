"""The comparisons of the `steps` suites. Several suites share a measurement, which is then taken once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from backburn.bench.case import BACKBURN, Case
from backburn.bench.results import CaseResult
from backburn.bench.runner import IsolatedCase
from backburn.bench.steps import layer, stacks
from backburn.bench.steps.stacks import Stack
from backburn.bench.steps.worker import StepResult, measure_in_subprocess
from backburn.bench.steps.workloads import DENSE, MOE, UNTUNED, VARIANTS, StepWorkload

ATTENTION_SEPARATOR = " + "  # in a baseline's name, between its stack and its attention


class Comparison(NamedTuple):
    suite: str
    workloads: list[StepWorkload]
    backburn_stack: Stack
    baselines: list[Stack]

    def collect_result(self, workload_name: str, measure: Callable[[str, str], StepResult]) -> CaseResult:
        """`measure` takes the names of a workload and a stack. A baseline is skipped if it raises `RuntimeError`."""
        measurements = {BACKBURN: measure(workload_name, self.backburn_stack.name).measurement}
        skip_reasons = {}
        for baseline in self.baselines:
            try:
                attention_label, measurement = measure(workload_name, baseline.name)
            except RuntimeError as error:
                skip_reasons[baseline.name] = str(error)
            else:
                measurements[baseline.name + ATTENTION_SEPARATOR + attention_label] = measurement
        return CaseResult(self.suite, workload_name, 0, measurements, skip_reasons)


COMPARISONS = [
    Comparison("steps", [*DENSE, MOE], stacks.BFLOAT16, [stacks.STOCK, stacks.LIGER, stacks.COMPILED_PYTORCH]),
    # torchao's conversion leaves experts in bfloat16, so the MoE model has no baseline in FP8.
    Comparison("steps-fp8", DENSE, stacks.FP8, [stacks.TORCHAO]),
    Comparison("steps-fp8-head", DENSE, stacks.ALL_FP8, [stacks.ALL_TORCHAO]),
    Comparison("steps-fp8-over-liger", [*DENSE, MOE], stacks.ALL_FP8, [stacks.LIGER]),
    Comparison("steps-fp8-over-compiled", [*DENSE, MOE], stacks.ALL_FP8, [stacks.COMPILED_PYTORCH]),
    Comparison("steps-variants", VARIANTS, stacks.BFLOAT16, [stacks.LIGER]),
    Comparison("steps-untuned", UNTUNED, stacks.BFLOAT16, [stacks.LIGER, stacks.COMPILED_PYTORCH]),
]
_measure_once = functools.cache(measure_in_subprocess)

CASES: list[Case | IsolatedCase] = [
    *(
        IsolatedCase(
            comparison.suite, workload.name, functools.partial(comparison.collect_result, workload.name, _measure_once)
        )
        for comparison in COMPARISONS
        for workload in comparison.workloads
    ),
    *layer.CASES,
]
