"""The public mask constructors. In their docstrings, `i` is a query index and `j` is a key index."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from backburn.masks.build import make_dense_rules, pack_bits
from backburn.masks.mask import Mask, Shape
from backburn.masks.rules import MAX_POSITION, QUERIES_PER_WORD, Rules, make_masked_intervals, split_query_indices
from backburn.runtime.backends import get_forced_backend
from backburn.runtime.tensor_utils import cdiv
from backburn.runtime.validation import (
    INTEGER_DTYPES,
    normalize_count,
    normalize_int,
    normalize_to_4d,
    validate_bool,
    validate_tensor,
)


def key_padding(valid: Tensor) -> Mask:
    """Return a key padding mask, for left padding, right padding or padding at any positions.

    Args:
        valid: A bool `[B, Sk]`. Every query attends to the keys where it is True.
    """
    _validate_padding_flags("valid", valid)
    batch_size, seqlen_k = valid.shape
    rules = make_dense_rules(valid[:, None, None], get_forced_backend())
    return Mask(rules, Shape(batches=batch_size, keys=seqlen_k), is_key_only=True)


def padding(q_valid: Tensor, k_valid: Tensor) -> Mask:
    """Return a mask in which valid queries attend to valid keys. The output for a padding query is 0.

    Args:
        q_valid: A bool `[B, Sq]` that is False for padding queries.
        k_valid: A bool `[B, Sk]` that is False for padding keys.
    """
    _validate_padding_flags("q_valid", q_valid)
    _validate_padding_flags("k_valid", k_valid)
    if q_valid.shape[0] != k_valid.shape[0] or q_valid.device != k_valid.device:
        raise ValueError(
            "k_valid must have q_valid's batch size and device, "
            f"got k_valid {_format_tensor(k_valid)} and q_valid {_format_tensor(q_valid)}"
        )
    forced_backend = get_forced_backend()
    rules = Rules(
        masked_intervals=make_dense_rules(k_valid[:, None, None], forced_backend).masked_intervals,
        bitmask=pack_bits(q_valid[:, None, :, None], forced_backend),
    )
    return Mask(rules, Shape(batches=q_valid.shape[0], queries=q_valid.shape[1], keys=k_valid.shape[1]))


def documents(ids: Tensor) -> Mask:
    """Return a block-diagonal mask for packed documents. For a language model, also pass `causal=True` to attention.

    Args:
        ids: An integer `[B, S]`. Each run of equal IDs is a document, and a query attends only to its own document.
    """
    _validate_ids("ids", ids)
    batch_size, seqlen = ids.shape
    run_ids = _compute_run_ids(_find_run_boundaries(ids))
    run_starts = torch.searchsorted(run_ids, run_ids)
    intervals = make_masked_intervals(0, run_starts[:, None], _find_run_stops(run_ids)[:, None], MAX_POSITION)
    return Mask(Rules(masked_intervals=intervals), Shape(batches=batch_size, queries=seqlen, keys=seqlen))


def prefix_lm(lengths: Tensor, *, length: int | None = None) -> Mask:
    """Return a prefix-LM mask, in which a query attends to key `j` if `j <= i or j < lengths[b]`.

    Here `i` is the query's position among the keys: its index plus the call's `q_offset`.

    Args:
        lengths: An integer `[B]` that holds the length of each bidirectional prefix.
        length: The number of queries and of keys. With None, the mask applies to any lengths.
    """
    validate_tensor("lengths", lengths, INTEGER_DTYPES, "an integer tensor")
    if lengths.dim() != 1:
        raise ValueError(f"lengths must be [batch], got shape {tuple(lengths.shape)}")
    length = _normalize_length(length)
    # A window's `(q_start, kv_start, left, right)` has the same layout as the four bounds of two intervals.
    windows = make_masked_intervals(0, lengths[:, None, None], MAX_POSITION, 0)
    return Mask(Rules(windows=windows), Shape(batches=lengths.shape[0], queries=length, keys=length))


def shared_prompt(ids: Tensor, branch: Tensor) -> Mask:
    """Return a causal document mask in which each answer attends to the prompt and itself, but to no other answer.

    Args:
        ids: An integer `[B, S]`. Each run of equal IDs is a document.
        branch: An integer `[B, S]` that is 0 in a prompt, and a distinct nonzero number in each of its answers.
    """
    _validate_ids("ids", ids)
    _validate_ids("branch", branch)
    if branch.shape != ids.shape or branch.device != ids.device:
        raise ValueError(
            "branch must have the shape and device of ids, "
            f"got branch {_format_tensor(branch)} and ids {_format_tensor(ids)}"
        )
    batch_size, seqlen = ids.shape
    positions = torch.arange(seqlen, device=ids.device)
    is_document_start = _find_run_boundaries(ids)
    document_stops = _find_run_stops(_compute_run_ids(is_document_start))
    branch_stops = _find_run_stops(_compute_run_ids(is_document_start | _find_run_boundaries(branch)))
    # If `branch` never decreases within a document, each answer is one run. The intervals then express the whole mask,
    # so no block needs the slower comparison of segment IDs.
    is_sorted = (is_document_start | (branch >= branch.roll(1, 1)) | (positions == 0)).all(1, keepdim=True)
    stops = torch.where(is_sorted & (branch != 0), branch_stops, document_stops)[:, None]
    rules = Rules(
        masked_intervals=make_masked_intervals(0, positions.expand_as(stops), stops, MAX_POSITION),
        segment_ids=branch.to(torch.int64, copy=True, memory_format=torch.contiguous_format)[:, None, None],
    )
    return Mask(rules, Shape(batches=batch_size, queries=seqlen, keys=seqlen))


def global_window(n_global: int, window: int, *, length: int | None = None) -> Mask:
    """Return a sliding-window mask with global tokens: `i < n_global or j < n_global or abs(i - j) <= window`.

    Here `i` is the query's position among the keys: its index plus the call's `q_offset`. The mask holds no tensor, so
    it works on any device.

    Args:
        n_global: The number of leading tokens that attend to all tokens, and to which all tokens attend.
        window: The number of neighbors on each side to which every other token attends.
        length: The number of queries and of keys. With None, the mask applies to any lengths.
    """
    n_global = normalize_int("n_global", n_global, "an int")
    window = normalize_int("window", window, "an int")
    if n_global < 0 or window < 0:
        raise ValueError(f"n_global and window must be at least 0, got {n_global} and {window}")
    length = _normalize_length(length)
    clamped_window = min(n_global, MAX_POSITION), min(window, MAX_POSITION)
    return Mask(Rules(), Shape(queries=length, keys=length), global_windows=(clamped_window,))


def from_flashmask(startend_row_indices: Tensor, causal: bool) -> Mask:
    """Return the mask for FlashMask's column-wise representation, which lists intervals of masked queries for each key.

    Args:
        startend_row_indices: An integer `[B, 1 or Hkv or H, Sk, n]`. With `x0`, `x1`, ... its last dimension, query `i`
            is masked where:

            - causal, n = 1: `i >= x0`
            - causal, n = 2: `x0 <= i < x1`
            - not causal, n = 2: `i >= x0 or i < x1`
            - not causal, n = 4: `x0 <= i < x1 or x2 <= i < x3`
        causal: Selects the format above. If it is True, attention also applies `causal=True`.
    """
    validate_tensor("startend_row_indices", startend_row_indices, INTEGER_DTYPES, "an integer tensor")
    validate_bool("causal", causal)
    shape = tuple(startend_row_indices.shape)
    short_bound_count, full_bound_count = (1, 2) if causal else (2, 4)
    if len(shape) != 4 or shape[3] not in (short_bound_count, full_bound_count):
        raise ValueError(
            f"startend_row_indices must be [batch, heads, keys, {short_bound_count} or {full_bound_count}] "
            f"with causal={causal}, got shape {shape}"
        )
    batch_size, num_heads, seqlen_k, bound_count = shape
    bounds = startend_row_indices.unbind(3)
    if bound_count == full_bound_count:
        intervals = make_masked_intervals(*bounds)
    else:
        intervals = make_masked_intervals(bounds[0], MAX_POSITION, 0, 0 if causal else bounds[1])
    return Mask(Rules(masked_intervals=intervals), Shape(batches=batch_size, heads=num_heads, keys=seqlen_k), causal)


def from_dense(visible: Tensor) -> Mask:
    """Return the mask for a dense bool tensor. It is stored with one bit for each score.

    Args:
        visible: A bool tensor, broadcastable to `[B, H, Sq, Sk]`, that is True where a query attends to a key.
    """
    validate_tensor("visible", visible, (torch.bool,), "a bool tensor")
    visible = normalize_to_4d("visible", visible)
    rules = make_dense_rules(visible, get_forced_backend())
    return Mask(rules, get_dense_shape(visible), is_key_only=rules.bitmask is None)


def get_dense_shape(x: Tensor) -> Shape:
    """Return the shape of a 4-D mask or bias tensor. A length of 1 is broadcast, so it becomes None."""
    batch_size, num_heads, seqlen_q, seqlen_k = x.shape
    return Shape(batch_size, num_heads, None if seqlen_q == 1 else seqlen_q, None if seqlen_k == 1 else seqlen_k)


def from_function(
    fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Sq: int,
    Sk: int,
    device: torch.device | str | None = None,
) -> Mask:
    """Return the mask for a FlexAttention `mask_mod`. It is evaluated in chunks, and stored with one bit per score.

    Args:
        fn: A function `fn(b, h, i, j)` of index tensors that returns True where the query attends to the key.
        B: The batch size. None or 1 is broadcast, and `fn` then receives `b = 0`.
        H: The number of heads. None or 1 is broadcast, and `fn` then receives `h = 0`.
        Sq: The number of queries.
        Sk: The number of keys.
        device: The device of the index tensors and of the mask.
    """
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex  # slow to import

    if not callable(fn):
        raise TypeError(f"fn must be a function of (b, h, i, j), got {type(fn).__name__}")
    batch_size = 1 if B is None else normalize_count("B", B)
    num_heads = 1 if H is None else normalize_count("H", H)
    seqlen_q = normalize_count("Sq", Sq)
    seqlen_k = normalize_count("Sk", Sk)
    batch_idx = torch.arange(batch_size, device=device)
    head_idx = torch.arange(num_heads, device=device)
    kv_idx = torch.arange(seqlen_k, device=device)
    for mapped_index in (3, 2, 1, 0):
        fn = torch.vmap(fn, tuple(0 if index == mapped_index else None for index in range(4)))

    def compute_bitmask(q_idx: Tensor) -> Tensor:
        with TransformGetItemToIndex():  # FlexAttention uses this too, so that `table[i]` works under vmap
            visible = fn(batch_idx, head_idx, q_idx.long(), kv_idx)
        validate_tensor("fn's result", visible, (torch.bool,), "a bool tensor")
        if visible.dim() != 4:
            raise ValueError(f"fn must return one bool for each (b, h, i, j), got shape {tuple(visible.shape[4:])}")
        return pack_bits(visible, get_forced_backend())

    bitmask = kv_idx.new_empty(batch_size, num_heads, cdiv(seqlen_q, QUERIES_PER_WORD), seqlen_k, dtype=torch.int32)
    if bitmask.numel() and torch.compiler.is_compiling():
        # The compiler fuses `fn` with the bit packing, so no bool tensor is materialized and no chunks are needed.
        bitmask = compute_bitmask(torch.arange(seqlen_q, device=device))
    elif bitmask.numel():
        q_chunks = split_query_indices(batch_size, num_heads, seqlen_q, seqlen_k, kv_idx.device)
        bitmask_chunks = bitmask.split(cdiv(len(q_chunks[0]), QUERIES_PER_WORD), 2)
        for q_idx, bitmask_chunk in zip(q_chunks, bitmask_chunks, strict=True):
            bitmask_chunk.copy_(compute_bitmask(q_idx))
    return Mask(Rules(bitmask=bitmask), Shape(batch_size, num_heads, seqlen_q, seqlen_k))


def _find_run_boundaries(x: Tensor) -> Tensor:
    """Return where an element of `x` differs from its predecessor. The result for column 0 is unspecified."""
    return x != x.roll(1, 1)


def _compute_run_ids(is_run_boundary: Tensor) -> Tensor:
    """Return a nondecreasing ID for each position, which is equal within a run."""
    return is_run_boundary.cumsum(1, dtype=torch.int32).contiguous()


def _find_run_stops(run_ids: Tensor) -> Tensor:
    """Return, for each position, the index after the last position of its run."""
    return torch.searchsorted(run_ids, run_ids, right=True)


def _normalize_length(length: object) -> int | None:
    return None if length is None else normalize_count("length", length, "an int or None")


def _validate_per_token_tensor(name: str, x: object, dtypes: Sequence[torch.dtype], description: str) -> None:
    validate_tensor(name, x, dtypes, description)
    shape = cast(Tensor, x).shape
    if len(shape) != 2:
        raise ValueError(f"{name} must be [batch, length], got shape {tuple(shape)}")


def _validate_padding_flags(name: str, flags: object) -> None:
    _validate_per_token_tensor(name, flags, (torch.bool,), "a bool tensor")


def _validate_ids(name: str, ids: object) -> None:
    _validate_per_token_tensor(name, ids, (*INTEGER_DTYPES, torch.bool), "an integer tensor")


def _format_tensor(x: Tensor) -> str:
    return f"{tuple(x.shape)} on {x.device}"
