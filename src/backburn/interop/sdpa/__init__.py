"""A drop-in for PyTorch's `scaled_dot_product_attention` (SDPA), and `patch`, which installs it process-wide."""

from backburn.interop.sdpa.attention import scaled_dot_product_attention
from backburn.interop.sdpa.patching import Patch, patch

__all__ = ["Patch", "patch", "scaled_dot_product_attention"]
