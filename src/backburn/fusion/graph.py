"""The deferred operations of one call to a converted module."""

import weakref
from typing import Any

import torch
from torch import Tensor

from backburn.fusion.evaluator import DeferralError, Evaluator
from backburn.fusion.expressions import Constant, Expression, Value, is_plain_tensor, make_constant, make_constant_value
from backburn.runtime.tensor_utils import get_autocast_state, get_matmul_dtype


class Graph:
    """It defers operations on `device` while the grad mode and the autocast state are those of its creation."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.device_type = device.type
        self.is_open = True
        self.is_grad_enabled = torch.is_grad_enabled()
        self.autocast_dtype = get_autocast_state(self.device_type)
        self.evaluator = Evaluator(device)
        self.handles: list[weakref.ref[Any]] = []  # the `DeferredTensor` of each value that the `forward` has seen
        self.parameters: list[Constant] = []  # of the deferred layers
        self.proxies: dict[torch.nn.Module, Any] = {}  # one for each submodule, so that `is` compares them
        self._operands: list[Value] = []
        self._constants_by_id: dict[int, Value] = {}

    def can_defer(self) -> bool:
        return (
            self.is_open
            and torch.is_grad_enabled() == self.is_grad_enabled
            and get_autocast_state(self.device_type) == self.autocast_dtype
        )

    def get_matmul_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return get_matmul_dtype(dtype, self.autocast_dtype)

    def get_constant(self, tensor: object) -> Value | None:
        """Return the one value that stands for the current contents of `tensor`, or None if it cannot be an operand."""
        value = self._constants_by_id.get(id(tensor))
        if value is not None and isinstance(value.expression, Constant) and not value.expression.is_modified:
            return value
        if not is_plain_tensor(tensor) or tensor.device != self.device:
            return None
        value = self._constants_by_id[id(tensor)] = make_constant_value(tensor)
        return value

    def watch_parameters(self, *parameters: Tensor | None) -> None:
        self.parameters += [make_constant(x) for x in parameters if x is not None]

    def add_value(self, expression: Expression, shape: tuple[int, ...], dtype: torch.dtype, *operands: Value) -> Value:
        value = Value(expression, shape, dtype, self.device)
        for operand in operands:
            operand.consumers.append(value)
        self._operands += operands
        return value

    def evaluate(self, value: Value, operand_dtype: torch.dtype | None = None) -> Tensor:
        """Return the tensor of `value`. With `operand_dtype`, see `Evaluator.evaluate_operand`."""
        if self.is_open and self.is_grad_enabled != torch.is_grad_enabled():
            # This may be the `forward` of an autograd.Function, whose gradient would go to the placeholder.
            raise DeferralError("reads a deferred tensor in another grad mode, as in a torch.autograd.Function")
        if self.is_open and get_autocast_state(self.device_type) != self.autocast_dtype:
            with torch.autocast(self.device_type, self.autocast_dtype, enabled=self.autocast_dtype is not None):
                return self.evaluate(value, operand_dtype)
        if operand_dtype is None:
            return self.evaluator.evaluate(value)
        return self.evaluator.evaluate_operand(value, operand_dtype)

    def close(self) -> None:
        """Break the reference cycles, which would keep activations alive until the next garbage collection."""
        self.is_open = False
        for operand in self._operands:
            operand.consumers.clear()
        self._operands.clear()
        self.proxies.clear()
        self._constants_by_id.clear()
