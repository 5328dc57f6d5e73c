"""Gluon building blocks for persistent, warp-specialized Hopper kernels. None of them depends on an operator."""
