"""The linear cross-entropy operators. They process the tokens in chunks, and hold one chunk's logits at a time.

The gradients are computed in one of three ways:

- With a single chunk, the forward saves its logits, and the backward runs the two gradient GEMMs.
- With several chunks and a scalar loss, the incoming gradient is only a factor. So the forward runs the gradient GEMMs
  while it has each chunk's logits, and the backward scales the results.
- With several chunks and per-token results, the backward recomputes each chunk's logits, which takes a fourth GEMM.

Sums over chunks are in chunk order, and in float32 unless `chunking` selects bfloat16 for dW.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from backburn.fp8.cast_args import CastInputs, CastOutputs
from backburn.fp8.linear import cast_operand, get_weight_amax_size
from backburn.fp8.recipes import WEIGHT
from backburn.losses.cross_entropy.rows import STAT_COUNT, get_loss_gradient, reduce_row_losses
from backburn.losses.linear.args import (
    Chunk,
    Head,
    LinearLossArgs,
    LinearLossBackwardArgs,
    LinearLossGradients,
    LinearLossOutputs,
    LinearLossSavedState,
    TokenValues,
)
from backburn.losses.linear.chunking import get_chunk_size, get_weight_sum_dtype, has_single_chunk
from backburn.losses.linear.dispatch import make_head, stores_fp8_exponentials
from backburn.losses.linear.fp8 import cast_transposed_weight, make_fp8_layer
from backburn.matmul.layout import get_padded_width
from backburn.quantization.formats import E4M3
from backburn.runtime.autograd import GradientsByName, call_backward_op, register_autograd
from backburn.runtime.backends import make_device_guard, should_use_triton
from backburn.runtime.library import define_op
from backburn.runtime.tensor_utils import allocate_like, get_accumulation_dtype

# Probabilities near 1 / vocabulary size would be subnormal in float16, so a gradient of 1 is replaced by this.
_FLOAT16_GRADIENT_SCALE = 2.0**12


def _computes_gradients_in_forward(args: LinearLossArgs) -> bool:
    return args.needs_gradients and args.has_scalar_result and not has_single_chunk(args)


def _get_forward_gradient_scale(args: LinearLossArgs) -> float:
    """Return the power of two that stands for the incoming gradient when the forward computes the gradients."""
    if args.x.dtype != torch.float16:
        return 1.0
    # A logit's gradient is at most `logit_scale * (1 + 2 * z_loss * lse)`. This leaves room for an `lse` of 250.
    _, exponent = math.frexp(args.options.logit_scale * (1 + 32 * args.options.z_loss))
    return math.ldexp(_FLOAT16_GRADIENT_SCALE, -max(exponent, -32))


def _cast_weight(args: LinearLossArgs, needs_transposed: bool, amax: Tensor | None = None) -> CastOutputs:
    if args.fp8_granularity is None:
        return CastOutputs()
    inputs = CastInputs(args.weight)
    return cast_operand(make_fp8_layer(args), inputs, WEIGHT, CastOutputs(amax=amax), needs_transposed=needs_transposed)


def _allocate_weight_amax(args: LinearLossArgs) -> Tensor | None:
    if args.fp8_granularity is None or not (size := get_weight_amax_size([args.weight], args.fp8_granularity)):
        return None
    return args.x.new_zeros(size, dtype=torch.float32)


def _allocate_logits(args: LinearLossArgs, row_count: int) -> Tensor:
    dtype = E4M3 if stores_fp8_exponentials(args) else args.x.dtype
    return args.x.new_empty(row_count, get_padded_width(args.weight.shape[0], dtype), dtype=dtype)


def _allocate_block_scales(args: LinearLossArgs, row_count: int) -> Tensor | None:
    if not stores_fp8_exponentials(args):
        return None
    from backburn.matmul.hopper.host import allocate_a_scales

    return allocate_a_scales(row_count, args.weight.shape[0], args.x.device)


def _allocate_stats(args: LinearLossArgs, row_count: int) -> Tensor:
    return args.x.new_empty(row_count, STAT_COUNT, dtype=get_accumulation_dtype(args.x))


def _iterate_chunks(
    args: LinearLossArgs, logits: Tensor | None, stats: Tensor | None = None, block_scales: Tensor | None = None
) -> Iterator[Chunk]:
    """Yield the chunks, which share `logits` and `stats`. Without tokens there is one empty chunk, which zeroes dW."""
    chunk_size = get_chunk_size(args)
    stats = _allocate_stats(args, chunk_size) if stats is None else stats
    for chunk_index, start in enumerate(range(0, max(len(args.x), 1), chunk_size)):
        row_count = min(chunk_size, len(args.x) - start)
        chunk_logits = None if logits is None else logits[:row_count, : len(args.weight)]
        chunk_scales = _allocate_block_scales(args, row_count) if block_scales is None else block_scales
        yield Chunk(chunk_index, slice(start, start + row_count), chunk_logits, stats[:row_count], chunk_scales)


def _allocate_token_values(args: LinearLossArgs) -> Tensor:
    return args.x.new_empty(args.x.shape[0], dtype=get_accumulation_dtype(args.x))


def _allocate_input_gradients(args: LinearLossArgs) -> LinearLossGradients:
    return LinearLossGradients(
        allocate_like(args.x) if args.needs_dx else None,
        allocate_like(args.weight) if args.needs_d_weight else None,
        allocate_like(args.bias) if args.needs_d_bias else None,
    )


def _allocate_gradient_sums(args: LinearLossArgs, dx_dtype: torch.dtype) -> LinearLossGradients:
    """Allocate the gradients that several chunks fill."""
    return LinearLossGradients(
        allocate_like(args.x, dx_dtype) if args.needs_dx else None,
        allocate_like(args.weight, get_weight_sum_dtype(args)) if args.needs_d_weight else None,
        allocate_like(args.bias, get_accumulation_dtype(args.x)) if args.needs_d_bias else None,
    )


def _allocate_outputs(args: LinearLossArgs) -> LinearLossOutputs:
    accumulation_dtype = get_accumulation_dtype(args.x)
    token_count = args.x.shape[0]
    saves_logits = args.needs_gradients and has_single_chunk(args)
    unscaled_gradients = LinearLossGradients(None, None, None)
    if _computes_gradients_in_forward(args):
        unscaled_gradients = _allocate_gradient_sums(args, accumulation_dtype)
    return LinearLossOutputs(
        args.x.new_empty((token_count,) if args.reduction == "none" else (), dtype=accumulation_dtype),
        _allocate_token_values(args) if args.returns_entropy else None,
        args.x.new_empty((), dtype=accumulation_dtype) if args.reduction == "mean" else None,
        _allocate_logits(args, token_count) if saves_logits else None,
        _allocate_stats(args, token_count) if saves_logits else None,
        _allocate_block_scales(args, token_count) if saves_logits else None,
        _allocate_weight_amax(args) if saves_logits and args.needs_dx else None,
        *unscaled_gradients,
    )


def _run_forward(args: LinearLossArgs) -> LinearLossOutputs:
    outputs = _allocate_outputs(args)
    fp8_weight = _cast_weight(args, outputs.unscaled_dx is not None, outputs.weight_amax)
    token_values = TokenValues(
        outputs.loss if args.reduction == "none" else _allocate_token_values(args), outputs.entropy
    )
    with make_device_guard(args.x):
        head = make_head(args, get_chunk_size(args), fp8_weight)
        if _computes_gradients_in_forward(args):
            gradients = LinearLossGradients(outputs.unscaled_dx, outputs.unscaled_d_weight, outputs.unscaled_d_bias)
            d_loss = torch.full_like(token_values.loss, _get_forward_gradient_scale(args))
            _run_both_passes(args, head, token_values, TokenValues(d_loss, None), gradients)
        else:
            for chunk in _iterate_chunks(args, outputs.logits, outputs.stats, outputs.block_scales):
                head.compute_losses(chunk, token_values)
        if args.reduction != "none":
            ignore_index = args.options.ignore_index
            reduce_row_losses(outputs.loss, outputs.divisor, token_values.loss, args.target, ignore_index, args.backend)
    return outputs


def _run_both_passes(
    args: LinearLossArgs,
    head: Head,
    outputs: TokenValues,
    output_gradients: TokenValues,
    gradients: LinearLossGradients,
) -> None:
    for chunk in _iterate_chunks(args, _allocate_logits(args, get_chunk_size(args))):
        head.compute_losses(chunk, outputs)
        head.accumulate_gradients(chunk, output_gradients, gradients, may_overwrite_logits=True)


def _recompute_gradients(args: LinearLossArgs, output_gradients: TokenValues) -> LinearLossGradients:
    """Return dX in the dtype of `x`, and dW and dBias in the dtypes of their sums."""
    gradients = _allocate_gradient_sums(args, args.x.dtype)
    entropy = _allocate_token_values(args) if args.returns_entropy else None
    head = make_head(args, get_chunk_size(args), _cast_weight(args, args.needs_dx))
    _run_both_passes(args, head, TokenValues(_allocate_token_values(args), entropy), output_gradients, gradients)
    return gradients


def _scale_saved_gradients(saved: LinearLossSavedState, scale: Tensor) -> LinearLossGradients:
    args = saved.args
    gradients = _allocate_input_gradients(args)
    unscaled_gradients = saved.unscaled_dx, saved.unscaled_d_weight, saved.unscaled_d_bias
    for gradient, unscaled in zip(gradients, unscaled_gradients, strict=True):
        if gradient is None or unscaled is None:
            continue
        if should_use_triton(args.backend, gradient.device, gradient.dtype) and gradient.numel() > 0:
            from backburn.losses.linear.kernels import scale_gradient

            with make_device_guard(gradient):
                scale_gradient(gradient, unscaled, scale)
        else:
            torch.mul(unscaled, scale, out=gradient)
    return gradients


def _run_backward(backward_args: LinearLossBackwardArgs) -> LinearLossGradients:
    d_loss, d_entropy, saved = backward_args
    args = saved.args
    d_loss = get_loss_gradient(d_loss, saved.divisor, args.x)
    if _computes_gradients_in_forward(args):
        return _scale_saved_gradients(saved, d_loss / _get_forward_gradient_scale(args))
    output_gradients = TokenValues(d_loss.expand(len(args.x)), d_entropy)
    with make_device_guard(args.x):
        if saved.logits is None:
            dx, d_weight, d_bias = _recompute_gradients(args, output_gradients)
            d_weight = None if d_weight is None else d_weight.to(args.weight.dtype)
            return LinearLossGradients(dx, d_weight, None if d_bias is None else d_bias.to(args.x.dtype))
        gradients = _allocate_input_gradients(args)
        # The saved logits must stay unchanged, for a second backward pass with `retain_graph=True`.
        (chunk,) = _iterate_chunks(args, saved.logits, saved.stats, saved.block_scales)
        fp8_weight = CastOutputs()
        if args.fp8_granularity is not None and args.needs_dx:
            fp8_weight = cast_transposed_weight(args, saved.weight_amax, gradients.d_weight)
        head = make_head(args, get_chunk_size(args), fp8_weight)
        head.accumulate_gradients(chunk, output_gradients, gradients, may_overwrite_logits=False)
    return gradients


def _make_saved_state(args: LinearLossArgs, outputs: LinearLossOutputs) -> LinearLossSavedState:
    _, _, *saved_outputs = outputs
    return LinearLossSavedState(args, *saved_outputs)


def _compute_gradients(
    saved: LinearLossSavedState, d_loss: Tensor | None, d_entropy: Tensor | None, *unused_gradients: None
) -> GradientsByName:
    dx, d_weight, d_bias = call_backward_op(_backward_op, LinearLossBackwardArgs(d_loss, d_entropy, saved))
    return {"x": dx, "weight": d_weight, "bias": d_bias}


linear_loss_op = define_op("linear_cross_entropy", LinearLossArgs, LinearLossOutputs, _run_forward, _allocate_outputs)
_backward_op = define_op(
    "linear_cross_entropy_backward",
    LinearLossBackwardArgs,
    LinearLossGradients,
    _run_backward,
    lambda backward_args: _allocate_input_gradients(backward_args.saved.args),
)
linear_loss_function = register_autograd(
    linear_loss_op, _make_saved_state, _compute_gradients, non_differentiable_outputs=LinearLossSavedState._fields[1:]
)
