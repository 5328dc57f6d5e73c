"""Let the layers of a decoding step skip the adapter, since generation is bound by CPU overhead."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backburn.attn.kv_cache.step import describe_call
from backburn.interop.transformers.mask import ModelMask

type _AttentionFunction = Callable[..., tuple[Tensor, None]]


def repeat_decoding_calls(compute_attention: _AttentionFunction) -> _AttentionFunction:
    """Make a layer repeat the launches of an earlier one with the same class, mask, options and layouts."""

    @functools.wraps(compute_attention)
    def run_layer(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        is_eager_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        has_indices = options.get("indices") is not None  # the layers may share one buffer for their own indices
        if has_indices or not (is_eager_inference and type(attention_mask) is ModelMask and type(query) is Tensor):
            return compute_attention(module, query, key, value, attention_mask, **options)
        step = attention_mask.step_attention
        sinks = options.pop("s_aux", None)
        call = *describe_call(query, key, value, sinks, options), type(module)
        if forward := step.find_forward(call):
            return forward(query, key, value, sinks), None
        adapter = functools.partial(
            compute_attention, module, query, key, value, attention_mask, s_aux=sinks, **options
        )
        return step.run_adapter(adapter, call, options)

    return run_layer
