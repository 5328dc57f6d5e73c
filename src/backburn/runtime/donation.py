"""Let a backward pass reuse the memory of its saved tensors, as a compiled backward pass does."""

from typing import Any

import torch

from backburn.runtime import torch_private
from backburn.runtime.replay.cache import needs_dispatcher


def donate_saved_tensors(ctx: Any, tensors: tuple) -> bool:
    """Return whether a backward pass may overwrite the saved tensors of `ctx`, and if so release them from `ctx`.

    `tensors` are the pass's arguments, including the saved tensors. The operators' schemas declare no such write, so
    this is False whenever a compiler or a mode sees the call.
    """
    if needs_dispatcher(tensors) or torch_private.is_graph_retained() or torch.is_grad_enabled():
        return False
    # Autograd releases them only if the node and its hooks succeed. A retry after an exception must raise too.
    ctx.maybe_clear_saved_tensors()
    return True
