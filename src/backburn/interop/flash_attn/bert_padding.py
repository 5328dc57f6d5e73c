"""Four helper functions of `flash_attn.bert_padding`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Gather the tokens of the `[B, S, ...]` tensor `hidden_states` that are nonzero in either `[B, S]` mask.

    This synchronizes with the GPU, because the output's shape depends on the masks.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, `max_seqlen`, and each sequence's number of
        tokens in `attention_mask`.
    """
    is_used = _normalize_token_mask("attention_mask", attention_mask, hidden_states)
    is_kept = is_used
    if unused_mask is not None:
        is_kept = is_used | _normalize_token_mask("unused_mask", unused_mask, hidden_states)
    indices = is_kept.flatten().nonzero()[:, 0]
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    seqlens = F.pad(is_kept.sum(1), (1, 0))  # the leading zero also defines `max` for an empty batch
    cu_seqlens = seqlens.cumsum(0, dtype=torch.int32)
    return tokens, indices, cu_seqlens, int(seqlens.max()), is_used.sum(1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Invert `unpad_input`, with zeros at the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Gather the rows of `input` at the 1-D `indices`."""
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatter the rows of `values` to the 1-D `indices` of a zero tensor with `first_axis_dim` rows."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def _normalize_token_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(f"{name} must be [batch, seqlen] = {tuple(hidden_states.shape[:2])}, got {tuple(mask.shape)}")
    return mask.bool()
