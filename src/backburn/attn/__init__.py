"""Fused attention: the public functions, their operators and the three backends."""
