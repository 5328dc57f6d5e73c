"""Detect padding and document boundaries in a 4-D `attention_mask`, in time linear in the sequence length."""

import torch
from torch import Tensor

from backburn.masks import Mask

_MASKED_BIAS = -1e3  # users also mask with -1e4 and -1e9, and any of these underflows the softmax


def convert_to_bool(mask: Tensor) -> Tensor:
    """Return where a bool or additive `mask` lets a query attend to a key."""
    return mask if mask.dtype == torch.bool else mask > _MASKED_BIAS


def inspect_user_mask(
    mask: Mask | Tensor, seqlen_q: int, seqlen_k: int, q_offset: int | Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return which queries attend to themselves, as `[B, Sq]`, and which rows have boundaries, as `[B, 1]`.

    A row has a boundary where a token does not attend to its predecessor, and neither is padding. Document masks and
    tree masks have boundaries. Padding, causal, sliding-window and prefix masks have none.
    """
    mask_rows, mask_columns = mask_lengths = tuple(mask.shape[-2:])
    if mask_rows not in (None, 1, seqlen_q) or mask_columns not in (None, 1, seqlen_k):
        raise ValueError(
            f"attention_mask must have the query and key lengths {(seqlen_q, seqlen_k)}, got {mask_lengths}"
        )
    query_indices = torch.arange(seqlen_q, device=device)
    if isinstance(mask, Tensor):
        dense = mask[(None,) * (4 - mask.dim())].expand(-1, -1, seqlen_q, seqlen_k)
        # Query 0 is at the position of the last key that it attends to, among those that leave keys for the other
        # queries. That is not always `seqlen_k - seqlen_q`, because a static cache ends with unused keys.
        first_row = convert_to_bool(dense[:, :, 0, : seqlen_k - seqlen_q + 1])
        offset = (first_row * torch.arange(first_row.shape[2], device=device)).amax()
        if mask_rows == 1:
            offset = torch.full_like(offset, seqlen_k - seqlen_q)
        key_indices = _pair_with_predecessors(query_indices + offset)
        attends = convert_to_bool(dense[:, :, query_indices[:, None], key_indices])
    else:
        query_offset = seqlen_k - seqlen_q if q_offset is None else q_offset

        def evaluate_row(q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            # A static cache's offset is a 0-D tensor, which works in the same arithmetic as an int.
            return mask._evaluate(q_idx, kv_idx, query_offset)[:, :, 0]  # type: ignore[arg-type]

        key_indices = _pair_with_predecessors(query_indices + query_offset)
        attends = torch.vmap(evaluate_row, out_dims=2)(query_indices[:, None], key_indices)
    is_valid, attends_to_predecessor = attends.any(1).unbind(2)
    is_boundary = is_valid[:, 1:] & is_valid[:, :-1] & ~attends_to_predecessor[:, 1:]
    return is_valid, is_boundary.any(1, keepdim=True)


def _pair_with_predecessors(key_indices: Tensor) -> Tensor:
    return torch.stack([key_indices, (key_indices - 1).clamp_min(0)], 1)
