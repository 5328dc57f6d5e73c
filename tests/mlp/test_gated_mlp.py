"""The gated MLP's results, saved tensors and errors, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.mlp import (
    INPUT_NAMES,
    assert_mlp_close,
    assert_mlp_results_close,
    compute_mlp_results,
    make_mlp_inputs,
    make_mlp_output_gradient,
)
from tests.utils.references.ops import ACTIVATION_CDFS, STRIDED_TENSOR_FACTORIES


@pytest.mark.parametrize("activation", ACTIVATION_CDFS)
def test_activation_matches_reference(backend, activation):
    assert_mlp_close(make_mlp_inputs((2, 75), 72, 300, 136), activation=activation)


@pytest.mark.gpu
def test_float16_matches_reference(backend):
    assert_mlp_close(make_mlp_inputs((150,), 72, 300, 136, dtype=torch.float16))


def test_float32_matches_reference(layer_backend):
    assert_mlp_close(make_mlp_inputs(dtype=torch.float32))


# With few elements, the reference's error is too often near 0 to bound another order of rounding.
@settings(max_examples=6)
@given(sizes=st.tuples(*[st.integers(8, 600 if DEVICE == "cuda" else 100)] * 4))
def test_random_sizes_match_reference(backend, sizes):
    torch.manual_seed(0)
    token_count, *feature_sizes = sizes
    assert_mlp_close(make_mlp_inputs((token_count,), *feature_sizes))


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(((), 40, 72, 56), id="vector"),
        pytest.param(((1,), 40, 72, 56), id="one token"),
        pytest.param(((37,), 1, 72, 24), id="one input feature"),
        pytest.param(((37,), 40, 1, 24), id="one intermediate feature"),
        pytest.param(((37,), 40, 72, 1), id="one output feature"),
        pytest.param(((3, 1, 43), 65, 257, 33), id="odd"),
        pytest.param(((4099,), 1000, 2730, 1000), id="several waves", marks=pytest.mark.gpu),
    ],
)
def test_boundary_sizes_match_reference(backend, sizes):
    assert_mlp_close(make_mlp_inputs(*sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [5, 1400, 8400])
def test_automatic_backend_matches_reference(token_count):
    """On an H100 these sizes fuse no step, only the forward, and every step."""
    assert_mlp_close(make_mlp_inputs((token_count,), 1024, 1536, 256))


@pytest.mark.parametrize(
    "sizes", [((0,), 8, 16, 4), ((2, 0), 8, 16, 4), ((3,), 0, 16, 4), ((3,), 8, 0, 4), ((3,), 8, 16, 0)], ids=str
)
def test_empty_dimension_gives_zeros(backend, sizes):
    results = assert_mlp_close(make_mlp_inputs(*sizes))
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize(
    "trainable_names",
    [*((name,) for name in INPUT_NAMES), INPUT_NAMES[1:], INPUT_NAMES[:3], ("x", "down_weight")],
    ids="+".join,
)
def test_frozen_inputs_leave_other_gradients_correct(backend, trainable_names):
    assert_mlp_close(make_mlp_inputs(), frozen_names=[name for name in INPUT_NAMES if name not in trainable_names])


@pytest.mark.manual_replay
@pytest.mark.parametrize(
    ("trainable_name", "gemm_count"), [("x", 3), ("gate_weight", 2), ("up_weight", 2), ("down_weight", 1)]
)
def test_backward_skips_the_gemms_of_frozen_inputs(trainable_name, gemm_count):
    inputs = make_mlp_inputs()
    inputs[trainable_name].requires_grad_()
    with bb.backend("reference"):
        y = bb.gated_mlp(**inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y.backward(torch.ones_like(y))
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == gemm_count


def test_inference_matches_training(backend):
    inputs = make_mlp_inputs(intermediate_size=320)
    expected = assert_mlp_close(inputs)["y"]
    assert torch.equal(bb.gated_mlp(**inputs), expected)
    with torch.inference_mode():
        assert torch.equal(bb.gated_mlp(**inputs), expected)


@pytest.mark.parametrize("is_interleaved", [False, True], ids=["halves", "interleaved"])
def test_packed_gate_up_weight_gets_both_gradients(backend, is_interleaved):
    inputs = make_mlp_inputs()
    dy = make_mlp_output_gradient(inputs)
    pair_dim = int(is_interleaved)

    def run_packed(x, gate_up_weight, down_weight):
        return bb.gated_mlp(x, *gate_up_weight.unbind(pair_dim), down_weight)

    gate_up_weight = torch.stack([inputs["gate_weight"], inputs["up_weight"]], pair_dim)
    packed_inputs = {"x": inputs["x"], "gate_up_weight": gate_up_weight, "down_weight": inputs["down_weight"]}
    actual = compute_mlp_results(run_packed, packed_inputs, dy)
    actual["dgate_weight"], actual["dup_weight"] = actual.pop("dgate_up_weight").unbind(pair_dim)
    assert_mlp_results_close(actual, inputs, dy)


@pytest.mark.parametrize("layout", ["sliced", "transposed"])
def test_strided_tensors_match_reference(backend, layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    inputs = {name: make_strided(*x.shape).copy_(x) for name, x in make_mlp_inputs((48,)).items()}
    assert_mlp_close(inputs, make_strided(48, 24))


def test_gate_and_up_weights_may_differ_in_layout(backend):
    inputs = make_mlp_inputs()
    assert_mlp_close(inputs | {"up_weight": inputs["up_weight"].T.contiguous().T})


def test_broadcast_input_matches_reference(backend):
    assert_mlp_close(make_mlp_inputs() | {"x": randn(40).expand(37, 40)})


def test_output_gradient_of_a_sum_matches_reference(backend):
    assert_mlp_close(make_mlp_inputs(), randn().expand(37, 24))


def test_nan_token_affects_no_other_token(backend):
    inputs = make_mlp_inputs()
    dy = make_mlp_output_gradient(inputs)
    expected = compute_mlp_results(bb.gated_mlp, inputs, dy)
    inputs["x"][0] = torch.nan
    actual = compute_mlp_results(bb.gated_mlp, inputs, dy)
    for name in ("y", "dx"):
        assert actual[name][0].isnan().all()
        assert torch.equal(actual[name][1:], expected[name][1:])


def test_only_inputs_and_preactivation_are_saved(backend):
    leaves = [x.requires_grad_() for x in make_mlp_inputs((2, 19), intermediate_size=128).values()]
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.append(x) or x, lambda x: x):
        bb.gated_mlp(*leaves)
    input_addresses = {x.data_ptr() for x in leaves}
    other_sizes = [x.untyped_storage().nbytes() for x in saved_tensors if x.data_ptr() not in input_addresses]
    assert other_sizes == [2 * 19 * 2 * 128 * HALF_DTYPE.itemsize]


def test_second_backward_pass_gives_the_same_bits(backend):
    inputs = {name: x.requires_grad_() for name, x in make_mlp_inputs().items()}
    y = bb.gated_mlp(**inputs)
    dy = torch.randn_like(y)
    first, second = (torch.autograd.grad(y, list(inputs.values()), dy, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("name", "error_type", "make_value"),
    [
        ("x", TypeError, lambda x: x.long()),
        ("x", TypeError, lambda x: x.tolist()),
        ("x", ValueError, lambda x: x[0, 0]),
        ("gate_weight", TypeError, lambda weight: None),
        ("gate_weight", ValueError, lambda weight: weight[0]),
        ("gate_weight", ValueError, lambda weight: weight[:, 1:]),
        ("up_weight", ValueError, lambda weight: weight[1:]),
        ("up_weight", TypeError, lambda weight: weight.float()),
        ("down_weight", ValueError, lambda weight: weight.T),
        ("down_weight", ValueError, lambda weight: weight.to("meta")),
        ("activation", ValueError, lambda _: "relu"),
        ("activation", ValueError, lambda _: torch.nn.functional.silu),
        ("fp8", ValueError, lambda _: bb.fp8.DelayedScaling()),
        ("fp8", TypeError, lambda _: bb.fp8.RowScaling),
    ],
)
def test_errors_name_the_argument(name, error_type, make_value):
    inputs = make_mlp_inputs()
    with pytest.raises(error_type, match=rf"^{name}\b"):
        bb.gated_mlp(**inputs | {name: make_value(inputs.get(name))})


@pytest.mark.parametrize(("name", "dtype"), [("hopper", torch.float32), ("portable", torch.float64)], ids=str)
def test_forced_backend_rejects_unsupported_dtype(name, dtype):
    with bb.backend(name), pytest.raises(ValueError, match=f"backend '{name}' does not support"):
        bb.gated_mlp(**make_mlp_inputs(dtype=dtype))


@pytest.mark.large
def test_tokens_beyond_int32_offsets_match_reference():
    """Only the last tokens have a gradient, so the reference needs no others."""
    intermediate_size = 8192
    inputs = make_mlp_inputs((2**31 // intermediate_size + 100,), 64, intermediate_size, 64)
    last_tokens = slice(-200, None)
    dy = torch.zeros(len(inputs["x"]), 64, dtype=HALF_DTYPE, device=DEVICE)
    dy[last_tokens] = randn(200, 64)
    actual = compute_mlp_results(bb.gated_mlp, inputs, dy)
    assert not actual["dx"][:-200].any()
    actual |= {name: actual[name][last_tokens] for name in ("y", "dx")}
    assert_mlp_results_close(actual, inputs | {"x": inputs["x"][last_tokens]}, dy[last_tokens])
