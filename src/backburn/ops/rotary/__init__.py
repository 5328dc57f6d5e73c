"""Rotary position embedding (RoPE) of Q and K, optionally fused with QK-norm."""
