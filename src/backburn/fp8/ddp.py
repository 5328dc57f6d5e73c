"""Exclude delayed-scaling state from the buffer broadcast that DDP runs before each forward.

DDP's initial broadcast includes the state. Later ones would overwrite the scales of ranks that do not share an amax,
and modify a tensor that a compiled backward has saved.
"""

import weakref

from torch.nn.parallel import DistributedDataParallel

STATE_NAMES = "fp8_scale", "fp8_amax_history"
_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def register_wrapper(wrapper: DistributedDataParallel) -> None:
    """Exclude the state from `wrapper`'s broadcasts, starting with its first call."""
    _wrappers.add(wrapper)
    wrapper.register_forward_pre_hook(_exclude_state)


def exclude_state_from_broadcasts() -> None:
    """Call this when ranks' states may diverge, since calling `wrapper.forward` directly bypasses the pre-hook."""
    for wrapper in list(_wrappers):
        _exclude_state(wrapper)


def _exclude_state(wrapper: DistributedDataParallel, *_: object) -> None:
    """A forward pre-hook. A pickled wrapper refers to it by its module and name."""
    # The names are recomputed because compiling or checkpointing a submodule changes them.
    buffers = dict(wrapper.module.named_buffers())
    ignored_names = wrapper.parameters_to_ignore | {name for name in buffers if name.split(".")[-1] in STATE_NAMES}
    wrapper.parameters_to_ignore = ignored_names
    # DDP tests this list before it rebuilds it, and fails if only the rebuilt one is empty.
    wrapper.modules_buffers = [buffer for name, buffer in buffers.items() if name not in ignored_names]
