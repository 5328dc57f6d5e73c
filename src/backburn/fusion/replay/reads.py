"""Run Python code so that everything it can read from outside is recorded, and it can write nothing outside.

The code gets its arguments, its globals and its closure only as literals, traced tensors and read-only proxies. So its
behavior is a function of the recorded reads, and it is the same whenever repeating those reads gives the same values.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from backburn.fusion.replay import rules
from backburn.fusion.tape import Tape, UntraceableError, is_literal
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES
from backburn.runtime.replay.codegen import FunctionBuilder, Statement

MISSING = object()
# An exception handler could catch an error that only a proxy raises. The others would bypass the proxies.
_UNTRACEABLE_OPERATIONS = frozenset({
    "PUSH_EXC_INFO", "IMPORT_NAME", "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL",
    "MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE",
})  # fmt: skip
_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)  # new in Python 3.15
_OPERATOR_TEMPLATES = {"__getitem__": "{0}[{1}]", "__contains__": "{1} in {0}"}


@functools.cache
def _is_traceable(code: CodeType, closure_names: tuple[str, ...]) -> bool:
    for instruction in dis.get_instructions(code):
        writes_closure = instruction.opname in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in closure_names
        if writes_closure or instruction.opname in _UNTRACEABLE_OPERATIONS:
            return False
    return all(_is_traceable(x, closure_names) for x in code.co_consts if isinstance(x, CodeType))


def _is_tensor_subclass(cls: type) -> bool:
    """`torch.FloatTensor` and its siblings are no subclasses, but `isinstance` treats them as such."""
    return cls is not Tensor and (issubclass(cls, Tensor) or type(cls) is type(torch.FloatTensor))


class ReadTracker(FunctionBuilder):
    """The reads of one trace. Each is a statement, whose variable is `r0`, `r1` and so on.

    `checks` maps expressions to the values that they must have for a replay.
    """

    def __init__(self, tape: Tape, call_module: Callable[["Proxy", tuple, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.tape = tape
        self.call_module = call_module
        self.parameters: list[str] = []
        self.checks: dict[str, object] = {}
        self._values: dict[str, Any] = {}
        self._variables_by_expression: dict[str, str] = {}
        self._wrappers_by_id: dict[int, tuple[str, Any]] = {}
        self._constant_names_by_id: dict[int, str] = {}

    def add_parameter(self, value: object) -> str:
        self.parameters.append(variable := self._add_variable(value))
        return variable

    def close(self) -> None:
        """Break the reference cycles, which would keep activations and KV caches alive until a garbage collection."""
        del self.call_module
        self.checks.clear()
        self._values.clear()
        self._wrappers_by_id.clear()

    def get_value(self, variable: str) -> Any:
        return self._values[variable]

    def read(self, template: str, variable: str, *constants: object) -> str:
        """Evaluate `template`, in which `{0}` is `variable` and the others are `constants`. Return its variable."""
        expression = template.format(variable, *map(self._format_constant, constants))
        if expression not in self._variables_by_expression:
            result = self._add_variable(eval(_compile_expression(expression), self.constants, self._values))
            self._variables_by_expression[expression] = result
            self.statements.append(Statement((result,), expression))
        return self._variables_by_expression[expression]

    def read_attribute(self, variable: str, name: str) -> str:
        owner = self._values[variable]
        if name == "__class__":
            return self.read("{0}.__class__", variable)
        if isinstance(owner, Module):
            # `Module.__getattr__` takes several times as long as these lookups.
            for table_name in "_modules", "_parameters", "_buffers":
                if name in vars(owner)[table_name] and not hasattr(type(owner), name):
                    return self.read(f"{{0}}.__dict__.get({{1}}, {{0}}.{table_name}[{{1}}])", variable, name)
            if inspect.isdatadescriptor(getattr(type(owner), name, None)):  # it could call operators
                raise UntraceableError(f"reads the descriptor {name}")
        return self.read("getattr({0}, {1}, {2})", variable, name, MISSING)

    def check(self, variable: str) -> Any:
        """Return the value of `variable`, and require an equal one for a replay."""
        value = self.checks[variable] = self._values[variable]
        return value

    def wrap(self, variable: str) -> Any:
        """Return what traced code gets in place of the value of `variable`."""
        value = self._values[variable]
        is_transparent = callable(value) and type(value).__hash__ is not None and value in rules.transparent_functions
        if is_literal(value) or value is MISSING or is_transparent:
            return self.check(variable)
        self.checks[f"type({variable})"] = type(value)
        if type(value) is _LAZY_IMPORT_TYPE:
            raise UntraceableError("reads a lazy import that is not resolved yet")
        if type(value) is tuple:
            return tuple(self._wrap_elements(variable))
        first_variable, wrapper = self._wrappers_by_id.get(id(value), (variable, None))
        if wrapper is None:
            wrapper = self._make_wrapper(variable, value)
            self._wrappers_by_id[id(value)] = variable, wrapper
        elif first_variable != variable:
            self.checks[f"{variable} is {first_variable}"] = True
        return wrapper

    def wrap_keywords(self, variable: str) -> dict[str, Any]:
        names = self.check(self.read("(*({0} or ()),)", variable))
        return {name: self.wrap(self.read("{0}[{1}]", variable, name)) for name in names}

    def check_distinct_objects(self) -> None:
        """Require that objects which were distinct still are, since the code may have compared them with `is`."""
        variables = "".join(f"{variable}, " for variable, _ in self._wrappers_by_id.values())
        self.checks[f"len({{*map(id, ({variables}))}})"] = len(self._wrappers_by_id)

    def call(self, proxy: "Proxy", args: tuple, kwargs: dict[str, Any]) -> Any:
        variable = get_variable(proxy)
        value = self._values[variable]
        if isinstance(value, Module):
            return self.call_module(proxy, args, kwargs)
        if value is isinstance:
            self.check(variable)
            return self._is_instance(*args)
        if value is type and [*map(type, args)] == [Proxy]:
            self.check(variable)
            return self.wrap(self.read("type({0})", get_variable(args[0])))
        if type(value) is FunctionType:
            return self._call_function(variable, args, kwargs)
        if type(value) in (MethodType, BuiltinMethodType) and value.__qualname__ in rules.getter_methods and not kwargs:
            self.check(self.read("{0}.__qualname__", variable))
            return self.read_operation(variable, "{0}({1})", *args)
        if type(value) is not MethodType:
            raise UntraceableError(f"calls {value}")
        function, instance = (self.wrap(self.read(f"{{0}}.{name}", variable)) for name in ("__func__", "__self__"))
        return function(instance, *args, **kwargs)

    def read_operation(self, variable: str, template: str, *operands: object) -> Any:
        """Read `template`, in which `{1}` is `operands` of the traced code. Return the result for that code."""
        return self.wrap(self.read(template.format("{0}", ", ".join(map(self._format_operand, operands))), variable))

    def call_special_method(self, variable: str, name: str, operand: object) -> Any:
        """Call a method such as `__getitem__`. One that is written in Python is traced, since it could write."""
        if type(getattr(type(self._values[variable]), name, None)) is FunctionType:
            return self.wrap(self.read(f"type({{0}}).{name}", variable))(self.wrap(variable), operand)
        return self.read_operation(variable, _OPERATOR_TEMPLATES[name], operand)

    def wrap_attribute(self, variable: str, name: str) -> Any:
        owner_type = type(self._values[variable])
        has_default_lookup = type(owner_type.__getattribute__) is not FunctionType
        if has_default_lookup and type(getattr(owner_type, name, None)) is property:
            return self._call_property(variable, name)
        attribute_variable = self.read_attribute(variable, name)
        if name in rules.index_attributes and type(self._values[attribute_variable]) is int:
            self.checks[f"type({attribute_variable})"] = int
            return self._make_proxy(Proxy, attribute_variable)
        return self.wrap(attribute_variable)

    def _call_property(self, variable: str, name: str) -> Any:
        getter = self.wrap(self.read("getattr(type({0}), {1}).fget", variable, name))
        try:
            return getter(self.wrap(variable))
        except AttributeError as error:  # `hasattr` would catch it, even if only a proxy raises it
            raise UntraceableError(f"reads the property {name}, which raises AttributeError") from error

    def _is_instance(self, instance: object, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._is_instance(instance, element) for element in classes)
        if type(classes) is Proxy:
            classes = self.check(get_variable(classes))
            if isinstance(instance, Tensor) and _is_tensor_subclass(classes):
                raise UntraceableError("tests for a tensor subclass")
        is_proxy = issubclass(type(instance), Proxy)
        return isinstance(self._values[get_variable(instance)] if is_proxy else instance, classes)  # type: ignore[arg-type]

    def _make_proxy(self, proxy_type: type["Proxy"], variable: str) -> "Proxy":
        proxy = proxy_type(self, variable)
        self.tape.bind_variable(proxy, variable)
        return proxy

    def _wrap_elements(self, variable: str) -> Iterator[Any]:
        for index in range(self.check(self.read("len({0})", variable))):
            yield self.wrap(self.read(f"{{0}}[{index}]", variable))

    def _make_wrapper(self, variable: str, value: object) -> object:
        self.tape.bind_variable(value, variable)
        if not isinstance(value, Tensor):
            return self._make_proxy(rules.proxy_types.get(type(value), Proxy), variable)
        if type(value) not in PLAIN_TENSOR_TYPES or value.layout is not torch.strided or value.is_nested:
            raise UntraceableError("reads a tensor subclass, or a tensor that is not dense")
        self.check(variable)
        return self.tape.make_tensor(value, value.device, value.requires_grad, variable)

    def _call_function(self, variable: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a copy of the function, whose globals, closure and defaults are tracked."""
        code = self.check(self.read("{0}.__code__", variable))
        is_inactive = rules.method_wrappers.get((code.co_qualname, frozenset(code.co_names)))
        if is_inactive and self.check(self.read("{1}({0})", get_variable(args[0]), is_inactive)):
            return self.wrap(self.read("{0}.__wrapped__", variable))(*args, **kwargs)
        if not _is_traceable(code, code.co_freevars):
            raise UntraceableError(f"calls {code.co_qualname}, which has a statement that cannot be traced")
        cells = [self.read(f"{{0}}.__closure__[{i}].cell_contents", variable) for i in range(len(code.co_freevars))]
        defaults = self.wrap(self.read("{0}.__defaults__", variable))
        closure = tuple(CellType(self.wrap(cell)) for cell in cells)
        function = FunctionType(code, _Globals(self, variable), None, defaults, closure)
        if code.co_kwonlyargcount:
            function.__kwdefaults__ = self.wrap_keywords(self.read("{0}.__kwdefaults__", variable))
        return function(*args, **kwargs)

    def _add_variable(self, value: object) -> str:
        variable = f"r{len(self._values)}"
        self._values[variable] = value
        return variable

    def _format_operand(self, value: Any) -> str:
        if issubclass(type(value), Proxy):
            return get_variable(value)
        if not is_literal(value):
            raise UntraceableError(f"looks up a {type(value).__name__}")
        return self._format_constant(value)

    def _format_constant(self, value: object) -> str:
        if id(value) not in self._constant_names_by_id:
            self._constant_names_by_id[id(value)] = self.add_constant(value)
        return self._constant_names_by_id[id(value)]


@functools.lru_cache(4096)
def _compile_expression(expression: str) -> CodeType:
    return compile(expression, "<read>", "eval")


class _Globals(dict):
    """The globals of a traced copy of the function in `variable`."""

    def __init__(self, tracker: ReadTracker, variable: str) -> None:
        super().__init__(__builtins__={"__import__": __import__})  # C extensions import through the calling frame
        self.tracker = tracker
        self.variable = variable

    def __missing__(self, name: str) -> Any:
        template = "{0}.__globals__.get({1}, {2}.get({1}, {3}))"
        value = self.tracker.wrap(self.tracker.read(template, self.variable, name, vars(builtins), MISSING))
        if value is MISSING:
            raise UntraceableError(f"reads the undefined name {name}")
        return value


class Proxy:
    """A read-only view of an object. It has no operator that it cannot record."""

    __slots__ = ("_state",)

    def __init__(self, tracker: ReadTracker, variable: str) -> None:
        object.__setattr__(self, "_state", (tracker, variable))

    def __getattribute__(self, name: str) -> Any:
        tracker, variable = get_proxy_state(self)
        if (value := tracker.wrap_attribute(variable, name)) is MISSING:
            raise AttributeError(name)
        return value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracker, _ = get_proxy_state(self)
        return tracker.call(self, args, kwargs)

    def __getitem__(self, key: object) -> Any:
        tracker, variable = get_proxy_state(self)
        return tracker.call_special_method(variable, "__getitem__", key)

    def __contains__(self, key: object) -> bool:
        tracker, variable = get_proxy_state(self)
        return tracker.call_special_method(variable, "__contains__", key)

    def __bool__(self) -> bool:
        tracker, variable = get_proxy_state(self)
        return tracker.read_operation(variable, "bool({0})")

    def _raise_untraceable(self, *_: object) -> NoReturn:
        raise UntraceableError("compares, formats or iterates over an object")

    __eq__ = __ne__ = __hash__ = __iter__ = __repr__ = __str__ = __format__ = _raise_untraceable


def get_proxy_state(proxy: Proxy) -> tuple[ReadTracker, str]:
    return object.__getattribute__(proxy, "_state")


def get_variable(proxy: Proxy) -> str:
    _, variable = get_proxy_state(proxy)
    return variable
