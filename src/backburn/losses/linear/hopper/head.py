"""The Hopper backends of linear cross-entropy. Their GEMMs cover only the tokens that are not ignored."""

import functools

import torch
from torch import Tensor

from backburn.losses.cross_entropy.rows import RowLosses, compute_row_losses
from backburn.losses.linear.args import Chunk, LinearLossArgs, LinearLossGradients, TokenValues
from backburn.losses.linear.cublas import accumulate_bias_gradient, compute_d_logits, get_logits_buffer
from backburn.losses.linear.hopper.compaction import (
    UNIT_FACTORS,
    ChunkRows,
    RowFactors,
    gather_rows,
    order_tokens,
)
from backburn.losses.linear.hopper.exponentials import compute_exponentials
from backburn.losses.linear.hopper.input_gradient import compute_input_gradient
from backburn.matmul.hopper.host import GemmProblem, store_gemm
from backburn.matmul.layout import align_rows, allocate_aligned, is_column_major
from backburn.runtime.launch import Int64


class CompactedHead:
    """The token order and the gradient GEMMs, which both backends share."""

    def __init__(self, args: LinearLossArgs, chunk_size: int) -> None:
        self.args = args
        self.order = order_tokens(args.target, args.options.ignore_index, len(args.weight), chunk_size)

    @functools.cached_property
    def weight(self) -> Tensor:
        """A weight that TMA cannot read is copied here, so that it is not copied for every GEMM."""
        weight = self.args.weight
        return align_rows(weight.T).T if is_column_major(weight) else align_rows(weight)

    def _get_rows(self, chunk: Chunk) -> ChunkRows:
        order = self.order
        valid_row_count = order.valid_row_counts[chunk.chunk_index]
        return ChunkRows(order.token_indices[chunk.rows], order.targets[chunk.rows], valid_row_count)

    def _allocate_inputs(self, chunk: Chunk) -> Tensor:
        x = self.args.x
        return allocate_aligned(len(chunk.stats), x.shape[1], x.dtype, x.device)

    def _run_gradient_gemms(
        self, chunk: Chunk, d_logits: Tensor, factors: RowFactors, gradients: LinearLossGradients
    ) -> None:
        """The gradient of the logits is `d_logits` times `factors`.

        The weight gradient's K is rounded up to 64 rows. The extra rows of the gathered inputs are zero, and those of
        `d_logits` are finite, because the logits GEMM fills whole blocks of 128 rows.
        """
        rows = self._get_rows(chunk)
        if gradients.dx is not None:
            compute_input_gradient(gradients.dx, GemmProblem([(d_logits, self.weight.T)]), rows, factors)
        if gradients.d_weight is not None:
            inputs = self._allocate_inputs(chunk)
            gather_rows(inputs, self.args.x, rows, factors)
            weight_row_count = self.order.weight_row_counts[chunk.chunk_index]
            problem = GemmProblem([(d_logits.T, inputs.T)], device_m=weight_row_count, device_k=rows.valid_row_count)
            store_gemm(gradients.d_weight, problem, accumulates=chunk.chunk_index > 0)


class ExponentialHead(CompactedHead):
    """The logits GEMM stores exponentials, which the gradient GEMMs read directly. See `exponentials`."""

    def compute_losses(self, chunk: Chunk, outputs: TokenValues) -> None:
        rows = self._get_rows(chunk)
        inputs = self._allocate_inputs(chunk)
        target_products = chunk.stats.new_empty(len(inputs))
        gather_rows(inputs, self.args.x, rows, weight=self.weight, target_products=target_products)
        problem = GemmProblem([(inputs, self.weight)], device_m=rows.valid_row_count)
        retry_row_count = self.order.retry_row_counts[chunk.chunk_index]
        compute_exponentials(chunk, outputs.loss, problem, rows, target_products, retry_row_count, self.args.options)

    def accumulate_gradients(
        self, chunk: Chunk, output_gradients: TokenValues, gradients: LinearLossGradients, may_overwrite_logits: bool
    ) -> None:
        assert chunk.logits is not None
        d_loss = output_gradients.loss
        factors = RowFactors(chunk.stats, chunk.stats.stride(0), d_loss, Int64(d_loss.stride(0)))
        self._run_gradient_gemms(chunk, chunk.logits, factors, gradients)


class LogitsHead(CompactedHead):
    """The logits GEMM stores logits, and the row kernels of `bb.cross_entropy` apply every option to them."""

    def _compute_logits(self, logits: Tensor, chunk: Chunk) -> None:
        rows = self._get_rows(chunk)
        inputs = self._allocate_inputs(chunk)
        gather_rows(inputs, self.args.x, rows)
        store_gemm(logits, GemmProblem([(inputs, self.weight)], device_m=rows.valid_row_count), bias=self.args.bias)

    def compute_losses(self, chunk: Chunk, outputs: TokenValues) -> None:
        args = self.args
        rows = self._get_rows(chunk)
        logits = get_logits_buffer(args, chunk)
        self._compute_logits(logits, chunk)
        loss = chunk.stats.new_empty(len(logits))
        entropy = None if outputs.entropy is None else torch.empty_like(loss)
        compute_row_losses(RowLosses(loss, entropy, chunk.stats), logits, rows.targets, args.options, args.backend)
        tokens = rows.token_indices.long()
        outputs.loss.index_copy_(0, tokens, loss)
        if outputs.entropy is not None and entropy is not None:
            outputs.entropy.index_copy_(0, tokens, entropy)

    def accumulate_gradients(
        self, chunk: Chunk, output_gradients: TokenValues, gradients: LinearLossGradients, may_overwrite_logits: bool
    ) -> None:
        rows = self._get_rows(chunk)
        d_loss, d_entropy = output_gradients
        row_gradients = TokenValues(
            d_loss.index_select(0, rows.token_indices),
            None if d_entropy is None else d_entropy.index_select(0, rows.token_indices),
        )
        d_logits = compute_d_logits(self.args, chunk, rows.targets, row_gradients, may_overwrite_logits)
        self._run_gradient_gemms(chunk, d_logits, UNIT_FACTORS, gradients)
        if gradients.d_bias is not None:
            accumulate_bias_gradient(gradients.d_bias, d_logits, chunk)
