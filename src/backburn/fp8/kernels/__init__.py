"""The Triton kernels for FP8 and their host code. `fp8.reference` implements the same operations in PyTorch."""
