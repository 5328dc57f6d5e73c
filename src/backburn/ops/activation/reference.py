"""The PyTorch backend of the activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.ops.activation.args import (
    ActivationArgs,
    ActivationBackwardArgs,
    ActivationFunction,
    ActivationGradients,
    GeluApproximation,
    split_gate_up,
)
from backburn.ops.reference_utils import sum_columns, upcast_for_accumulation, write_output


def _get_operands(args: ActivationArgs | ActivationBackwardArgs) -> tuple[Tensor, Tensor | int]:
    """Return `gate + bias` and `up` in the accumulation dtype. A missing `up` is 1."""
    gate, up = split_gate_up(args.x, args.up, args.is_gate_up_packed)
    gate = upcast_for_accumulation(gate)
    if args.bias is not None:
        gate = gate + args.bias
    return gate, 1 if up is None else upcast_for_accumulation(up)


def _get_gelu_approximation(function: ActivationFunction) -> GeluApproximation:
    return "tanh" if function == "gelu_tanh" else "none"


def _apply_activation(gate: Tensor, function: ActivationFunction) -> Tensor:
    return F.silu(gate) if function == "silu" else F.gelu(gate, approximate=_get_gelu_approximation(function))


def run_activation(y: Tensor, args: ActivationArgs) -> None:
    gate, up = _get_operands(args)
    y.copy_(_apply_activation(gate, args.function) * up)


def run_activation_backward(gradients: ActivationGradients, args: ActivationBackwardArgs) -> None:
    gate, up = _get_operands(args)
    dy = upcast_for_accumulation(args.dy)
    if args.function == "silu":
        d_gate = torch.ops.aten.silu_backward(dy * up, gate)
    else:
        d_gate = torch.ops.aten.gelu_backward(dy * up, gate, approximate=_get_gelu_approximation(args.function))
    activation = _apply_activation(gate, args.function)
    d_up = dy * activation
    if gradients.y is not None:  # this is first, since the gradients may overwrite `up`
        gradients.y.copy_(activation * up)
    gradients.dx.copy_(torch.cat([d_gate, d_up], -1) if args.is_gate_up_packed else d_gate)
    write_output(gradients.d_up, d_up)
    write_output(gradients.d_bias, sum_columns(d_gate))
