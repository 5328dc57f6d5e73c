"""Wrap the `forward` of one module, by giving it a subclass of its class.

An instance attribute would stay bound to the original module in `DataParallel`'s replicas, and a hook would not run
when PEFT calls `forward` directly.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as module_globals

from backburn.runtime.torch_private import is_forward_ad_enabled

SKIPPED_CHILDREN_ATTRIBUTE = "_backburn_skipped_children"  # pickled modules have it

# It takes the module, its class's own unbound `forward`, and the positional and keyword arguments of the call.
type ForwardWrapper = Callable[[Any, Callable[..., Any], tuple, dict[str, Any]], Any]


def wrap_forward(module: Module, wrapper: ForwardWrapper) -> None:
    """Route the `forward` of `module` through `wrapper`, a global function that pickles refer to by name."""
    stock_class: type = type(module)
    module.__class__ = _make_subclass(stock_class, wrapper)


def unwrap_forward(module: Module) -> None:
    module.__class__ = get_stock_class(module)


def get_forward_wrapper(module: Module) -> ForwardWrapper | None:
    """Return the wrapper that `wrap_forward` gave to `module`, unless another library has subclassed it since."""
    return vars(type(module)).get("_backburn_wrapper")


def get_stock_class(module: Module) -> Any:
    """Return the class that `module` had before `wrap_forward`."""
    return type(module).__bases__[0] if get_forward_wrapper(module) else type(module)


def is_call_observed(module: Module) -> bool:
    """Return whether calling `module` runs more than its class's `forward`: a hook, a patch or a compiled version."""
    attributes = vars(module)
    return bool(
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or attributes.get("_compiled_call_impl")
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    return bool(
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def is_transformed() -> bool:
    """Return whether a compiler, a tracer or a function transform is active. Those get the stock `forward`."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or is_forward_ad_enabled()
    )


@functools.cache
def _make_subclass(stock_class: type[Module], wrapper: ForwardWrapper) -> type[Module]:
    """The subclass has the name of `stock_class`, which checkpoints and FSDP's wrap policies refer to."""

    @functools.wraps(stock_class.forward)  # Trainer inspects the signature
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, stock_class.forward, args, kwargs)

    def __reduce_ex__(self: Module, protocol: int) -> tuple:
        reduced: Any = stock_class.__reduce_ex__(self, max(protocol, 2))
        return (_allocate_module, (stock_class, wrapper), *reduced[2:]) if type(self) is subclass else reduced

    namespace = {name: getattr(stock_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"forward": forward, "__reduce_ex__": __reduce_ex__, "_backburn_wrapper": wrapper}
    subclass = type(stock_class)(stock_class.__name__, (stock_class,), namespace)  # type: ignore[misc]
    return subclass


def _allocate_module(stock_class: type, wrapper: ForwardWrapper) -> Module:
    """Pickled modules refer to this function, so its path and parameters must not change."""
    return object.__new__(_make_subclass(stock_class, wrapper))
