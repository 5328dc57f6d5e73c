"""The FP8 operands of linear cross-entropy, and its backend on PyTorch's FP8 GEMMs, which takes any recipe."""

import functools

import torch
from torch import Tensor

from backburn.fp8.cast_args import CastInputs, CastOutputs, make_quantized
from backburn.fp8.linear import Fp8Linear, Fp8LinearState, cast_operand, get_rowwise, get_transposed, pad_size
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT, WEIGHT, get_tensor_granularity
from backburn.losses.linear.args import Chunk, LinearLossArgs, LinearLossGradients
from backburn.losses.linear.cublas import CublasHead
from backburn.matmul.cublas import FP8_SIZE_MULTIPLE, run_gemm
from backburn.quantization.formats import E4M3, E5M2, Quantized

_PARTIAL_D_WEIGHT_ELEMENTS = 2**25


def make_fp8_layer(args: LinearLossArgs) -> Fp8Linear:
    assert args.fp8_granularity is not None
    return Fp8Linear([args.weight], Fp8LinearState(), args.fp8_granularity, args.backend)


def cast_transposed_weight(args: LinearLossArgs, amax: Tensor | None, d_weight: Tensor | None) -> CastOutputs:
    """Cast the weight for dX. Every head computes dX before dW, so the cast goes to the memory of `d_weight`."""
    layer = make_fp8_layer(args)
    vocabulary_size, hidden_size = map(pad_size, args.weight.shape)
    provided = CastOutputs()
    if d_weight is not None and d_weight.nbytes >= hidden_size * vocabulary_size:
        elements = d_weight.view(-1).view(E4M3)[: hidden_size * vocabulary_size]
        provided = CastOutputs(data_t=elements.view(hidden_size, vocabulary_size))
    inputs = CastInputs(args.weight)
    return cast_operand(layer, inputs, WEIGHT, provided, needs_rowwise=False, needs_transposed=True, known_amax=amax)


def _slice_rows(matrix: Quantized, rows: slice) -> Quantized:
    scale_inv = matrix.scale_inv if matrix.granularity == "tensor" else matrix.scale_inv[rows]
    return Quantized(matrix.data[rows], scale_inv, matrix.granularity)


class Fp8CublasHead(CublasHead):
    """The logits and their gradient have the dtype of `x`, and each GEMM's operands are cast."""

    def __init__(self, args: LinearLossArgs, fp8_weight: CastOutputs) -> None:
        super().__init__(args)
        self.layer = make_fp8_layer(args)
        self.fp8_weight = fp8_weight
        self.weight_granularity = get_tensor_granularity(self.layer.granularity, WEIGHT)

    @functools.cached_property
    def _fp8_inputs(self) -> Quantized:
        """All tokens are cast together, so that the losses do not depend on the chunk size."""
        return get_rowwise(cast_operand(self.layer, CastInputs(self._get_inputs(slice(None))), INPUT), self.layer)

    def _compute_logits(self, logits: Tensor, chunk: Chunk) -> None:
        weight = make_quantized(self.fp8_weight.data, self.fp8_weight.scale_inv, self.weight_granularity)
        inputs = _slice_rows(self._fp8_inputs, chunk.rows)
        run_gemm(logits, inputs, weight, self.args.bias, use_fast_accumulation=True)

    def _run_gradient_gemms(self, chunk: Chunk, d_logits: Tensor, gradients: LinearLossGradients) -> None:
        args = self.args
        if not args.needs_dx and not args.needs_d_weight:
            return
        layer = self.layer
        # A row spans from 1 to below 1 / vocabulary size, which exceeds the range of E4M3.
        dtype = E5M2 if layer.granularity == "row" else None
        dz = cast_operand(
            layer, CastInputs(d_logits), GRAD_OUTPUT,
            needs_rowwise=args.needs_dx, needs_transposed=args.needs_d_weight, dtype=dtype,
        )  # fmt: skip
        if gradients.dx is not None:
            weight_t = make_quantized(self.fp8_weight.data_t, self.fp8_weight.scale_inv_t, self.weight_granularity)
            run_gemm(gradients.dx[chunk.rows], get_rowwise(dz, layer), weight_t, None)
        if gradients.d_weight is not None:
            inputs = CastInputs(self._get_inputs(chunk.rows))
            x_t = get_transposed(cast_operand(layer, inputs, INPUT, needs_rowwise=False, needs_transposed=True), layer)
            dz_t = get_transposed(dz, layer)
            if chunk.chunk_index == 0:
                run_gemm(gradients.d_weight, dz_t, x_t, None)
            else:
                _accumulate_gemm(gradients.d_weight, dz_t, x_t)


def _accumulate_gemm(out: Tensor, a: Quantized, b: Quantized) -> None:
    """PyTorch's FP8 GEMM cannot add to its output, so this adds slices of rows, which bounds the temporary."""
    slice_size = max(_PARTIAL_D_WEIGHT_ELEMENTS // out.shape[1] // FP8_SIZE_MULTIPLE, 1) * FP8_SIZE_MULTIPLE
    for start in range(0, len(out), slice_size):
        rows = slice(start, start + slice_size)
        partial = torch.empty_like(out[rows])
        run_gemm(partial, _slice_rows(a, rows), b, None)
        out[rows].add_(partial)
