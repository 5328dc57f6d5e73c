"""Paddle's `flashmask_attention`, on PyTorch tensors."""

from typing import Literal, TypedDict, Unpack, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.attn.interface import attention
from backburn.masks.constructors import from_flashmask
from backburn.random.seeds import make_seed_tensor
from backburn.runtime.validation import FLOAT_DTYPES, normalize_float, validate_bool, validate_device, validate_tensor

# Paddle's (seed, offset) pair maps to `seed + offset * _OFFSET_MULTIPLIER`, modulo 2**64. The multiplier is odd, so
# that each offset gives a different seed, and large, so that nearby pairs do not collide.
_OFFSET_MULTIPLIER = 0x2545F4914F6CDD1D


class _FlashMaskOptions(TypedDict, total=False):
    """The keyword arguments that do not affect the return type."""

    dropout: float
    causal: bool
    window_size: int | tuple[int, int] | None
    fixed_seed_offset: Tensor | None
    rng_name: str
    training: bool
    name: None
    softmax_scale: float | None
    block_mask: None


@overload
def flashmask_attention(
    query: Tensor, key: Tensor, value: Tensor, startend_row_indices: Tensor | None = None, *,
    return_softmax_lse: Literal[False] = False, return_seed_offset: Literal[False] = False,
    **options: Unpack[_FlashMaskOptions],
) -> Tensor: ...  # fmt: skip
@overload
def flashmask_attention(
    query: Tensor, key: Tensor, value: Tensor, startend_row_indices: Tensor | None = None, *,
    return_softmax_lse: bool = False, return_seed_offset: bool = False, **options: Unpack[_FlashMaskOptions],
) -> Tensor | list[Tensor]: ...  # fmt: skip
def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: None = None,
    softmax_scale: float | None = None,
    block_mask: None = None,
) -> Tensor | list[Tensor]:
    """Compute attention on `[B, S, H, D]` tensors. `bb.masks.from_flashmask` describes `startend_row_indices`.

    Returns:
        The output. With `return_softmax_lse` or `return_seed_offset`, a list of the output and the requested values:
        the `[B, H, Sq]` log-sum-exp, and the seed and offset as an int64 `[2]` tensor. Passing that tensor as
        `fixed_seed_offset` reproduces the dropout mask.
    """
    if rng_name != "":
        raise ValueError(f'rng_name must be "", got {rng_name!r}: pass fixed_seed_offset to set the dropout seed')
    if name is not None:
        raise ValueError(f"name must be None, got {name!r}: PyTorch operators have no instance names")
    if block_mask is not None:
        raise ValueError("block_mask must be None: pass a mask from bb.masks to bb.attention instead")
    validate_tensor("query", query, FLOAT_DTYPES, "a floating-point tensor")
    validate_bool("return_softmax_lse", return_softmax_lse)
    validate_bool("return_seed_offset", return_seed_offset)
    validate_bool("training", training)
    dropout = normalize_float("dropout", dropout, 0, 1)
    dropout_p = dropout if training else 0.0

    seed_offset = fixed_seed_offset
    if return_seed_offset and seed_offset is None:
        seed_offset = _generate_seed_offset(dropout_p, query.device)
    out, lse = attention(
        query,
        key,
        value,
        causal=causal,
        window=(window_size, window_size) if isinstance(window_size, int) else window_size,
        mask=None if startend_row_indices is None else from_flashmask(startend_row_indices, causal),
        scale=softmax_scale,
        dropout_p=dropout_p,
        seed=None if seed_offset is None else _convert_to_seed(seed_offset, query.device),
        return_lse=True,
    )
    results = [out]
    if return_softmax_lse:
        results.append(lse)
    if return_seed_offset and seed_offset is not None:
        results.append(seed_offset)
    return results if len(results) > 1 else out


def _generate_seed_offset(dropout_p: float, device: torch.device) -> Tensor:
    """Return `[seed, 0]`. Without dropout the seed is 0, so that the generator's state does not advance."""
    seed = make_seed_tensor(None if dropout_p else 0, device)
    return F.pad(seed[None], (0, 1))


def _convert_to_seed(seed_offset: Tensor, device: torch.device) -> Tensor:
    validate_tensor("fixed_seed_offset", seed_offset, (torch.int64,), "an int64 tensor")
    validate_device("fixed_seed_offset", seed_offset.device, device, allow_cpu=True)
    if seed_offset.shape != (2,):
        raise ValueError(f"fixed_seed_offset must hold a seed and an offset, got shape {tuple(seed_offset.shape)}")
    seed, offset = seed_offset.unbind()
    return seed + offset * _OFFSET_MULTIPLIER
