"""The portable backend: plain Triton kernels for every GPU that Triton supports, and for its interpreter."""
