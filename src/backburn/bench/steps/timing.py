"""Time training steps under sustained load. A GPU at its power limit is slower than one that starts from idle."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from backburn.bench.results import Measurement
from backburn.bench.steps.workloads import Batch

_WARMUP_SECONDS = 0.5
_TIMED_SECONDS = 1.0
_MIN_TIMED_STEP_COUNT = 4


def make_step(model: nn.Module, batches: Iterator[Batch]) -> Callable[[], Tensor]:
    """Return a function that runs the forward and backward pass on the next batch, and returns the loss."""
    parameters = list(model.parameters())

    def run_step() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        loss = model(**next(batches)).loss
        loss.backward()
        return loss.detach()

    return run_step


def _warm_up(run_step: Callable[[], object]) -> float:
    """Run steps for `_WARMUP_SECONDS`, and return the seconds of the fastest one."""
    step_seconds: list[float] = []
    torch.cuda.synchronize()
    while sum(step_seconds) < _WARMUP_SECONDS:
        start_time = time.perf_counter()
        run_step()
        torch.cuda.synchronize()
        step_seconds.append(time.perf_counter() - start_time)
    return min(step_seconds)


def measure_step(run_step: Callable[[], object]) -> Measurement:
    """Return the median time of consecutive steps, and the peak memory with the weights. Kernels must be compiled."""
    step_count = max(_MIN_TIMED_STEP_COUNT, math.ceil(_TIMED_SECONDS / _warm_up(run_step)))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(step_count + 1)]
    torch.cuda.reset_peak_memory_stats()
    events[0].record()
    for event in events[1:]:
        run_step()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return Measurement(round(1e3 * milliseconds, 1), torch.cuda.max_memory_allocated(), saved_bytes=0)
