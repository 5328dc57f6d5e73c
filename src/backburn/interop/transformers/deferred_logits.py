"""An object that a model's head returns instead of logits, and that turns `F.cross_entropy` into the fused loss.

It absorbs the operations that models apply between the head and the loss. Any other operation computes the logits by
repeating the recorded operations, so the result is the stock model's.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.fp8.recipes import Recipe
from backburn.interop.transformers.logits_formula import RULES, LogitsFormula
from backburn.losses.linear.interface import linear_cross_entropy
from backburn.runtime.tensor_utils import get_autocast_dtype


class DetachedLogitsError(RuntimeError):
    """The logits were used with gradients disabled.

    That is the only sign that they were passed to a custom `autograd.Function`, which would give them no gradient.
    """


class LogitsTape:
    """One call of the head, and the operations that were absorbed since. It refers to no `DeferredLogits`."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe | None) -> None:
        self.operands = (x, weight, bias)
        self.recipe = recipe
        self.device_type = x.device.type
        self.dtype = get_autocast_dtype(x)
        self.is_autocast_enabled = torch.is_autocast_enabled(self.device_type)
        self.is_grad_enabled = torch.is_grad_enabled()
        self.is_loss_fused = False
        # Each step is the index of its operand in `tensors`, a method's name and its arguments.
        self.steps: list[tuple[int, str, tuple, dict[str, Any]]] = []
        self.tensors: list[Tensor] = []

    def validate_grad_mode(self) -> None:
        if self.is_grad_enabled and not torch.is_grad_enabled():
            raise DetachedLogitsError("deferred logits were used with gradients disabled; pass fused_loss=False")

    def restore_autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device_type, self.dtype if self.is_autocast_enabled else None, self.is_autocast_enabled
        )

    def compute_logits(self) -> Tensor:
        return F.linear(*self.operands)

    def apply_loss(self, formula: LogitsFormula, compute_loss: Callable[..., Tensor]) -> Tensor | None:
        """Return `compute_loss(x, weight, bias)` for the operands of `formula`, or None if that is unsupported."""
        return compute_loss(formula.x, formula.weight, formula.bias)

    def compute_tensors(self) -> list[Tensor]:
        """Compute the result of every step at once, so that a later in-place operation affects only its aliases."""
        if not self.tensors:
            with self.restore_autocast():
                self.tensors.append(self.compute_logits())
            for operand_index, name, args, kwargs in self.steps:
                self.tensors.append(getattr(self.tensors[operand_index], name)(*args, **kwargs))
        return self.tensors


class DeferredLogits:
    """The result of the step `index` of `tape`. It is not a `Tensor` subclass, which `torch.compile` traces poorly."""

    def __init__(self, tape: LogitsTape, index: int, formula: LogitsFormula) -> None:
        self.tape = tape
        self.index = index
        self.formula = formula

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.formula.x.shape[:-1], self.formula.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return self.formula.x.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.formula.dtype

    @property
    def device(self) -> torch.device:
        return self.formula.x.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def materialize(self) -> Tensor:
        self.tape.validate_grad_mode()
        return self.tape.compute_tensors()[self.index]

    def call_method(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the result of the `Tensor` method `name`, which is deferred if a rule absorbs the call."""
        self.tape.validate_grad_mode()
        if not self.tape.tensors and name in RULES and (formula := RULES[name](self.formula, args, kwargs)) is not None:
            self.tape.steps.append((self.index, name, args, kwargs))
            return DeferredLogits(self.tape, len(self.tape.steps), formula)
        return getattr(self.materialize(), name)(*_materialize_all(args), **_materialize_all(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("tape", "index", "formula"):
            raise AttributeError(name)
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: tuple, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and (loss := _compute_fused_loss(*args, **kwargs)) is not None:
            return loss
        if function in _FUNCTION_NAMES and args and isinstance(args[0], DeferredLogits) and "out" not in kwargs:
            return args[0].call_method(_FUNCTION_NAMES[function], args[1:], kwargs)
        return function(*_materialize_all(args), **_materialize_all(kwargs))


def defer_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe | None) -> DeferredLogits:
    tape = LogitsTape(x, weight, bias, recipe)
    return DeferredLogits(tape, 0, LogitsFormula(x, weight, bias, tape.dtype))


def _materialize_all(value: Any) -> Any:
    if isinstance(value, DeferredLogits):
        return value.materialize()
    if type(value) in (tuple, list):
        return type(value)([_materialize_all(element) for element in value])
    if type(value) is dict:
        return {key: _materialize_all(element) for key, element in value.items()}
    return value


def _compute_fused_loss(
    input: object,
    target: object,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Take the arguments of `F.cross_entropy`, and return None if the fused loss does not support them."""
    if not isinstance(input, DeferredLogits) or input.tape.tensors or input.ndim != 2:
        return None
    if not isinstance(target, Tensor) or target.dtype != torch.int64 or target.shape != input.shape[:1]:
        return None
    if weight is not None or size_average is not None or reduce is not None:
        return None
    tape = input.tape
    formula = input.formula
    tape.validate_grad_mode()

    def compute_loss(x: Tensor, head_weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear_cross_entropy(
            x,
            head_weight,
            target,
            bias,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            logit_scale=formula.scale if formula.tanh_scale is None else formula.scale * formula.tanh_scale,
            softcap=formula.tanh_scale,
            fp8=tape.recipe,
        )

    with tape.restore_autocast():
        loss = tape.apply_loss(formula, compute_loss)
    if loss is None:
        return None
    tape.is_loss_fused = True
    is_promoted = torch.is_autocast_enabled(tape.device_type) and formula.dtype != torch.float64
    return loss.to(torch.float32 if is_promoted else formula.dtype)


def _define_method(name: str) -> None:
    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        return self.call_method(name, args, kwargs)

    setattr(DeferredLogits, name, method)


_FUNCTION_NAMES: dict[Callable[..., Any], str] = {torch.tanh: "tanh", torch.mul: "mul", torch.div: "div"}
_FUNCTION_NAMES |= {torch.reshape: "reshape", torch.flatten: "flatten"}

# Python looks operators up on the class, so `__getattr__` does not cover them.
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_OPERATORS = [f"{prefix}{name}" for name in _BINARY_OPERATORS for prefix in ("", "r", "i")]
_OPERATORS += ["matmul", "rmatmul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "len", "setitem"]
for _name in {*RULES, *(f"__{name}__" for name in _OPERATORS)}:
    _define_method(_name)
