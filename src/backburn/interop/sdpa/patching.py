"""Replace `torch.nn.functional.scaled_dot_product_attention` with backburn's function.

PyTorch and backburn generate different dropout masks, so an activation checkpoint must recompute with the function that
its forward used, whatever is patched during the backward pass. A recomputation therefore overrides the process-wide
list of patches for its own thread. While the threads disagree, the installed function is `_dispatch_by_thread`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Self

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backburn.interop.sdpa.attention import get_native_sdpa, is_math_backend_forced, scaled_dot_product_attention
from backburn.interop.sdpa.recomputation import ContextFactory, RecomputationHooks, replace_attribute

_FUSED_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


class Patch:
    """The handle that `patch` returns. The original function is restored once every patch is undone, in any order."""

    def undo(self) -> None:
        with _lock:
            for patches in (_patches, *_recomputation_patches.values()):
                if self in patches:
                    patches.remove(self)
            _update_installed_function()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


class _ThreadState(threading.local):
    # torch 2.11's Dynamo reads a class attribute in preference to the thread's value, and cannot guard on the list.
    def __init__(self) -> None:
        self.patches: list[Patch] | None = None  # overrides `_patches` while this thread recomputes a checkpoint
        self.is_patched: bool | None = None  # `bool(patches)`, or None without an override


_patches: list[Patch] = []
_recomputation_patches: dict[int, list[Patch]] = {}  # keyed by `id`, for the recomputations in progress on all threads
_thread_state = _ThreadState()
_lock = threading.RLock()
_restore_stack = contextlib.ExitStack()
_original_function: Callable[..., Tensor] = F.scaled_dot_product_attention
_installed_function: Callable[..., Tensor] | None = None


def patch() -> Patch:
    """Replace `torch.nn.functional.scaled_dot_product_attention` with backburn's, immediately and process-wide.

    Call `.undo()` on the result, or use it in a `with` statement. An activation checkpoint recomputes with the
    implementation that its forward used.
    """
    new_patch = Patch()
    with _lock:
        _patches.append(new_patch)
        if _thread_state.patches is not None:
            _thread_state.patches.append(new_patch)
        _update_installed_function()
    return new_patch


def _is_thread_patched() -> bool:
    return len(_patches) > 0 if _thread_state.is_patched is None else _thread_state.is_patched


def _dispatch_by_thread(*args: object, **kwargs: object) -> Tensor:
    """Call the implementation that the current thread has selected."""
    function: Callable[..., Tensor] = scaled_dot_product_attention if _is_thread_patched() else _original_function
    return function(*args, **kwargs)


def _update_installed_function() -> None:
    """Install the function that `_patches` and `_recomputation_patches` require. The caller holds `_lock`."""
    global _installed_function, _original_function
    _thread_state.is_patched = None if _thread_state.patches is None else bool(_thread_state.patches)
    is_patched = [bool(patches) for patches in (_patches, *_recomputation_patches.values())]
    if not any(is_patched):
        _restore_stack.close()
        _installed_function = None
        return
    if _installed_function is None:
        _original_function = F.scaled_dot_product_attention
        _install_causal_bias_hook()
        _restore_stack.enter_context(_recomputation_hooks.acquire())
        _restore_stack.callback(setattr, F, "scaled_dot_product_attention", _original_function)
    function: Callable[..., Tensor] = scaled_dot_product_attention if all(is_patched) else _dispatch_by_thread
    if function is not _installed_function:
        F.scaled_dot_product_attention = _installed_function = function


def _install_causal_bias_hook() -> None:
    """Keep `CausalBias` working with a reference to PyTorch's function that was obtained before the patch.

    `CausalBias.__torch_function__` intercepts only the function that is currently in `torch.nn.functional`. Any other
    function would read the object's uninitialized storage as a float mask.
    """
    from torch.nn.attention.bias import CausalBias

    original_torch_function = vars(CausalBias)["__torch_function__"].__func__

    def redirect_native_sdpa(cls: type, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        function = F.scaled_dot_product_attention if function is get_native_sdpa() else function
        return original_torch_function(cls, function, *args, **kwargs)

    replace_attribute(_restore_stack, CausalBias, "__torch_function__", classmethod(redirect_native_sdpa))


def _capture_selection() -> ContextFactory:
    """Return a context that selects the implementation that a call on this thread would use now."""
    if _is_thread_patched():
        return functools.partial(_select_patched_function, is_math_backend_forced())
    return _select_original_function


def _select_original_function() -> contextlib.AbstractContextManager[None]:
    return _override_thread_patches([])


@contextlib.contextmanager
def _select_patched_function(was_math_backend_forced: bool) -> Iterator[None]:
    """Also restore the forward's SDPA backend selection, which decides whether the patched function falls back."""
    with _override_thread_patches([Patch()]), contextlib.ExitStack() as stack:
        if was_math_backend_forced != is_math_backend_forced():
            fused_backends = () if was_math_backend_forced else _FUSED_BACKENDS
            stack.enter_context(sdpa_kernel([SDPBackend.MATH, *fused_backends]))
        yield


@contextlib.contextmanager
def _override_thread_patches(patches: list[Patch]) -> Iterator[None]:
    outer_patches = _thread_state.patches
    try:
        with _lock:
            _thread_state.patches = _recomputation_patches[id(patches)] = patches
            _update_installed_function()
        yield
    finally:
        with _lock:
            _thread_state.patches = outer_patches
            del _recomputation_patches[id(patches)]
            _update_installed_function()


_recomputation_hooks = RecomputationHooks(_capture_selection, _select_original_function)
