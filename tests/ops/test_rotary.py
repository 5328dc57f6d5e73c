"""`apply_rotary`. Most tests share one head layout, because each layout compiles its own kernels."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import backburn as bb
from backburn.ops.rotary.args import RotaryArgs, RotaryOptions
from backburn.ops.rotary.op import MAX_KERNEL_HEAD_DIM, rotary_op
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.ops import compute_op_results
from tests.utils.references.rotary import assert_rotary_close, rotary_reference, run_rotary

WEIGHT_NAMES = ("q_weight", "k_weight")
SEQLEN = 1031 if DEVICE == "cuda" else 7
with_and_without_norm = pytest.mark.parametrize("weight_names", [(), WEIGHT_NAMES], ids=["rope", "qk_norm"])
on_every_backend = pytest.mark.usefixtures("layer_backend")


def make_inputs(token_shape=(2, 5), head_counts=(4, 2), head_dim=64, weight_names=WEIGHT_NAMES, dtype=HALF_DTYPE):
    operands = {
        name: randn(*token_shape, count, head_dim, dtype=dtype) for name, count in zip("qk", head_counts, strict=True)
    }
    return operands | {name: randn(head_dim, dtype=dtype) for name in weight_names}


def make_tables(token_shape=(5,), rotary_dim=64, dtype=torch.float32):
    angles = 3 * randn(*token_shape, rotary_dim // 2, dtype=torch.float32)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def make_position_tables(positions, rotary_dim=64):
    frequencies = 10000 ** (-torch.arange(0, rotary_dim, 2, device=DEVICE) / rotary_dim)
    angles = positions.to(DEVICE)[..., None] * frequencies
    return {"cos": angles.cos(), "sin": angles.sin()}


def compute_seeded_results(function, seqlen=5, **input_options):
    torch.manual_seed(1)
    inputs = make_inputs((2, seqlen), **input_options)
    output_gradients = {name: torch.randn_like(inputs[name]) for name in "qk"}
    return compute_op_results(partial(function, **make_tables((seqlen,))), inputs, output_gradients)


def make_channel_tables(token_shape=(5,), rotary_dim=64, dtype=torch.float32):
    """Return the options for tables in which the two channels of a pair have different angles."""
    return {**make_tables(token_shape, 2 * rotary_dim, dtype), "has_channel_tables": True}


def get_bits(x):
    return x.view(torch.int16)


@on_every_backend
@pytest.mark.parametrize(
    ("head_counts", "head_dim", "rotary_dim", "interleaved", "weight_names"),
    [
        ((32, 8), 128, 128, False, ()),
        mark_slow((32, 8), 128, 128, False, WEIGHT_NAMES),
        ((28, 4), 128, 64, False, WEIGHT_NAMES),  # the norm covers the channels that are not rotated
        ((17, 1), 96, 96, True, ("k_weight",)),
        ((3, 5), 256, 64, True, ()),
        mark_slow((9, 2), 512, 512, False, ("q_weight",)),
        ((2, 1), 37, 10, False, WEIGHT_NAMES),
        ((2, 1), 72, 64, False, ()),
        ((2, 1), 8, 0, False, ()),
        ((1, 1), MAX_KERNEL_HEAD_DIM + 2, 64, False, WEIGHT_NAMES),
    ],
    ids=str,
)
def test_accuracy_across_head_layouts(head_counts, head_dim, rotary_dim, interleaved, weight_names):
    inputs = make_inputs((2, SEQLEN), head_counts, head_dim, weight_names)
    assert_rotary_close(inputs, **make_tables((SEQLEN,), rotary_dim, HALF_DTYPE), interleaved=interleaved)


@on_every_backend
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "interleaved", "weight_names"),
    [(64, 64, False, WEIGHT_NAMES), (80, 32, False, ()), (64, 64, True, ()), (37, 10, True, ("q_weight",))],
    ids=str,
)
def test_channel_tables(head_dim, rotary_dim, interleaved, weight_names):
    inputs = make_inputs((2, SEQLEN), head_dim=head_dim, weight_names=weight_names)
    assert_rotary_close(inputs, **make_channel_tables((2, SEQLEN), rotary_dim, HALF_DTYPE), interleaved=interleaved)


@on_every_backend
@pytest.mark.parametrize("weight_names", [(), ("q_weight",)], ids=["rope", "q_norm"])
def test_channel_tables_without_k(weight_names):
    inputs = make_inputs(weight_names=weight_names)
    del inputs["k"]
    assert "k" not in assert_rotary_close(inputs, **make_channel_tables())


@pytest.mark.parametrize(
    ("name", "rotary_dim", "weight_names"), [("cos", 63, ()), ("cos", 66, ()), ("k_weight", 64, ("k_weight",))], ids=str
)
def test_channel_table_errors_name_the_argument(name, rotary_dim, weight_names):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        run_rotary(**make_inputs(weight_names=weight_names) | {"k": None}, **make_channel_tables((5,), rotary_dim))


@on_every_backend
@with_and_without_norm
def test_few_tokens_match_the_same_tokens_of_a_long_sequence(weight_names):
    """The kernel splits the heads over CTAs for the short sequence only."""
    seqlen = 16384 if DEVICE == "cuda" else 32
    inputs = make_inputs((seqlen,), (28, 4), 128, weight_names)
    tables = make_tables((seqlen,), 128)
    expected = run_rotary(**inputs, **tables)
    short_arguments = {name: x if name in WEIGHT_NAMES else x[:5] for name, x in (inputs | tables).items()}
    assert_same_bits(run_rotary(**short_arguments), {name: y[:5] for name, y in expected.items()})


@on_every_backend
@settings(max_examples=5 if DEVICE == "cuda" else 12)
@given(data=st.data())
def test_random_head_layouts(data):
    head_counts = data.draw(st.tuples(st.integers(1, 12), st.integers(1, 5)))
    head_dim = data.draw(st.integers(3, 100))
    rotary_dim = 2 * data.draw(st.integers(1, head_dim // 2))
    weight_names = data.draw(st.sampled_from([WEIGHT_NAMES, WEIGHT_NAMES[:1], WEIGHT_NAMES[1:], ()]))
    inputs = make_inputs((2, 3), head_counts, head_dim, weight_names)
    assert_rotary_close(inputs, **make_tables((3,), rotary_dim), interleaved=data.draw(st.booleans()), eps=1e-2)


@on_every_backend
@settings(max_examples=10)
@given(data=st.data())
def test_random_token_and_table_shapes(data):
    seqlen = data.draw(st.integers(1, 20))
    batch_shape = data.draw(st.sampled_from([(), (1,), (3,)]))
    table_batch_shape = data.draw(st.sampled_from([(), (1,), batch_shape]))
    options = {"eps": data.draw(st.sampled_from([0.0, 1e-6, 0.5])), "zero_centered": data.draw(st.booleans())}
    assert_rotary_close(make_inputs((*batch_shape, seqlen)), **make_tables((*table_batch_shape, seqlen)), **options)


@on_every_backend
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "table_dtype"),
    [(torch.float32, torch.float32, torch.bfloat16), (torch.float16, torch.float32, torch.float64)],
    ids=str,
)
def test_mixed_dtypes(dtype, weight_dtype, table_dtype):
    inputs = make_inputs(dtype=dtype) | {name: randn(64, dtype=weight_dtype) for name in WEIGHT_NAMES}
    assert_rotary_close(inputs, **make_tables(dtype=table_dtype))


@on_every_backend
@with_and_without_norm
def test_packed_projection_and_transposed_gradients(weight_names):
    q, k, _ = randn(2, 5, 8, 64).split([4, 2, 2], dim=2)
    output_gradients = {"q": randn(2, 4, 5, 64).transpose(1, 2), "k": randn(64).expand(2, 5, 2, 64)}
    tables = {name: table[..., :32] for name, table in make_tables((2, 5), 128).items()}
    assert_rotary_close(make_inputs(weight_names=weight_names) | {"q": q, "k": k}, output_gradients, **tables)


@on_every_backend
def test_transposed_views_with_one_head():
    inputs = {"q": randn(2, 4, 5, 64).transpose(1, 2), "k": randn(2, 1, 5, 64).transpose(1, 2)}
    assert_rotary_close(inputs, **make_tables())


@on_every_backend
def test_unaligned_and_strided_channels():
    inputs = {
        "q": randn(2, 5, 4, 67)[..., 1:-2],
        "k": randn(2, 2, 64, 5).permute(0, 3, 1, 2),
        "q_weight": randn(128)[::2],
        "k_weight": randn(65)[1:],
    }
    output_gradients = {"q": randn().expand(2, 5, 4, 64), "k": randn(2, 5, 2, 128)[..., ::2]}
    tables = {name: table[:, ::2] for name, table in make_tables(rotary_dim=128).items()}
    assert_rotary_close(inputs, output_gradients, **tables)


@on_every_backend
@with_and_without_norm
def test_each_batch_entry_uses_its_own_positions(weight_names):
    positions = torch.tensor([[0], [100]]) + torch.arange(5)
    assert_rotary_close(make_inputs(weight_names=weight_names), **make_position_tables(positions))


@on_every_backend
@pytest.mark.parametrize("interleaved", [False, True])
def test_unrotated_channels_keep_their_bits(interleaved):
    inputs = make_inputs(head_dim=80, weight_names=())
    options = {**make_tables(rotary_dim=20), "interleaved": interleaved}
    assert_rotary_close(inputs, **options)
    for x in inputs.values():
        x[..., 20::3] = -0.0
        x[..., 21::7] = torch.inf
    results = compute_op_results(partial(run_rotary, **options), inputs, output_gradients=inputs)
    for name, result in results.items():
        assert torch.equal(get_bits(result[..., 20:]), get_bits(inputs[name[-1]][..., 20:])), name
        assert result[..., :20].isfinite().all(), name


@on_every_backend
def test_autocast_does_not_round_the_tables_of_large_positions():
    inputs = make_inputs(weight_names=())
    tables = make_position_tables(torch.arange(8188, 8193))
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = run_rotary(**inputs, **tables)
    for name, exact in rotary_reference(inputs["q"].double(), inputs["k"].double(), **tables).items():
        # Only the final rounding may be in 16 bits. `atol` covers the float32 arithmetic.
        torch.testing.assert_close(actual[name].double(), exact, rtol=torch.finfo(HALF_DTYPE).eps / 2, atol=2e-6)


@on_every_backend
@pytest.mark.parametrize(
    ("token_shape", "head_counts"), [((0, 5), (4, 2)), ((2, 0), (4, 2)), ((0,), (4, 2)), ((2, 5), (4, 0))], ids=str
)
def test_empty_inputs(token_shape, head_counts):
    results = assert_rotary_close(make_inputs(token_shape, head_counts), **make_tables(token_shape[-1:]))
    assert not results["dk_weight"].any()


@on_every_backend
@with_and_without_norm
@pytest.mark.parametrize("used_name", ["q", "k"])
def test_unused_output_gives_no_gradient(weight_names, used_name):
    inputs = make_inputs(weight_names=weight_names)
    tables = make_tables()
    dy = torch.randn_like(inputs[used_name])
    assert_rotary_close(inputs, {used_name: dy}, **tables)
    run_rotary(**{name: x.requires_grad_() for name, x in inputs.items()}, **tables)[used_name].backward(dy)
    for name, x in inputs.items():
        assert (x.grad is not None) == name.startswith(used_name), name


@on_every_backend
@pytest.mark.parametrize("trainable_names", [("q", "k"), WEIGHT_NAMES, ("k", "k_weight")], ids=str)
def test_frozen_inputs_do_not_change_the_other_gradients(trainable_names):
    inputs = make_inputs()
    tables = make_tables()
    output_gradients = {name: torch.randn_like(inputs[name]) for name in "qk"}
    expected = assert_rotary_close(inputs, output_gradients, **tables)
    for name in trainable_names:
        inputs[name].requires_grad_()
    torch.autograd.backward(bb.apply_rotary(**inputs, **tables), list(output_gradients.values()))
    for name in trainable_names:
        torch.testing.assert_close(inputs[name].grad, expected[f"d{name}"])


@pytest.mark.parametrize(
    ("weight_names", "trainable_names", "expected_names"),
    [
        ((), ("q", "k"), ["cos", "sin"]),
        (WEIGHT_NAMES, ("q", "k"), ["q", "k", "cos", "sin", *WEIGHT_NAMES]),
        (("k_weight",), ("q", "k"), ["k", "cos", "sin", "k_weight"]),
        (WEIGHT_NAMES, ("q_weight",), ["q", "cos", "sin", "q_weight"]),
    ],
    ids=str,
)
def test_only_required_inputs_are_saved(weight_names, trainable_names, expected_names):
    arguments = make_inputs(weight_names=weight_names) | make_tables()
    for name in trainable_names:
        arguments[name].requires_grad_()
    with bb.backend("reference"):
        y_q, _ = bb.apply_rotary(**arguments)
    assert [x.data_ptr() for x in y_q.grad_fn.saved_tensors] == [arguments[name].data_ptr() for name in expected_names]


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradcheck(interleaved):
    inputs = make_inputs((2, 2), (2, 1), head_dim=5, dtype=torch.float64)
    options = {**make_tables((2, 2), 4), "interleaved": interleaved, "zero_centered": True}
    assert torch.autograd.gradcheck(
        lambda *leaves: bb.apply_rotary(**dict(zip(inputs, leaves, strict=True)), **options),
        [x.requires_grad_() for x in inputs.values()],
    )


def test_second_derivative_raises():
    inputs = {name: x.requires_grad_() for name, x in make_inputs(dtype=torch.float64).items()}
    y_q, _ = bb.apply_rotary(**inputs, **make_tables())
    (dq,) = torch.autograd.grad(y_q.square().sum(), inputs["q"], create_graph=True)
    with pytest.raises(NotImplementedError, match="apply_rotary has no second derivative"):
        dq.sum().backward()


def test_meta_tensors_give_the_output_shapes():
    arguments = {name: x.to("meta") for name, x in (make_inputs() | make_tables()).items()}
    assert [y.shape for y in bb.apply_rotary(**arguments)] == [(2, 5, 4, 64), (2, 5, 2, 64)]


def test_opcheck(layer_backend):
    leaves = {name: x.requires_grad_() for name, x in make_inputs().items()}
    options = RotaryOptions(
        interleaved=False, has_channel_tables=False, eps=1e-6, zero_centered=False, backend=layer_backend
    )
    values = rotary_op.schema.flatten_args(RotaryArgs(**leaves, **make_tables(), options=options))
    assert set(torch.library.opcheck(rotary_op.overload, tuple(values)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("dynamic", "weight_names", "seqlens"), [(False, (), [5]), (True, WEIGHT_NAMES, [5, 12])])
def test_compilation_matches_eager_without_recompiling(dynamic, weight_names, seqlens):
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    torch.compiler.reset()
    compiler_backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(run_rotary, fullgraph=True, dynamic=dynamic, backend=compiler_backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seqlen in seqlens:
            actual = compute_seeded_results(compiled, seqlen, weight_names=weight_names)
            assert_same_bits(actual, compute_seeded_results(run_rotary, seqlen, weight_names=weight_names))


@on_every_backend
def test_autocast_has_no_effect():
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = compute_seeded_results(run_rotary)
    assert_same_bits(actual, compute_seeded_results(run_rotary))


@on_every_backend
def test_checkpointing_gives_the_same_bits():
    run_checkpointed = partial(checkpoint, run_rotary, use_reentrant=False)
    assert_same_bits(compute_seeded_results(run_checkpointed), compute_seeded_results(run_rotary))


@on_every_backend
def test_results_are_bitwise_reproducible():
    expected = compute_seeded_results(run_rotary, 8 * SEQLEN)
    for _ in range(3):
        assert_same_bits(expected, compute_seeded_results(run_rotary, 8 * SEQLEN))


@pytest.mark.parametrize(
    ("name", "error_type", "make_value"),
    [
        ("q", TypeError, lambda q: q.long()),
        ("q", ValueError, lambda q: q[0, 0]),
        ("k", TypeError, lambda k: None),
        ("k", TypeError, lambda k: k.float()),
        ("k", ValueError, lambda k: k[0]),
        ("k", ValueError, lambda k: k[:, 1:]),
        ("k", ValueError, lambda k: k[..., 1:]),
        ("k", ValueError, lambda k: k.to("meta")),
        ("cos", TypeError, lambda cos: cos.long()),
        ("cos", ValueError, lambda cos: cos[0]),
        ("cos", ValueError, lambda cos: cos[1:]),
        ("cos", ValueError, lambda cos: cos.expand(3, -1, -1)),
        ("cos", ValueError, lambda cos: cos.repeat(1, 2)),
        ("cos", ValueError, lambda cos: cos.requires_grad_()),
        ("sin", ValueError, lambda sin: sin.requires_grad_()),
        ("sin", ValueError, lambda sin: sin[:, 1:]),
        ("sin", ValueError, lambda sin: sin.to("meta")),
        ("q_weight", ValueError, lambda _: randn(32)),
        ("k_weight", TypeError, lambda _: randn(64, dtype=torch.float64)),
        ("interleaved", TypeError, lambda _: 1),
        ("eps", ValueError, lambda _: -1.0),
        ("zero_centered", TypeError, lambda _: None),
        ("zero_centered", ValueError, lambda _: True),
    ],
)
def test_errors_name_the_argument(name, error_type, make_value):
    arguments = make_inputs(weight_names=()) | make_tables()
    arguments[name] = make_value(arguments.get(name))
    with pytest.raises(error_type, match=rf"^{name}\b"):
        bb.apply_rotary(**arguments)


@pytest.mark.gpu
def test_no_synchronization_and_cuda_graph_replay():
    inputs = make_inputs((2, SEQLEN))
    output_gradients = {name: torch.randn_like(inputs[name]) for name in "qk"}
    tables = make_tables((SEQLEN,))
    run_both_passes = partial(compute_op_results, partial(run_rotary, **tables), inputs, output_gradients)
    run_both_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_both_passes()
    for x in (*inputs.values(), *tables.values()):
        x.normal_()
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = run_both_passes()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


@pytest.mark.large
@with_and_without_norm
def test_token_beyond_int32_offsets_matches_that_token_alone(weight_names):
    token_count = 2**31 // (32 * 128) + 1
    inputs = make_inputs((token_count,), (32, 8), 128, weight_names)
    tables = make_tables((token_count,), 128, HALF_DTYPE)

    def compute_last_token_results(tokens):
        operands = {name: inputs[name][tokens] for name in "qk"}
        function = partial(run_rotary, **{name: table[tokens] for name, table in tables.items()})
        results = compute_op_results(function, inputs | operands, output_gradients=operands)
        return {name: results[name][-1].clone() for name in ("q", "k", "dq", "dk")}

    assert_same_bits(compute_last_token_results(slice(-1, None)), compute_last_token_results(slice(None)))
