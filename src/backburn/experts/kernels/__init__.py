"""The kernels of the experts, and the two passes that launch them."""
