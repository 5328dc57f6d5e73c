"""Decide when a call is traced, and cache the replays by `cache_key`.

Preparing a call's launches takes several times as long as issuing them, and training repeats the same calls. A call
that reads a tensor's values on the host is never replayed. `BACKBURN_DISABLE_REPLAY=1` disables replay.
"""

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from backburn.runtime import torch_private
from backburn.runtime.recording import active_recordings
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES, Guard, make_cache_key
from backburn.runtime.replay.inlining import is_dispatch_trivial, run_inlined
from backburn.runtime.replay.tracer import LaunchTracer

IS_ENABLED = os.environ.get("BACKBURN_DISABLE_REPLAY", "0") in ("", "0") and not torch_private.MISSING_NAMES
# Tracing costs about as much as three calls without a replay lose. A key that occurs twice usually occurs in every
# layer of a model, so tracing early pays even if each step has a new sequence length.
WARMUP_CALL_COUNT = 2
_MAX_ENTRY_COUNT = 512  # for each function
_RECENT_ENTRY_COUNT = 4
# A dispatch mode saves and restores process-wide flags. Two threads that trace at once would leave them set.
_trace_lock = threading.RLock()

# A call is inlined until it is traced. If it cannot be replayed, it is dispatched, so that its operators may be.
type CallMode = Literal["inline", "trace", "dispatch"]


def is_replay_supported(x: Tensor) -> bool:
    return x.is_cuda


def has_observer(values: tuple) -> bool:
    """Return whether `record_calls` or a dispatch mode is active on this thread. Both must see every operator."""
    return bool(torch_private.MISSING_NAMES or active_recordings) or torch_private.count_dispatch_modes() > 0


def needs_dispatcher(values: tuple) -> bool:
    """Return whether a compiler, tracer, mode, transform, subclass or `record_calls` must see a call with `values`."""
    if is_dynamo_compiling() or has_torch_function(values) or torch_private.MISSING_NAMES or active_recordings:
        return True
    return torch_private.get_included_dispatch_keys().raw_repr() != torch_private.DEFAULT_DISPATCH_KEYS


def run_inlined_if_possible[ResultT](function: Callable[..., ResultT], values: tuple) -> ResultT:
    """Return `function(*values)`. The operators in it bypass the dispatcher, unless it would affect the result."""
    if needs_dispatcher(values) or not is_dispatch_trivial(values):
        return function(*values)
    return run_inlined(function, values)


@dataclass(slots=True, eq=False)
class CacheEntry:
    warmup_call_count: int
    call_count: int = 0
    replay: Callable | None = None
    guard: Guard | None = None

    def count_call(self, values: tuple) -> CallMode:
        """Count a call with `values` that has no replay, and return how it should run."""
        self.call_count += 1
        if self.call_count > self.warmup_call_count or not IS_ENABLED:
            return "dispatch"
        tensors = [x for x in values if isinstance(x, Tensor)]
        if not (tensors and is_replay_supported(tensors[0]) and all(type(x) in PLAIN_TENSOR_TYPES for x in tensors)):
            return "dispatch"
        return "trace" if self.call_count == self.warmup_call_count else "inline"


class ReplayCache:
    """The cache entries of one function. Without `has_warmup`, the first call with each key is traced."""

    def __init__(self, has_warmup: bool = True) -> None:
        def make_entry(*key: Any) -> CacheEntry:
            return CacheEntry(WARMUP_CALL_COUNT if has_warmup else 1)

        self._get_entry_by_key = functools.lru_cache(_MAX_ENTRY_COUNT, typed=True)(make_entry)
        self._recent_entries: list[Any] = []

    def lookup_recent(self, values: tuple) -> Callable | None:
        """Return the replay for `values` if `get_entry` found it recently. This is faster than building the key.

        A hit implies the thread-local dispatch keys of that earlier call, and that no dispatch mode is active.
        """
        # PyTorch's tensor guards ignore some modes, such as those of selective checkpointing.
        if not self._recent_entries or active_recordings or torch_private.count_dispatch_modes():
            return None
        for entry in self._recent_entries:
            if entry.guard.matches(values):
                return entry.replay
        return None

    def get_entry(self, values: tuple) -> CacheEntry:
        entry = self._get_entry_by_key(*make_cache_key(values))
        if entry.replay is not None and entry not in self._recent_entries:
            entry.guard = entry.guard or Guard(values)
            self._recent_entries = [entry, *self._recent_entries[: _RECENT_ENTRY_COUNT - 1]]
        return entry


def enable_replay[ResultT](
    function: Callable[..., ResultT], is_exempt: Callable[[tuple], bool] = has_observer, has_warmup: bool = True
) -> Callable[..., ResultT]:
    """Return an equivalent of `function` that replays its repeated calls, except those for which `is_exempt` holds."""
    replay_cache = ReplayCache(has_warmup)

    def call(*values: Any) -> ResultT:
        if replay := replay_cache.lookup_recent(values):
            return replay(*values)
        if is_exempt(values):
            return function(*values)
        entry = replay_cache.get_entry(values)
        if entry.replay is not None:
            return entry.replay(*values)
        call_mode = entry.count_call(values)
        if call_mode == "trace":
            results, entry.replay = trace_call(function, values)
            return results
        return run_inlined_if_possible(function, values) if call_mode == "inline" else function(*values)

    return call


def trace_call(function: Callable, values: tuple, requires_launch: bool = True) -> tuple[Any, Callable | None]:
    """Return `function(*values)` and its replay.

    The replay is None if the call is not replayable, or if `requires_launch` is set and it launched no kernel.
    """
    tracer = LaunchTracer(values)

    def run_traced(*values: Any) -> Any:
        with _trace_lock, tracer:
            return function(*values)

    results = run_inlined_if_possible(run_traced, values)
    replay = tracer.build_replay(results)
    if replay is None or (requires_launch and not tracer.launch_count):
        return results, None
    return results, _wrap_with_device_guard(replay, tracer.device) if tracer.statements else replay


def _wrap_with_device_guard(replay: Callable, device: torch.device) -> Callable:
    """Run `replay` with `device` current, and without autocast, since the trace already contains autocast's casts."""
    has_autocast = torch_private.is_any_autocast_enabled()
    device_index = device.index if device.type == "cuda" else -1
    get_current_index = torch_private.get_current_cuda_device if device.type == "cuda" else lambda: -1

    def run_replay(*values: Any) -> Any:
        if not has_autocast and get_current_index() == device_index:
            return replay(*values)
        with torch_private.DeviceGuard(device_index), torch_private.DisableAutocast():
            return replay(*values)

    return run_replay
