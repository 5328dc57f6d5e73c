"""A block's QK-norm and rotary embedding."""

from torch import Tensor

from backburn.blocks.args import BlockBackwardArgs, BlockConfig, BlockGradients, BlockOutputs, BlockSpec
from backburn.ops.rotary.args import (
    GradientFlags,
    RotaryArgs,
    RotaryBackwardArgs,
    RotaryGradients,
    RotaryOptions,
    RotaryOutputs,
    RotarySavedState,
)
from backburn.ops.rotary.op import write_rotary, write_rotary_gradients
from backburn.quantization.formats import flatten_to_matrix
from backburn.runtime.tensor_utils import allocate_like


def _make_options(config: BlockConfig) -> RotaryOptions:
    return RotaryOptions(
        interleaved=config.is_interleaved,
        has_channel_tables=True,
        eps=config.qk_norm_eps,
        zero_centered=config.is_qk_norm_zero_centered,
        backend=config.backend,
    )


def split_projections(outputs: BlockOutputs, spec: BlockSpec) -> list[Tensor]:
    """Return the output of each projection. With a rotary embedding, the first two are split into heads."""
    widths = spec.parameters.widths
    if len(widths) > 1 and outputs.y1 is None:
        projections = list(outputs.y0.split_with_sizes(widths, -1))
    else:
        projections = [y for y in (outputs.y0, outputs.y1, outputs.y2) if y is not None]
    if spec.parameters.cos is not None:
        head_dim = spec.config.head_dim
        projections[:2] = [y.unflatten(-1, (y.shape[-1] // head_dim, head_dim)) for y in projections[:2]]
    return projections


def rotate_projections(outputs: BlockOutputs, spec: BlockSpec) -> None:
    parameters = spec.parameters
    assert parameters.cos is not None
    assert parameters.sin is not None
    q, k, *_ = split_projections(outputs, spec)
    rotated = RotaryOutputs(q, k) if outputs.rotated_q is None else RotaryOutputs(outputs.rotated_q, outputs.rotated_k)
    options = _make_options(spec.config)
    write_rotary(
        rotated, RotaryArgs(q, k, parameters.cos, parameters.sin, parameters.q_weight, parameters.k_weight, options)
    )


def backpropagate_rotary(
    gradients: BlockGradients, args: BlockBackwardArgs, qk_amax: Tensor | None = None
) -> list[Tensor]:
    """Return the gradient of each projection as a matrix.

    With a rotary embedding, also write the gradients of QK-norm's weights, and update `qk_amax` with the first two.
    """
    parameters = args.spec.parameters
    dys = [dy for dy in (args.dy0, args.dy1, args.dy2) if dy is not None]
    if parameters.cos is None:
        return [flatten_to_matrix(dy) for dy in dys]
    assert args.dy1 is not None
    assert parameters.sin is not None
    dq = allocate_like(args.dy0)
    dk = allocate_like(args.dy1)
    flags = GradientFlags(True, True, gradients.d_q_weight is not None, gradients.d_k_weight is not None)
    saved = RotarySavedState(
        args.saved.q, args.saved.k, parameters.cos, parameters.sin, parameters.q_weight, parameters.k_weight, flags,
        _make_options(args.spec.config),
    )  # fmt: skip
    outputs = RotaryGradients(dq, dk, gradients.d_q_weight, gradients.d_k_weight)
    write_rotary_gradients(outputs, RotaryBackwardArgs(args.dy0, args.dy1, saved), qk_amax)
    return [flatten_to_matrix(dy) for dy in (dq.flatten(2), dk.flatten(2), *dys[2:])]
