"""The `steps` suites: the forward and backward pass of whole causal language models, against other training stacks."""
