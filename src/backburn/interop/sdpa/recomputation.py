"""Hooks that run an activation checkpoint's recomputation in a context that its forward captured.

A non-reentrant checkpoint recomputes in its frame's `recompute_fn`. A reentrant one, PyTorch's or another library's,
recomputes in the backward of an `autograd.Function`. The captured context is stored on the frame or the autograd node,
so it still applies after the hooks are removed.

The hooked classes are private to PyTorch. They are imported when the hooks are installed, so that a change to them
cannot break `import backburn`.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]


def replace_attribute(restore_stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """Set the attribute `name` of `owner` to `value` until `restore_stack` is closed."""
    if name in vars(owner):
        restore_stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        restore_stack.callback(delattr, owner, name)
    setattr(owner, name, value)


class RecomputationHooks:
    """Reference-counted hooks on PyTorch's checkpoint frames and `autograd.Function` nodes.

    Args:
        capture_context: Called when a checkpoint's forward starts. Returns the context of its recomputation.
        default_context: The context of a recomputation whose forward started while the hooks were not installed.
    """

    def __init__(self, capture_context: Callable[[], ContextFactory], default_context: ContextFactory) -> None:
        self._capture_context = capture_context
        self._default_context = default_context
        self._restore_stack = contextlib.ExitStack()
        self._reference_count = 0
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def acquire(self) -> Iterator[None]:
        """Keep the hooks installed during the block, and until the end of the backward pass that enters it."""
        self._add_reference()
        try:
            if torch._C._current_graph_task_id() != -1:
                self._retain_until_backward_ends()
            yield
        finally:
            self._remove_reference()

    def _retain_until_backward_ends(self) -> None:
        """Hold a reference until the current backward pass ends.

        Installing the hooks updates every subclass of `BackwardCFunction`, which is too slow to repeat for each node.
        """

        def release_reference() -> None:
            finalizer()

        self._add_reference()
        # A backward pass that raises frees its callbacks without calling them. The finalizer runs once in either case.
        finalizer = weakref.finalize(release_reference, self._remove_reference)
        torch.autograd.Variable._execution_engine.queue_callback(release_reference)

    def _add_reference(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                self._install_frame_hook()
                self._install_node_hooks()

    def _remove_reference(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._restore_stack.close()

    def _install_frame_hook(self) -> None:
        from torch.utils.checkpoint import _CheckpointFrame

        def get_recompute_fn(frame: _CheckpointFrame) -> Callable[..., object]:
            # A captured context is entered inside the default context, and so takes precedence.
            return _wrap_in_context(self._default_context, vars(frame)["recompute_fn"])

        def set_recompute_fn(frame: _CheckpointFrame, recompute_fn: Callable[..., object]) -> None:
            vars(frame)["recompute_fn"] = _wrap_in_context(self._capture_context(), recompute_fn)

        descriptor = property(get_recompute_fn, set_recompute_fn)
        replace_attribute(self._restore_stack, _CheckpointFrame, "recompute_fn", descriptor)

    def _install_node_hooks(self) -> None:
        from torch.autograd.function import BackwardCFunction

        # The autograd engine calls one of these methods by name. torch 2.11 has only `apply`.
        methods = {name: method for name, method in vars(BackwardCFunction).items() if name in ("apply", "apply_boxed")}

        def initialize_node(node: BackwardCFunction) -> None:
            # A strong reference would form a cycle, which keeps the saved tensors alive until a garbage collection.
            node_ref = weakref.ref(node)
            context = self._capture_context()
            for name, method in methods.items():
                setattr(node, name, functools.partial(_call_node_method, context, method, node_ref))

        replace_attribute(self._restore_stack, BackwardCFunction, "__init__", initialize_node)
        for name, method in methods.items():
            wrapped_method = _wrap_in_context(self._default_context, method)
            replace_attribute(self._restore_stack, BackwardCFunction, name, wrapped_method)


def _wrap_in_context(context: ContextFactory, function: Callable[..., object]) -> Callable[..., object]:
    def call_in_context(*args: object, **kwargs: object) -> object:
        with context():
            return function(*args, **kwargs)

    return call_in_context


def _call_node_method(
    context: ContextFactory, method: Callable[..., object], node_ref: Callable[[], object], *args: object
) -> object:
    with context():
        return method(node_ref(), *args)
