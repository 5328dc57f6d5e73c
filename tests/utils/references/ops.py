"""Reference formulas for the row-wise operators, and the check against them. They share no code with the backends.

Each reference returns its outputs by name. With `uncancelled=True` it detaches the terms that cancel in a gradient, so
the gradient has the magnitude at which the tolerance rule takes its rounding error.
"""

import functools
import math

import pytest
import torch

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.tolerance import assert_error_within_bound

DTYPES = [torch.float16, torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float16, torch.float32]
ROW_COUNT = 1031 if DEVICE == "cuda" else 9
SHAPES = [
    *[pytest.param((ROW_COUNT, size), id=str(size)) for size in (1, 37, 1000)],
    *[pytest.param((ROW_COUNT if DEVICE == "cuda" else 2, size), id=str(size)) for size in (5120, 16384)],
    pytest.param((2, 40000), id="40000"),
    pytest.param((2, 262144), id="262144", marks=pytest.mark.gpu),
]
STRIDED_TENSOR_FACTORIES = {
    "sliced": lambda *shape: randn(*shape[:-1], shape[-1] + 3)[..., 1:-2],
    "transposed": lambda *shape: randn(*shape[::-1]).permute(*reversed(range(len(shape)))),
    "one row": lambda *shape: randn(shape[-1]).expand(shape),
    "one element": lambda *shape: randn().expand(shape),
}
PARAMETER_NAMES = ("weight", "bias")
# Each activation is `x * cdf(x)`.
ACTIVATION_CDFS = {
    "gelu": lambda x: 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": torch.sigmoid,
}


def apply_dropout(x, p, seed):
    scale = 1 / (1 - p) if p < 1 else 0
    return torch.where(bb.dropout_mask(seed, x.shape, p, x.device), x * scale, 0)


def dropout_reference(x, p, seed, uncancelled=False):
    return {"y": apply_dropout(x, p, seed)}


def norm_reference(
    x, residual=None, weight=None, bias=None, *, is_layer_norm, eps, dropout_p=0.0, seed=None, zero_centered=False,
    uncancelled=False,
):  # fmt: skip
    h = x
    if residual is not None:
        h = (apply_dropout(x, dropout_p, seed) if dropout_p else x) + residual
    mean = h.mean(-1, keepdim=True) if is_layer_norm else h.new_zeros(())
    rstd = 1 / (((h - mean) ** 2).mean(-1, keepdim=True) + eps).sqrt()
    y = (h - mean.detach()) * rstd.detach() if uncancelled else (h - mean) * rstd
    if weight is not None:
        y = y * (1 + weight if zero_centered else weight)
    if bias is not None:
        y = y + bias
    outputs = {"y": y.to(x.dtype)}
    if residual is not None:
        outputs["h"] = h
    if is_layer_norm and uncancelled:
        # The value is the magnitude of the summed terms, and the gradient is still that of the mean.
        outputs["mean"] = h.detach().norm(dim=-1) / h.shape[-1] + (mean - mean.detach())[..., 0]
    elif is_layer_norm:
        outputs["mean"] = mean[..., 0]
    return outputs | {"rstd": rstd[..., 0]}


def activation_reference(x, up=None, bias=None, *, function, is_gate_up_packed=False, uncancelled=False):
    gate = x
    if is_gate_up_packed:
        half_size = x.shape[-1] // 2
        gate, up = x[..., :half_size], x[..., half_size:]
    if bias is not None:
        gate = gate + bias
    return {"y": (gate * ACTIVATION_CDFS[function](gate) * (1 if up is None else up)).to(x.dtype)}


def softmax_reference(x, scale=1.0, mask=None, causal=False, uncancelled=False):
    scores = x * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if causal:
        q_idx, kv_idx = (torch.arange(-length, 0, device=x.device) for length in x.shape[-2:])
        scores = scores.masked_fill(kv_idx > q_idx[:, None], -torch.inf)
    is_row_masked = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_row_masked, 0)
    y = (scores - scores.detach().logsumexp(-1, keepdim=True)).exp() if uncancelled else scores.softmax(-1)
    return {"y": y.masked_fill(is_row_masked, 0)}


def compute_op_results(function, inputs, output_gradients):
    """Return the outputs of `function(**inputs)` by name, and the gradient of each input `x` as "dx".

    Only the outputs that `output_gradients` names contribute to the gradients.
    """
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    outputs = function(**leaves)
    gradients = torch.autograd.grad(
        [outputs[name] for name in output_gradients],
        list(leaves.values()),
        [dy.to(outputs[name].dtype) for name, dy in output_gradients.items()],
        materialize_grads=True,
    )
    results = {name: y.detach() for name, y in outputs.items()}
    return results | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def assert_op_close(function, reference, inputs, output_gradients=None):
    """Assert that both passes meet the tolerance rule and modify no input. Return the results of `function`."""
    if output_gradients is None:
        output_gradients = {name: torch.randn_like(y) for name, y in reference(**inputs).items()}
    provided_tensors = [*inputs.values(), *output_gradients.values()]
    original_tensors = [x.clone() for x in provided_tensors]
    actual = compute_op_results(function, inputs, output_gradients)
    assert all(map(torch.equal, provided_tensors, original_tensors))

    float64_inputs = {name: x.double() for name, x in inputs.items()}
    exact = compute_op_results(reference, float64_inputs, output_gradients)
    low_precision = compute_op_results(reference, inputs, output_gradients)
    # A parameter's gradient sums terms of either sign over the rows. One parameter per row exposes those terms.
    per_row_parameters = {
        name: float64_inputs[name].expand_as(float64_inputs["x"]) for name in PARAMETER_NAMES if name in inputs
    }
    uncancelled = compute_op_results(
        functools.partial(reference, uncancelled=True), float64_inputs | per_row_parameters, output_gradients
    )
    for name in per_row_parameters:
        uncancelled[f"d{name}"] = uncancelled[f"d{name}"][None].flatten(0, -2).norm(dim=0)

    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert result.dtype == (torch.float32 if name in ("mean", "rstd") else low_precision[name].dtype), name
        assert_error_within_bound(name, result, exact[name], low_precision[name], uncancelled[name], inputs["x"].dtype)
    return actual


def bind_options(function, **options):
    """Return the single-output `function` with `options` bound, and with its output named "y" like a reference's."""
    return lambda **inputs: {"y": function(**inputs, **options)}


def make_op_inputs(shape, *names, dtype=HALF_DTYPE):
    """Return random tensors for "x" and for `names`. A parameter has only the last dimension of `shape`."""
    return {name: randn(*(shape[-1:] if name in PARAMETER_NAMES else shape), dtype=dtype) for name in ("x", *names)}
