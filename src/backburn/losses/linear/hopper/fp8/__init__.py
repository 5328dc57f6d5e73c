"""Linear cross-entropy in FP8 on the Hopper GEMM, with one scale for `x` and one for the weight."""
