"""`record_calls`, which counts the calls of each operator by the backend that ran them.

The backend is observed and not declared: a call that launches a Gluon kernel ran on "hopper", and one that launches
only Triton kernels ran on "portable". So an operator needs no code of its own, and cannot misreport a fallback.
`backends.select_backend` adds the reasons.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# "pytorch" is the backend of an operator that has no kernels and therefore selects none, such as a cuBLAS GEMM.
_BACKENDS_BY_SPEED = "hopper", "portable", "reference", "pytorch"
_COLUMN_TITLES = "operator", "backend", "calls", "why not a faster backend"


class CallRecord(NamedTuple):
    """The calls of one operator that ran on the same backend for the same reasons."""

    operator: str
    backend: str
    call_count: int
    passed_over: dict[str, str]  # the reason against each faster backend that the operator has


class RecordedCalls:
    """The result of `record_calls`. It iterates over `CallRecord` in the order of first use, and prints as a table."""

    def __init__(self) -> None:
        self._call_counts: collections.Counter[tuple] = collections.Counter()

    def __iter__(self) -> Iterator[CallRecord]:
        with _lock:
            call_counts = list(self._call_counts.items())
        for (operator, backend, reasons), call_count in call_counts:
            yield CallRecord(operator, backend, call_count, dict(reasons))

    def __len__(self) -> int:
        return len(self._call_counts)

    def __repr__(self) -> str:
        rows = [_COLUMN_TITLES]
        rows += [(x.operator, x.backend, str(x.call_count), _format_reasons(x.passed_over)) for x in self]
        operator_width, backend_width, count_width, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            f"{operator:{operator_width}}  {backend:{backend_width}}  {count:>{count_width}}  {reasons}".rstrip()
            for operator, backend, count, reasons in rows
        )


def _format_reasons(passed_over: Mapping[str, str]) -> str:
    backends_by_reason = collections.defaultdict(list)
    for backend, reason in passed_over.items():
        backends_by_reason[reason].append(backend)
    return "; ".join(f"not {' or '.join(backends)}: {reason}" for reason, backends in backends_by_reason.items())


@dataclass
class _Observations:
    """What one operator call has done so far."""

    backends: set[str] = field(default_factory=lambda: {"pytorch"})
    reasons: dict[str, str] = field(default_factory=dict)


class _ThreadState(threading.local):
    observations: _Observations | None = None


# The list is process-wide, because autograd runs backward passes and checkpoint recomputation on its own threads.
active_recordings: list[RecordedCalls] = []
_lock = threading.Lock()
_thread_state = _ThreadState()


@contextlib.contextmanager
def record_calls() -> Iterator[RecordedCalls]:
    """Count the operator calls of all threads in the block, with their backends and the reasons for each fallback.

    Nothing is replayed in the block, so calls have more CPU overhead and the same results.
    """
    calls = RecordedCalls()
    with _lock:
        active_recordings.append(calls)
    try:
        yield calls
    finally:
        with _lock:
            active_recordings.remove(calls)


def enable_recording[ArgsT, OutputsT](
    operator_name: str, implementation: Callable[[ArgsT], OutputsT]
) -> Callable[[ArgsT], OutputsT]:
    """Return an equivalent of `implementation` whose calls are recorded, unless they are part of another operator."""

    def run_implementation(args: ArgsT) -> OutputsT:
        if not active_recordings or _thread_state.observations is not None:
            return implementation(args)
        observations = _thread_state.observations = _Observations()
        try:
            outputs = implementation(args)
        finally:
            _thread_state.observations = None
        _count_call(operator_name, observations)
        return outputs

    return run_implementation


def _count_call(operator_name: str, observations: _Observations) -> None:
    backend_index = min(map(_BACKENDS_BY_SPEED.index, observations.backends))
    faster_backends = _BACKENDS_BY_SPEED[:backend_index]
    reasons = tuple((name, observations.reasons[name]) for name in faster_backends if name in observations.reasons)
    with _lock:
        for calls in active_recordings:
            calls._call_counts[operator_name, _BACKENDS_BY_SPEED[backend_index], reasons] += 1


def record_backend(backend: str, reasons: Mapping[Any, str] | None = None) -> None:
    """Note that the current operator call runs on `backend` or a faster one. Outside a recorded call, do nothing.

    `reasons` explains, for each backend, why the call would not run on it. The first reason for a backend is kept.
    """
    if (observations := _thread_state.observations) is not None:
        observations.backends.add(backend)
        observations.reasons = {**(reasons or {}), **observations.reasons}
