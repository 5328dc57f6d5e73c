"""The cache key of a call, which holds everything that host code may branch on.

That is the non-tensor values, the layouts of the tensors, which tensors are the same object, and a few global settings.
No list or tuple among the values may contain a tensor.
"""

from typing import Any

import torch
from torch import Tensor

from backburn.runtime import torch_private
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.tensor_utils import get_autocast_state

PLAIN_TENSOR_TYPES = Tensor, torch.nn.Parameter
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype})
_SEQUENCE_TYPES = list, tuple


def make_cache_key(values: tuple) -> list:
    """Return the key of a call with `values`. Its elements must be compared by value and by type."""
    tensor_ids = [id(x) for x in values if type(x) in PLAIN_TENSOR_TYPES]
    first_occurrences = map(tensor_ids.index, tensor_ids)
    value_keys = [x if type(x) in _SCALAR_TYPES else _make_value_key(x) for x in values]
    return [get_global_state(), *first_occurrences, *value_keys]


def get_global_state() -> tuple:
    autocast_state = torch_private.is_any_autocast_enabled() and (*map(get_autocast_state, ("cuda", "cpu")),)
    fp32_precision = torch_private.get_fp32_precision("cuda", "matmul")
    return get_forced_backend(), torch.is_grad_enabled(), autocast_state, fp32_precision


def _make_value_key(value: Any) -> Any:
    value_type = type(value)
    if value_type in PLAIN_TENSOR_TYPES:
        layout = value.shape, value.stride(), value.data_ptr() % 16, value.is_neg(), torch_private.is_zero_tensor(value)
        return value_type, value.dtype, value.device, value.requires_grad, layout
    if value_type in _SEQUENCE_TYPES:
        return value_type, *value, *map(type, value)
    return value_type if isinstance(value, Tensor) else value  # a call with a tensor subclass is never traced


class Guard:
    """Checks that a call has the same cache key as `values`, in a third of the time that building the key takes."""

    def __init__(self, values: tuple) -> None:
        value_ids = [*map(id, values)]
        first_indices = {index: value_ids.index(id(x)) for index, x in enumerate(values) if isinstance(x, Tensor)}
        self.tensor_indices = [index for index, first_index in first_indices.items() if index == first_index]
        self.aliases = [(index, first_index) for index, first_index in first_indices.items() if index != first_index]
        self.sequence_indices = [index for index, x in enumerate(values) if type(x) in _SEQUENCE_TYPES]
        self.value_types = [*map(type, values)]
        self.remaining_key = self._make_remaining_key(values)
        tensors = [values[index] for index in self.tensor_indices]
        sizes = [list(x.shape) for x in tensors]
        strides = [list(x.stride()) for x in tensors]
        tensor_guards = torch_private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
        self.check_tensors = tensor_guards.check

    def matches(self, values: tuple) -> bool:
        return (
            [*map(type, values)] == self.value_types
            and self.check_tensors(*[values[index] for index in self.tensor_indices])
            and self._make_remaining_key(values) == self.remaining_key
        )

    def _make_remaining_key(self, values: tuple) -> list:
        """Return the elements of the cache key that PyTorch's tensor guards do not check."""
        key = [*values, get_global_state()]
        for index in self.tensor_indices:
            key[index] = values[index].data_ptr() % 16
        for index, first_index in self.aliases:
            key[index] = values[index] is values[first_index]
        for index in self.sequence_indices:
            key[index] = _make_value_key(values[index])
        return key
