"""The steps of the MLP as PyTorch GEMMs and separate activation kernels. `mlp.hopper` has the same functions."""

from types import ModuleType

from torch import Tensor

from backburn.matmul.cublas import run_gemm
from backburn.mlp.args import MlpParams, Preactivation
from backburn.ops.activation import reference
from backburn.ops.activation.args import ActivationArgs, ActivationBackwardArgs, ActivationGradients
from backburn.runtime.backends import should_use_triton
from backburn.runtime.tensor_utils import allocate_like


def _select_activation_backend(params: MlpParams, gate: Tensor) -> ModuleType:
    if should_use_triton(params.backend, gate.device, gate.dtype) and gate.numel():
        from backburn.ops.activation import kernels  # deferred, so that the reference works without Triton

        return kernels
    return reference


def _make_activation_args(params: MlpParams, preactivation: Preactivation) -> ActivationArgs:
    return ActivationArgs(*preactivation, bias=None, function=params.activation, is_gate_up_packed=False)


def apply_activation(params: MlpParams, preactivation: Preactivation) -> Tensor:
    hidden = allocate_like(preactivation.gate)
    _select_activation_backend(params, hidden).run_activation(hidden, _make_activation_args(params, preactivation))
    return hidden


def compute_hidden(params: MlpParams, x: Tensor, preactivation: Preactivation | None) -> Tensor:
    """Return the input of the down projection. Also fill `preactivation`, unless it is None."""
    if preactivation is None:
        gate = x.new_empty(x.shape[0], params.gate_weight.shape[0])
        preactivation = Preactivation(gate, None if params.up_weight is None else allocate_like(gate))
    run_gemm(preactivation.gate, x, params.gate_weight, params.gate_bias)
    if preactivation.up is not None and params.up_weight is not None:
        run_gemm(preactivation.up, x, params.up_weight, params.up_bias)
    return apply_activation(params, preactivation)


def compute_preactivation_gradients(
    gradients: Preactivation, params: MlpParams, dy: Tensor, preactivation: Preactivation, needs_hidden: bool
) -> Tensor | None:
    """Write the `gradients` of `preactivation`. With `needs_hidden`, return the recomputed hidden."""
    d_hidden = allocate_like(preactivation.gate)
    run_gemm(d_hidden, dy, params.down_weight.T, bias=None)
    hidden = allocate_like(d_hidden) if needs_hidden else None
    args = ActivationBackwardArgs(d_hidden, *_make_activation_args(params, preactivation))
    outputs = ActivationGradients(*gradients, d_bias=None, y=hidden)
    _select_activation_backend(params, d_hidden).run_activation_backward(outputs, args)
    return hidden
