"""Recognize the patterns in a module's `forward`, and run fused operators in their place."""
