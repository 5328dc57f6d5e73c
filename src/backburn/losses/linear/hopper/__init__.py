"""Linear cross-entropy on the Hopper GEMM."""
