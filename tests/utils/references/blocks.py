"""The reference formulas for the blocks, and the check against them. They share no code with the backends.

A case is a dictionary of named tensors and a `BlockOptions`. In FP8, the low-precision reference of the tolerance rule
rounds the operands of all three GEMMs of each layer.
"""

import functools
from typing import NamedTuple

import torch

from backburn.blocks.interface import LinearParams, NormParams, RotaryParams, apply_mlp, apply_projections
from tests.utils.environment import HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, E5M2, round_to_fp8
from tests.utils.references.ops import ACTIVATION_CDFS
from tests.utils.tolerance import assert_error_within_bound

EPS = 1e-5
TABLE_NAMES = "cos", "sin"


class BlockOptions(NamedTuple):
    widths: tuple[int, ...] = (64, 32, 32)
    token_shape: tuple[int, ...] = (2, 19)
    input_size: int = 48
    granularity: str | None = None
    norm: str | None = "rms"
    zero_centered: bool = False
    has_residual: bool = False
    biased_layers: tuple = ()
    head_dim: int | None = None  # enables the rotary embedding
    rotary_dim: int | None = None
    interleaved: bool = False
    has_qk_norm: bool = False
    activation: str | None = None  # makes the block an MLP
    is_gated: bool = True
    adds_skip: bool = False


def make_block_inputs(options, dtype=HALF_DTYPE):
    size = options.input_size
    sample = functools.partial(randn, dtype=dtype)
    inputs = {"x": sample(*options.token_shape, size)}
    if options.has_residual:
        inputs["residual"] = sample(*options.token_shape, size)
    if options.norm is not None:
        inputs["norm_weight"] = sample(size) / 4 + (0 if options.zero_centered else 1)
    if options.norm == "layer":
        inputs["norm_bias"] = sample(size) / 4
    shapes = {index: (width, size) for index, width in enumerate(options.widths)}
    if options.activation is not None:
        shapes["_down"] = size, sum(options.widths) // (2 if options.is_gated else 1)
    for key, shape in shapes.items():
        inputs[f"weight{key}"] = sample(*shape) * max(shape[1], 1) ** -0.5
        if key in options.biased_layers:
            inputs[f"bias{key}"] = sample(shape[0]) / 2
    if options.head_dim is not None:
        angles = sample(1, options.token_shape[1], options.rotary_dim or options.head_dim)
        inputs |= {"cos": angles.cos(), "sin": angles.sin()}
    if options.has_qk_norm:
        inputs |= {name: sample(options.head_dim) / 4 + 1 for name in ("q_weight", "k_weight")}
    return inputs


def run_block(options, inputs):
    """Return the outputs of backburn's block by name."""

    def get_layer(key):
        return LinearParams(inputs[f"weight{key}"], inputs.get(f"bias{key}")) if f"weight{key}" in inputs else None

    norm = rotary = None
    if options.norm is not None:
        is_layer_norm = options.norm == "layer"
        norm = NormParams(inputs["norm_weight"], inputs.get("norm_bias"), EPS, is_layer_norm, options.zero_centered)
    if options.head_dim is not None:
        qk_weights = inputs.get("q_weight"), inputs.get("k_weight")
        tables = inputs["cos"], inputs["sin"]
        rotary = RotaryParams(*tables, options.head_dim, options.interleaved, *qk_weights, EPS, False)
    shared = {"residual": inputs.get("residual"), "norm": norm, "granularity": options.granularity}
    if options.activation is None:
        layers = [get_layer(index) for index in range(len(options.widths))]
        outputs, h = apply_projections(inputs["x"], layers, rotary=rotary, **shared)
    else:
        y, h = apply_mlp(
            inputs["x"], get_layer(0), get_layer(1), get_layer("_down"), options.activation,
            is_gated=options.is_gated, adds_skip=options.adds_skip, **shared,
        )  # fmt: skip
        outputs = (y,)
    return {f"y{index}": y for index, y in enumerate(outputs)} | ({} if h is None else {"h": h})


class _RoundedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, granularity):
        ctx.save_for_backward(x, weight)
        ctx.granularity = granularity
        ctx.weight_granularity = "square" if granularity == "block" else granularity
        return (round_to_fp8(x, E4M3, granularity) @ round_to_fp8(weight, E4M3, ctx.weight_granularity).T).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        granularity = ctx.granularity
        dy_dtype = E5M2 if granularity == "tensor" else E4M3
        dx = round_to_fp8(dy, dy_dtype, granularity) @ round_to_fp8(weight.T, E4M3, ctx.weight_granularity).T
        d_weight = round_to_fp8(dy.T, dy_dtype, granularity) @ round_to_fp8(x.T, E4M3, granularity).T
        return dx.to(x.dtype), d_weight.to(weight.dtype), None


def _normalize(x, is_layer_norm=False):
    centered = x - x.mean(-1, keepdim=True) if is_layer_norm else x
    return centered / (centered.square().mean(-1, keepdim=True) + EPS).sqrt()


def _rotate(x, weight, cos, sin, options):
    x = x.unflatten(-1, (-1, options.head_dim))
    if weight is not None:
        x = _normalize(x) * weight
    rotated, rest = x.tensor_split([cos.shape[-1]], -1)
    if options.interleaved:
        partners = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
    else:
        first, second = rotated.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    return torch.cat([rotated * cos[:, :, None] + partners * sin[:, :, None], rest], -1)


def run_block_reference(options, inputs):
    def project(x, key):
        weight = inputs[f"weight{key}"]
        if options.granularity is None or x.numel() == 0:
            y = x @ weight.T
        else:
            y = _RoundedMatmul.apply(x.reshape(-1, x.shape[-1]), weight, options.granularity).view(*x.shape[:-1], -1)
        return y + inputs.get(f"bias{key}", 0)

    x = h = inputs["x"] + inputs.get("residual", 0)
    if options.norm is not None:
        weight = inputs["norm_weight"] + options.zero_centered
        x = (_normalize(h, options.norm == "layer") * weight + inputs.get("norm_bias", 0)).to(inputs["weight0"].dtype)
    outputs = [project(x, index) for index in range(len(options.widths))]
    if options.head_dim is not None:
        for index, name in enumerate(("q_weight", "k_weight")):
            outputs[index] = _rotate(outputs[index], inputs.get(name), inputs["cos"], inputs["sin"], options)
    if options.activation is not None:
        gate, up = torch.cat(outputs, -1).tensor_split(2, -1) if options.is_gated else (outputs[0], 1)
        y = project(gate * ACTIVATION_CDFS[options.activation](gate) * up, "_down")
        outputs = [y + h if options.adds_skip else y]
    return {f"y{index}": y for index, y in enumerate(outputs)} | ({} if options.norm is None else {"h": h})


def compute_block_results(function, inputs, frozen_names=(), unused_names=()):
    """Return the outputs of `function(inputs)`, and as "d_x" the gradient of each trainable input "x".

    The output gradients are exact in 16 bits and depend only on the shapes.
    """
    constant_names = *frozen_names, *TABLE_NAMES
    leaves = {name: x.detach().requires_grad_(name not in constant_names) for name, x in inputs.items()}
    outputs = function(leaves)
    generator = torch.Generator().manual_seed(1)
    gradients = {name: (torch.randn(y.shape, generator=generator) * 16).round() / 16 for name, y in outputs.items()}
    used_names = [name for name, y in outputs.items() if name not in unused_names and y.requires_grad]
    torch.autograd.backward(
        [outputs[name] for name in used_names], [gradients[name].to(outputs[name]) for name in used_names]
    )
    results = {f"d_{name}": x.grad for name, x in leaves.items() if x.grad is not None}
    return {name: y.detach() for name, y in outputs.items()} | results


def assert_block_close(options, inputs=None, function=None, **selection):
    """Assert that both passes meet the tolerance rule and modify no input. Return the results."""
    inputs = make_block_inputs(options) if inputs is None else inputs
    original_inputs = {name: x.clone() for name, x in inputs.items()}
    actual = compute_block_results(function or functools.partial(run_block, options), inputs, **selection)
    assert all(torch.equal(inputs[name], original_inputs[name]) for name in inputs)
    exact_formula = functools.partial(run_block_reference, options._replace(granularity=None))
    exact = compute_block_results(exact_formula, {name: x.double() for name, x in inputs.items()}, **selection)
    low_precision = compute_block_results(functools.partial(run_block_reference, options), inputs, **selection)
    assert actual.keys() == exact.keys()
    dtype = inputs["weight0"].dtype
    for name, result in actual.items():
        assert result.dtype == low_precision[name].dtype, name
        assert_error_within_bound(name, result, exact[name], low_precision[name], exact[name], dtype)
    return actual
