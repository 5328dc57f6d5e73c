"""Transformer-training kernels for PyTorch."""

from backburn import fp8, interop, masks, nn, parallel
from backburn.attn import flop_count as _flop_count  # noqa: F401 (the import registers the FLOP formulas)
from backburn.attn.interface import attention, attention_dropout_mask, explain, varlen_attention
from backburn.attn.kv_cache.interface import attention_with_kv_cache
from backburn.attn.shards import attention_backward, attention_forward, merge_attention
from backburn.blocks.gated_mlp import gated_mlp
from backburn.experts.interface import grouped_gemm, moe
from backburn.interop.context_parallel import enable_context_parallel
from backburn.interop.optimize import optimize_model
from backburn.losses.cross_entropy.interface import cross_entropy
from backburn.losses.linear.interface import linear_cross_entropy
from backburn.matmul.interface import gemm
from backburn.ops.activation.interface import geglu, gelu, swiglu
from backburn.ops.dropout.interface import dropout, dropout_mask, native_dropout, native_dropout_backward
from backburn.ops.norm.interface import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from backburn.ops.rotary.interface import apply_rotary
from backburn.ops.softmax.interface import softmax
from backburn.ops.transpose.interface import transpose
from backburn.runtime.backends import backend
from backburn.runtime.recording import record_calls

__version__ = "0.1.0"
__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_dropout_mask",
    "attention_forward",
    "attention_with_kv_cache",
    "backend",
    "cross_entropy",
    "dropout",
    "dropout_mask",
    "enable_context_parallel",
    "explain",
    "fp8",
    "gated_mlp",
    "geglu",
    "gelu",
    "gemm",
    "grouped_gemm",
    "interop",
    "layer_norm",
    "linear_cross_entropy",
    "masks",
    "merge_attention",
    "moe",
    "native_dropout",
    "native_dropout_backward",
    "nn",
    "optimize_model",
    "parallel",
    "record_calls",
    "rms_norm",
    "softmax",
    "swiglu",
    "transpose",
    "varlen_attention",
]
