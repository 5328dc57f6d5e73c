"""The FP8 counterparts of the Hopper backends. Both reduce the logits' gradient to a `BlockScaledGradient`."""

import functools

import torch
from torch import Tensor

from backburn.fp8.cast_args import CastInputs, CastOutputs, make_quantized
from backburn.fp8.linear import cast_operand, get_rowwise, get_transposed
from backburn.fp8.recipes import INPUT
from backburn.losses.linear.args import Chunk, LinearLossArgs, LinearLossGradients, TokenValues
from backburn.losses.linear.fp8 import make_fp8_layer
from backburn.losses.linear.hopper.compaction import ChunkRows, RowFactors, TargetTerm, gather_rows
from backburn.losses.linear.hopper.fp8.exponentials import compute_fp8_exponentials, get_target_gradients
from backburn.losses.linear.hopper.fp8.gradient import BlockScaledGradient, quantize_gradient
from backburn.losses.linear.hopper.fp8.transpose import TILE_SIZE, compute_row_scales, transpose_gradient
from backburn.losses.linear.hopper.head import CompactedHead, LogitsHead
from backburn.losses.linear.hopper.input_gradient import compute_input_gradient
from backburn.matmul.hopper.config import BLOCK_M, BLOCK_N
from backburn.matmul.hopper.host import GemmProblem, store_gemm
from backburn.matmul.layout import allocate_aligned
from backburn.quantization.formats import E5M2, Quantized
from backburn.runtime.launch import Int64, get_device_limits, make_strided_tensor
from backburn.runtime.tensor_utils import cdiv

# The gradient is transposed in slices of the vocabulary, so that the copy takes little memory.
SLICE_COUNT = 8
MIN_SLICE_BYTES = 2**25


def _select_slice_size(row_count: int, vocabulary_size: int) -> int:
    """Return a number of classes whose part of dW has whole waves of tiles if the hidden size is a multiple of 512."""
    multiple = cdiv(get_device_limits().sm_count, 2) * BLOCK_M.value
    slice_size = cdiv(max(cdiv(vocabulary_size, SLICE_COUNT), MIN_SLICE_BYTES // row_count), multiple) * multiple
    return min(slice_size, cdiv(vocabulary_size, TILE_SIZE.value) * TILE_SIZE.value)


class _Fp8Head(CompactedHead):
    """The operands and the gradient GEMMs, which both backends share."""

    def __init__(self, args: LinearLossArgs, chunk_size: int, fp8_weight: CastOutputs) -> None:
        super().__init__(args, chunk_size)
        self.layer = make_fp8_layer(args)
        self.fp8_weight = fp8_weight

    @functools.cached_property
    def _logit_operands(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows of all chunks, the weight, and their product's inverse scale.

        All tokens are cast together, so that the losses do not depend on the chunk size.
        """
        x = self.args.x
        inputs = allocate_aligned(len(x), x.shape[1], x.dtype, x.device)
        gather_rows(inputs, x, ChunkRows(self.order.token_indices, self.order.targets, self.order.valid_token_count))
        fp8_inputs = get_rowwise(cast_operand(self.layer, CastInputs(inputs), INPUT), self.layer)
        weight = make_quantized(self.fp8_weight.data, self.fp8_weight.scale_inv, "tensor")
        return fp8_inputs.data, weight.data[: len(self.args.weight)], fp8_inputs.scale_inv * weight.scale_inv

    def _make_logits_problem(self, chunk: Chunk) -> tuple[GemmProblem, Tensor]:
        """Return the logits GEMM and its scale. The logits' few large terms of both signs need no promotion."""
        inputs, weight, scale_inv = self._logit_operands
        return GemmProblem([(inputs[chunk.rows], weight)], device_m=self._get_rows(chunk).valid_row_count), scale_inv

    def _run_fp8_gradient_gemms(
        self, chunk: Chunk, gradient: BlockScaledGradient, factors: RowFactors, gradients: LinearLossGradients
    ) -> None:
        """The gradient of the logits is `gradient` times `factors`."""
        if gradients.dx is not None:
            self._compute_input_gradient(gradients.dx, chunk, gradient, factors)
        if gradients.d_weight is not None:
            self._accumulate_weight_gradient(gradients.d_weight, chunk, gradient, factors)

    def _compute_input_gradient(
        self, dx: Tensor, chunk: Chunk, gradient: BlockScaledGradient, factors: RowFactors
    ) -> None:
        weight = self.args.weight
        weight_t = make_quantized(self.fp8_weight.data_t, self.fp8_weight.scale_inv_t, "tensor")
        problem = GemmProblem(
            [(gradient.data, weight_t.data[: weight.shape[1], : len(weight)])],
            promotes_accumulation=True,
            a_scales=gradient.block_scales,
        )
        target_term = TargetTerm(gradient.target_gradients, make_strided_tensor(weight), weight_t.scale_inv)
        compute_input_gradient(dx, problem, self._get_rows(chunk), factors, target_term)

    def _cast_transposed_inputs(self, rows: ChunkRows, row_factors: Tensor) -> Quantized:
        x = self.args.x
        inputs = allocate_aligned(len(row_factors), x.shape[1], torch.bfloat16, x.device)  # float16 lacks the range
        gather_rows(inputs, x, rows, RowFactors(row_factors, stats_stride=1))
        outputs = cast_operand(self.layer, CastInputs(inputs), INPUT, needs_rowwise=False, needs_transposed=True)
        return get_transposed(outputs, self.layer)

    def _accumulate_weight_gradient(
        self, d_weight: Tensor, chunk: Chunk, gradient: BlockScaledGradient, factors: RowFactors
    ) -> None:
        rows = self._get_rows(chunk)
        row_count, vocabulary_size = gradient.data.shape
        row_scales = compute_row_scales(gradient, factors, rows)
        inputs_t = self._cast_transposed_inputs(rows, row_scales.input_factors)
        slice_size = _select_slice_size(row_count, vocabulary_size)
        buffer = allocate_aligned(slice_size, row_count, E5M2, d_weight.device)
        for start in range(0, vocabulary_size, slice_size):
            out = d_weight[start : start + slice_size]
            gradient_t = buffer[: len(out)]
            transpose_gradient(gradient_t, gradient, row_scales, rows, start)
            problem = GemmProblem(
                [(gradient_t, inputs_t.data[: out.shape[1], :row_count])],
                device_m=self.order.weight_row_counts[chunk.chunk_index],
                device_k=rows.valid_row_count,
                promotes_accumulation=True,
                block_n=BLOCK_N.value,  # the last slice alone would not repay a second compilation
            )
            store_gemm(out, problem, scale=inputs_t.scale_inv, accumulates=chunk.chunk_index > 0)


class Fp8ExponentialHead(_Fp8Head):
    """The logits GEMM stores the gradient's FP8 data. See `exponentials`."""

    def compute_losses(self, chunk: Chunk, outputs: TokenValues) -> None:
        problem, scale_inv = self._make_logits_problem(chunk)
        compute_fp8_exponentials(chunk, outputs.loss, problem, scale_inv, self._get_rows(chunk), self.args.options)

    def accumulate_gradients(
        self, chunk: Chunk, output_gradients: TokenValues, gradients: LinearLossGradients, may_overwrite_logits: bool
    ) -> None:
        assert chunk.logits is not None
        assert chunk.block_scales is not None
        gradient = BlockScaledGradient(chunk.logits, chunk.block_scales, get_target_gradients(chunk))
        d_loss = output_gradients.loss
        self._run_fp8_gradient_gemms(chunk, gradient, RowFactors(None, 0, d_loss, Int64(d_loss.stride(0))), gradients)


class Fp8LogitsHead(_Fp8Head, LogitsHead):
    """The logits and their gradient have 16 bits, so that the row kernels can apply every option."""

    def _compute_logits(self, logits: Tensor, chunk: Chunk) -> None:
        problem, scale_inv = self._make_logits_problem(chunk)
        store_gemm(logits, problem, scale=scale_inv, bias=self.args.bias)

    def _run_gradient_gemms(
        self, chunk: Chunk, d_logits: Tensor, factors: RowFactors, gradients: LinearLossGradients
    ) -> None:
        if gradients.dx is not None or gradients.d_weight is not None:
            self._run_fp8_gradient_gemms(chunk, quantize_gradient(d_logits, self._get_rows(chunk)), factors, gradients)
