"""What traced code may use besides Python functions. A library's adapter adds its own entries."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from backburn.fusion.tape import TRACEABLE_FUNCTIONS

# Traced code calls these itself. Each reaches its arguments only through their methods, or records its call.
transparent_functions: set[object] = {
    *TRACEABLE_FUNCTIONS, F.dropout, torch.is_grad_enabled, math.sqrt, math.prod,
    abs, all, any, bool, dict, enumerate, float, getattr, hasattr, int, len, list, max, min, range, reversed, slice,
    str, sum, tuple, zip,
}  # fmt: skip
# A call to one of these methods is itself a read, which every replay repeats. They must have no side effect.
getter_methods = {"dict.get"}
# For a decorator that cannot be traced, a function of `self` that returns whether the decorator has no effect. The key
# is its qualified name and every name that it uses, so that it no longer matches if its library changes it.
method_wrappers: dict[tuple[str, frozenset[str]], Callable[[Any], bool]] = {}
# These integers differ between layers. Traced code can only pass them on, so that the layers still share one trace.
index_attributes: set[str] = set()
# The subclass of `reads.Proxy` for the instances of a class.
proxy_types: dict[type, type] = {}
