"""`linear_cross_entropy` on DTensors. `cross_entropy.sharding` has the part that both losses share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from backburn.losses.cross_entropy.shard_autograd import ShardLoss
from backburn.losses.cross_entropy.shard_statistics import VocabularyShard
from backburn.losses.cross_entropy.sharding import VOCABULARY, TokenLosses, compute_sharded_loss, get_vocabulary_shard
from backburn.losses.linear.args import LinearLossArgs
from backburn.losses.linear.chunking import get_chunk_size
from backburn.losses.linear.op import linear_loss_function, linear_loss_op
from backburn.runtime.sharded_call import ShardedCall, get_token_dims
from backburn.runtime.validation import validate_float_tensor


def apply_sharded_linear_loss(
    make_args: Callable[..., LinearLossArgs],
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> Any:
    """`make_args` validates the other arguments, with plain tensors."""
    validate_float_tensor("weight", weight)
    token_dims = get_token_dims(x)
    call = ShardedCall(
        {
            "weight": (weight, {VOCABULARY: 0}),
            "x": (x, token_dims),
            "target": (target, token_dims),
            "bias": (bias, {VOCABULARY: 0}),
        }
    )
    shard = get_vocabulary_shard(call, "weight")
    weight, x, target, bias = call.get_local_inputs().values()
    args = make_args(x, weight, target, bias, *options)
    return compute_sharded_loss(call, args, shard, linear_loss_op, _compute_shard_losses)


def _compute_shard_losses(args: LinearLossArgs, shard: VocabularyShard) -> TokenLosses:
    # A backend may move the tokens that are not ignored to the first rows. If they are there already, its statistics
    # are in token order.
    token_indices = (args.target == args.options.ignore_index).argsort(stable=True)
    args = args._replace(
        x=args.x.index_select(0, token_indices),
        target=args.target[token_indices],
        needs_dx=args.needs_dx or not args.needs_gradients,  # the operator returns statistics only for a gradient
    )
    chunk_size = get_chunk_size(args._replace(options=shard.get_forward_options(args.options), reduction="none"))
    call = ShardLoss(linear_loss_function, args, ("x", "weight", "bias"), chunk_size, shard)
    loss, entropy = call.compute_token_losses()
    rows = token_indices.argsort()
    return loss.index_select(0, rows), None if entropy is None else entropy.index_select(0, rows)
