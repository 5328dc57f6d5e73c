"""Attention in PyTorch operations. It is the specification of the kernels, and it runs CPU and float64 inputs."""
