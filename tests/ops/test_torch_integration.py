"""The row-wise operators with autograd, `torch.compile`, autocast, checkpointing, CUDA graphs and `torch.nn`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from backburn.ops.activation.args import ActivationArgs, ActivationBackwardArgs
from backburn.ops.dropout.args import DropoutArgs
from backburn.ops.norm.args import NormArgs, NormBackwardArgs
from backburn.ops.softmax.args import SoftmaxArgs, SoftmaxBackwardArgs
from backburn.ops.transpose.args import TransposeArgs
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.ops import compute_op_results, make_op_inputs
from tests.utils.tolerance import assert_error_within_bound

# `other` has the shape of `x`.
OPERATORS = {
    "dropout": lambda x, other, weight, bias: bb.dropout(x, 0.3, seed=1),
    "layer_norm": lambda x, other, weight, bias: bb.layer_norm(x, weight, bias, return_stats=True),
    "rms_norm": lambda x, other, weight, bias: bb.rms_norm(x, weight, zero_centered=True, return_stats=True),
    "add_layer_norm": lambda x, other, weight, bias: bb.add_layer_norm(x, other, weight, bias, dropout_p=0.3, seed=1),
    "add_rms_norm": lambda x, other, weight, bias: bb.add_rms_norm(x, other, weight),
    "gelu": lambda x, other, weight, bias: bb.gelu(x, bias),
    "swiglu": lambda x, other, weight, bias: bb.swiglu(x),
    "geglu": lambda x, other, weight, bias: bb.geglu(x, other, "tanh"),
    "softmax": lambda x, other, weight, bias: bb.softmax(x, -0.7),
    "transpose": lambda x, other, weight, bias: bb.transpose(x),
}


def make_inputs(*shape, dtype=HALF_DTYPE):
    return make_op_inputs(shape, "residual", "weight", "bias", dtype=dtype)


def make_leaves(*shape, dtype=HALF_DTYPE):
    return [x.requires_grad_() for x in make_inputs(*shape, dtype=dtype).values()]


def get_main_output(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def run_every_operator(x, residual, weight, bias):
    y, h = bb.add_layer_norm(bb.dropout(x, 0.1), residual, weight, bias, dropout_p=0.1)
    y, h = bb.add_rms_norm(bb.gelu(y, bias), h, weight)
    y = bb.swiglu(torch.cat([bb.layer_norm(y, weight, bias), bb.native_dropout(h, 0.1)[0]], -1))
    return {"y": bb.softmax(bb.transpose(bb.rms_norm(bb.geglu(y, y), weight)), 0.5, causal=True)}


def compute_seeded_results(function, row_count, column_count=40, dtype=HALF_DTYPE):
    torch.manual_seed(1)
    inputs = make_inputs(row_count, column_count, dtype=dtype)
    return compute_op_results(function, inputs, {"y": randn(column_count, row_count, dtype=dtype)})


@pytest.mark.parametrize("name", OPERATORS)
def test_gradcheck(name):
    assert torch.autograd.gradcheck(OPERATORS[name], make_leaves(2, 4, dtype=torch.float64))


@pytest.mark.parametrize("name", OPERATORS)
def test_second_derivative_is_correct_or_raises(name):
    x, *other_inputs = make_leaves(2, 4, dtype=torch.float64)
    if name in ("dropout", "transpose"):
        assert torch.autograd.gradgradcheck(lambda x: OPERATORS[name](x, *other_inputs), [x])
    else:
        y = get_main_output(OPERATORS[name](x, *other_inputs))
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            dx.sum().backward()


@pytest.mark.parametrize("name", OPERATORS)
def test_meta_tensors_give_the_output_shape(name):
    inputs = make_leaves(2, 4, dtype=torch.float64)
    meta_output = get_main_output(OPERATORS[name](*(x.to("meta") for x in inputs)))
    assert meta_output.shape == get_main_output(OPERATORS[name](*inputs)).shape


@pytest.mark.slow
def test_dynamic_compilation_matches_eager_without_recompiling():
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    compiled = torch.compile(
        run_every_operator, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for row_count in (5, 12):
            # The inputs are float32, because the compiler sums 16-bit gradients with fewer roundings than eager mode.
            actual = compute_seeded_results(compiled, row_count, dtype=torch.float32)
            assert_same_bits(actual, compute_seeded_results(run_every_operator, row_count, dtype=torch.float32))


def test_compiler_does_not_merge_two_dropout_calls():
    drop_twice = torch.compile(lambda x: (bb.dropout(x), bb.dropout(x)), fullgraph=True, backend="aot_eager")
    assert not torch.equal(*drop_twice(randn(100).requires_grad_()))


def test_opcheck(layer_backend):
    x, residual, weight, bias = make_leaves(5, 40)
    seed = torch.tensor(1, device=DEVICE)
    dy = randn(5, 40)
    args_by_operator = {
        "dropout": DropoutArgs(x, seed, mask=None, dropout_p=0.5, scale=2.0, return_mask=True),
        "norm": NormArgs(
            x, residual, weight, bias, seed, dropout_p=0.5, eps=1e-5, is_layer_norm=True, zero_centered=False
        ),
        "norm_backward": NormBackwardArgs(
            dy, h=dy * 2, weight=randn(40), bias=None, seed=None, mean=None, rstd=randn(5, dtype=torch.float32),
            dh=None, d_mean=None, d_rstd=None, dropout_p=0.0, zero_centered=False,
        ),
        "activation": ActivationArgs(x, up=None, bias=bias, function="gelu", is_gate_up_packed=False),
        "activation_backward": ActivationBackwardArgs(
            dy, x=randn(5, 80), up=None, bias=None, function="silu", is_gate_up_packed=True
        ),
        "softmax": SoftmaxArgs(x, mask=None, scale=0.5, causal=True),
        "softmax_backward": SoftmaxBackwardArgs(dy, y=dy * 2, scale=0.5, causal=False),
        "transpose": TransposeArgs(x),
    }  # fmt: skip
    for name, args in args_by_operator.items():
        report = torch.library.opcheck(getattr(torch.ops.backburn, name), tuple(args._replace(backend=layer_backend)))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [HALF_DTYPE, torch.float32], ids=str)
def test_autocast_has_no_effect(layer_backend, dtype):
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = compute_seeded_results(run_every_operator, 5, dtype=dtype)
    assert actual["y"].dtype == dtype
    assert_same_bits(actual, compute_seeded_results(run_every_operator, 5, dtype=dtype))


def test_checkpointing_recomputes_the_same_masks(layer_backend):
    def run_checkpointed(**inputs):
        return checkpoint(run_every_operator, *inputs.values(), use_reentrant=False)

    assert_same_bits(compute_seeded_results(run_checkpointed, 5), compute_seeded_results(run_every_operator, 5))


@pytest.mark.parametrize(
    ("name", "normalized_shape", "options"),
    [
        ("LayerNorm", 40, {}),
        ("LayerNorm", (5, 40), {"bias": False, "eps": 0.1}),
        ("LayerNorm", 40, {"elementwise_affine": False}),
        ("RMSNorm", 40, {}),
        ("RMSNorm", (5, 40), {"eps": 0.1}),
    ],
    ids=str,
)
def test_norm_modules_match_torch_nn(name, normalized_shape, options):
    backburn_module, torch_module, float64_module = (
        getattr(namespace, name)(normalized_shape, **options, device=DEVICE, dtype=HALF_DTYPE)
        for namespace in (bb.nn, torch.nn, torch.nn)
    )
    for parameter in torch_module.parameters():
        torch.nn.init.normal_(parameter)
    backburn_module.load_state_dict(torch_module.state_dict())
    float64_module.double().load_state_dict(backburn_module.state_dict())
    float64_module.eps = float64_module.eps or torch.finfo(torch.float32).eps
    x = randn(3, 5, 40)
    dy = randn(3, 5, 40)

    def run_both_passes(module, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        y = module(leaf)
        return [y.detach(), *torch.autograd.grad(y, [leaf, *module.parameters()], dy.to(dtype))]

    assert isinstance(backburn_module, type(torch_module))
    for actual, exact, low_precision_reference in zip(
        run_both_passes(backburn_module, HALF_DTYPE),
        run_both_passes(float64_module, torch.float64),
        run_both_passes(torch_module, HALF_DTYPE),
        strict=True,
    ):
        assert_error_within_bound(name, actual, exact, low_precision_reference, uncancelled=exact, dtype=HALF_DTYPE)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_module_drops_only_in_training(inplace):
    module = bb.nn.Dropout(0.5, inplace)
    leaf = randn(100).requires_grad_()
    x = leaf * 1
    y = module(x)
    y.sum().backward()
    assert (y is x) == inplace
    assert leaf.grad.unique().tolist() == [0, 2]
    assert torch.equal(y, leaf * leaf.grad)
    assert module.eval()(leaf) is leaf


def test_modules_accept_nested_tensors():
    x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=torch.jagged)
    actual = bb.nn.Dropout().eval()(bb.nn.LayerNorm(8)(x))
    assert torch.equal(actual.values(), torch.nn.LayerNorm(8)(x).values())


@pytest.mark.parametrize(
    ("name", "error_type", "call"),
    [
        ("x", TypeError, lambda x: bb.dropout(x.long())),
        ("x", TypeError, lambda x: bb.dropout(x.long(), training=False)),
        ("p", ValueError, lambda x: bb.dropout(x, 1.5)),
        ("training", TypeError, lambda x: bb.dropout(x, 0.5, 1)),
        ("seed", TypeError, lambda x: bb.dropout(x, seed=0.5)),
        ("seed", TypeError, lambda x: bb.dropout(x, training=False, seed=0.5)),
        ("shape", ValueError, lambda x: bb.dropout_mask(1, (-1,), 0.5)),
        ("mask", ValueError, lambda x: bb.native_dropout_backward(x, x[0] > 0, 2.0)),
        ("x", ValueError, lambda x: bb.layer_norm(x[0, 0])),
        ("weight", ValueError, lambda x: bb.layer_norm(x, x[0, 1:])),
        ("weight", TypeError, lambda x: bb.rms_norm(x, x[0].double())),
        ("bias", ValueError, lambda x: bb.layer_norm(x, None, x[0].to("meta"))),
        ("eps", ValueError, lambda x: bb.rms_norm(x, eps=-1.0)),
        ("zero_centered", ValueError, lambda x: bb.rms_norm(x, zero_centered=True)),
        ("residual", TypeError, lambda x: bb.add_rms_norm(x, None)),
        ("residual", ValueError, lambda x: bb.add_layer_norm(x, x[0])),
        ("dropout_p", ValueError, lambda x: bb.add_rms_norm(x, x, dropout_p=-0.1)),
        ("approximate", ValueError, lambda x: bb.gelu(x, approximate="erf")),
        ("x", ValueError, lambda x: bb.swiglu(x)),
        ("up", TypeError, lambda x: bb.geglu(x, x.float())),
        ("scale", ValueError, lambda x: bb.softmax(x, torch.nan)),
        ("mask", TypeError, lambda x: bb.softmax(x, mask=x)),
        ("mask", ValueError, lambda x: bb.softmax(x, mask=x.T > 0)),
        ("x", ValueError, lambda x: bb.softmax(x[0], causal=True)),
        ("x", ValueError, lambda x: bb.transpose(x[0])),
        ("the input", ValueError, lambda x: bb.nn.LayerNorm(4)(x)),
    ],
)
def test_errors_name_the_argument(name, error_type, call):
    with pytest.raises(error_type, match=rf"^{name}\b"):
        call(randn(3, 5))


@pytest.mark.gpu
def test_each_cuda_graph_replay_draws_a_new_mask_for_both_passes():
    ones = torch.ones(64, 40, dtype=HALF_DTYPE, device=DEVICE)

    def run_dropouts(x, residual):
        return {"y": bb.dropout(x), "h": bb.add_rms_norm(residual, ones * 0, dropout_p=0.5)[1]}

    def run_both_passes():
        return compute_op_results(run_dropouts, {"x": ones, "residual": ones}, {"y": ones, "h": ones})

    run_both_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_both_passes()
    masks = []
    for _ in range(3):
        graph.replay()
        assert torch.equal(results["y"], results["dx"])
        assert torch.equal(results["h"], results["dresidual"])
        masks += [results["y"].clone(), results["h"].clone()]
    assert len(torch.stack(masks).unique(dim=0)) == 6


@pytest.mark.gpu
def test_results_are_bitwise_reproducible():
    expected = compute_seeded_results(run_every_operator, 70000)
    for _ in range(10):
        assert_same_bits(expected, compute_seeded_results(run_every_operator, 70000))


@pytest.mark.large
@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm", "gelu", "swiglu", "geglu", "softmax"])
def test_row_beyond_int32_offsets_matches_that_row_alone(name):
    x = randn(2**31 // 4096 + 1, 4096)
    weight = randn(4096)
    bias = randn(4096)

    def compute_last_row_results(rows):
        y = get_main_output(OPERATORS[name](rows.requires_grad_(), rows.detach(), weight, bias))
        (dx,) = torch.autograd.grad(y, rows, y.detach())
        return {"y": y[-1].detach().clone(), "dx": dx[-1].clone()}

    assert_same_bits(compute_last_row_results(x[-1:].clone()), compute_last_row_results(x))


@pytest.mark.large
def test_dropout_and_transpose_beyond_int32_offsets():
    x = randn(2**31 // 4096 + 1, 4096)
    assert torch.equal(bb.transpose(x)[:, -1], x[-1])
    assert torch.equal(bb.dropout(x, seed=1)[-1], x[-1] * 2 * bb.dropout_mask(1, x.shape, 0.5, DEVICE)[-1])
