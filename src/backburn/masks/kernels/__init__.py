"""The Triton code that builds masks, and evaluates them inside the attention kernels."""
