"""Attention masks. They are built on the device without synchronization, and reused across layers."""

from backburn.masks.constructors import (
    documents,
    from_dense,
    from_flashmask,
    from_function,
    global_window,
    key_padding,
    padding,
    prefix_lm,
    shared_prompt,
)
from backburn.masks.mask import Mask

__all__ = [
    "Mask",
    "documents",
    "from_dense",
    "from_flashmask",
    "from_function",
    "global_window",
    "key_padding",
    "padding",
    "prefix_lm",
    "shared_prompt",
]
