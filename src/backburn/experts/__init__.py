"""Mixture of experts and the grouped GEMM."""
