"""Trace the operators and kernel launches of one call into a straight-line Python function."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from backburn.runtime import torch_private
from backburn.runtime.replay.codegen import FunctionBuilder, Statement

# Maps each backburn operator to its implementation, which is traced in its place.
INLINED_OPERATORS: dict[Any, Callable] = {}
_MAX_STATEMENT_COUNT = 200


class _TensorRef(NamedTuple):
    get_tensor: weakref.ref  # a strong reference would raise the peak memory of the traced call
    variable: str
    base_variable: str  # the tensor that this one is a view of, or itself
    byte_offset: int  # from the address of the base


class LaunchTracer(TorchDispatchMode, FunctionBuilder):
    """Runs a call with `values` as usual, and appends a statement for each PyTorch operator and kernel launch."""

    def __init__(self, values: Sequence) -> None:
        TorchDispatchMode.__init__(self)
        FunctionBuilder.__init__(self)
        self.device = next(x.device for x in values if isinstance(x, Tensor))
        self.is_replayable = True
        self.launch_count = 0
        self.variable_count = 0
        self.tensor_refs_by_id: dict[int, _TensorRef] = {}
        self.constants["empty"] = torch_private.EMPTY_STRIDED_BY_DEVICE_TYPE[self.device.type]
        self.parameters = [
            self._add_variable(value) if isinstance(value, Tensor) else f"_{index}"
            for index, value in enumerate(values)
        ]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if op in INLINED_OPERATORS:
            with self:
                return INLINED_OPERATORS[op](*args, **kwargs)
        results = op(*args, **kwargs)
        # Host code may branch on a number that it reads from a tensor, or on a shape that depends on tensor values.
        self.is_replayable &= all(x is None or isinstance(x, Tensor) for x in _get_result_leaves(results))
        self.is_replayable &= torch.Tag.dynamic_output_shape not in op.tags
        self.is_replayable &= len(self.statements) <= _MAX_STATEMENT_COUNT
        if self.is_replayable:
            inputs = [x for x in _get_leaves((*args, *kwargs.values())) if isinstance(x, Tensor)]
            self._append_op(self._format_call(op, args, kwargs, results), results, inputs, op._schema.is_mutable)
        return results

    def trace_launch(self, launch: Callable, arguments: tuple, passes_addresses: bool) -> None:
        """Call `launch(*arguments)`. With `passes_addresses`, the replay passes addresses and so creates no views."""
        with torch_private.pop_dispatch_mode_temporarily():
            launch(*arguments)
        expression = f"{self.add_constant(launch)}(*{self._format_value(arguments, passes_addresses)})"
        self.statements.append(Statement((), expression))
        self.launch_count += 1

    def build_replay(self, results: Any) -> Callable | None:
        """Return a function that repeats the call and returns its `results`, or None if the call is not replayable."""
        result = self._format_value(results)
        return self.build_function(self.parameters, result) if self.is_replayable else None

    def _format_call(self, op: Any, args: tuple, kwargs: dict, results: Any) -> str:
        initializer = _get_factory_initializer(op, args)
        if initializer is not None:  # allocating directly is twice as fast as the factory's argument parsing
            constants = map(self.add_constant, (tuple(results.shape), results.stride(), results.dtype))
            return f"empty({', '.join(constants)}){initializer}"
        keywords = [f"{name}={self._format_value(value)}" for name, value in kwargs.items()]
        return f"{self.add_constant(op._op)}({', '.join([*map(self._format_value, args), *keywords])})"

    def _append_op(self, expression: str, results: Any, inputs: list[Tensor], is_mutable: bool) -> None:
        outputs = [x for x in _get_result_leaves(results) if x is not None]
        if not outputs or any(map(self._get_tensor_ref, outputs)):  # the operator returns its own inputs
            self.is_replayable &= all(map(self._get_tensor_ref, outputs))
            self.statements.append(Statement((), expression, is_pure=bool(outputs) and not is_mutable))
            return
        if isinstance(results, (tuple, list)):
            self.is_replayable &= len(outputs) == len(results)
            if len(outputs) == 1:
                expression += "[0]"
        bases = [
            next((x for x in inputs if x.untyped_storage() is output.untyped_storage()), None) for output in outputs
        ]
        targets = [self._add_variable(output, base) for output, base in zip(outputs, bases, strict=True)]
        is_view = not is_mutable and all(base is not None for base in bases)
        self.statements.append(Statement(tuple(targets), expression, is_view))

    def _get_tensor_ref(self, tensor: Tensor) -> _TensorRef | None:
        tensor_ref = self.tensor_refs_by_id.get(id(tensor))
        # A new tensor may have the id of a freed one.
        return tensor_ref if tensor_ref is not None and tensor_ref.get_tensor() is tensor else None

    def _add_variable(self, tensor: Tensor, base: Tensor | None = None) -> str:
        """Return a new variable name for `tensor`, which is a view of `base` if that is set."""
        variable = f"t{self.variable_count}"
        self.variable_count += 1
        self.is_replayable &= tensor.device == self.device
        base_variable = variable
        byte_offset = 0
        if base is not None and (base_ref := self._get_tensor_ref(base)):
            base_variable = base_ref.base_variable
            byte_offset = base_ref.byte_offset + _get_storage_byte_offset(tensor) - _get_storage_byte_offset(base)
        self.tensor_refs_by_id[id(tensor)] = _TensorRef(weakref.ref(tensor), variable, base_variable, byte_offset)
        return variable

    def _format_value(self, value: Any, as_address: bool = False) -> str:
        """Return an expression for `value`. With `as_address`, each tensor in it becomes its address."""
        return self._format_tensors(value, as_address) or self.add_constant(value)

    def _format_tensors(self, value: Any, as_address: bool) -> str | None:
        """Like `_format_value`, but return None if `value` contains no tensor."""
        if isinstance(value, (tuple, list)):
            expressions = [self._format_tensors(element, as_address) for element in value]
            if not any(expressions):
                return None
            elements = ", ".join([x or self.add_constant(value[index]) for index, x in enumerate(expressions)])
            if as_address or type(value) is tuple:
                return f"({elements},)"
            if type(value) is list:
                return f"[{elements}]"
            return f"tuple.__new__({self.add_constant(type(value))}, ({elements},))"
        if not isinstance(value, Tensor):
            return None
        tensor_ref = self._get_tensor_ref(value)
        if tensor_ref is None:  # neither an argument nor computed from one
            self.is_replayable = False
            return None
        if not as_address:
            return tensor_ref.variable
        address = f"{tensor_ref.base_variable}.data_ptr()"
        return f"{address} + {self.add_constant(tensor_ref.byte_offset)}" if tensor_ref.byte_offset else address


def _get_leaves(values: Iterable) -> list:
    """Flatten the arguments or results of an operator, each of which is at most a flat list."""
    return [leaf for x in values for leaf in (x if isinstance(x, (tuple, list)) else (x,))]


def _get_result_leaves(results: Any) -> list:
    return _get_leaves(results) if isinstance(results, (tuple, list)) else [results]


def _get_factory_initializer(op: Any, args: tuple) -> str | None:
    """Return the method call that turns an uninitialized tensor into the result of `op`, if `op` is such a factory."""
    if op is torch.ops.aten.randint.default:
        return f".random_({args[0]})"
    if "empty" in op.__name__:
        return ""
    return ".zero_()" if "zeros" in op.__name__ else None


def _get_storage_byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def get_active_tracer() -> LaunchTracer | None:
    if torch_private.MISSING_NAMES:
        return None
    mode = torch_private.get_current_dispatch_mode()
    return mode if isinstance(mode, LaunchTracer) else None
