"""Convert a `ModelMask` for an attention module that keeps its own implementation in a converted model."""

import torch
from torch import Tensor, nn
from transformers.utils.generic import is_flash_attention_requested

from backburn.interop.transformers.mask import ModelMask


def convert_masks(
    implementation: str, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """A forward pre-hook. Pickled models refer to it, so its path and parameters must not change."""
    hidden_states = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)

    def convert(value: object) -> object:
        if not isinstance(value, ModelMask) or hidden_states is None:
            return value
        return _convert_mask(value, implementation, hidden_states)

    return tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()}


def _convert_mask(model_mask: ModelMask, implementation: str, hidden_states: Tensor) -> Tensor | None:
    if is_flash_attention_requested(requested_attention_implementation=implementation):
        return model_mask.padding_mask  # the layer passes causality and its window as keywords
    is_unmasked = _make_dense_mask(model_mask, hidden_states.device)
    if implementation == "sdpa":
        return is_unmasked
    return torch.where(is_unmasked, hidden_states.new_zeros(()), torch.finfo(hidden_states.dtype).min)


def _make_dense_mask(model_mask: ModelMask, device: torch.device) -> Tensor:
    seqlen_q, seqlen_k = model_mask.shape[2:]
    q_offset = seqlen_k - seqlen_q if model_mask.q_offset is None else model_mask.q_offset
    q_idx = torch.arange(seqlen_q, device=device)
    kv_idx = torch.arange(seqlen_k, device=device)
    distance = q_idx[:, None] + q_offset - kv_idx
    is_unmasked = distance.new_ones((), dtype=torch.bool).expand(model_mask.shape)
    window_left, window_right = model_mask.window
    if window_left is not None:
        is_unmasked = is_unmasked & (distance <= window_left)
    if window_right is not None:
        is_unmasked = is_unmasked & (distance >= -window_right)
    if model_mask.mask is not None:
        # A static cache's offset is a 0-D tensor, which works in the same arithmetic as an int.
        is_unmasked = is_unmasked & model_mask.mask.to(device)._evaluate(q_idx, kv_idx, q_offset)  # type: ignore[arg-type]
    return is_unmasked.contiguous()
