"""The losses on DTensors, which stay sharded by token and by vocabulary. No rank gathers the logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from backburn.losses.cross_entropy.args import CrossEntropyArgs
from backburn.losses.cross_entropy.op import cross_entropy_function, cross_entropy_op
from backburn.losses.cross_entropy.shard_autograd import ShardLoss
from backburn.losses.cross_entropy.shard_statistics import VocabularyShard
from backburn.losses.options import validate_target_range
from backburn.runtime.sharded_call import ShardedCall, get_token_dims
from backburn.runtime.validation import validate_float_tensor

VOCABULARY = "vocabulary"

type TokenLosses = tuple[Tensor, Tensor | None]


def apply_sharded_cross_entropy(
    make_args: Callable[..., CrossEntropyArgs], logits: Tensor, target: Tensor, *options: Any
) -> Any:
    """`make_args` validates the other arguments, with plain tensors."""
    validate_float_tensor("logits", logits, min_dims=1)
    token_dims = get_token_dims(logits)
    call = ShardedCall({"logits": (logits, token_dims | {VOCABULARY: -1}), "target": (target, token_dims)})
    shard = get_vocabulary_shard(call, "logits")
    args = make_args(*call.get_local_inputs().values(), *options)
    return compute_sharded_loss(call, args, shard, cross_entropy_op, _compute_shard_losses)


def _compute_shard_losses(args: CrossEntropyArgs, shard: VocabularyShard) -> TokenLosses:
    args = args._replace(logits=args.logits.reshape(-1, shard.size), target=args.target.reshape(-1))
    return ShardLoss(cross_entropy_function, args, ("logits",), max(len(args.target), 1), shard).compute_token_losses()


def get_vocabulary_shard(call: ShardedCall, name: str) -> VocabularyShard | None:
    """Return this rank's classes of the input `name`, or None if it has all of them."""
    if not (mesh_dims := call.get_mesh_dims(VOCABULARY)):
        return None
    class_count = call.layouts[name][VOCABULARY].size
    last_size = class_count
    for mesh_dim in mesh_dims:
        rank_count = call.mesh.size(mesh_dim)
        last_size -= -(-last_size // rank_count) * (rank_count - 1)
        if last_size <= 0:
            raise ValueError(f"{name} must have a class on each rank of {call.mesh}, got {class_count} classes")
    groups = [call.mesh.get_group(mesh_dim) for mesh_dim in mesh_dims]
    return VocabularyShard(*call.get_shard_range(name, VOCABULARY), class_count, groups)


def compute_sharded_loss(
    call: ShardedCall,
    args: Any,
    shard: VocabularyShard | None,
    op: Callable[[Any], Any],
    compute_shard_losses: Callable[[Any, VocabularyShard], TokenLosses],
) -> Any:
    """Return the result of the public function. `args` has this rank's shards. A scalar loss is replicated."""
    if shard is None:
        loss, entropy, *_ = op(args._replace(reduction="none" if args.reduction == "none" else "sum"))
    else:
        loss, entropy = _run_on_vocabulary_shard(compute_shard_losses, args, shard)
    token_dims: Mapping = {work_dim: dim for work_dim, (dim, _) in call.layouts["target"].items()}
    local_shape = [call.get_shard_range("target", work_dim)[1] for work_dim in token_dims]

    def wrap_token_values(x: Tensor) -> Tensor:
        return call.wrap_output(x.view(local_shape), token_dims, VOCABULARY)

    def sum_over_ranks(x: Tensor) -> Tensor:
        return call.wrap_output(x.sum(), {}, VOCABULARY).redistribute(placements=[Replicate()] * call.mesh.ndim)

    loss = wrap_token_values(loss) if args.reduction == "none" else sum_over_ranks(loss)
    if args.reduction == "mean":
        loss = loss / sum_over_ranks(args.target != args.options.ignore_index).clamp(min=1)
    return loss if entropy is None else (loss, wrap_token_values(entropy))


@torch.compiler.disable
def _run_on_vocabulary_shard(
    compute_shard_losses: Callable[[Any, VocabularyShard], TokenLosses], args: Any, shard: VocabularyShard
) -> TokenLosses:
    losses = compute_shard_losses(args, shard)
    # The ranks have compared their targets by now, so all of them raise.
    validate_target_range(args.target, shard.class_count, args.options.ignore_index)
    return losses
