"""Validate the whole batch of a context-parallel call, and convert it to this rank's arguments."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from backburn import masks
from backburn.interop.transformers.context_shard import ContextShard
from backburn.interop.transformers.mask import ModelMask, intersect_optional_masks
from backburn.interop.transformers.model_inputs import DocumentMarkers, ModelInputs
from backburn.interop.transformers.packing import separate_documents
from backburn.masks import Mask
from backburn.parallel.consistency import CallSummary

_TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_LABEL_ARGUMENTS = ("labels", "shift_labels")
_SEQUENCE_ARGUMENTS = (*_TOKEN_ARGUMENTS, *_LABEL_ARGUMENTS, "attention_mask", "seq_idx")
# They describe the whole sequence, so the model must not apply them to a shard.
_GLOBAL_ARGUMENTS = ("attention_mask", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_OTHER_TENSOR_ARGUMENTS = ("num_items_in_batch", "logits_to_keep")


def get_tokens(arguments: dict[str, Any]) -> Tensor:
    tokens = arguments.get("input_ids", arguments.get("inputs_embeds"))
    if not isinstance(tokens, Tensor) or tokens.dim() < 2 or tokens.shape[1] == 0:
        raise ValueError("context parallelism needs input_ids or inputs_embeds with a batch and at least one token")
    return tokens


def validate_arguments(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    """`arguments` has no value that is None."""
    batch_size, seqlen = get_tokens(arguments).shape[:2]
    for name, value in arguments.items():
        if name in ("cache", "past_key_values") or (name == "use_cache" and value):
            raise ValueError(f"context parallelism does not support a cache, got {name}: pass use_cache=False")
        if name in _SEQUENCE_ARGUMENTS:
            shape = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            is_broadcast = name in ("position_ids", "token_type_ids", "seq_idx") and shape == (1, seqlen)
            if name != "inputs_embeds" and shape != (batch_size, seqlen) and not is_broadcast:
                raise ValueError(f"context parallelism needs {name} of shape {(batch_size, seqlen)}, got {shape}")
        elif isinstance(value, Tensor) and name not in (*_GLOBAL_ARGUMENTS, *_OTHER_TENSOR_ARGUMENTS):
            raise ValueError(f"context parallelism cannot shard the argument {name}")
    if arguments.get("output_router_logits", getattr(model.config, "output_router_logits", False)):
        raise ValueError("context parallelism does not support output_router_logits, whose loss needs every token")
    logits_to_keep = arguments.get("logits_to_keep", 0)
    if "labels" in arguments and (isinstance(logits_to_keep, Tensor) or logits_to_keep != 0):
        raise ValueError("context parallelism does not support logits_to_keep together with labels")


def summarize_arguments(model: PreTrainedModel, arguments: dict[str, Any]) -> CallSummary:
    """Return the values on which the ranks must agree. Reading the checksums synchronizes with the device once."""
    device = get_tokens(arguments).device
    tensors = {name: x for name, x in sorted(arguments.items()) if isinstance(x, Tensor)}
    checksums = torch.stack([_compute_checksum(x).to(device) for x in tensors.values()]).tolist()
    summary: CallSummary = {"arguments": sorted(arguments), "training": model.training}
    summary |= {name: value for name, value in sorted(arguments.items()) if isinstance(value, (int, float))}
    for (name, x), checksum in zip(tensors.items(), checksums, strict=True):
        summary[name] = f"shape {tuple(x.shape)} with checksum {checksum}"
    return summary


def _compute_checksum(x: Tensor) -> Tensor:
    """Embeddings get no checksum, since the ranks may round them differently."""
    return x.new_zeros((), dtype=torch.int64) if x.is_floating_point() else x.flatten().cumsum(0).sum()


def make_global_mask(
    model: PreTrainedModel, attention_module: nn.Module, arguments: dict[str, Any], shard: ContextShard
) -> Mask | None:
    """Return the padding and the documents of the whole batch, by the rules that apply on one device."""
    tokens = get_tokens(arguments)
    batch_size, seqlen = tokens.shape[:2]
    is_valid = arguments["attention_mask"].to(tokens.device, torch.bool) if "attention_mask" in arguments else None
    model_mask = ModelMask((batch_size, 1, seqlen, seqlen), window=(None, 0), q_offset=0, padding_mask=is_valid)
    query = tokens.new_empty(batch_size, seqlen, 1, 0)  # only its shape and device are read
    _, document_ids = separate_documents(
        attention_module, query, seqlen, model_mask, DocumentMarkers(), ModelInputs(model, arguments), is_causal=True
    )
    return intersect_optional_masks(
        None if is_valid is None else masks.key_padding(shard.pad_sequence(is_valid)),
        None if document_ids is None else masks.documents(_pad_document_ids(document_ids, shard)),
    )


def _pad_document_ids(document_ids: Tensor, shard: ContextShard) -> Tensor:
    """The padding extends the last document."""
    last_ids = document_ids[:, -1:]
    return shard.pad_sequence(document_ids - last_ids) + last_ids


def shift_labels(arguments: dict[str, Any]) -> Tensor:
    """Return the target of each token. It may be in another rank's shard of `labels`."""
    if "shift_labels" in arguments:
        return arguments["shift_labels"]
    return F.pad(arguments["labels"][:, 1:], (0, 1), value=get_ignore_index(arguments))


def get_ignore_index(arguments: dict[str, Any]) -> int:
    return arguments.get("ignore_index", -100)


def shard_arguments(arguments: dict[str, Any], shard: ContextShard) -> dict[str, Any]:
    default_positions = torch.arange(shard.seqlen, device=get_tokens(arguments).device)[None]
    local_arguments = {
        name: shard.split_sequence(value) if name in _TOKEN_ARGUMENTS else value
        for name, value in ({"position_ids": default_positions} | arguments).items()
        if name not in (*_GLOBAL_ARGUMENTS, *_LABEL_ARGUMENTS, "logits_to_keep")
    }
    if "labels" in arguments:
        targets = shard.split_sequence(shift_labels(arguments), get_ignore_index(arguments))
        local_arguments |= dict.fromkeys(_LABEL_ARGUMENTS, targets)
    return local_arguments | {"use_cache": False, "return_dict": True}
