"""The reference formula for the gated MLP, and the check against it. It shares no code with the backends."""

import functools

import torch

import backburn as bb
from tests.utils.environment import HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.ops import ACTIVATION_CDFS, compute_op_results
from tests.utils.tolerance import assert_error_within_bound

INPUT_NAMES = "x", "gate_weight", "up_weight", "down_weight"


def gated_mlp_reference(x, gate_weight, up_weight, down_weight, activation="silu"):
    gate = x @ gate_weight.T
    return (gate * ACTIVATION_CDFS[activation](gate) * (x @ up_weight.T)) @ down_weight.T


def make_mlp_inputs(token_shape=(37,), input_size=40, intermediate_size=72, output_size=24, dtype=HALF_DTYPE):
    """Return inputs by name, scaled so that the pre-activation has unit variance."""

    def make_weight(row_count, column_count):
        return randn(row_count, column_count, dtype=dtype) * max(column_count, 1) ** -0.5

    return {
        "x": randn(*token_shape, input_size, dtype=dtype),
        "gate_weight": make_weight(intermediate_size, input_size),
        "up_weight": make_weight(intermediate_size, input_size),
        "down_weight": make_weight(output_size, intermediate_size),
    }


def make_mlp_output_gradient(inputs):
    return randn(*inputs["x"].shape[:-1], len(inputs["down_weight"]), dtype=inputs["x"].dtype)


def compute_mlp_results(function, inputs, dy, frozen_names=()):
    """Return the output of `function(**inputs)` as "y", and the gradient of each input `x` not frozen as "dx"."""
    frozen_inputs = {name: inputs[name] for name in frozen_names}
    trainable_inputs = {name: x for name, x in inputs.items() if name not in frozen_names}
    return compute_op_results(lambda **leaves: {"y": function(**leaves, **frozen_inputs)}, trainable_inputs, {"y": dy})


def assert_mlp_results_close(actual, inputs, dy, activation="silu", frozen_names=()):
    """Assert that `actual`, a result of `compute_mlp_results`, meets the tolerance rule."""
    reference = functools.partial(gated_mlp_reference, activation=activation)
    exact = compute_mlp_results(reference, {name: x.double() for name, x in inputs.items()}, dy, frozen_names)
    low_precision = compute_mlp_results(reference, inputs, dy, frozen_names)
    dtype = inputs["x"].dtype
    for name, result in actual.items():
        assert result.dtype == dtype, name
        assert_error_within_bound(name, result, exact[name], low_precision[name], exact[name], dtype)


def assert_mlp_close(inputs, dy=None, *, activation="silu", frozen_names=()):
    """Assert that both passes of `bb.gated_mlp` meet the tolerance rule and modify no input. Return its results."""
    dy = make_mlp_output_gradient(inputs) if dy is None else dy
    provided_tensors = [*inputs.values(), dy]
    original_tensors = [x.clone() for x in provided_tensors]
    actual = compute_mlp_results(functools.partial(bb.gated_mlp, activation=activation), inputs, dy, frozen_names)
    assert all(map(torch.equal, provided_tensors, original_tensors))
    assert_mlp_results_close(actual, inputs, dy, activation, frozen_names)
    return actual
