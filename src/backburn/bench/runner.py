"""Time one case. backburn and its baselines run interleaved in one process, and each reports its median time."""

import importlib.metadata
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backburn.bench.case import BACKBURN, Case, Implementation, TimingMode
from backburn.bench.results import CaseResult, Measurement
from backburn.runtime.replay.cache import WARMUP_CALL_COUNT

_L2_FLUSH_BYTES = 2**28
_MAX_WARMUP_RUN_SECONDS = 0.01  # CPU overhead is negligible in a longer run

# A round runs each implementation once. The "gpu" timing mode runs as many rounds as fit in the target time.
_GPU_TARGET_SECONDS = 0.5
_GPU_MIN_ROUND_COUNT = 5
_GPU_MAX_ROUND_COUNT = 50

_GPU_ONLY_ROUND_COUNT = 15
_GPU_DELAY_CYCLES = 10_000_000  # several times as long as a slow CPU takes to launch the kernels of one run

_WALL_CLOCK_ROUND_COUNT = 15
_WALL_CLOCK_RUNS_PER_ROUND = 20


class IsolatedCase(NamedTuple):
    """A case whose implementations cannot share a process. `measure` runs them in subprocesses."""

    suite: str
    name: str
    measure: Callable[[], CaseResult]

    @property
    def full_name(self) -> str:
        return f"{self.suite}/{self.name}"


def get_machine_info() -> dict[str, str]:
    import triton

    return {
        "GPU": torch.cuda.get_device_name(),
        "torch": importlib.metadata.version("torch"),
        "Triton": triton.__version__,
        "cuDNN": str(torch.backends.cudnn.version()),
    }


def _warm_up_replay(implementation: Implementation) -> None:
    """Repeat a short run until backburn replays its forward and backward passes, as it does in training."""
    for _ in range(2 * WARMUP_CALL_COUNT):
        start_time = time.perf_counter()
        implementation.run()
        torch.cuda.synchronize()
        if time.perf_counter() - start_time > _MAX_WARMUP_RUN_SECONDS:
            return


def _measure_memory(implementation: Implementation, *, is_backburn: bool) -> tuple[int, int]:
    """Warm up `implementation`, and return its `peak_bytes` and `saved_bytes`."""
    saved_bytes_by_address: dict[int, int] = {}

    def record_saved_tensor(x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        saved_bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return x.detach()

    with implementation.make_context():
        implementation.run()  # compiles the kernels
        if is_backburn:
            _warm_up_replay(implementation)
        with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x):
            implementation.run()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        implementation.run()
    return torch.cuda.max_memory_allocated() - initial_bytes, sum(saved_bytes_by_address.values())


def _time_with_cuda_events(
    implementations: dict[str, Implementation], round_count: int, *, delay_gpu: bool = False
) -> dict[str, list[float]]:
    """Return the microseconds of each run. The L2 cache is flushed before each one."""
    flush_buffer = torch.empty(_L2_FLUSH_BYTES, dtype=torch.int8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in implementations}
    for _ in range(round_count):
        for name, implementation in implementations.items():
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            with implementation.make_context():
                if delay_gpu:
                    torch.cuda._sleep(_GPU_DELAY_CYCLES)
                flush_buffer.zero_()
                start.record()
                implementation.run()
                end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [1e3 * start.elapsed_time(end) for start, end in pairs] for name, pairs in events.items()}


def _time_with_wall_clock(implementations: dict[str, Implementation]) -> dict[str, list[float]]:
    """Return the mean microseconds per run in each round."""
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(_WALL_CLOCK_ROUND_COUNT):
        for name, implementation in implementations.items():
            with implementation.make_context():
                start_time = time.perf_counter()
                for _ in range(_WALL_CLOCK_RUNS_PER_ROUND):
                    implementation.run()
                torch.cuda.synchronize()
                samples[name].append(1e6 * (time.perf_counter() - start_time) / _WALL_CLOCK_RUNS_PER_ROUND)
    return samples


def _time_implementations(implementations: dict[str, Implementation], mode: TimingMode) -> dict[str, list[float]]:
    """Return samples of each implementation's time, in microseconds."""
    if mode == "wall_clock":
        return _time_with_wall_clock(implementations)
    if mode == "gpu_only":
        return _time_with_cuda_events(implementations, _GPU_ONLY_ROUND_COUNT, delay_gpu=True)
    trial_round = _time_with_cuda_events(implementations, round_count=1)
    round_seconds = sum(microseconds for (microseconds,) in trial_round.values()) / 1e6
    round_count = max(_GPU_MIN_ROUND_COUNT, min(_GPU_MAX_ROUND_COUNT, int(_GPU_TARGET_SECONDS / round_seconds)))
    return _time_with_cuda_events(implementations, round_count)


def measure_case(case: Case | IsolatedCase) -> CaseResult:
    """Verify backburn's result, and then measure every implementation. A baseline that raises is skipped."""
    if isinstance(case, IsolatedCase):
        torch.cuda.empty_cache()  # the subprocesses need the memory that earlier cases have reserved
        return case.measure()
    torch.manual_seed(0)
    workload = case.prepare()
    workload.verify()

    memory_usage: dict[str, tuple[int, int]] = {}
    skip_reasons: dict[str, str] = {}
    for name, implementation in workload.implementations.items():
        # When the forced SDPA backend rejects a call, PyTorch also warns about each disabled backend.
        with warnings.catch_warnings(action="ignore"):
            try:
                memory_usage[name] = _measure_memory(implementation, is_backburn=name == BACKBURN)
            except Exception as error:  # Triton's errors have no common base class
                if name == BACKBURN:
                    raise
                skip_reasons[name] = (str(error) or repr(error)).splitlines()[0]

    runnable = {name: workload.implementations[name] for name in memory_usage}
    samples = _time_implementations(runnable, case.timing_mode)
    measurements = {
        name: Measurement(round(statistics.median(samples[name]), 1), peak_bytes, saved_bytes)
        for name, (peak_bytes, saved_bytes) in memory_usage.items()
    }
    return CaseResult(case.suite, case.name, workload.flop_count, measurements, skip_reasons)
