"""The decoding kernels, a split-KV forward for few queries and for KV caches. They run on every supported GPU."""
