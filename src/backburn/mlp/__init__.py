"""The steps of an MLP from its input to its hidden, and their gradients, fused into the GEMMs or unfused."""
