"""Context parallelism: attention over a sequence that is sharded across the ranks of a process group."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from backburn.attn.args import AttentionOptionsWithLse, Window, convert_stats_to_lse
from backburn.masks.mask import Mask
from backburn.parallel.consistency import CallSummary, Group, validate_across_ranks, validate_group
from backburn.parallel.ring_p2p import run_ring_steps
from backburn.parallel.ring_step import RingBackward, RingCall, RingForward
from backburn.parallel.validation import NormalizedRingCall, normalize_ring_call
from backburn.parallel.zigzag import concat_zigzag_shards, get_zigzag_shard
from backburn.random.seeds import make_seed_tensor
from backburn.runtime.validation import normalize_int


def _disable_compilation[**P, ResultT](function: Callable[P, ResultT]) -> Callable[P, ResultT]:
    """Apply `torch.compiler.disable` at the first call, since applying it imports the compiler, which is slow."""
    disabled_function = None

    @functools.wraps(function)
    def call_disabled(*args: P.args, **kwargs: P.kwargs) -> ResultT:
        nonlocal disabled_function
        if disabled_function is None:
            disabled_function = torch.compiler.disable(function)
        return disabled_function(*args, **kwargs)

    return call_disabled


class _RingOptions(TypedDict, total=False):
    """The options that `context_attention` shares with `bb.attention`."""

    causal: bool
    window: Window | None
    mask: Mask | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    scale: float | None
    dropout_p: float
    seed: int | Tensor | None
    deterministic: bool | None


@overload
def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    offsets: tuple[int, int] = (0, 0),
    return_lse: Literal[False] = False,
    **options: Unpack[_RingOptions],
) -> Tensor: ...
@overload
def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    offsets: tuple[int, int] = (0, 0),
    return_lse: Literal[True],
    **options: Unpack[_RingOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    offsets: tuple[int, int] = (0, 0),
    return_lse: bool,
    **options: Unpack[_RingOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
@_disable_compilation
def context_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    causal: bool = False,
    window: Window | None = None,
    mask: Mask | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    seed: int | Tensor | None = None,
    offsets: tuple[int, int] = (0, 0),
    deterministic: bool | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run ring attention, and return this rank's shard of `bb.attention` over the whole sequence, including dropout.

    Every rank of the group must call this function with the same options. Either all ranks or none must then run its
    backward pass.

    Args:
        q: This rank's shard, as `shard` returns it. The same holds for `k` and `v`.
        group: The process group. None is the default group.
        mask: A `bb.masks.Mask` of the whole sequence.
        sinks: Their gradient covers only this rank's queries, so all-reduce it like any other parameter's gradient.
        seed: An int must be equal on all ranks. For a tensor or None, all ranks use the seed of the group's rank 0.
        offsets: The global indices of the first batch entry and the first head, if other groups hold the remaining
            ones. They affect only dropout.
    """
    options: AttentionOptionsWithLse = {
        "causal": causal,
        "window": window,
        "mask": mask,
        "alibi_slopes": alibi_slopes,
        "softcap": softcap,
        "sinks": sinks,
        "scale": scale,
        "dropout_p": dropout_p,
        "seed": seed,
        "deterministic": deterministic,
        "return_lse": return_lse,
    }
    with validate_across_ranks("context_attention", group) as summary:
        normalized = normalize_ring_call(q, k, v, dist.get_world_size(group), options, offsets)
        if normalized.q.is_cuda and "cuda:gloo" in dist.get_backend_config(group):
            raise ValueError("group must use NCCL for GPU tensors, since gloo cannot send them")
        summary |= _summarize_call(normalized, options)
    q, k, v, call, _ = normalized
    if call.args.dropout_p > 0:
        shared_seed = make_seed_tensor(seed, q.device).clone()
        if not isinstance(seed, int):
            dist.broadcast(shared_seed, group=group, group_src=0)
        call = call._replace(args=call.args._replace(seed=shared_seed))
    out, lse = _RingAttention.apply(q, k, v, call.args.sinks, call, group)
    return (out, lse) if return_lse else out


def _summarize_call(normalized: NormalizedRingCall, options: AttentionOptionsWithLse) -> CallSummary:
    """Return the values on which the ranks must agree. Options appear normalized, so that 1 equals 1.0."""
    q, k, v, call, mask_checksum = normalized
    summary = {name: _summarize_value(value) for name, value in {"q": q, "k": k, "v": v, **options}.items()}
    if isinstance(mask := options["mask"], Mask):
        causal_suffix = ", causal" if mask.causal else ""
        summary["mask"] = f"{tuple(mask.shape)}{causal_suffix}, checksum {mask_checksum}"
    return summary | {
        "scale": call.args.scale,
        "softcap": call.args.softcap,
        "dropout_p": call.args.dropout_p,
        "offsets": call.batch_head_offset,
        "window": (call.args.window_left, call.args.window_right) if options["window"] else None,
        "requires_grad": _requires_grad(q, k, v, options["sinks"]),
    }


def _summarize_value(value: object) -> object:
    return f"{value.dtype} {tuple(value.shape)} on {value.device.type}" if isinstance(value, Tensor) else value


def _requires_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, call: RingCall, group: Group
    ) -> tuple[Tensor, Tensor]:
        ring_forward = RingForward(call, q, head_dim_v=v.shape[-1])
        run_ring_steps(call.schedule, group, (k, v), ring_forward.compute_block)
        out = ring_forward.out.to(q.dtype)
        # The backward reads the sinks and the slopes from `call`. Saving them lets autograd detect in-place changes.
        ctx.save_for_backward(q, k, v, out, ring_forward.stats, sinks, call.args.alibi_slopes)
        ctx.call = call
        ctx.group = group
        ctx.set_materialize_grads(False)
        return out, convert_stats_to_lse(ring_forward.stats, call.args)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("context_attention has no second derivative, so create_graph must be False")
        q, k, v, out, stats, *_ = ctx.saved_tensors
        if d_out is None:
            d_out = torch.zeros_like(out)
        ring_backward = RingBackward(ctx.call, (q, k, v), out, stats, d_out, d_lse)
        run_ring_steps(
            ctx.call.schedule, ctx.group, (k, v), ring_backward.compute_block, ring_backward.accumulate_kv_gradients
        )
        return *ring_backward.get_gradients(), ring_backward.d_sinks, None, None


def shard(x: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """Return this rank's zigzag shard of the global tensor `x`.

    `dim` is split into `2 * world_size` chunks, and rank `r` gets chunk `r` from the start and chunk `r` from the end.
    """
    validate_group("shard", group)
    world_size = dist.get_world_size(group)
    _validate_dim(x, dim)
    seqlen = x.shape[dim]
    if padding := -seqlen % (2 * world_size):
        raise ValueError(
            f"x.shape[{dim}] must be a multiple of 2 * world_size = {2 * world_size}, got {seqlen}: pad it to "
            f"{seqlen + padding}, and mask the padding with `causal` or `masks.key_padding`"
        )
    return get_zigzag_shard(x, world_size, dist.get_rank(group), dim)


@_disable_compilation
def unshard(x: Tensor, group: Group = None, dim: int = 1) -> Tensor:
    """All-gather the zigzag shards `x`, and return the global tensor. The backward pass is a reduce-scatter."""
    with validate_across_ranks("unshard", group) as summary:
        _validate_dim(x, dim)
        if x.shape[dim] % 2:
            raise ValueError(f"x.shape[{dim}] must be even, as it is after `shard`, got {x.shape[dim]}")
        summary |= {"x": _summarize_value(x), "dim": dim % x.dim(), "requires_grad": _requires_grad(x)}
    return _Unshard.apply(x, group, dim)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, dim: int) -> Tensor:
        ctx.group = group
        ctx.dim = dim
        shards = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
        dist.all_gather(shards, x.contiguous(), group)
        return concat_zigzag_shards(shards, dim)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        world_size = dist.get_world_size(ctx.group)
        dy_shards = [get_zigzag_shard(dy, world_size, rank, ctx.dim).contiguous() for rank in range(world_size)]
        dx = torch.empty_like(dy_shards[0])
        dist.reduce_scatter(dx, dy_shards, group=ctx.group)
        return dx, None, None


def _validate_dim(x: object, dim: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if not -x.dim() <= normalize_int("dim", dim, "an int") < x.dim():
        raise ValueError(f"dim must be a dimension of x, whose shape is {tuple(x.shape)}, got {dim}")
