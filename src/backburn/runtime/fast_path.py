"""The eager fast path, from a public function to its kernel launches without the dispatcher.

Argument validation and the dispatcher take about twice as long as the launches, and they too depend only on the cache
key of a call. So the key of the public arguments selects three replays: the tensor operations of the validation, which
autograd records as usual, and the forward and backward bodies of the operator's `torch.autograd.Function`.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from backburn.runtime import torch_private
from backburn.runtime.autograd import BoundCall, DifferentiableFunction
from backburn.runtime.library import Operator
from backburn.runtime.replay import cache
from backburn.runtime.replay.cache_key import make_cache_key


class _InlinedCall(BoundCall):
    """A call whose cache key is not traced yet."""

    def run_forward(self, *tensors: Tensor) -> tuple[Any, list[Tensor]]:
        return cache.run_inlined_if_possible(super().run_forward, tensors)

    def run_backward(self, *values: Any) -> tuple[Tensor | None, ...]:
        return cache.run_inlined_if_possible(super().run_backward, values)


def make_fast_path[ArgsT: tuple, OutputsT](
    op: Operator[ArgsT, OutputsT], function: DifferentiableFunction[ArgsT, OutputsT], make_args: Callable[..., ArgsT]
) -> Callable[..., OutputsT]:
    """Return a faster equivalent of `lambda *values: op(make_args(*values))`.

    `function` is the derivative that `op` applies. No list or tuple among `values` may contain a tensor.
    """
    replay_cache = cache.ReplayCache()

    def call(*values: Any) -> OutputsT:
        if not (is_dynamo_compiling() or has_torch_function(values)) and (replay := replay_cache.lookup_recent(values)):
            return replay(*values)
        if cache.needs_dispatcher(values):
            return op(make_args(*values))
        try:
            entry = replay_cache.get_entry(values)
        except (TypeError, RuntimeError):  # an invalid argument may have no cache key; the validation explains why
            return op(make_args(*values))
        if entry.replay is not None:
            return entry.replay(*values)
        call_mode = entry.count_call(values)
        if call_mode == "trace":
            outputs, entry.replay = _trace_public_call(function, make_args, values)
            return outputs
        bound_call, tensors = function.bind_args(
            make_args(*values), _InlinedCall if call_mode == "inline" else BoundCall
        )
        return function.schema.unflatten_outputs(function.apply_without_transforms(bound_call, *tensors))

    return call


def make_args_fast_path[ArgsT: tuple, OutputsT](
    op: Operator[ArgsT, OutputsT], function: DifferentiableFunction[ArgsT, OutputsT]
) -> Callable[[ArgsT], OutputsT]:
    """Return a faster equivalent of `op`, for a public function whose own arguments have no cache key."""
    call = make_fast_path(op, function, lambda *values: op.schema.unflatten_args(values))
    return lambda args: op(args) if is_dynamo_compiling() else call(*op.schema.flatten_args(args))


def needs_dispatcher_for_inference(values: tuple) -> bool:
    """Like `needs_dispatcher`, but false under `torch.inference_mode`, which only removes a default dispatch key."""
    if is_dynamo_compiling() or has_torch_function(values) or cache.has_observer(values):
        return True
    default_keys = torch_private.DEFAULT_DISPATCH_KEYS
    return torch_private.get_included_dispatch_keys().raw_repr() | default_keys != default_keys


def make_inference_fast_path[ResultT](function: Callable[..., ResultT]) -> Callable[..., ResultT]:
    """Return a faster equivalent of `function`, which validates its arguments and calls operators without gradients."""
    call_with_replay = cache.enable_replay(function, needs_dispatcher_for_inference)

    def call(*values: Any) -> ResultT:
        if is_dynamo_compiling() or has_torch_function(values):
            return function(*values)
        try:
            return call_with_replay(*values)
        except (TypeError, RuntimeError):
            if _has_cache_key(values):
                raise
        return function(*values)  # an invalid argument may have no cache key; the validation explains why

    return call


def _has_cache_key(values: tuple) -> bool:
    try:
        hash(tuple(make_cache_key(values)))
    except (TypeError, RuntimeError):
        return False
    return True


def _trace_public_call(
    function: DifferentiableFunction, make_args: Callable[..., tuple], values: tuple
) -> tuple[Any, Callable | None]:
    """Run the call. Return its outputs, and a function that repeats it for values with the same cache key."""
    bound_calls: list[BoundCall] = []

    def bind_args(*values: Any) -> list[Tensor]:
        # The bound call outlives this call, and the caller may mutate a list afterwards.
        args = make_args(*(copy.copy(x) if type(x) is list else x for x in values))
        bound_call, tensors = function.bind_args(args, BoundCall)
        bound_calls.append(bound_call)
        return tensors

    tensors, replay_make_args = cache.trace_call(bind_args, values, requires_launch=False)
    (bound_call,) = bound_calls
    unflatten_outputs = function.schema.unflatten_outputs
    apply = function.apply_without_transforms
    if replay_make_args is None:
        return unflatten_outputs(apply(bound_call, *tensors)), None

    def trace_forward(*tensors: Tensor) -> tuple:
        results, bound_call.forward_replay = cache.trace_call(bound_call.run_forward, tensors)
        return results

    bound_call.forward_replay = trace_forward
    # The layouts of the output gradients and of unpacked saved tensors can vary, so the backward checks them.
    bound_call.backward_replay = cache.enable_replay(bound_call.run_backward, cache.needs_dispatcher, has_warmup=False)
    outputs_type = function.schema.outputs_type

    def replay(*values: Any) -> Any:
        outputs = apply(bound_call, *replay_make_args(*values))
        return outputs if outputs_type is Tensor else tuple.__new__(outputs_type, outputs)

    return unflatten_outputs(apply(bound_call, *tensors)), replay
