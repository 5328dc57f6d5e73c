"""Both passes of a loss on one shard of the vocabulary, made from the operators of the unsharded loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from backburn.losses.cross_entropy.args import RowLosses
from backburn.losses.cross_entropy.shard_statistics import VocabularyShard, merge_row_losses
from backburn.runtime.autograd import DifferentiableFunction
from backburn.runtime.backends import should_use_triton


class ShardLoss(NamedTuple):
    """A call of either loss on this rank's shard.

    Attributes:
        function: The operator's passes. Its outputs and its saved state have the row statistics as `stats`.
        args: Its arguments, with the global `target` and `options`.
        input_names: The differentiable arguments. The first has one row for each token.
        chunk_size: With more tokens than this, the backward pass repeats the forward pass of each chunk.
    """

    function: DifferentiableFunction
    args: Any
    input_names: tuple[str, ...]
    chunk_size: int
    shard: VocabularyShard

    def compute_token_losses(self) -> tuple[Tensor, Tensor | None]:
        """Return each token's loss and entropy over the whole vocabulary, which are equal on all shards."""
        inputs = [getattr(self.args, name) for name in self.input_names]
        call = self._replace(args=self.args._replace(**dict.fromkeys(self.input_names)))  # autograd saves the inputs
        return _ShardLossNode.apply(call, *inputs)

    def get_chunks(self) -> list[slice]:
        starts = range(0, max(len(self.args.target), 1), self.chunk_size)
        return [slice(start, start + self.chunk_size) for start in starts]

    def run_chunk_forward(self, inputs: tuple, rows: slice) -> tuple[RowLosses, Any]:
        """Return the results on the shard, and the operator's saved state."""
        args = self.args._replace(
            **dict(zip(self.input_names, (inputs[0][rows], *inputs[1:]), strict=True)),
            target=self.shard.get_local_target(self.args.target[rows], self.args.options),
            options=self.shard.get_forward_options(self.args.options),
            reduction="none",
        )
        outputs = self.function.compute_outputs(args)
        return RowLosses(outputs.loss, outputs.entropy, outputs.stats), self.function.make_saved_state(args, outputs)

    def run_chunk_backward(self, saved: Any, stats: Tensor, d_loss: Tensor, d_entropy: Tensor | None) -> list:
        args = saved.args._replace(options=self.shard.get_backward_options(self.args.options))
        gradients = self.function.compute_gradients(saved._replace(args=args, stats=stats), d_loss, d_entropy)
        return [gradients[name] for name in self.input_names]


class _ShardLossNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ShardLoss, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        chunks = call.get_chunks()
        saved = None
        if len(chunks) == 1:
            local, saved = call.run_chunk_forward(inputs, chunks[0])
        else:
            results = [call.run_chunk_forward(inputs, rows)[0] for rows in chunks]
            local = RowLosses._make(None if x[0] is None else torch.cat(x) for x in zip(*results, strict=True))
        uses_kernels = should_use_triton(call.args.backend, inputs[0].device, inputs[0].dtype)
        loss, entropy, stats = merge_row_losses(local, call.args.target, call.shard, call.args.options, uses_kernels)
        leaves, ctx.structure = pytree.tree_flatten((inputs, stats, saved))
        ctx.call = call
        ctx.constants = [None if isinstance(x, Tensor) else x for x in leaves]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in leaves])
        return loss, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        call: ShardLoss = ctx.call
        leaves = [constant if x is None else x for x, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        inputs, stats, saved = pytree.tree_unflatten(leaves, ctx.structure)
        if saved is not None:
            return None, *call.run_chunk_backward(saved, stats, d_loss, d_entropy)
        d_chunks = []
        sums: list[Tensor | None] = [None] * (len(inputs) - 1)
        for rows in call.get_chunks():
            d_chunk, *gradients = call.run_chunk_backward(
                call.run_chunk_forward(inputs, rows)[1],
                stats[rows],
                d_loss[rows],
                None if d_entropy is None else d_entropy[rows],
            )
            d_chunks.append(d_chunk)
            sums = [_accumulate_gradient(total, x, stats.dtype) for total, x in zip(sums, gradients, strict=True)]
        return None, None if d_chunks[0] is None else torch.cat(d_chunks), *sums


def _accumulate_gradient(total: Tensor | None, gradient: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if gradient is None:
        return None
    return gradient.to(dtype) if total is None else total.add_(gradient)
