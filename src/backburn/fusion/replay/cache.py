"""Decide when a converted container is traced, and find the trace that a call matches.

A trace refers to no module, so the identical layers of a model share it. With a new sequence length in every step, only
the first layer is traced. A module first tries its own last trace, since each layer may have its own constants.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from backburn.fusion.replay.tracer import ContainerTracer, Trace
from backburn.runtime.replay import cache

_MAX_KEY_COUNT = 512
_MAX_TRACE_COUNT = 8  # for each key
_MAX_TRACE_COUNT_WITHOUT_CREDIT = 2  # a call that matches no trace has repeated the reads of all of them
# Tracing takes as long as about eight replays save. A class whose traces are rarely replayed, because its `forward`
# reads a counter or the length of a KV cache, spends its credit and is then traced only once in many calls.
_MAX_CREDIT = 2000
_TRACE_COST = 100
_REPLAY_CREDIT = 12
_MISS_CREDIT = 1


class _ClassCache:
    """`get_traces` takes a key, and `get_own_traces` also the id of a module, whose last trace it returns."""

    def __init__(self) -> None:
        self.credit = _MAX_CREDIT
        self.get_traces: Callable[..., list[Trace]] = functools.lru_cache(_MAX_KEY_COUNT)(lambda *key: [])
        self.get_own_traces: Callable[..., list[Trace]] = functools.lru_cache(_MAX_KEY_COUNT)(lambda *key: [])

    def add_credit(self, amount: int) -> None:
        self.credit = min(self.credit + amount, _MAX_CREDIT)


@functools.cache
def _get_class_cache(module_class: type) -> _ClassCache:
    return _ClassCache()


def find_replay(
    module: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any], x: Tensor,
    can_inline: Callable[[Module], bool],
) -> Callable[[], Any] | None:  # fmt: skip
    """Return a function that is equivalent to deferred evaluation of this call, whose first tensor is `x`."""
    if not cache.IS_ENABLED or cache.needs_dispatcher((x,)):
        return None
    module_class: type = type(module)
    class_cache = _get_class_cache(module_class)
    key = x.shape, x.dtype, x.device
    traces = class_cache.get_traces(*key)
    own_traces = class_cache.get_own_traces(id(module), *key)
    call = module, forward, args, kwargs
    for trace in own_traces + traces:
        if (inputs := _match_trace(trace, call)) is not None:
            class_cache.add_credit(_REPLAY_CREDIT if trace.replay else _MISS_CREDIT)
            return trace.replay and functools.partial(trace.replay, *inputs)
    if class_cache.credit < _TRACE_COST:
        class_cache.add_credit(_MISS_CREDIT)
        del traces[_MAX_TRACE_COUNT_WITHOUT_CREDIT:]
        return None
    class_cache.credit -= _TRACE_COST
    trace = ContainerTracer(x.device, can_inline).trace(*call)
    traces[:] = trace, *traces[: _MAX_TRACE_COUNT - 1]
    own_traces[:] = (trace,)
    inputs = _match_trace(trace, call)
    return None if inputs is None or trace.replay is None else functools.partial(trace.replay, *inputs)


def _match_trace(trace: Trace, call: tuple) -> tuple | None:
    """Return the arguments of the replay if `call` reads the same values as the traced one."""
    try:
        values, inputs = trace.read(*call)
        return inputs if trace.guard.matches(values) else None
    except Exception:  # an object on the path of a read has changed
        return None
