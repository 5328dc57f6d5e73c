"""The logits that `linear_cross_entropy` can compute, and the `Tensor` methods whose results keep that form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAX_SCALE = 2.0**40  # the limit of `softcap`


class LogitsFormula(NamedTuple):
    """The logits `scale * F.linear(x, weight, bias)`, followed by `tanh_scale * tanh(...)` unless that is None."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    scale: float = 1.0
    tanh_scale: float | None = None


_FIELD_NAMES = LogitsFormula._fields

# It takes the arguments of a method, and returns the formula of the result, or None if there is none.
type Rule = Callable[[LogitsFormula, tuple, dict[str, Any]], LogitsFormula | None]


def _replace_fields(formula: LogitsFormula, **changes: Any) -> LogitsFormula:
    """Replace fields. At a graph break, torch 2.11's Dynamo cannot reconstruct a result of `NamedTuple._replace`."""
    fields = {name: getattr(formula, name) for name in _FIELD_NAMES}
    return LogitsFormula(**(fields | changes))


def _multiply(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    if kwargs or len(args) != 1 or not isinstance(args[0], (int, float)):
        return None
    scale = args[0] * (formula.scale if formula.tanh_scale is None else formula.tanh_scale)
    if not 1 / _MAX_SCALE <= scale <= _MAX_SCALE:
        return None
    return (
        _replace_fields(formula, scale=scale)
        if formula.tanh_scale is None
        else _replace_fields(formula, tanh_scale=scale)
    )


def _divide(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    if len(args) != 1 or not isinstance(args[0], (int, float)) or args[0] == 0:
        return None
    return _multiply(formula, (1 / args[0],), kwargs)


def _apply_tanh(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    return _replace_fields(formula, tanh_scale=1.0) if formula.tanh_scale is None else None


def _add_bias(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    if formula.bias is not None or formula.scale != 1 or formula.tanh_scale is not None:
        return None
    if kwargs or len(args) != 1 or type(bias := args[0]) not in (Tensor, torch.nn.Parameter):
        return None
    vocabulary_size = formula.weight.shape[0]
    if bias.ndim > formula.x.ndim or bias.shape != (*[1] * (bias.ndim - 1), vocabulary_size):
        return None
    if bias.dtype != formula.weight.dtype or bias.device != formula.weight.device:
        return None
    return _replace_fields(
        formula, bias=bias.reshape(vocabulary_size), dtype=torch.promote_types(formula.dtype, bias.dtype)
    )


def _convert(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    if not all(isinstance(x, (torch.dtype, torch.device, str, int)) for x in (*args, *kwargs.values())):
        return None
    result = formula.x.new_empty(0, dtype=formula.dtype).to(*args, **kwargs)
    is_supported = result.is_floating_point() and result.element_size() > 1 and result.device == formula.x.device
    return _replace_fields(formula, dtype=result.dtype) if is_supported else None


def _reshape(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    shape = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    if kwargs or len(shape) < 2:
        return None
    *token_shape, class_count = shape
    is_inferred = class_count == -1 and math.prod(token_shape) == math.prod(formula.x.shape[:-1])
    if not (is_inferred or class_count == formula.weight.shape[0]):
        return None
    return _replace_fields(formula, x=formula.x.reshape(*token_shape, formula.x.shape[-1]))


def _flatten(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    end_dim = args[1] if len(args) > 1 else kwargs.get("end_dim", -1)
    return (
        None if end_dim in (-1, formula.x.ndim - 1) else _replace_fields(formula, x=formula.x.flatten(*args, **kwargs))
    )


def _select_tokens(formula: LogitsFormula, args: tuple, kwargs: dict[str, Any]) -> LogitsFormula | None:
    indices = args[0] if isinstance(args[0], tuple) else (args[0],)
    if not indices or not all(index is ... or isinstance(index, (int, slice, Tensor)) for index in indices):
        return None
    last = indices[-1]
    keeps_classes = last is ... or (
        isinstance(last, slice) and last.start is None and last.stop is None and last.step is None
    )
    if not keeps_classes:
        dim_count = sum(x.ndim if isinstance(x, Tensor) and x.dtype in _MASK_DTYPES else 1 for x in indices)
        if any(index is ... for index in indices) or dim_count >= formula.x.ndim:
            return None
    return _replace_fields(formula, x=formula.x[indices])


_MASK_DTYPES = (torch.bool, torch.uint8)

RULES: dict[str, Rule] = {
    **dict.fromkeys(("__mul__", "__rmul__", "mul"), _multiply),
    **dict.fromkeys(("__truediv__", "div"), _divide),
    **dict.fromkeys(("view", "reshape"), _reshape),
    "__add__": _add_bias,
    "__getitem__": _select_tokens,
    "contiguous": lambda formula, args, kwargs: formula,
    "flatten": _flatten,
    "float": lambda formula, args, kwargs: _replace_fields(formula, dtype=torch.float32),
    "tanh": _apply_tanh,
    "to": _convert,
}
