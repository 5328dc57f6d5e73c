"""The reference formulas for the grouped GEMM and the mixture of experts. They share no code with the backends."""

import functools

import torch

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, E5M2, round_to_fp8
from tests.utils.references.ops import ACTIVATION_CDFS, compute_op_results
from tests.utils.tolerance import assert_error_within_bound

GPT_OSS_GATE = {"interleaved": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}


def _multiply_rounded(a, b, granularity, a_dtype=E4M3, is_b_weight=True):
    if a.numel() and b.numel():
        a = round_to_fp8(a, a_dtype, granularity).to(a.dtype)
        b = round_to_fp8(b, E4M3, "square" if is_b_weight and granularity == "block" else granularity).to(b.dtype)
    return a @ b.T


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, granularity):
        ctx.arguments = x, weight, granularity
        return _multiply_rounded(x, weight, granularity)

    @staticmethod
    def backward(ctx, dy):
        x, weight, granularity = ctx.arguments
        dy_dtype = E5M2 if granularity == "tensor" else E4M3
        dx = _multiply_rounded(dy, weight.T, granularity, dy_dtype)
        return dx, _multiply_rounded(dy.T, x.T, granularity, dy_dtype, is_b_weight=False), None


def _project(x, weight, fp8):
    return _Fp8Linear.apply(x, weight, getattr(fp8, "granularity", "tensor")) if fp8 else x @ weight.T


def grouped_gemm_reference(x, weight, offsets, fp8=None):
    bounds = [0, *offsets.tolist()]
    products = [_project(x[bounds[index] : bounds[index + 1]], matrix, fp8) for index, matrix in enumerate(weight)]
    return torch.cat([*products, x.new_zeros(len(x) - bounds[-1], weight.shape[1])])


def moe_reference(
    x, gate_up_weight, down_weight, expert_indices, expert_weights, gate_up_bias=None, down_bias=None,
    activation="silu", interleaved=False, limit=torch.inf, alpha=1.0, up_offset=0.0, fp8=None,
):  # fmt: skip
    y = torch.zeros_like(x)
    for expert, (gate_up_matrix, down_matrix) in enumerate(zip(gate_up_weight, down_weight, strict=True)):
        tokens, slots = torch.where(expert_indices.long() == expert)
        gate_up = _project(x[tokens], gate_up_matrix, fp8) + (0 if gate_up_bias is None else gate_up_bias[expert])
        gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if interleaved else gate_up.tensor_split(2, 1)
        gate = gate.clamp(max=limit)
        hidden = gate * ACTIVATION_CDFS[activation](alpha * gate) * (up.clamp(-limit, limit) + up_offset)
        # In this order, the gradient of the routing weights passes through the down projection's FP8 rounding.
        weights = expert_weights[tokens, slots, None].to(x.dtype)
        output = _project(hidden * weights, down_matrix, fp8) + (
            0 if down_bias is None else down_bias[expert] * weights
        )
        y = y.index_add(0, tokens, output)
    return y


def make_weight(group_count, row_count, column_count, dtype=HALF_DTYPE, is_transposed=False):
    weight = randn(group_count, row_count, column_count, dtype=dtype) * max(column_count, 1) ** -0.5
    return weight.mT.contiguous().mT if is_transposed else weight


def make_grouped_gemm_inputs(group_sizes, input_size=48, output_size=80, extra_row_count=0, **weight_options):
    weight = make_weight(len(group_sizes), output_size, input_size, **weight_options)
    return {
        "x": randn(sum(group_sizes) + extra_row_count, input_size, dtype=weight.dtype),
        "weight": weight,
        "offsets": torch.tensor(group_sizes, dtype=torch.int64, device=DEVICE).cumsum(0),
    }


def make_moe_inputs(
    token_count=37, hidden_size=48, intermediate_size=32, expert_count=3, top_k=2, has_bias=False, **weight_options
):
    gate_up_weight = make_weight(expert_count, 2 * intermediate_size, hidden_size, **weight_options)
    dtype = gate_up_weight.dtype
    inputs = {
        "x": randn(token_count, hidden_size, dtype=dtype),
        "gate_up_weight": gate_up_weight,
        "down_weight": make_weight(expert_count, hidden_size, intermediate_size, **weight_options),
        "expert_indices": torch.randint(max(expert_count, 1), (token_count, top_k), device=DEVICE),
        "expert_weights": randn(token_count, top_k, dtype=dtype).softmax(1),
    }
    if has_bias:
        inputs["gate_up_bias"] = randn(expert_count, 2 * intermediate_size, dtype=dtype)
        inputs["down_bias"] = randn(expert_count, hidden_size, dtype=dtype)
    return inputs


def make_output_gradient(inputs):
    x = inputs["x"]
    return randn(len(x), inputs["weight"].shape[1] if "weight" in inputs else x.shape[1], dtype=x.dtype)


def compute_results(function, inputs, dy, frozen_names=()):
    """Return the output of `function(**inputs)` as "y", and the gradient of each trainable input `x` as "dx"."""
    constants = {name: x for name, x in inputs.items() if name in frozen_names or not x.is_floating_point()}
    trainable_inputs = {name: x for name, x in inputs.items() if name not in constants}
    return compute_op_results(lambda **leaves: {"y": function(**leaves, **constants)}, trainable_inputs, {"y": dy})


def assert_results_close(actual, inputs, dy, frozen_names=(), fp8=None, **options):
    """Assert that `actual` meets the tolerance rule. With `fp8`, the low-precision formula rounds its operands too."""
    reference = functools.partial(grouped_gemm_reference if "weight" in inputs else moe_reference, **options)
    exact_inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    exact = compute_results(reference, exact_inputs, dy, frozen_names)
    low_precision = compute_results(functools.partial(reference, fp8=fp8), inputs, dy, frozen_names)
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert result.dtype == low_precision[name].dtype, name
        assert_error_within_bound(name, result, exact[name], low_precision[name], exact[name], inputs["x"].dtype)


def assert_operator_close(inputs, dy=None, frozen_names=(), **options):
    """Check both passes of `bb.grouped_gemm` or `bb.moe`, and that they modify no input. Return the results."""
    dy = make_output_gradient(inputs) if dy is None else dy
    provided_tensors = [*inputs.values(), dy]
    original_tensors = [x.clone() for x in provided_tensors]
    function = functools.partial(bb.grouped_gemm if "weight" in inputs else bb.moe, **options)
    actual = compute_results(function, inputs, dy, frozen_names)
    torch.testing.assert_close(provided_tensors, original_tensors, rtol=0, atol=0, equal_nan=True)
    assert_results_close(actual, inputs, dy, frozen_names, **options)
    return actual
