"""Call operators without the dispatcher where it would only forward the call.

A round trip through the dispatcher flattens the arguments, converts them twice, and builds a second cache key for the
operator's own replay. That is wasted inside a function that is about to be traced as a whole.
"""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from backburn.runtime import torch_private
from backburn.runtime.replay.cache_key import PLAIN_TENSOR_TYPES


class _ThreadState(threading.local):
    is_inlining = False


_thread_state = _ThreadState()


def is_inlining() -> bool:
    """Return whether an operator should call its implementation directly."""
    return not is_dynamo_compiling() and _thread_state.is_inlining and not torch.is_grad_enabled()


def is_dispatch_trivial(values: tuple) -> bool:
    """Return whether neither autograd nor a tensor among `values` needs a kernel of the dispatcher's own."""
    if torch.is_grad_enabled() or torch_private.is_forward_ad_enabled():
        return False
    for x in values:
        if type(x) in PLAIN_TENSOR_TYPES:
            if x.is_neg() or torch_private.is_zero_tensor(x):  # the dispatcher materializes these
                return False
        elif x is not None and isinstance(x, Tensor):
            return False
    return True


def run_inlined[ResultT](function: Callable[..., ResultT], values: tuple) -> ResultT:
    """Return `function(*values)`, during which `is_inlining` holds on this thread."""
    was_inlining = _thread_state.is_inlining
    _thread_state.is_inlining = True
    try:
        return function(*values)
    finally:
        _thread_state.is_inlining = was_inlining
