"""Persistent, warp-specialized attention kernels in Gluon for Hopper GPUs (H100 and H200)."""
