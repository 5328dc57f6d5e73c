"""Linear cross-entropy as PyTorch GEMMs around the row operators of `bb.cross_entropy`. It runs on any device."""

import torch
from torch import Tensor

from backburn.losses.cross_entropy.rows import RowLosses, compute_logit_gradients, compute_row_losses
from backburn.losses.linear.args import Chunk, LinearLossArgs, LinearLossGradients, TokenValues
from backburn.matmul.cublas import run_gemm
from backburn.matmul.layout import allocate_aligned


def get_logits_buffer(args: LinearLossArgs, chunk: Chunk) -> Tensor:
    """Return the buffer of `chunk` for its logits, or a temporary one if it keeps none."""
    if chunk.logits is not None:
        return chunk.logits
    return allocate_aligned(len(chunk.stats), len(args.weight), args.x.dtype, args.x.device)


def compute_d_logits(
    args: LinearLossArgs, chunk: Chunk, target: Tensor, output_gradients: TokenValues, may_overwrite_logits: bool
) -> Tensor:
    """Return the gradient of the logits of `chunk`. `target` and `output_gradients` are indexed by its rows."""
    assert chunk.logits is not None
    d_logits = chunk.logits if may_overwrite_logits else get_logits_buffer(args, chunk._replace(logits=None))
    compute_logit_gradients(d_logits, chunk.logits, target, chunk.stats, *output_gradients, args.options, args.backend)
    return d_logits


def accumulate_bias_gradient(d_bias: Tensor, d_logits: Tensor, chunk: Chunk) -> None:
    column_sums = d_logits.sum(0, dtype=chunk.stats.dtype)
    if chunk.chunk_index == 0:
        d_bias.copy_(column_sums)
    else:
        d_bias.add_(column_sums)


def _slice_token_values(values: TokenValues, rows: slice) -> TokenValues:
    return TokenValues(values.loss[rows], None if values.entropy is None else values.entropy[rows])


class CublasHead:
    """Each row is the token with the same index. Ignored tokens cost as much as the others."""

    def __init__(self, args: LinearLossArgs) -> None:
        self.args = args

    def _get_inputs(self, rows: slice) -> Tensor:
        """Return the rows of `x`, with zeros for ignored tokens, which may hold NaN."""
        is_ignored = self.args.target[rows] == self.args.options.ignore_index
        return torch.where(is_ignored[:, None], 0, self.args.x[rows])

    def _compute_logits(self, logits: Tensor, chunk: Chunk) -> None:
        run_gemm(logits, self._get_inputs(chunk.rows), self.args.weight, self.args.bias)

    def _run_gradient_gemms(self, chunk: Chunk, d_logits: Tensor, gradients: LinearLossGradients) -> None:
        if gradients.dx is not None:
            run_gemm(gradients.dx[chunk.rows], d_logits, self.args.weight.T, None)
        if gradients.d_weight is not None:
            inputs = self._get_inputs(chunk.rows)
            run_gemm(gradients.d_weight, d_logits.T, inputs.T, None, accumulate=chunk.chunk_index > 0)

    def compute_losses(self, chunk: Chunk, outputs: TokenValues) -> None:
        args = self.args
        logits = get_logits_buffer(args, chunk)
        self._compute_logits(logits, chunk)
        row_losses = RowLosses(*_slice_token_values(outputs, chunk.rows), chunk.stats)
        compute_row_losses(row_losses, logits, args.target[chunk.rows], args.options, args.backend)

    def accumulate_gradients(
        self, chunk: Chunk, output_gradients: TokenValues, gradients: LinearLossGradients, may_overwrite_logits: bool
    ) -> None:
        args = self.args
        row_gradients = _slice_token_values(output_gradients, chunk.rows)
        d_logits = compute_d_logits(args, chunk, args.target[chunk.rows], row_gradients, may_overwrite_logits)
        self._run_gradient_gemms(chunk, d_logits, gradients)
        if gradients.d_bias is not None:
            accumulate_bias_gradient(gradients.d_bias, d_logits, chunk)
