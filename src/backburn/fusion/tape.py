"""The operators that one `forward` calls, recorded on tensors that have no data."""

import contextlib
import contextvars
import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.runtime.replay.codegen import FunctionBuilder, Statement

_METADATA_FUNCTIONS = frozenset({
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout", "is_nested")),
    Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point,
})  # fmt: skip
_VIEW_FUNCTIONS = frozenset({Tensor.view, Tensor.unsqueeze})
_METHOD_NAMES = (
    "add", "sub", "mul", "div", "neg", "tanh", "sigmoid", "relu", "clamp",
    "chunk", "split", "unbind", "transpose", "permute", "flatten", "squeeze", "unsqueeze",
)  # fmt: skip
_TENSOR_METHOD_NAMES = (
    "__add__", "__radd__", "__sub__", "__mul__", "__rmul__", "__truediv__", "__neg__", "__getitem__",
    "view", "reshape", "expand", "repeat", "contiguous", "to", "float", "type_as",
)  # fmt: skip
# These have no side effect, and their results have the same shapes and dtypes on the meta device, even under autocast.
TRACEABLE_FUNCTIONS: frozenset[Callable] = frozenset({
    *(getattr(torch, name) for name in (*_METHOD_NAMES, "cat", "stack")),
    *(getattr(Tensor, name) for name in (*_METHOD_NAMES, *_TENSOR_METHOD_NAMES)),
    F.silu, F.gelu,
})  # fmt: skip
_LITERAL_TYPES = type(None), bool, int, float, str, range, slice, type(...), torch.dtype, torch.device, torch.Size


class UntraceableError(Exception):
    """A `forward` does something that a replay would not repeat."""


class TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class TracedTensor(Tensor):
    """Stands for a tensor of the replay. It has the shape, dtype and device of that tensor, but no data."""

    meta_tensor: Tensor
    may_require_grad: bool
    device: torch.device = None  # type: ignore[assignment]
    view_source: "TracedTensor | None" = None

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"reads the attribute {name} of a tensor")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if any(tensor_type is not cls for tensor_type in types):
            return NotImplemented
        kwargs = kwargs or {}
        if function in _METADATA_FUNCTIONS:
            return function(args[0].meta_tensor, *args[1:], **kwargs)
        tape = _active_tape.get()
        if tape is None or function not in TRACEABLE_FUNCTIONS or "out" in kwargs or kwargs.get("inplace"):
            raise UntraceableError(f"calls {function}")
        return tape.record_function(function, args, kwargs)


def may_require_grad(x: Tensor) -> bool:
    return x.may_require_grad if type(x) is TracedTensor else x.requires_grad


def is_literal(value: Any) -> bool:
    """Return whether `value` is immutable, and its methods depend on nothing else."""
    return type(value) in _LITERAL_TYPES or (issubclass(type(value), enum.Enum) and is_literal(value.value))


def _convert_to_meta(value: Any, tensors: list[TracedTensor]) -> Any:
    """Return `value` with a meta tensor in place of each traced tensor, which is appended to `tensors`."""
    if type(value) is TracedTensor:
        tensors.append(value)
        return value.meta_tensor
    if type(value) in (tuple, list):
        return type(value)(_convert_to_meta(element, tensors) for element in value)
    if not is_literal(value):
        raise UntraceableError(f"passes a {type(value).__name__} to PyTorch")
    return value


class Tape(FunctionBuilder):
    """The statements of a replay. `inputs` are the variables of the reads that they use."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, None] = {}
        self._variables_by_id: dict[int, tuple[str, object]] = {}  # holding the object keeps its id unique
        self._tensor_indices = itertools.count()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        token = _active_tape.set(self)
        try:
            yield
        finally:
            _active_tape.reset(token)

    def bind_variable(self, value: object, variable: str) -> None:
        self._variables_by_id.setdefault(id(value), (variable, value))

    def close(self) -> None:
        """Release the objects of the traced call."""
        self._variables_by_id.clear()

    def make_tensor(self, like: Any, device: torch.device, requires_grad: bool, variable: str) -> TracedTensor:
        meta_tensor = torch.empty(like.shape, dtype=like.dtype, device="meta")
        tensor = Tensor._make_subclass(TracedTensor, meta_tensor)
        vars(tensor).update(meta_tensor=meta_tensor, device=device, may_require_grad=requires_grad)
        self.bind_variable(tensor, variable)
        return tensor

    def record_function(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Record a call to one of `TRACEABLE_FUNCTIONS`."""
        tensors: list[TracedTensor] = []
        meta_kwargs = {name: _convert_to_meta(value, tensors) for name, value in kwargs.items()}
        like = function(*_convert_to_meta(args, tensors), **meta_kwargs)
        device, *other_devices = {x.device for x in tensors}
        if other_devices:
            raise UntraceableError(f"calls {function} on several devices")
        source = None
        # Only views may be dropped if unused. Other functions save tensors, and a checkpoint needs the same saved
        # tensors from a replay as from a recomputation that is not replayed.
        is_view = function in _VIEW_FUNCTIONS
        if is_view and like.dtype == args[0].dtype:
            source = args[0] if args[0].view_source is None else args[0].view_source
            if source.shape == like.shape:  # models add a dimension to RoPE's tables, and the kernels remove it
                return source
        requires_grad = any(x.may_require_grad for x in tensors)
        result = self.record_call(function, args, kwargs, like, device, requires_grad, is_pure=is_view)
        if source is not None:
            result.view_source = source
        return result

    def record_call(
        self, function: Callable, args: tuple, kwargs: dict[str, Any], like: Any, device: torch.device,
        requires_grad: bool = True, is_pure: bool = False,
    ) -> Any:  # fmt: skip
        requires_grad = requires_grad and torch.is_grad_enabled()
        is_sequence = type(like) is tuple
        templates = like if is_sequence else (like,)
        variables = [f"t{next(self._tensor_indices)}" for _ in templates]
        results = tuple(
            None if template is None else self.make_tensor(template, device, requires_grad, variable)
            for template, variable in zip(templates, variables, strict=True)
        )
        keywords = [f"**{self.format_value(kwargs)}"] if kwargs else []
        expression = f"{self.add_constant(function)}({', '.join([*map(self.format_value, args), *keywords])})"
        if is_sequence and len(variables) == 1:
            expression += "[0]"
        self.statements.append(Statement(tuple(variables), expression, is_pure))
        return results if is_sequence else results[0]

    def format_value(self, value: Any) -> str:
        """Return the expression for `value` in the replay."""
        if binding := self._variables_by_id.get(id(value)):
            variable, _ = binding
            if not variable.startswith("t"):
                self.inputs[variable] = None
            return variable
        if is_literal(value):
            return self.add_constant(value)
        if type(value) is dict:
            return f"{{{', '.join(f'{self.format_value(key)}: {self.format_value(x)}' for key, x in value.items())}}}"
        if type(value) in (list, tuple) or hasattr(type(value), "_fields"):
            elements = "".join(f"{self.format_value(element)}, " for element in value)
            if hasattr(value, "_fields"):
                return f"tuple.__new__({self.add_constant(type(value))}, ({elements}))"
            return f"[{elements}]" if type(value) is list else f"({elements})"
        raise UntraceableError(f"creates a {type(value).__name__}")


_active_tape: contextvars.ContextVar[Tape | None] = contextvars.ContextVar("tape", default=None)


def call_operator(like: Any, device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(*args, **kwargs)`, or record that call if a `forward` is being traced.

    `like` has the shape and dtype of the result. For a sequence of results, it is a sequence of those, or of None.
    """
    if torch.compiler.is_compiling() or (tape := _active_tape.get()) is None:
        return function(*args, **kwargs)
    return tape.record_call(function, args, kwargs, like, device)
