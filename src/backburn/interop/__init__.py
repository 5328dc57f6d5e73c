"""Drop-in replacements for the attention APIs of other libraries.

`backburn.interop.transformers` must be imported explicitly, because it imports transformers.
"""

from backburn.interop import flash_attn, flashmask, sdpa

__all__ = ["flash_attn", "flashmask", "sdpa"]
