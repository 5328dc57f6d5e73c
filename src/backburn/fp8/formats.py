"""The module path under which pickles store `Quantized`."""

from backburn.quantization.formats import Quantized

# `torch.load(weights_only=True)` matches an allowed class by its `__module__`, so the name alone would not suffice.
Quantized.__module__ = __name__
