"""A persistent, warp-specialized GEMM for Hopper, whose epilogue is a function that the caller passes in."""
