"""Convert transformers' mask functions to sliding windows and compact masks.

A mask function is a predicate of `(batch_idx, head_idx, q_idx, kv_idx)` that `masking_utils` builds from nested
closures. This module recognizes each closure by the function that created it, and reads its captured variables. Any
other term is evaluated to a mask of one bit per score.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from backburn import masks
from backburn.masks import Mask

type MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
type Window = tuple[int | None, int | None]  # `(left, right)`, as in `bb.attention`

UNBOUNDED_WINDOW: Window = (None, None)


class MaskRegion(NamedTuple):
    """The queries and keys of one forward pass. The offsets are their first positions in the whole sequence."""

    batch_size: int
    seqlen_q: int
    seqlen_k: int
    q_offset: int | Tensor
    kv_offset: int
    device: torch.device | str


class ParsedMaskFunction(NamedTuple):
    """A mask function as the intersection of a window, documents, chunks and the remaining terms."""

    window: Window
    evaluated_masks: list[Mask]
    document_ids: Tensor | None = None  # transformers derives these from `position_ids`
    chunk_size: int | None = None
    chunk_mask: Mask | None = None  # applies only if each row is one document


def parse_mask_function(mask_function: MaskFunction, region: MaskRegion) -> ParsedMaskFunction:
    terms = _flatten_conjunction(mask_function)
    is_packed = any(_inspect_closure(term)[0] == "packed_sequence_mask_function" for term in terms)
    windows = []
    evaluated_masks = []
    document_ids = chunk_size = chunk_mask = None
    for term in terms:
        match _inspect_closure(term):
            case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if region.seqlen_q == region.seqlen_k:
                document_ids = ids
            case "chunked_overlay", {"chunk_size": size, "left_padding": left_padding} if chunk_size is None:
                chunk_size = size
                chunk_mask = _make_chunk_mask(size, left_padding, region)
            case _ if (window := _parse_window(term, is_packed)) is not None:
                windows.append(window)
            case _:
                evaluated_masks.append(evaluate_mask_function(term, region))
    return ParsedMaskFunction(_intersect_windows(windows), evaluated_masks, document_ids, chunk_size, chunk_mask)


def evaluate_mask_function(mask_function: MaskFunction, region: MaskRegion) -> Mask:
    """Return `mask_function` over `region` as a mask of one bit per score."""
    offset_function = masking_utils.add_offsets_to_mask_function(mask_function, region.q_offset, region.kv_offset)
    return masks.from_function(
        offset_function, region.batch_size, None, region.seqlen_q, region.seqlen_k, region.device
    )


def _inspect_closure(mask_function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """Return the name of the function in `masking_utils` that created `mask_function`, and the captured variables.

    Both are empty for a function from another module, and under `torch.compile`, which cannot inspect a closure.
    """
    if torch.compiler.is_compiling() or getattr(mask_function, "__globals__", None) is not vars(masking_utils):
        return "", {}
    code = mask_function.__code__
    cells = mask_function.__closure__ or ()
    variables = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
    return code.co_qualname.partition(".")[0], variables


def _flatten_conjunction(mask_function: MaskFunction) -> list[MaskFunction]:
    """Return the terms of nested `and_masks` calls."""
    match _inspect_closure(mask_function):
        case "and_masks", {"mask_functions": operands}:
            return [term for operand in operands for term in _flatten_conjunction(operand)]
    return [mask_function]


def _parse_window(term: MaskFunction, is_packed: bool) -> Window | None:
    """Return the window that is equivalent to `term`, or None if `term` is not a recognized window."""
    if term is masking_utils.causal_mask_function:
        return None, 0
    if term is masking_utils.bidirectional_mask_function:
        return UNBOUNDED_WINDOW
    match _inspect_closure(term):
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return size - 1, None
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
            return size, size
        case "remap_positions_for_packed_sequence", {"mask_function": inner_function} if is_packed:
            # Within a document, the difference of two positions equals that of their indices, so a window is unchanged.
            windows = []
            for inner_term in _flatten_conjunction(inner_function):
                if (window := _parse_window(inner_term, is_packed)) is None:
                    return None
                windows.append(window)
            return _intersect_windows(windows)
    return None


def _intersect_windows(windows: list[Window]) -> Window:
    left_bounds = [left for left, _ in windows if left is not None]
    right_bounds = [right for _, right in windows if right is not None]
    return min(left_bounds) if left_bounds else None, min(right_bounds) if right_bounds else None


def _make_chunk_mask(chunk_size: int, left_padding: Tensor, region: MaskRegion) -> Mask:
    """Return the block-diagonal mask of chunked attention, in which each row's chunks start after `left_padding`."""
    key_positions = torch.arange(region.seqlen_k, device=region.device) + region.kv_offset
    # Each key is attended to by the queries from `query_starts` to `query_starts + chunk_size`.
    query_starts = key_positions - (key_positions - left_padding[:, None]) % chunk_size - region.q_offset
    startend_row_indices = torch.stack([query_starts + chunk_size, query_starts], 2)[:, None]
    return masks.from_flashmask(startend_row_indices, causal=False)
