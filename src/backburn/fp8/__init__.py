"""FP8 casts, recipes and scale updates. These record no gradient; use the modules in `bb.nn` to train in FP8."""

from backburn.fp8.casts import dequantize, gelu, gelu_backward, layer_norm, quantize, rms_norm, swiglu, swiglu_backward
from backburn.fp8.formats import Quantized
from backburn.fp8.recipes import BlockScaling, CurrentScaling, DelayedScaling, Recipe, RowScaling
from backburn.fp8.scale_update import update_scales

__all__ = [
    "BlockScaling",
    "CurrentScaling",
    "DelayedScaling",
    "Quantized",
    "Recipe",
    "RowScaling",
    "dequantize",
    "gelu",
    "gelu_backward",
    "layer_norm",
    "quantize",
    "rms_norm",
    "swiglu",
    "swiglu_backward",
    "update_scales",
]
