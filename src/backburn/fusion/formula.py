"""Derive the formula of a function by running it on symbolic tensors.

Names and attributes do not prove what a module computes, and a numerical probe misses a clamp on large values. Here
every operation must be a known one, and the function can read neither its data nor its number of rows.
Each symbolic tensor also holds one row of real values, from which PyTorch itself derives the dtypes.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.nn import Module

from backburn.runtime.tensor_utils import get_accumulation_dtype

X = sympy.Symbol("x")
mean = sympy.Function("mean")  # over the last dimension, which is kept
clamp = sympy.Function("clamp")  # of a value, its minimum and its maximum

_MISSING = object()
_CONSTANT_TYPES = types.NoneType, int, float, str, torch.dtype, types.FunctionType, types.BuiltinFunctionType
_PROPERTIES = frozenset({"dtype", "device", "is_floating_point"})  # a proof is for one dtype and device
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "contiguous"})


class UnprovenError(Exception):
    """The function does something that has no formula here. The message completes "it ..."."""


def make_silu(x: sympy.Expr) -> sympy.Expr:
    return x / (1 + sympy.exp(-x))


def make_gelu(x: sympy.Expr, approximate: str = "none") -> sympy.Expr:
    if approximate == "tanh":
        return x * (1 + sympy.tanh(sympy.sqrt(2 / sympy.pi) * (x + sympy.Rational(0.044715) * x**3))) / 2
    return x * (1 + sympy.erf(x / sympy.sqrt(2))) / 2


def make_norm(x: sympy.Expr, weight: Any, bias: Any, eps: sympy.Expr, is_layer_norm: bool) -> sympy.Expr:
    centered = x - mean(x) if is_layer_norm else x
    return centered / sympy.sqrt(mean(centered**2) + eps) * (1 if weight is None else weight) + (bias or 0)


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError  # `SymbolicTensor` reports the name of the operation


def _derive_mean(x: sympy.Expr, dim: object, keepdim: bool = False) -> sympy.Expr:
    _require(dim in (-1, (-1,), [-1]) and keepdim)
    return mean(x)


def _derive_variance(x: sympy.Expr, dim: object, *, unbiased: bool = True, keepdim: bool = False) -> sympy.Expr:
    _require(not unbiased)
    return _derive_mean((x - mean(x)) ** 2, dim, keepdim)


def _derive_layer_norm(x: sympy.Expr, normalized_shape: Any, weight: Any = None, bias: Any = None, *, eps: Any) -> Any:
    _require(len(normalized_shape) == 1)
    return make_norm(x, weight, bias, eps, is_layer_norm=True)


def _derive_rms_norm(x: sympy.Expr, normalized_shape: Any, weight: Any = None, eps: Any = None) -> sympy.Expr:
    _require(len(normalized_shape) == 1 and eps is not None)
    return make_norm(x, weight, None, eps, is_layer_norm=False)


def _derive_clamp(x: sympy.Expr, min: Any = None, max: Any = None) -> sympy.Expr:
    return clamp(x, -sympy.oo if min is None else min, sympy.oo if max is None else max)


def _derive_silu(x: sympy.Expr, inplace: bool = False) -> sympy.Expr:
    _require(not inplace)
    return make_silu(x)


# By the name of the PyTorch function or method, without the underscores of an operator.
_OPERATIONS: dict[str, Callable[..., sympy.Expr]] = {
    **dict.fromkeys(("add", "radd"), operator.add),
    **dict.fromkeys(("mul", "rmul"), operator.mul),
    **dict.fromkeys(("div", "truediv"), operator.truediv),
    **dict.fromkeys(("rdiv", "rtruediv"), lambda divisor, dividend: dividend / divisor),
    "sub": operator.sub,
    "neg": operator.neg,
    "pow": operator.pow,
    "square": lambda x: x**2,
    "sqrt": lambda x: sympy.sqrt(x),
    "rsqrt": lambda x: 1 / sympy.sqrt(x),
    "tanh": lambda x: sympy.tanh(x),
    "erf": lambda x: sympy.erf(x),
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "silu": _derive_silu,
    "gelu": make_gelu,
    "clamp": _derive_clamp,
    "mean": _derive_mean,
    "var": _derive_variance,
    "layer_norm": _derive_layer_norm,
    "rms_norm": _derive_rms_norm,
}


class SymbolicTensor(Tensor):
    """An example tensor with the formula that computed it."""

    formula: sympy.Expr
    exact_dtypes: set[torch.dtype]  # shared by one derivation: a cast to one of these counts as rounding only

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        name = name[2:-2] if name.startswith("__") else name
        if name in ("shape", "size"):
            return _get_shape(*args, **kwargs)
        if name not in _OPERATIONS and name not in _CASTS and name not in _PROPERTIES:
            raise UnprovenError(f"uses Tensor.{name}")
        if not torch.is_grad_enabled():
            raise UnprovenError("changes its gradient, with no_grad or a torch.autograd.Function")
        with torch._C.DisableTorchFunctionSubclass():
            example = function(*args, **kwargs)
            if name in _PROPERTIES:
                return example
            example_dtype = example.dtype
        exact_dtypes = next(x for x in (*args, *kwargs.values()) if isinstance(x, SymbolicTensor)).exact_dtypes
        if name == "rms_norm" and kwargs.get("eps", _MISSING) is None:
            kwargs = kwargs | {"eps": torch.finfo(get_accumulation_dtype(args[0])).eps}
        if name in _CASTS:
            if example_dtype not in exact_dtypes:
                raise UnprovenError(f"rounds to {example_dtype}")
            return make_symbolic(example, _convert_operand(args[0]), exact_dtypes)
        try:
            formula = _OPERATIONS[name](
                *map(_convert_operand, args), **{key: _convert_operand(value) for key, value in kwargs.items()}
            )
        except TypeError:
            raise UnprovenError(f"calls {name} with other arguments than a known pattern does") from None
        return make_symbolic(example, formula, exact_dtypes)


class _RowShape:
    """The shape of an input, of which only the last size is known."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape

    def __getitem__(self, index: Any) -> object:
        if index not in (-1, slice(-1, None)):
            raise UnprovenError("depends on the shape of its input")
        return self.shape[index]

    def __eq__(self, other: object) -> bool:
        raise UnprovenError("depends on the shape of its input")


def _get_shape(x: SymbolicTensor, dim: int | None = None) -> object:
    with torch._C.DisableTorchFunctionSubclass():
        shape = _RowShape(x.shape) if x.formula.has(X) else x.shape
    return shape if dim is None else shape[dim]


def _convert_operand(value: object) -> object:
    if isinstance(value, SymbolicTensor):
        return value.formula
    if isinstance(value, Tensor):
        raise UnprovenError("uses a tensor that is neither its input nor its attribute")
    return sympy.Rational(value) if type(value) in (int, float) else value


def make_symbolic(example: Tensor, formula: sympy.Expr, exact_dtypes: set[torch.dtype]) -> SymbolicTensor:
    with torch._C.DisableTorchFunctionSubclass():
        tensor = example.as_subclass(SymbolicTensor)
    tensor.formula = formula
    tensor.exact_dtypes = exact_dtypes
    return tensor


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is _MISSING or isinstance(value, _CONSTANT_TYPES)


def describe_attribute(module: Module, name: str) -> object:
    """Return everything about an attribute that a formula can depend on."""
    value = getattr(module, name, _MISSING)
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.shape
    if isinstance(value, functools.partial) and _is_constant((*value.args, *value.keywords.values())):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return value.__func__
    return value if _is_constant(value) else type(value)


class SymbolicModule:
    """Stands for `module` as `self`. A vector attribute becomes a symbol with its name.

    `guards` receives the description of each attribute that is read. The formula holds while those stay the same.
    """

    def __init__(self, module: Module, guards: dict[str, object], make_vector: Callable[[str, Tensor], Tensor]) -> None:
        vars(self).update(_module=module, _guards=guards, _make_vector=make_vector)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance` and `super()`
        return type(self._module)

    def __getattr__(self, name: str) -> Any:
        self._guards[name] = describe_attribute(self._module, name)
        value = getattr(self._module, name)
        if isinstance(value, Tensor):
            return self._make_vector(name, value)
        if isinstance(value, types.MethodType) and value.__self__ is self._module:
            return types.MethodType(value.__func__, self)
        if self._guards[name] is type(value):
            raise UnprovenError(f"depends on {name}, a {type(value).__name__}")
        return value

    def __setattr__(self, name: str, value: object) -> None:
        raise UnprovenError(f"assigns to {name}")
