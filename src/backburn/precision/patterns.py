"""The masks of `backburn check`: the random ones that `--mask` names, and a dense one from the user's file."""

import torch
from torch import Tensor

from backburn import masks
from backburn.precision.case import MaskMod, MaskPattern

_MEAN_DOCUMENT_BOUNDARY_COUNT = 4


def _sample_padding(batch_size: int, seqlen_q: int, seqlen_k: int, device: torch.device) -> tuple[masks.Mask, MaskMod]:
    valid_lengths = torch.randint((seqlen_k + 1) // 2, seqlen_k + 1, (batch_size,), device=device)
    is_valid = torch.arange(seqlen_k, device=device) < valid_lengths[:, None]
    return masks.key_padding(is_valid), lambda b, h, q_idx, kv_idx: kv_idx < valid_lengths[b]


def _sample_documents(
    batch_size: int, seqlen_q: int, seqlen_k: int, device: torch.device
) -> tuple[masks.Mask, MaskMod]:
    if seqlen_q != seqlen_k:
        raise ValueError(f"--mask documents requires equal query and key lengths, got {seqlen_q} and {seqlen_k}")
    is_boundary = torch.rand(batch_size, seqlen_k, device=device) < _MEAN_DOCUMENT_BOUNDARY_COUNT / seqlen_k
    document_ids = is_boundary.cumsum(1)
    return masks.documents(document_ids), lambda b, h, q_idx, kv_idx: document_ids[b, q_idx] == document_ids[b, kv_idx]


def _sample_prefix(batch_size: int, seqlen_q: int, seqlen_k: int, device: torch.device) -> tuple[masks.Mask, MaskMod]:
    prefix_lengths = torch.randint(seqlen_k // 2 + 1, (batch_size,), device=device)

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx + seqlen_k - seqlen_q) | (kv_idx < prefix_lengths[b])

    return masks.prefix_lm(prefix_lengths), is_unmasked


def _sample_random(batch_size: int, seqlen_q: int, seqlen_k: int, device: torch.device) -> tuple[masks.Mask, MaskMod]:
    """Mask each score with probability 0.5, using one random number per query and one per key."""
    query_samples = torch.rand(seqlen_q, device=device)
    key_samples = torch.rand(seqlen_k, device=device)

    def is_unmasked(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (query_samples[q_idx] + key_samples[kv_idx]) % 1 < 0.5

    return masks.from_function(is_unmasked, None, None, seqlen_q, seqlen_k, device), is_unmasked


PATTERN_SAMPLERS = {
    "padding": _sample_padding,
    "documents": _sample_documents,
    "prefix": _sample_prefix,
    "random": _sample_random,
}


def sample_pattern(name: str, q: Tensor, k: Tensor) -> MaskPattern:
    """Return a random mask for `q` and `k`. `name` is a key of `PATTERN_SAMPLERS`."""
    mask, mask_mod = PATTERN_SAMPLERS[name](q.shape[0], q.shape[1], k.shape[1], q.device)
    return MaskPattern(name, mask, mask_mod)


def make_dense_pattern(dense_mask: Tensor, num_heads: int) -> MaskPattern:
    """Return the pattern of a bool tensor that broadcasts to `[batch_size, num_heads, seqlen_q, seqlen_k]`."""
    mask = masks.from_dense(dense_mask)
    mask_4d = dense_mask[(None,) * (4 - dense_mask.dim())]
    if mask_4d.shape[1] not in (1, num_heads):
        raise ValueError(f"mask must have 1 head or q's {num_heads} heads, got shape {tuple(dense_mask.shape)}")

    def is_unmasked(*indices: Tensor) -> Tensor:
        broadcast_indices = tuple(
            index if size > 1 else index.new_zeros(1) for index, size in zip(indices, mask_4d.shape, strict=True)
        )
        return mask_4d[broadcast_indices]

    return MaskPattern("from the file", mask, is_unmasked)
