"""The reference formula for `apply_rotary`, and the check against it. It shares no code with the backends."""

import functools

import torch

import backburn as bb
from backburn.ops.rotary.interface import apply_channel_rotary
from tests.utils.references.ops import compute_op_results, norm_reference
from tests.utils.tolerance import assert_error_within_bound


def rotate_channels(x, cos, sin, interleaved, has_channel_tables):
    """Return `x * cos + sign * partner * sin` for each rotated channel, where `partner` completes its pair."""
    pair_count = cos.shape[-1] // 2 if has_channel_tables else cos.shape[-1]
    channel = torch.arange(2 * pair_count, device=x.device)
    pair = channel // 2 if interleaved else channel % max(pair_count, 1)
    partner = channel ^ 1 if interleaved else channel.roll(pair_count)
    sign = torch.sign(channel - partner)
    cos, sin = (table.to(x.dtype)[..., None, channel if has_channel_tables else pair] for table in (cos, sin))
    rotated = x[..., channel] * cos + sign * x[..., partner] * sin
    return torch.cat([rotated.reshape(*x.shape[:-1], 2 * pair_count), x[..., 2 * pair_count :]], -1)


def rotary_reference(
    q,
    k=None,
    q_weight=None,
    k_weight=None,
    *,
    cos,
    sin,
    interleaved=False,
    has_channel_tables=False,
    eps=1e-6,
    zero_centered=False,
    uncancelled=False,
):
    outputs = {}
    for name, x, weight in ("q", q, q_weight), ("k", k, k_weight):
        if x is None:
            continue
        if weight is not None:
            norm_options = {"eps": eps, "zero_centered": zero_centered, "uncancelled": uncancelled}
            x = norm_reference(x, weight=weight, is_layer_norm=False, **norm_options)["y"]
        outputs[name] = rotate_channels(x, cos, sin, interleaved, has_channel_tables)
    return outputs


def run_rotary(has_channel_tables=False, **arguments):
    """Call `bb.apply_rotary` or `apply_channel_rotary`, and name the outputs like the reference's."""
    if has_channel_tables:
        outputs = apply_channel_rotary(**{"k": None, **bb.apply_rotary.__kwdefaults__, **arguments})
    else:
        outputs = bb.apply_rotary(**arguments)
    return {name: y for name, y in zip("qk", outputs, strict=True) if y is not None}


def assert_rotary_close(inputs, output_gradients=None, **options):
    """Assert that both passes meet the tolerance rule and modify no input. Return the results by name.

    `inputs` holds the differentiable tensors, and `options` the other arguments, including `cos` and `sin`.
    """
    if output_gradients is None:
        output_gradients = {
            name: inputs[name].new_empty(inputs[name].shape).normal_() for name in "qk" if name in inputs
        }
    provided_tensors = [*inputs.values(), *output_gradients.values(), options["cos"], options["sin"]]
    original_tensors = [x.clone() for x in provided_tensors]
    actual = compute_op_results(functools.partial(run_rotary, **options), inputs, output_gradients)
    assert all(map(torch.equal, provided_tensors, original_tensors))

    reference = functools.partial(rotary_reference, **options)
    float64_inputs = {name: x.double() for name, x in inputs.items()}
    exact = compute_op_results(reference, float64_inputs, output_gradients)
    low_precision = compute_op_results(reference, inputs, output_gradients)
    # A weight's gradient sums terms of either sign over the heads. One weight per head exposes those terms.
    per_head_weights = {
        name: weight.expand_as(inputs[name.removesuffix("_weight")])
        for name, weight in float64_inputs.items()
        if name.endswith("_weight")
    }
    uncancelled = compute_op_results(
        functools.partial(reference, uncancelled=True), float64_inputs | per_head_weights, output_gradients
    )
    for name in per_head_weights:
        uncancelled[f"d{name}"] = uncancelled[f"d{name}"].flatten(0, -2).norm(dim=0)

    assert all(actual[name].is_contiguous() for name in "qk" if name in inputs)
    for name, result in actual.items():
        assert result.dtype == low_precision[name].dtype, name
        assert_error_within_bound(name, result, exact[name], low_precision[name], uncancelled[name], inputs["q"].dtype)
    return actual
