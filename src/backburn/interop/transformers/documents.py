"""Find document boundaries in a packed batch. Tensors are `[B, S]`, and no function synchronizes with the GPU."""

import torch
from torch import Tensor


def normalize_positions(position_ids: Tensor | None) -> Tensor | None:
    """Return a model's `position_ids` as `[B, S]`, or None unless transformers uses their layout for text."""
    if position_ids is None:
        return None
    if position_ids.dim() < 3:
        return torch.atleast_2d(position_ids)
    if position_ids.shape[0] == 3:  # in multimodal RoPE, only a document's first token is at 0 on all three axes
        return get_token_indices((position_ids == 0).all(0))
    # With four rows, the text positions precede the three axes of multimodal RoPE.
    return position_ids[0] if position_ids.shape[0] in (1, 4) else None


def find_starts_without_mask(position_ids: Tensor, padding_position: int | None) -> tuple[Tensor, Tensor]:
    """Return True at the first token of each document after a row's first, and at each restart that is ambiguous.

    Documents start at the row's minimum position, except that the first may start anywhere. A row is packed if its
    other positions increase by one, or if they increase by any amount and the row returns to an earlier start. A row
    that returns to a start but is not packed is ambiguous, and any other row is one document.

    `padding_position` is the `padding_idx` of a model whose positions start after it, such as RoBERTa.
    """
    has_previous = _make_column_indices(position_ids) > 0
    previous_positions = position_ids.roll(1, 1)
    min_position = position_ids.amin(1, keepdim=True)
    is_start = position_ids == min_position
    if padding_position is not None:
        is_first_position = (position_ids == padding_position + 1) & (min_position == padding_position)
        is_start = is_start | (is_first_position & ~(has_previous & (previous_positions == padding_position)))
    is_repeated_start = (is_start & (is_start.cumsum(1) > 1)) | (position_ids == position_ids[:, :1])
    is_return = has_previous & is_repeated_start & (position_ids < previous_positions)
    is_unconstrained = is_start | ~has_previous
    is_consecutive = (is_unconstrained | (position_ids == previous_positions + 1)).all(1, keepdim=True)
    is_increasing = (is_unconstrained | (position_ids > previous_positions)).all(1, keepdim=True)
    is_constant = (position_ids == min_position).all(1, keepdim=True)
    is_packed = (is_consecutive & ~is_constant) | (is_increasing & is_return.any(1, keepdim=True))
    return is_start & has_previous & is_packed, is_return & ~is_packed


def find_starts_with_mask(position_ids: Tensor, is_valid: Tensor) -> Tensor:
    """Return True at the first token of each document after a row's first. `is_valid` is False at padding.

    A row is packed only if its valid positions are runs that increase by one from a common start position, and they
    decrease somewhere. Any other row is one document.
    """
    position_ids, is_valid = torch.broadcast_tensors(position_ids, is_valid)
    last_valid_indices = torch.where(is_valid, _make_column_indices(is_valid), 0).cummax(1).values
    previous_positions = position_ids.gather(1, last_valid_indices).roll(1, 1)
    has_previous = is_valid & (is_valid.cumsum(1) > 1)
    start_position = position_ids.gather(1, is_valid.int().argmax(1, keepdim=True))
    is_start = has_previous & (position_ids == start_position)
    is_regular = (is_start | (position_ids == previous_positions + 1) | ~has_previous).all(1, keepdim=True)
    has_decrease = (has_previous & (position_ids < previous_positions)).any(1, keepdim=True)
    return is_start & is_regular & has_decrease


def find_id_changes(document_ids: Tensor) -> Tensor:
    """Return True at each token whose id differs from that of the previous token."""
    return (document_ids != document_ids.roll(1, 1)) & (_make_column_indices(document_ids) > 0)


def get_token_indices(is_start: Tensor) -> Tensor:
    """Return each token's distance from the last True in `is_start`, or from the start of its row if there is none."""
    indices = _make_column_indices(is_start)
    return indices - torch.where(is_start, indices, 0).cummax(1).values


def split_into_chunks(document_ids: Tensor, chunk_size: int, is_valid: Tensor | None) -> Tensor:
    """Return ids for chunks of `chunk_size` tokens, counted from each document's first token that is not padding."""
    is_start = find_id_changes(document_ids)
    if is_valid is not None:
        is_start, is_valid = torch.broadcast_tensors(is_start, is_valid)
        earlier_valid_count = is_valid.cumsum(1) - is_valid.long()
        is_first_or_padding = earlier_valid_count == torch.where(is_start, earlier_valid_count, 0).cummax(1).values
        is_start = is_start | is_first_or_padding
    return (get_token_indices(is_start) % chunk_size == 0).cumsum(1)


def convert_offsets_to_ids(cu_seq_lens_q: Tensor | None, cu_seq_lens_k: Tensor | None, query: Tensor) -> Tensor:
    """Return the document id of each token of `query`. The offsets index the tokens of the flattened batch."""
    if cu_seq_lens_q is None or cu_seq_lens_k is None or cu_seq_lens_q.shape != cu_seq_lens_k.shape:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must both be provided, with the same shape")
    batch_size, seqlen, *_ = query.shape
    token_count = batch_size * seqlen
    torch._assert_async(
        (cu_seq_lens_q == cu_seq_lens_k).all() & (cu_seq_lens_q.diff() >= 0).all() & (cu_seq_lens_q[-1] == token_count),
        "cu_seq_lens_q and cu_seq_lens_k must be equal, must not decrease, and must end at the number of tokens",
    )
    offsets = cu_seq_lens_q.to(query.device).contiguous()
    token_indices = torch.arange(token_count, device=query.device)
    return torch.searchsorted(offsets, token_indices, right=True).view(batch_size, seqlen)


def _make_column_indices(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)
