"""Validate attention's public arguments, and convert them to `AttentionArgs`.

Each error names the parameter, the allowed values and the actual value.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from backburn.attn.args import UNBOUNDED, AttentionArgs, CuSeqlensPair, Window
from backburn.attn.varlen import resolve_q_offset
from backburn.masks.block_layout import BlockMask
from backburn.masks.constructors import from_dense, get_dense_shape
from backburn.masks.mask import Mask, Shape
from backburn.random.seeds import validate_seed
from backburn.runtime.score_scale import MIN_SCORE_SCALE
from backburn.runtime.symbolic import is_statically_true
from backburn.runtime.tensor_utils import apply_autocast, get_accumulation_dtype
from backburn.runtime.transfer import snapshot_to_device
from backburn.runtime.validation import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    MAX_LENGTH,
    normalize_count,
    normalize_float,
    normalize_int,
    normalize_to_4d,
    validate_bool,
    validate_device,
    validate_tensor,
)

MAX_HEAD_DIM = 512
MAX_ROW_COUNT = 2**34  # the kernels index their tiles, of at least 16 rows, with 32-bit integers
MAX_SEQUENCE_COUNT = 2**22  # they also index varlen rows, with each sequence padded to 128, with 32-bit integers
_MAX_SOFTCAP = 2.0**40
_MAX_Q_OFFSET = UNBOUNDED // 2
_BATCH_LAYOUT = "[batch, seqlen, heads, head_dim]"
_VARLEN_LAYOUT = "[tokens, heads, head_dim]"


class ScoreShape(NamedTuple):
    """The shape of a call's scores. In a varlen call, the batch is the sequences and the lengths are token counts."""

    batch_size: int
    num_heads: int
    seqlen_q: int
    seqlen_k: int
    num_kv_heads: int
    is_varlen: bool


def normalize_attention_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: CuSeqlensPair | None = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Mask | Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    q_offset: int | Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor, AttentionArgs]:
    """Validate the arguments of `bb.attention`, or of `bb.varlen_attention` if `cu_seqlens` is provided.

    Returns:
        4-D `q`, `k` and `v` after autocast, and the other arguments. Their `seed` is None and is left for the caller to
        resolve, since drawing a seed advances the generator.
    """
    is_varlen = cu_seqlens is not None
    q, k, v = normalize_qkv(q, k, v, is_varlen)
    batch_size, seqlen_q, num_heads, head_dim = q.shape
    cu_seqlens_q = cu_seqlens_k = None
    if cu_seqlens is not None:
        cu_seqlens_q, cu_seqlens_k = _normalize_cu_seqlens(*cu_seqlens, q, k)
        batch_size = cu_seqlens_q.shape[0] - 1
    validate_size_limits(q, k, batch_size if is_varlen else 0)
    q, k, v = _autocast_qkv(q, k, v)
    score_shape = ScoreShape(batch_size, num_heads, seqlen_q, k.shape[1], k.shape[2], is_varlen)

    validate_bool("return_lse", return_lse)
    if deterministic is not None:
        validate_bool("deterministic", deterministic)
    if seed is not None:
        validate_seed(seed, q.device)
    window_left, window_right = _normalize_window(window, normalize_causal(causal, mask))
    shared_q_offset, batch_q_offsets = _normalize_q_offset(q_offset, q, score_shape)
    scale = head_dim**-0.5 if scale is None else normalize_float("scale", scale, -1e38, 1e38)
    if softcap is not None:
        softcap = normalize_float("softcap", softcap, MIN_SCORE_SCALE, _MAX_SOFTCAP, alternative=" or None")

    args = AttentionArgs(
        window_left=window_left,
        window_right=window_right,
        q_offset=shared_q_offset,
        scale=scale,
        batch_q_offsets=batch_q_offsets,
        softcap=softcap,
        alibi_slopes=None if alibi_slopes is None else _normalize_alibi_slopes(alibi_slopes, q, score_shape),
        sinks=None if sinks is None else _normalize_per_head_tensor("sinks", sinks, q, [(num_heads,)]),
        dropout_p=normalize_float("dropout_p", dropout_p, 0, 1),
        bias=None if bias is None else _normalize_bias(bias, q, score_shape),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
    )
    if mask is not None:
        validate_mask(mask, q, score_shape)
        args = args.with_block_mask(_get_block_mask(mask, q.device, score_shape, args))
    return q, k, v, args


def normalize_qkv(q: Tensor, k: Tensor, v: Tensor, is_varlen: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Validate the shapes and devices, and return 4-D tensors. The dtypes are compared later, after autocast."""
    _validate_input("q", q, is_varlen)
    _validate_input("k", k, is_varlen)
    _validate_input("v", v, is_varlen)
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on the same device, got {q.device}, {k.device} and {v.device}")
    if k.shape[-1] != q.shape[-1] or (not is_varlen and k.shape[0] != q.shape[0]):
        dim_names = "head_dim" if is_varlen else "batch size and head_dim"
        raise ValueError(f"k must have q's {dim_names}, got k {tuple(k.shape)} and q {tuple(q.shape)}")
    if v.shape[:-1] != k.shape[:-1]:
        dim_names = "token count and head count" if is_varlen else "batch size, seqlen and head count"
        raise ValueError(f"v must have k's {dim_names}, got v {tuple(v.shape)} and k {tuple(k.shape)}")
    num_heads, num_kv_heads = q.shape[-2], k.shape[-2]
    if (num_heads % num_kv_heads if num_kv_heads else num_heads) != 0:
        layout = _VARLEN_LAYOUT if is_varlen else _BATCH_LAYOUT
        raise ValueError(f"k's head count must divide q's, got {num_kv_heads} and {num_heads}; the layout is {layout}")
    return (q[None], k[None], v[None]) if is_varlen else (q, k, v)


def _validate_input(name: str, x: Tensor, is_varlen: bool) -> None:
    validate_tensor(name, x, FLOAT_DTYPES, "a float16, bfloat16, float32 or float64 tensor")
    if x.dim() != (3 if is_varlen else 4):
        raise ValueError(f"{name} must be {_VARLEN_LAYOUT if is_varlen else _BATCH_LAYOUT}, got shape {tuple(x.shape)}")
    if not 1 <= x.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name}'s head_dim must be from 1 to {MAX_HEAD_DIM}, got {x.shape[-1]}")


def _autocast_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast as `scaled_dot_product_attention` does. A cast allocates, so call `validate_size_limits` first."""
    q, k, v = apply_autocast(q), apply_autocast(k), apply_autocast(v)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have the same dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    return q, k, v


def validate_size_limits(q: Tensor, k: Tensor, varlen_batch_size: int) -> None:
    """Require sizes that the kernels can index.

    Symbolic sizes pass, since a guard would restrict an exported program. The operator validates them at run time.
    """
    batch_size, seqlen_q, num_heads, _ = q.shape
    if is_statically_true(varlen_batch_size > MAX_SEQUENCE_COUNT):
        raise ValueError(f"cu_seqlens_q must describe at most 2**22 sequences, got {varlen_batch_size}")
    for name, seqlen in (("q", seqlen_q), ("k", k.shape[1])):
        row_count = batch_size * num_heads * (seqlen + 16 + 128 * varlen_batch_size)
        if is_statically_true(seqlen > MAX_LENGTH) or is_statically_true(row_count > MAX_ROW_COUNT):
            raise ValueError(
                f"{name} is too large: seqlen must be at most 2**29, and batch * heads * (seqlen + 16 + 128 * varlen "
                "sequences) at most 2**34, "
                f"got {batch_size} * {num_heads} * ({seqlen} + 16 + 128 * {varlen_batch_size})"
            )


def normalize_score_coordinates(name: str, values: object) -> list[int]:
    """Return `values` as four non-negative ints, for the batch, head, query and key dimensions."""
    if not isinstance(values, (tuple, list)) or len(values) != 4:
        raise ValueError(f"{name} must be four ints, for batch, head, query and key, got {values!r}")
    return [normalize_count(name, value, "four ints") for value in values]


def _gather_dtensor(x: Tensor) -> Tensor:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def _normalize_cu_seqlens(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    """Return both tensors, after copying any CPU tensor. The backend validates their values."""
    if cu_seqlens_k is None:
        if k.shape[1] != q.shape[1]:
            raise ValueError(f"cu_seqlens_k is required, since q has {q.shape[1]} tokens and k has {k.shape[1]}")
        cu_seqlens_k = cu_seqlens_q
    for name, cu_seqlens in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        validate_tensor(name, cu_seqlens, (torch.int32, torch.int64), "an int32 or int64 tensor")
        if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
            raise ValueError(f"{name} must be [sequences + 1], got shape {tuple(cu_seqlens.shape)}")
        validate_device(name, cu_seqlens.device, q.device, allow_cpu=True)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k must have as many elements as cu_seqlens_q, got {len(cu_seqlens_k)} and {len(cu_seqlens_q)}"
        )
    # Later code recognizes self-attention by the identity of the two tensors, so one snapshot must serve as both.
    q_snapshot = _snapshot_cu_seqlens(cu_seqlens_q)
    k_snapshot = q_snapshot if cu_seqlens_k is cu_seqlens_q else _snapshot_cu_seqlens(cu_seqlens_k)
    return q_snapshot, k_snapshot


def _snapshot_cu_seqlens(cu_seqlens: Tensor) -> Tensor:
    return snapshot_to_device(_gather_dtensor(cu_seqlens), cu_seqlens.device)


def normalize_causal(causal: bool, mask: object) -> bool:
    """Return whether the call is causal, through `causal` or through its mask."""
    validate_bool("causal", causal)
    return causal or (isinstance(mask, Mask) and mask.causal)


def _normalize_window(window: object, is_causal: bool) -> tuple[int, int]:
    """Return `window_left` and `window_right`, which include the causal mask."""
    if window is None:
        return UNBOUNDED, 0 if is_causal else UNBOUNDED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {window!r}")
    left, right = (UNBOUNDED if bound is None else normalize_int("window", bound, "ints or None") for bound in window)
    if left < 0 or right < 0:
        raise ValueError(f"window bounds must be at least 0, or None for no bound, got {window!r}")
    return min(left, UNBOUNDED), 0 if is_causal else min(right, UNBOUNDED)


def _normalize_q_offset(q_offset: object, q: Tensor, score_shape: ScoreShape) -> tuple[int | None, Tensor | None]:
    """Return the `q_offset` and `batch_q_offsets` fields of `AttentionArgs`."""
    if q_offset is None:
        return None if score_shape.is_varlen else score_shape.seqlen_k - score_shape.seqlen_q, None
    description = "an int or an integer tensor"
    if not isinstance(q_offset, Tensor):
        return max(-_MAX_Q_OFFSET, min(normalize_int("q_offset", q_offset, description), _MAX_Q_OFFSET)), None
    batch_size = score_shape.batch_size
    validate_tensor("q_offset", q_offset, INTEGER_DTYPES, description)
    if q_offset.dim() > 1 or (q_offset.numel() != 1 and q_offset.numel() != batch_size):
        raise ValueError(f"q_offset must have shape () or ({batch_size},), got {tuple(q_offset.shape)}")
    validate_device("q_offset", q_offset.device, q.device, allow_cpu=True)
    snapshot = snapshot_to_device(_gather_dtensor(q_offset), q.device)
    return 0, snapshot.long().expand(batch_size).clamp(-_MAX_Q_OFFSET, _MAX_Q_OFFSET)


def _normalize_per_head_tensor(name: str, x: Tensor, q: Tensor, allowed_shapes: list[tuple[int, ...]]) -> Tensor:
    """Return the sinks or the ALiBi slopes in the accumulation dtype."""
    validate_tensor(name, x, FLOAT_DTYPES, "a floating-point tensor")
    if not any(x.dim() == len(shape) and x.shape == shape for shape in allowed_shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, allowed_shapes))}, got {tuple(x.shape)}")
    validate_device(name, x.device, q.device)
    return x.to(get_accumulation_dtype(q))


def _normalize_alibi_slopes(alibi_slopes: Tensor, q: Tensor, score_shape: ScoreShape) -> Tensor:
    batch_size, num_heads = score_shape.batch_size, score_shape.num_heads
    slopes = _normalize_per_head_tensor("alibi_slopes", alibi_slopes, q, [(num_heads,), (batch_size, num_heads)])
    if alibi_slopes.requires_grad:
        raise ValueError("alibi_slopes must not require a gradient, since none is computed: pass alibi_slopes.detach()")
    return slopes.expand(batch_size, num_heads)


def _validate_broadcast_shape(name: str, shape: Shape, score_shape: ScoreShape, allow_kv_heads: bool) -> None:
    """Require a mask or bias to broadcast to the scores. With `allow_kv_heads`, it may have one head per KV head.

    The sequence lengths of a varlen call may be on the GPU, so the backend validates those.
    """
    batch_size, num_heads, seqlen_q, seqlen_k, num_kv_heads, is_varlen = score_shape
    if not (
        (shape.batches == 1 or shape.batches == batch_size)
        and (shape.heads == 1 or shape.heads == num_heads or (allow_kv_heads and shape.heads == num_kv_heads))
        and (shape.queries is None or is_varlen or shape.queries == seqlen_q)
        and (shape.keys is None or is_varlen or shape.keys == seqlen_k)
    ):
        expected_seqlens = "max_seqlen_q, max_seqlen_k" if is_varlen else f"{seqlen_q}, {seqlen_k}"
        actual_sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be broadcastable to [{batch_size}, {num_heads}, {expected_seqlens}], "
            f"got shape [{actual_sizes}]"
        )


def _normalize_bias(bias: Tensor, q: Tensor, score_shape: ScoreShape) -> Tensor:
    validate_tensor("bias", bias, FLOAT_DTYPES, "a floating-point tensor (pass a bool tensor as `mask`)")
    if bias.dtype != torch.float32:  # casting a float32 bias would turn `finfo.min` into -inf
        bias = apply_autocast(bias)
    if bias.dtype != q.dtype and bias.dtype != torch.float32:
        raise TypeError(f"bias must be float32 or have q's dtype, {q.dtype}, got {bias.dtype}")
    validate_device("bias", bias.device, q.device)
    bias = normalize_to_4d("bias", bias)
    _validate_broadcast_shape("bias", get_dense_shape(bias), score_shape, allow_kv_heads=False)
    return bias


def validate_mask(mask: Mask | Tensor, q: Tensor, score_shape: ScoreShape) -> None:
    """Require a `Mask` or a bool tensor that broadcasts to the scores and is on `q`'s device."""
    if isinstance(mask, Mask):
        _validate_broadcast_shape("mask", mask.shape, score_shape, allow_kv_heads=True)
    else:
        description = "a `bb.masks.Mask` or a bool tensor (pass an additive mask as `bias`)"
        validate_tensor("mask", mask, (torch.bool,), description)
        _validate_broadcast_shape(
            "mask", get_dense_shape(normalize_to_4d("mask", mask)), score_shape, allow_kv_heads=False
        )
    if mask.device is not None:
        validate_device("mask", mask.device, q.device)


def _get_block_mask(
    mask: Mask | Tensor, device: torch.device, score_shape: ScoreShape, args: AttentionArgs
) -> BlockMask:
    """Return the block mask for the call's sequence lengths, or in a varlen call for the longest that `mask` covers."""
    if isinstance(mask, Tensor):
        mask = from_dense(_gather_dtensor(mask))  # the operator's sharding rule slices the block mask again
    q_offset = resolve_q_offset(args, device) if mask._follows_q_offset else 0
    if not score_shape.is_varlen:
        return mask._get_block_mask(score_shape.seqlen_q, score_shape.seqlen_k, device, q_offset=q_offset)

    _, _, max_seqlen_q, max_seqlen_k = mask.shape
    if args.cu_seqlens_k is args.cu_seqlens_q:  # in self-attention, a bound on either length bounds both
        max_seqlen_q = max_seqlen_k if max_seqlen_q is None else max_seqlen_q
        max_seqlen_k = max_seqlen_q if max_seqlen_k is None else max_seqlen_k
    # Without a bound from the mask, the token count is the only one, and it is too loose to classify blocks up to.
    return mask._get_block_mask(
        score_shape.seqlen_q if max_seqlen_q is None else max_seqlen_q,
        score_shape.seqlen_k if max_seqlen_k is None else max_seqlen_k,
        device,
        conservative=max_seqlen_q is None or max_seqlen_k is None,
        q_offset=q_offset,
    )
