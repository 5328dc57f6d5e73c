"""Attention over a KV cache, and appending to one. The kernels are in `attn/decode`."""
