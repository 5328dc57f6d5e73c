"""The sublayers of a transformer as single autograd nodes, in 16 bits or FP8."""
