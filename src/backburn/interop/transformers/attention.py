"""The attention function that each layer of a transformers model calls."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from backburn import masks
from backburn.attn.args import AttentionOptions
from backburn.attn.interface import attention
from backburn.fusion.deferred import materialize, materialize_matmul_operand
from backburn.fusion.tape import TensorMetadata, call_operator
from backburn.interop.transformers import documents
from backburn.interop.transformers.decoding import repeat_decoding_calls
from backburn.interop.transformers.mask import ModelMask, intersect_optional_masks
from backburn.interop.transformers.mask_functions import UNBOUNDED_WINDOW
from backburn.interop.transformers.model_inputs import DocumentMarkers, ModelInputs
from backburn.interop.transformers.packing import separate_documents, validate_selection
from backburn.interop.transformers.unsupported import validate_keywords
from backburn.masks import Mask
from backburn.runtime.tensor_utils import get_autocast_state, get_matmul_dtype, remove_broadcast_dims


@repeat_decoding_calls
def compute_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Implement `AttentionInterface`. The inputs are `[B, H, S, D]`, and the output is `[B, S, H, D]`."""
    q, k, v = (materialize_matmul_operand(x.transpose(1, 2)) for x in (query, key, value))
    batch_size = k.shape[0] if q.shape[0] == 1 else q.shape[0]
    if q.shape[0] != k.shape[0]:  # SDPA broadcasts the batch, and BLIP-2's Q-Former relies on it
        q, k, v = (x.expand(batch_size, -1, -1, -1) for x in (q, k, v))
    dtype = get_matmul_dtype(q.dtype, get_autocast_state(q.device.type))
    like = TensorMetadata((batch_size, *q.shape[1:3], v.shape[3]), dtype)
    args = module, q, k, v, materialize(attention_mask)
    return call_operator(like, q.device, compute_layer_attention, *args, **materialize(options)), None


def compute_layer_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: ModelMask | Mask | Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    model_inputs: ModelInputs | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """`q`, `k`, `v` and the output are `[B, S, H, D]`."""
    validate_keywords(kwargs)
    seqlen_k = k.shape[1]
    mask_shape = (q.shape[0], 1, q.shape[1], seqlen_k)
    model_mask = _normalize_mask(attention_mask, mask_shape, module, is_causal, sliding_window)
    if model_mask.shard is not None:
        other_terms = position_bias, indices, model_mask.base_mask, model_mask.chunk_size
        has_other_terms = any(term is not None for term in other_terms)
        options = {"softcap": softcap, "sinks": s_aux, "scale": scaling, "dropout_p": dropout}
        return model_mask.shard.compute_attention(module, [q, k, v], model_mask.window, has_other_terms, **options)

    if position_ids is not None and position_ids.is_floating_point():  # these are coordinates that the model computed
        position_ids = None
    markers = DocumentMarkers(position_ids, cu_seq_lens_q, cu_seq_lens_k, seq_idx)
    inputs = model_mask.inputs if model_inputs is None else model_inputs
    mask, document_ids = separate_documents(module, q, seqlen_k, model_mask, markers, inputs, is_causal)
    if document_ids is not None:
        q = _apply_document_temperature(module, q, document_ids)
    if indices is not None:
        is_selected = _make_selection_mask(indices, seqlen_k)
        if document_ids is not None:
            validate_selection(is_selected, model_mask, document_ids)
        mask = intersect_optional_masks(mask, masks.from_dense(is_selected))

    bias = None if position_bias is None else _convert_position_bias(model_mask, position_bias, q)
    if isinstance(attention_mask, Tensor) and attention_mask.dtype != torch.bool:
        bias = attention_mask if bias is None else bias + attention_mask

    attention_options: AttentionOptions = {
        "window": model_mask.window,
        "q_offset": model_mask.q_offset,
        "mask": mask,
        "bias": bias,
        "softcap": softcap,
        "sinks": s_aux,
        "scale": scaling,
        "dropout_p": dropout,
    }
    out = model_mask.step_attention.try_decode(q, k, v, **attention_options) if model_mask is attention_mask else None
    return attention(q, k, v, **attention_options) if out is None else out


def _normalize_mask(
    attention_mask: ModelMask | Mask | Tensor | None,
    shape: tuple[int, int, int, int],
    module: nn.Module,
    is_causal: bool | None,
    sliding_window: int | None,
) -> ModelMask:
    """Return `attention_mask` as a `ModelMask`.

    `is_causal` and `sliding_window` apply only to a `Mask` or None. A `ModelMask` or a tensor already includes them.
    """
    if isinstance(attention_mask, ModelMask):
        if attention_mask.window != UNBOUNDED_WINDOW and attention_mask.shape[2:] != shape[2:]:
            raise ValueError(
                f"attention_mask must have the query and key lengths {shape[2:]}, got {attention_mask.shape[2:]}"
            )
        return attention_mask
    if isinstance(attention_mask, Tensor):
        mask = masks.from_dense(attention_mask) if attention_mask.dtype == torch.bool else None
        return ModelMask(shape, UNBOUNDED_WINDOW, mask=mask, user_mask=attention_mask)
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    window_left = None if sliding_window is None else sliding_window - 1  # `sliding_window` includes the query's token
    window_right = 0 if causal else window_left
    return ModelMask(shape, (window_left, window_right), mask=attention_mask, user_mask=attention_mask)


def _make_selection_mask(indices: Tensor, seqlen_k: int) -> Tensor:
    """Convert key `indices`, `[B, Sq, K]` or `[B, H, Sq, K]`, to a 4-D bool mask. An index of -1 selects no key."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    is_selected = indices.new_zeros((*indices.shape[:3], seqlen_k + 1), dtype=torch.bool)
    return is_selected.scatter(3, indices.long().where(indices >= 0, seqlen_k), value=True)[..., :seqlen_k]


def _apply_document_temperature(module: nn.Module, query: Tensor, document_ids: Tensor) -> Tensor:
    """Rescale `query` so that Llama 4's attention temperature depends on each token's index in its document.

    Llama 4's layers without RoPE have already scaled `query` by the token's index in the row.
    """
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query
    floor_scale = cast(int, module.floor_scale)
    attn_scale = cast(float, module.attn_scale)
    if query.shape[1] < floor_scale:
        return query

    def compute_scale(token_indices: Tensor) -> Tensor:
        return 1 + attn_scale * ((token_indices + 1) // floor_scale).float().log1p()

    row_scale = compute_scale(torch.arange(query.shape[1], device=query.device))
    document_scale = compute_scale(documents.get_token_indices(documents.find_id_changes(document_ids)))
    return (query * (document_scale / row_scale)[:, :, None, None]).to(query.dtype)


def _convert_position_bias(model_mask: ModelMask, bias: Tensor, query: Tensor) -> Tensor:
    """Return `bias` with contiguous keys and, under autocast, in the dtype of `query`, as SDPA would cast it.

    The kernels require stride 1 in the key dimension, and T5's bias has it in the head dimension. All layers share
    the copy.
    """
    dtype = query.dtype if torch.is_autocast_enabled(query.device.type) else bias.dtype
    if bias.dtype == dtype and (bias.stride(-1) <= 1 or bias.shape[-1] == 1):
        return bias
    return model_mask.get_or_compute(
        bias, lambda: remove_broadcast_dims(bias).to(dtype, memory_format=torch.contiguous_format, copy=True)
    )
