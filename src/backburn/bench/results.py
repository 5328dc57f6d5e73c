"""The measurements of a benchmark run, and the JSON file that stores them."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from backburn.bench.case import BACKBURN


@dataclass(frozen=True)
class Measurement:
    """The time and memory of one implementation. The field names are keys in the result files."""

    microseconds: float  # the median time of a run
    peak_bytes: int  # the peak allocation during a run, without the inputs; in the `steps` suites, with everything
    saved_bytes: int  # the tensors that autograd saves for the backward pass, with the inputs; 0 if not measured


@dataclass(frozen=True)
class CaseResult:
    suite: str
    name: str
    flop_count: float
    measurements: dict[str, Measurement]  # by implementation name
    skip_reasons: dict[str, str]  # the error of each baseline that cannot run the case

    @property
    def fastest_baseline(self) -> str | None:
        baselines = [name for name in self.measurements if name != BACKBURN]
        return min(baselines, key=lambda name: self.measurements[name].microseconds, default=None)

    @property
    def speedup(self) -> float | None:
        """backburn's speedup over the fastest baseline, or None if no baseline can run the case."""
        if self.fastest_baseline is None:
            return None
        return self.measurements[self.fastest_baseline].microseconds / self.measurements[BACKBURN].microseconds

    def compute_tflops(self, implementation_name: str) -> float:
        """Return the throughput of an implementation in TFLOP/s."""
        return self.flop_count / self.measurements[implementation_name].microseconds / 1e6


@dataclass(frozen=True)
class BenchmarkRun:
    machine: dict[str, str]  # the GPU's name and the library versions
    results: list[CaseResult]

    def group_by_suite(self) -> dict[str, list[CaseResult]]:
        results_by_suite: dict[str, list[CaseResult]] = {}
        for result in self.results:
            results_by_suite.setdefault(result.suite, []).append(result)
        return results_by_suite

    def save_json(self, path: Path) -> None:
        """Write the run to `path`. Users keep these files, so the keys must not change."""
        records = [
            {
                "suite": result.suite,
                "name": result.name,
                "flops": result.flop_count,
                "timings": {name: asdict(measurement) for name, measurement in result.measurements.items()},
                "refusals": result.skip_reasons,
            }
            for result in self.results
        ]
        path.write_text(json.dumps({"machine": self.machine, "results": records}, indent=1) + "\n")

    @classmethod
    def load_json(cls, path: Path) -> Self:
        contents = json.loads(path.read_text())
        results = [
            CaseResult(
                suite=record["suite"],
                name=record["name"],
                flop_count=record["flops"],
                measurements={name: Measurement(**fields) for name, fields in record["timings"].items()},
                skip_reasons=record["refusals"],
            )
            for record in contents["results"]
        ]
        return cls(contents["machine"], results)


def compute_mean_speedup(results: list[CaseResult]) -> float | None:
    """Return the geometric mean of the speedups of the cases that have a baseline, or None if none has."""
    speedups = [result.speedup for result in results if result.speedup is not None]
    return statistics.geometric_mean(speedups) if speedups else None
