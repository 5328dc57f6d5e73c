"""Mask attention between packed documents in one layer, or raise if they are ambiguous or cannot be separated."""

import torch
from torch import Tensor, nn

from backburn.interop.transformers import documents
from backburn.interop.transformers.mask import ModelMask
from backburn.interop.transformers.mask_functions import UNBOUNDED_WINDOW
from backburn.interop.transformers.model_inputs import DocumentMarkers, ModelInputs
from backburn.interop.transformers.user_masks import convert_to_bool, inspect_user_mask
from backburn.masks import Mask

_RECURRENT_LAYER_TYPES = ("linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "recurrent")

# The message of a device-side assertion must have under 255 characters, and Inductor does not escape double quotes.
AMBIGUOUS_MESSAGE = (
    "position_ids that restart are ambiguous in a bidirectional model with an attention_mask. For separate "
    "documents, pass the offsets cu_seq_lens_q and cu_seq_lens_k, or seq_idx. For one sequence, pass a seq_idx of zeros"
)
CACHE_MESSAGE = (
    "position_ids mark packed documents, which cannot be separated with a static cache or cached tokens. "
    "Pass no cache, or give each document its own row"
)
HYBRID_MESSAGE = (
    "a model with recurrent or convolutional layers needs both the offsets (cu_seq_lens_q and cu_seq_lens_k) and "
    "seq_idx for packed documents. Pass them with position_ids, or give each document its own row"
)
INSEPARABLE_MESSAGE = (
    "this model mixes tokens outside attention, in layers that cannot separate the documents that position_ids, "
    "cu_seq_lens_q or seq_idx mark. Give each document its own row, or pass a seq_idx of zeros for one sequence"
)
IRREGULAR_MESSAGE = (
    "position_ids that restart are ambiguous if they also repeat or decrease within a document. For separate "
    "documents, pass the offsets cu_seq_lens_q and cu_seq_lens_k, or seq_idx. For one sequence, pass a seq_idx of zeros"
)
OWN_ATTENTION_MESSAGE = (
    "this model runs its own attention, which cannot separate the documents that position_ids, cu_seq_lens_q or "
    "seq_idx mark. Give each document its own row, or use attn_implementation=eager for one sequence"
)
SELECTION_MESSAGE = (
    "indices select keys of other packed documents. Pass cu_seq_lens_q and cu_seq_lens_k for one row (in transformers "
    "5.17: position_ids, use_cache=False and no attention_mask), or give each document its own row"
)


def separate_documents(
    module: nn.Module,
    query: Tensor,
    seqlen_k: int,
    model_mask: ModelMask,
    markers: DocumentMarkers,
    inputs: ModelInputs | None,
    is_causal: bool | None,
) -> tuple[Mask | None, Tensor | None]:
    """Return the layer's mask, and the `[B, S]` document ids if any argument marks documents."""
    seqlen_q = query.shape[1]
    is_decoder = model_mask.window[1] == 0 or getattr(module, "is_causal", False)
    is_self_attention = not _is_cross_attention(module, model_mask, is_decoder)
    if inputs is not None and is_self_attention:
        markers = inputs.resolve_markers(module, markers)

    if markers.is_explicit:
        if not is_self_attention or seqlen_q != seqlen_k:
            raise ValueError("cu_seq_lens_q, cu_seq_lens_k and seq_idx need self-attention with no cached tokens")
        explicit_markers = (markers.cu_seq_lens_q, markers.cu_seq_lens_k, markers.seq_idx)
        cache_key = next(marker for marker in explicit_markers if marker is not None)
        return model_mask.get_or_compute(
            cache_key, lambda: _separate_by_explicit_markers(module, query, model_mask, markers, inputs)
        )

    position_ids = markers.position_ids
    if (
        position_ids is None
        or seqlen_q == 1
        or position_ids.shape[1:] != (seqlen_q,)
        or not is_self_attention
        or (seqlen_q != seqlen_k and not is_decoder)
    ):
        return model_mask.mask, model_mask.document_ids

    def separate_by_positions() -> tuple[Mask | None, Tensor | None]:
        is_valid, has_boundaries = _get_query_padding(model_mask, inputs, query, seqlen_k)
        is_start, is_ambiguous = _find_starts(position_ids.to(query.device), is_valid, inputs)
        if inputs is not None and inputs.token_mixing == "inseparable":  # the call may have bypassed the hook
            _raise_if_any(is_start, INSEPARABLE_MESSAGE)
        elif _is_hybrid(module, inputs):
            _raise_if_any(is_start, HYBRID_MESSAGE)
        if model_mask.document_ids is not None:
            return model_mask.mask, model_mask.document_ids
        if is_ambiguous is not None:
            _raise_if_any(is_ambiguous, IRREGULAR_MESSAGE)
        if has_boundaries is not None:
            is_start = is_start & ~has_boundaries
        if seqlen_q != seqlen_k:
            _raise_if_any(is_start, CACHE_MESSAGE)
            return model_mask.mask, None
        if is_valid is not None and not (is_decoder if is_causal is None else is_causal):
            _raise_if_any(is_start, AMBIGUOUS_MESSAGE)
            return model_mask.mask, None
        document_ids = is_start.cumsum(1)
        return model_mask.make_document_mask(document_ids), document_ids

    return model_mask.get_or_compute(position_ids, separate_by_positions)


def validate_unpacked(inputs: ModelInputs, message: str) -> None:
    """Raise `message` if `inputs` mark several documents in a row. This does not depend on any attention layer."""
    position_ids, cu_seq_lens_q, cu_seq_lens_k, seq_idx = inputs.markers
    if (offsets := cu_seq_lens_k if cu_seq_lens_q is None else cu_seq_lens_q) is not None:
        if inputs.seqlen is None:
            raise ValueError(message)
        _raise_if_any(offsets % inputs.seqlen != 0, message)
        return
    if seq_idx is not None:
        _raise_if_any(documents.find_id_changes(seq_idx), message)
        return
    if position_ids is None or (seqlen := position_ids.shape[1]) < 2:
        return
    mask = inputs.attention_mask
    if mask is None:
        is_valid = None
    elif isinstance(mask, Tensor) and mask.dim() == 2:
        is_valid = mask[:, -seqlen:].to(position_ids.device, torch.bool)
    elif isinstance(mask, (Tensor, Mask)):
        if isinstance(mask, Tensor) and mask.dim() == 3:  # DeBERTa's is 1 where a query attends to a key
            mask = mask[:, None].bool()
        seqlen_k = max(mask.shape[-1] or seqlen, seqlen)
        device = position_ids.device
        is_valid, has_boundaries = inspect_user_mask(mask.to(device), seqlen, seqlen_k, None, device)
        if inputs.token_mixing == "attention":  # the mask itself separates the documents of these rows
            is_valid = is_valid & ~has_boundaries
    else:  # masks that generation prepared, which the attention layers validate
        return
    is_start, is_ambiguous = _find_starts(position_ids, is_valid, inputs)
    _raise_if_any(is_start if is_ambiguous is None else is_start | is_ambiguous, message)


def validate_selection(is_selected: Tensor, model_mask: ModelMask, document_ids: Tensor) -> None:
    """Raise if an indexer selected keys of other documents: masking them would leave the query with too few keys."""
    crosses_documents = is_selected & (document_ids[:, None, :, None] != document_ids[:, None, None, :])
    if isinstance(model_mask.user_mask, Tensor):
        crosses_documents = crosses_documents & convert_to_bool(model_mask.user_mask)
    _raise_if_any(crosses_documents, SELECTION_MESSAGE)


def _separate_by_explicit_markers(
    module: nn.Module, query: Tensor, model_mask: ModelMask, markers: DocumentMarkers, inputs: ModelInputs | None
) -> tuple[Mask | None, Tensor]:
    if markers.has_offsets or markers.seq_idx is None:
        document_ids = documents.convert_offsets_to_ids(markers.cu_seq_lens_q, markers.cu_seq_lens_k, query)
    else:
        document_ids = markers.seq_idx.to(query.device)
    mask = model_mask.make_document_mask(document_ids)
    if inputs is not None and inputs.token_mixing == "inseparable":
        _raise_if_any(documents.find_id_changes(document_ids), INSEPARABLE_MESSAGE)
    elif _is_hybrid(module, inputs) and not markers.has_offsets_and_seq_idx:
        _raise_if_any(documents.find_id_changes(document_ids), HYBRID_MESSAGE)
    return mask, document_ids


def _get_query_padding(
    model_mask: ModelMask, inputs: ModelInputs | None, query: Tensor, seqlen_k: int
) -> tuple[Tensor | None, Tensor | None]:
    """Return which queries are not padding, and which rows have document boundaries in a 4-D `attention_mask`.

    The first is None without an `attention_mask`, and the second is None unless that mask is 4-D.
    """
    seqlen_q = query.shape[1]
    if inputs is not None and inputs.attention_mask is None:  # the model created any mask itself
        return None, None
    if model_mask.padding_mask is not None:
        if seqlen_q == seqlen_k:
            return model_mask.padding_mask.bool(), None
        assert model_mask.q_offset is not None  # `create_mask` sets it together with `padding_mask`
        key_indices = torch.arange(seqlen_q, device=model_mask.padding_mask.device) + model_mask.q_offset
        return model_mask.padding_mask.bool()[:, key_indices], None
    if inputs is not None and isinstance(inputs.attention_mask, Tensor) and inputs.attention_mask.dim() == 2:
        return inputs.attention_mask[:, -seqlen_q:].to(query.device, torch.bool), None
    if model_mask.user_mask is not None:
        return inspect_user_mask(model_mask.user_mask, seqlen_q, seqlen_k, model_mask.q_offset, query.device)
    return None, None


def _find_starts(
    position_ids: Tensor, is_valid: Tensor | None, inputs: ModelInputs | None
) -> tuple[Tensor, Tensor | None]:
    """Return the document starts and, without an `attention_mask`, the ambiguous restarts."""
    if is_valid is None:
        return documents.find_starts_without_mask(position_ids, None if inputs is None else inputs.padding_position)
    return documents.find_starts_with_mask(position_ids, is_valid), None


def _is_cross_attention(module: nn.Module, model_mask: ModelMask, is_decoder: bool) -> bool:
    """Recognize a cross-attention layer by any of the three conventions that models use."""
    return model_mask.window == UNBOUNDED_WINDOW and (
        getattr(module, "is_cross_attention", False)
        or (getattr(module, "is_decoder", False) and not is_decoder)
        or "Cross" in type(module).__name__
    )


def _is_hybrid(module: nn.Module, inputs: ModelInputs | None) -> bool:
    """Return whether the model has recurrent or convolutional layers, which an attention mask does not affect."""
    if inputs is not None and inputs.token_mixing == "hybrid":
        return True
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return any(layer_type in _RECURRENT_LAYER_TYPES for layer_type in layer_types)


def _raise_if_any(violations: Tensor, message: str) -> None:
    """Raise `ValueError` if any element of `violations` is True. On a GPU or in a traced graph, assert instead."""
    if torch.compiler.is_compiling() or type(violations) is not Tensor or not violations.is_cpu:
        torch._assert_async(~violations.any(), message)
    elif violations.any():
        raise ValueError(message)
