"""A block's residual add and norm."""

from torch import Tensor

from backburn.blocks.args import BlockArgs, BlockBackwardArgs, BlockGradients, BlockOutputs
from backburn.fp8.cast_args import CastInputs
from backburn.ops.norm.args import NormArgs, NormBackwardArgs, NormGradients, NormOutputs
from backburn.ops.norm.dispatch import write_norm, write_norm_gradients
from backburn.runtime.tensor_utils import allocate_like


def get_norm_input(outputs: BlockOutputs, args: BlockArgs) -> Tensor:
    """Return `h`."""
    return args.inputs.x if outputs.h is None else outputs.h


def compute_projection_input(outputs: BlockOutputs, args: BlockArgs) -> Tensor:
    """Return the projections' input in high precision, and write the norm's other outputs."""
    inputs, spec = args
    config = spec.config
    if outputs.rstd is None:
        return inputs.x
    y = allocate_like(inputs.x, config.dtype) if outputs.saved_input is None else outputs.saved_input
    norm_args = NormArgs(
        inputs.x, inputs.residual, spec.parameters.norm_weight, inputs.norm_bias, seed=None, dropout_p=0.0,
        eps=config.norm_eps, is_layer_norm=config.is_layer_norm, zero_centered=config.is_norm_zero_centered,
        backend=config.backend,
    )  # fmt: skip
    write_norm(NormOutputs(y, outputs.h, outputs.mean, outputs.rstd), norm_args)
    return y


def make_cast_inputs(args: BlockArgs) -> CastInputs:
    """Return the projections' input as the inputs of a fused cast."""
    inputs, spec = args
    config = spec.config
    if not config.has_norm:
        return CastInputs(inputs.x)
    return CastInputs(
        inputs.x,
        "layer_norm" if config.is_layer_norm else "rms_norm",
        weight=spec.parameters.norm_weight,
        bias=inputs.norm_bias,
        eps=config.norm_eps,
        zero_centered=config.is_norm_zero_centered,
        residual=inputs.residual,
    )


def backpropagate_norm(gradients: BlockGradients, args: BlockBackwardArgs, d_normalized: Tensor) -> None:
    """Write the gradients of the norm's inputs. Its kernel also adds the gradient of the skip connection."""
    saved = args.saved
    config = args.spec.config
    assert gradients.dh is not None
    assert saved.h is not None
    assert saved.rstd is not None
    upstream_dh = args.upstream_dh
    if config.adds_skip:
        upstream_dh = args.dy0 if upstream_dh is None else upstream_dh + args.dy0
    norm_args = NormBackwardArgs(
        d_normalized, saved.h, args.spec.parameters.norm_weight, bias=None, seed=None, mean=saved.mean,
        rstd=saved.rstd, dh=upstream_dh, d_mean=None, d_rstd=None, dropout_p=0.0,
        zero_centered=config.is_norm_zero_centered, backend=config.backend,
    )  # fmt: skip
    outputs = NormGradients(gradients.dh, gradients.dx, gradients.d_norm_weight, gradients.d_norm_bias)
    write_norm_gradients(outputs, norm_args)
