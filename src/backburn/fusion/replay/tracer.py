"""Trace one call of a converted container. No kernel runs, so a failed trace has no effect."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from backburn.fusion.deferred import defer, materialize
from backburn.fusion.formula import describe_attribute
from backburn.fusion.graph import Graph
from backburn.fusion.leaves import list_leaf_attributes, record_leaf
from backburn.fusion.replay.reads import Proxy, ReadTracker, get_variable
from backburn.fusion.subclass import SKIPPED_CHILDREN_ATTRIBUTE, get_stock_class, is_call_observed
from backburn.fusion.tape import Tape, UntraceableError
from backburn.runtime.replay.cache_key import Guard

_logger = logging.getLogger(__name__)


class Trace(NamedTuple):
    """`read(module, forward, args, kwargs)` returns the values for `guard`, and the arguments of `replay`.

    `replay` is None if a call that passes `guard` cannot be traced.
    """

    read: Callable[..., tuple[tuple, tuple]]
    guard: Guard
    replay: Callable[..., Any] | None


class ContainerTracer:
    """It takes the decisions of `containers._ChildCall`, and fails where that would call a submodule."""

    def __init__(self, device: torch.device, can_inline: Callable[[Module], bool]) -> None:
        self._graph = Graph(device)
        self._can_inline = can_inline
        self._tape = Tape()
        self._tracker = ReadTracker(self._tape, self._call_module)
        self._deferrable_modules: set[Module] = set()

    def trace(self, module: Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Trace:
        tape = self._tape
        tracker = self._tracker
        module_variable, forward_variable, args_variable, kwargs_variable = (
            tracker.add_parameter(value) for value in (module, forward, args, kwargs)
        )
        try:
            with tape.activate():
                outputs = self._run_container(
                    tracker.wrap(module_variable),
                    tracker.wrap(forward_variable),
                    tracker.wrap(args_variable),
                    tracker.wrap_keywords(kwargs_variable),
                )
                result = tape.format_value(materialize(outputs))
            replay = tape.build_function([*tape.inputs], result)
        except Exception:  # if the `forward` itself is at fault, it raises again when it runs
            _logger.debug("%s is not replayed", type(module).__name__, exc_info=True)
            replay = None
        finally:
            self._graph.close()
        tracker.check_distinct_objects()
        checks, inputs = ("".join(f"{name}, " for name in names) for names in (tracker.checks, tape.inputs))
        read = tracker.build_function(tracker.parameters, f"({checks}), ({inputs})")
        guard = Guard((*tracker.checks.values(),))
        tracker.close()
        tape.close()
        return Trace(read, guard, replay)

    def _run_container(self, proxy: Proxy, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        variable = get_variable(proxy)
        if tracker.check(tracker.read("{1} in {0}.__dict__", variable, SKIPPED_CHILDREN_ATTRIBUTE)):
            raise UntraceableError("has skipped submodules")
        self._deferrable_modules.update(tracker.get_value(variable).children())
        return forward(proxy, *args, **kwargs)

    def _call_module(self, proxy: Proxy, args: tuple, kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        variable = get_variable(proxy)
        module = tracker.get_value(variable)
        if tracker.check(tracker.read("{1}({0})", variable, is_call_observed)):
            raise UntraceableError("calls a module that has hooks")
        if module not in self._deferrable_modules:
            # The `kernels` package turns functions of transformers, such as RoPE, into modules with no state.
            if type(module).__call__ is not Module.__call__ or module._modules or module._parameters:
                raise UntraceableError("calls a module that is not its child")
            return proxy.forward(*args, **kwargs)
        if module._modules and tracker.check(tracker.read("{1}({0})", variable, self._can_inline)):
            forward = tracker.wrap(tracker.read("{1}.forward", variable, get_stock_class(module)))
            return self._run_container(proxy, forward, args, kwargs)
        if len(args) != 1 or kwargs:
            raise UntraceableError("calls a submodule with several arguments")
        if (value := record_leaf(self._graph, module, args[0])) is None:
            raise UntraceableError("calls a submodule that is not converted")
        for name in list_leaf_attributes(self._graph, module, args[0]):
            self._check_attribute(variable, name)
        return defer(self._graph, value)

    def _check_attribute(self, variable: str, name: str) -> None:
        tracker = self._tracker
        attribute_variable = tracker.read_attribute(variable, name)
        attribute = tracker.get_value(attribute_variable)
        if isinstance(attribute, torch.Tensor):
            tracker.wrap(attribute_variable)
        elif callable(attribute):  # these compare by identity, and each layer has its own
            tracker.check(tracker.read("{1}({0}, {2})", variable, describe_attribute, name))
        else:
            tracker.check(attribute_variable)
