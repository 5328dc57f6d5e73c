"""The types that describe a benchmark case, and helpers that the suites share."""

import contextlib
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

# The names of implementations are keys in the result files.
BACKBURN = "backburn"
EAGER = "eager"
COMPILED = "compiled"

# "gpu" measures between CUDA events, so it includes any time that the GPU is idle because of CPU overhead.
# "gpu_only" also delays the GPU before each run, so that the CPU queues all kernels before the first one starts.
# "wall_clock" measures on the CPU, for cases that are bound by CPU overhead.
TimingMode = Literal["gpu", "gpu_only", "wall_clock"]


class FactoryKwargs(TypedDict):
    device: str
    dtype: torch.dtype


FACTORY_KWARGS = FactoryKwargs(device="cuda", dtype=torch.bfloat16)


class Implementation(NamedTuple):
    """backburn or a baseline. The runner times `run` inside `make_context()`, which selects any global state."""

    run: Callable[[], object]
    make_context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext


class Workload(NamedTuple):
    """A case whose inputs are allocated."""

    implementations: dict[str, Implementation]  # backburn and its baselines, by name
    verify: Callable[[], None]  # raises `AssertionError` if backburn's result is wrong
    flop_count: float = 0  # per run, or 0 if the case reports no TFLOP/s


class Case(NamedTuple):
    suite: str
    name: str
    prepare: Callable[[], Workload]
    timing_mode: TimingMode = "gpu"

    @property
    def full_name(self) -> str:
        return f"{self.suite}/{self.name}"


def compile_with_empty_cache[**Parameters, Return](
    function: Callable[Parameters, Return],
) -> Callable[Parameters, Return]:
    """Compile `function` for static shapes, after a reset so that earlier cases do not reach the recompile limit."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def import_optional_module(name: str) -> ModuleType:
    """Import a baseline's module, or raise a `RuntimeError` that the runner records as the reason to skip it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error.name} is not installed") from error


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of `actual - expected`, divided by the L2 norm of `expected`."""
    return ((actual - expected).norm() / expected.norm()).item()


def assert_relative_error(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise `AssertionError` if the relative error of the result `name` exceeds `tolerance` or is NaN."""
    error = compute_relative_error(actual, expected)
    if not error <= tolerance:
        raise AssertionError(
            f"{name} is wrong: its relative error is {error:.2g}, and the tolerance is {tolerance:.2g}"
        )


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
