"""Dropout seeds, and the Philox generator and dropout masks in both PyTorch and Triton."""
