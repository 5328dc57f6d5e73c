"""The object that a model creates once in each forward pass, and passes to its layers instead of a dense mask."""

from collections.abc import Callable
from typing import NoReturn, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, masking_utils

from backburn import masks
from backburn.attn.kv_cache.step import StepAttention, make_step_key_padding
from backburn.interop.transformers import documents
from backburn.interop.transformers.context_shard import ContextShard, active_shard
from backburn.interop.transformers.mask_functions import (
    MaskFunction,
    MaskRegion,
    ParsedMaskFunction,
    Window,
    evaluate_mask_function,
    parse_mask_function,
)
from backburn.interop.transformers.model_inputs import ModelInputs, find_caller_inputs
from backburn.masks import Mask

_TENSOR_USE_MESSAGE = (
    'A model that uses attention_mask as a tensor does not support attn_implementation="backburn". '
    'Use "sdpa", or "eager" if the model does not support "sdpa"'
)
# In transformers 5.17, the indexers of these layers read a dense mask.
_INDEXED_LAYER_TYPES = ("deepseek_sparse_attention", "qwen_sparse_attention")


class ModelMask:
    """The masking arguments of `bb.attention` for one forward pass, and a cache that the model's layers share.

    transformers treats an object with `ndim == 4` and a `shape` as a prepared mask, and passes it on unchanged.

    Attributes:
        window, q_offset, mask: The arguments of `bb.attention`.
        padding_mask: The `[B, Sk]` tensor that is False or 0 at padding. `mask` includes it.
        user_mask: The 4-D `attention_mask` that the caller passed, if any.
        base_mask: `mask` without documents and chunks.
        document_ids: The `[B, S]` ids that transformers derived from `position_ids`, if any.
        chunk_size: The chunk size of chunked attention, if any.
        inputs: The arguments of the model's `forward`, if they were found on the call stack.
        shard: This rank's part of the call, under context parallelism.
        step_attention: The launches that the layers of a decoding step share.
    """

    ndim = 4

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        window: Window,
        q_offset: int | Tensor | None = None,
        mask: Mask | None = None,
        padding_mask: Tensor | None = None,
        user_mask: Mask | Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.window = window
        self.q_offset = q_offset
        self.mask = mask
        self.padding_mask = padding_mask
        self.user_mask = user_mask
        self.base_mask = mask
        self.document_ids: Tensor | None = None
        self.chunk_size: int | None = None
        self.inputs: ModelInputs | None = None
        self.shard: ContextShard | None = None
        self.step_attention = StepAttention()
        self._cache: WeakIdKeyDictionary | None = None

    def get_or_compute[T](self, cache_key: Tensor, compute_value: Callable[[], T]) -> T:
        """Return `compute_value()`, cached by the identity of `cache_key`. A change of grad mode invalidates it."""
        # The compiler eliminates common subexpressions itself, and allows no side effects inside a checkpoint.
        if torch.compiler.is_compiling():
            return compute_value()
        if self._cache is None:
            # Strong keys would form a cycle: a checkpoint holds this object, and a bias's graph holds the checkpoint.
            self._cache = WeakIdKeyDictionary()
        is_grad_enabled = torch.is_grad_enabled()
        was_grad_enabled, value = self._cache.get(cache_key, (None, None))
        if was_grad_enabled != is_grad_enabled:
            value = compute_value()
            self._cache[cache_key] = (is_grad_enabled, value)
        return value

    def make_document_mask(self, document_ids: Tensor) -> Mask | None:
        """Return the mask that gives each document the same result as if it were alone in its row."""
        if self.chunk_size is not None:
            document_ids = documents.split_into_chunks(document_ids, self.chunk_size, self.padding_mask)
        return intersect_optional_masks(self.base_mask, masks.documents(document_ids))

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "ModelMask":
        """Return this mask on `device`. A model whose layers are on several devices calls this."""
        if not isinstance(device, (torch.device, str, int)):
            raise ValueError(_TENSOR_USE_MESSAGE)
        device_attributes = {name: value for name, value in vars(self).items() if isinstance(value, (Tensor, Mask))}
        moved_attributes = {name: value.to(device) for name, value in device_attributes.items()}
        if all(moved_attributes[name] is value for name, value in device_attributes.items()):
            return self
        moved_mask = ModelMask(self.shape, self.window)
        vars(moved_mask).update(vars(self) | moved_attributes | {"_cache": None})
        return moved_mask

    # The remaining methods raise a descriptive error in a model that uses its mask as a tensor.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"attention_mask has no attribute {name!r}. {_TENSOR_USE_MESSAGE}")

    def __getitem__(self, operand: object) -> NoReturn:
        raise ValueError(_TENSOR_USE_MESSAGE)

    __add__ = __radd__ = __getitem__


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | ModelMask | None = None,
    device: torch.device | str = "cpu",
    config: PreTrainedConfig | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **kwargs: object,
) -> ModelMask | Tensor:
    """Implement `AttentionMaskInterface`. The `kwargs` are optimization hints that `mask_function` makes redundant."""
    if isinstance(attention_mask, ModelMask):  # generation with a static cache creates it before calling the model
        return attention_mask
    if any(layer_type in _INDEXED_LAYER_TYPES for layer_type in getattr(config, "layer_types", None) or ()):
        if isinstance(attention_mask, Mask):
            raise ValueError("attention_mask must be a tensor for a model with sparse attention, got a Mask")
        return masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask,
            allow_is_causal_skip=False, use_vmap=use_vmap, device=device,
        )  # fmt: skip

    region = MaskRegion(batch_size, q_length, kv_length, q_offset, kv_offset, device)
    is_chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
    if torch.compiler.is_compiling() and is_chunked and not use_vmap:
        # The compiler cannot inspect `mask_function`, but without `use_vmap` its only terms are causality and chunks.
        chunk_mask = evaluate_mask_function(mask_function, region)
        parsed = ParsedMaskFunction(window=(None, 0), evaluated_masks=[], chunk_size=local_size, chunk_mask=chunk_mask)
    else:
        parsed = parse_mask_function(mask_function, region)

    inputs = find_caller_inputs(config)
    user_mask = padding_mask = key_padding = None
    if isinstance(attention_mask, Mask):
        if attention_mask._follows_q_offset and kv_offset != 0:
            raise ValueError(
                f"prefix_lm and global_window need the first keys, but the sliding-window cache has dropped {kv_offset}"
            )
        user_mask = attention_mask.to(device)
    elif attention_mask is not None:
        # A static cache has more keys than `attention_mask` has tokens.
        extended_mask = cast(Tensor, masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset))
        padding_mask = extended_mask[:, kv_offset : kv_offset + kv_length]
        # A mask that is created outside the model is for a compiled step, whose layers should share its metadata.
        if inputs is None:
            key_padding = masks.key_padding(padding_mask)
        else:
            key_padding = make_step_key_padding(padding_mask, q_length)

    model_mask = ModelMask(
        shape=(batch_size, 1, q_length, kv_length),
        window=parsed.window,
        # The subtraction also copies a static cache's offset, which the first layer increments in place.
        q_offset=q_offset - kv_offset,
        mask=intersect_optional_masks(*parsed.evaluated_masks, user_mask, key_padding),
        padding_mask=padding_mask,
        user_mask=user_mask,
    )
    model_mask.document_ids = parsed.document_ids
    model_mask.chunk_size = parsed.chunk_size
    model_mask.inputs = inputs
    model_mask.shard = None if torch.compiler.is_compiling() else active_shard.get()
    if parsed.document_ids is None:
        model_mask.mask = intersect_optional_masks(model_mask.base_mask, parsed.chunk_mask)
    else:
        model_mask.mask = model_mask.make_document_mask(parsed.document_ids)
    return model_mask


def intersect_optional_masks(*optional_masks: Mask | None) -> Mask | None:
    """Return the intersection of the masks that are not None, or None if there are none."""
    intersection = None
    for mask in optional_masks:
        if mask is not None:
            intersection = mask if intersection is None else intersection & mask
    return intersection
