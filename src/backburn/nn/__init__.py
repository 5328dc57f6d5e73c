"""Modules. Each one that shares its name with a `torch.nn` module subclasses it, and has a compatible state dict."""

from backburn.nn.attention import MultiheadAttention
from backburn.nn.convert import cached_fp8_weights, to_fp8
from backburn.nn.fp8_all_gather import enable_fp8_all_gather
from backburn.nn.fused import NormLinear, NormMLP
from backburn.nn.layers import Dropout, LayerNorm, RMSNorm
from backburn.nn.linear import Linear

__all__ = [
    "Dropout",
    "LayerNorm",
    "Linear",
    "MultiheadAttention",
    "NormLinear",
    "NormMLP",
    "RMSNorm",
    "cached_fp8_weights",
    "enable_fp8_all_gather",
    "to_fp8",
]
