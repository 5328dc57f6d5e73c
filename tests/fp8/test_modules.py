"""`Linear`, `NormLinear` and `NormMLP`: accuracy, PyTorch integration, delayed scales and cached weights."""

import copy
import functools
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import backburn as bb
from backburn.blocks import quantized
from backburn.blocks.op import forward_op
from backburn.fp8.cast_args import CastConfig, CastInputs
from backburn.fp8.cast_op import CastArgs, cast_op
from backburn.fp8.heuristics import is_fp8_faster
from backburn.fp8.recipes import GRAD_OUTPUT, INPUT, TENSOR_ROLES, WEIGHT, ScalePolicy
from backburn.fp8.scale_update import UpdateScalesArgs, update_scales_op
from backburn.matmul.op import GemmArgs, gemm_op
from tests.fp8.helpers import (
    DELAYED,
    FACTORY_KWARGS,
    RECIPES,
    each_recipe,
    make_batch,
    make_linear,
    make_model,
    run_passes,
    train,
)
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE, mark_slow
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, E5M2, assert_gemm_close, round_to_fp8
from tests.utils.replay_checks import isolate_replay_cache


def compute_relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@each_recipe
@pytest.mark.parametrize(("token_count", "in_features", "out_features"), [(128, 384, 256), (50, 767, 130)])
def test_linear_multiplies_rounded_operands(layer_backend, recipe, token_count, in_features, out_features):
    layer = bb.nn.Linear(in_features, out_features, recipe=recipe, **FACTORY_KWARGS)
    x = randn(token_count, in_features)
    dy = randn(token_count, out_features)
    actual = run_passes(layer, x, dy)
    granularity = recipe.granularity
    round_input = functools.partial(round_to_fp8, dtype=E4M3, granularity=granularity)
    round_gradient = functools.partial(round_input, dtype=E5M2 if granularity == "tensor" else E4M3)
    round_weight = functools.partial(round_input, granularity="square" if granularity == "block" else granularity)
    assert_gemm_close(actual["y"], round_input(x), round_weight(layer.weight), layer.bias.double())
    assert_gemm_close(actual["dx"], round_gradient(dy), round_weight(layer.weight.T))
    assert_gemm_close(actual["weight"], round_gradient(dy.T), round_input(x.T))
    torch.testing.assert_close(actual["bias"], dy.double().sum(0).to(HALF_DTYPE))


def test_input_gradient_keeps_small_terms_of_a_long_sum():
    """Terms of one sign are the worst case for the tensor cores' fast accumulation."""
    for out_features in (1024, 16384):
        layer = bb.nn.Linear(16, out_features, bias=False, **FACTORY_KWARGS)
        layer.weight.data.abs_()
        dy = randn(16, out_features).abs()
        expected = round_to_fp8(dy, E5M2, "tensor").double() @ round_to_fp8(layer.weight, E4M3, "tensor").double()
        assert compute_relative_error(run_passes(layer, randn(16, 16), dy)["dx"], expected) < 0.01


def run_mlp_reference(mlp, x):
    """Compute `mlp(x)` with PyTorch operators, without FP8."""
    shape = mlp.norm.normalized_shape
    if isinstance(mlp.norm, nn.RMSNorm):
        x = F.rms_norm(x, shape, mlp.norm.weight, 1e-6)
    else:
        x = F.layer_norm(x, shape, mlp.norm.weight, mlp.norm.bias)
    x = F.linear(x, mlp.up.weight, mlp.up.bias)
    gate, up = x.chunk(2, -1) if "glu" in mlp.activation else (x, 1)
    approximate = "tanh" if "tanh" in mlp.activation else "none"
    x = (F.silu(gate) if mlp.activation == "swiglu" else F.gelu(gate, approximate=approximate)) * up
    return F.linear(x, mlp.down.weight, mlp.down.bias)


@each_recipe
@pytest.mark.parametrize(
    ("hidden", "intermediate", "options"),
    [(128, 128, {}), (70, 100, {"bias": True}), (128, 128, {"bias": True, "norm": "layer", "activation": "gelu"})],
    ids=["swiglu", "unaligned", "gelu"],
)
def test_fused_mlp_is_as_accurate_as_unfused(layer_backend, recipe, hidden, intermediate, options):
    mlp = bb.nn.NormMLP(hidden, intermediate, recipe=recipe, **options, **FACTORY_KWARGS)
    x, dy = randn(2, 3, 25, hidden)
    float64_mlp = copy.deepcopy(mlp).double()
    unfused_mlp = copy.deepcopy(mlp)
    unfused_mlp.up.register_forward_hook(lambda *_: None)  # a hook disables fusion
    actual = run_passes(mlp, x, dy)
    expected = run_passes(float64_mlp, x.double(), dy.double(), functools.partial(run_mlp_reference, float64_mlp))
    with bb.backend("reference"):
        unfused = run_passes(unfused_mlp, x, dy)
    for name in expected:
        unfused_error = compute_relative_error(unfused[name], expected[name])
        assert compute_relative_error(actual[name], expected[name]) <= 1.5 * unfused_error < 0.2, name


@pytest.mark.parametrize("activation", ["geglu", "geglu_tanh", "gelu_tanh"])
def test_other_activations_fused_and_unfused(activation):
    mlp = bb.nn.NormMLP(128, 128, activation=activation, **FACTORY_KWARGS)
    x = randn(32, 128)
    fused_y = mlp(x)
    hook_calls = []
    mlp.down.register_forward_hook(lambda *_: hook_calls.append(1))
    for y in (fused_y, mlp(x)):
        assert compute_relative_error(y, run_mlp_reference(mlp, x).double()) < 0.1
    assert hook_calls == [1]


def test_replaced_forward_of_submodule_is_called():
    mlp = bb.nn.NormMLP(128, 128, **FACTORY_KWARGS)
    mlp.down.forward = torch.zeros_like
    assert not mlp(randn(32, 128)).any()


def test_norm_over_two_dimensions_is_not_fused():
    module = bb.nn.NormLinear(128, 128, **FACTORY_KWARGS)
    module.norm = bb.nn.LayerNorm((16, 128), elementwise_affine=False)
    x = randn(2, 16, 128)
    assert torch.equal(module(x), module.linear(module.norm(x)))


@pytest.mark.parametrize(
    ("path", "make_replacement", "message"),
    [
        ("down", lambda: bb.nn.Linear(124, 128, **FACTORY_KWARGS), "last dimension must be 124"),
        ("up", lambda: bb.nn.Linear(128, 241, **FACTORY_KWARGS), "even number of features"),
        ("norm", lambda: bb.nn.RMSNorm(120, 1e-6, **FACTORY_KWARGS), r"norm's weight must have shape \(128,\)"),
        ("up.bias", lambda: nn.Parameter(randn(230)), r"bias must have shape \(240,\)"),
        ("up.fp8_scale", lambda: torch.zeros(3, device="meta"), "FP8 state must be on"),
        ("up.recipe", lambda: bb.fp8.DelayedScaling(history=8), "history is 8, but fp8_amax_history has 4 rows"),
    ],
)
def test_incompatible_replacement_raises(path, make_replacement, message):
    mlp = bb.nn.NormMLP(128, 120, recipe=DELAYED, **FACTORY_KWARGS)
    parent_name, _, attribute_name = path.rpartition(".")
    setattr(mlp.get_submodule(parent_name), attribute_name, make_replacement())
    with pytest.raises(ValueError, match=message):
        mlp(randn(32, 128))


def test_mlp_saves_at_most_70_percent_of_eager_activations():
    mlp = bb.nn.NormMLP(128, 448, **FACTORY_KWARGS)
    x = randn(256, 128).requires_grad_()
    parameter_addresses = {parameter.data_ptr() for parameter in mlp.parameters()}

    def count_saved_bytes(forward):
        saved = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
            forward(x)
        storages = [tensor.untyped_storage() for tensor in saved.values()]
        bytes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(size for address, size in bytes_by_address.items() if address not in parameter_addresses)

    assert count_saved_bytes(mlp) <= 0.7 * count_saved_bytes(functools.partial(run_mlp_reference, mlp))


@pytest.mark.parametrize(
    "name", ["0.norm.weight", "0.up.weight", "0.down.weight", "1.norm.bias", "1.linear.bias", "2.weight"]
)
def test_gradient_is_unchanged_when_other_parameters_are_frozen(name):
    x, dy = make_batch(0)
    frozen_model = make_model(None).requires_grad_(False)
    parameter = frozen_model.get_parameter(name).requires_grad_()
    frozen_model(x).backward(dy)
    assert torch.equal(parameter.grad, run_passes(make_model(None), x, dy)[name])


@each_recipe
def test_empty_batch_single_token_and_inference_mode(recipe):
    model = make_model(recipe)
    assert not any(result.any() for result in run_passes(model, randn(3, 0, 128), randn(3, 0, 128)).values())
    x = randn(128)
    y = model(x)
    y.relu_().sum().backward()
    with torch.inference_mode():
        assert torch.equal(model(x).relu(), y)


@each_recipe
def test_autocast_keeps_float32_parameters_and_gradients(recipe):
    model = make_model(recipe).float()
    x, dy = make_batch(0)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = run_passes(model, x.float(), dy)
    assert {name for name, result in actual.items() if result.dtype != torch.float32} == {"y"}
    for name, expected in run_passes(make_model(recipe), x, dy).items():
        assert compute_relative_error(actual[name], expected.double()) < 0.1, name
    assert model(x.float()).dtype == torch.float32


def test_second_derivative_raises():
    x = make_batch(0)[0].requires_grad_()
    (dx,) = torch.autograd.grad(make_model(None)(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


@pytest.mark.parametrize("layer_index", range(3))
def test_second_derivative_raises_for_unsaved_inputs(layer_index):
    layer = make_model(None)[layer_index]
    x = make_batch(0)[0].requires_grad_()
    loss = layer(x).sum()
    penalty = sum(gradient.sum() for gradient in torch.autograd.grad(loss, [*layer.parameters()], create_graph=True))
    for leaf in (x, *layer.parameters()):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(loss + penalty, leaf, retain_graph=True)


@each_recipe
def test_grad_scaler_skips_overflowing_steps(recipe):
    layer = bb.nn.Linear(128, 128, bias=False, device=DEVICE, recipe=recipe)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1.0)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    for overflows in (True, False, True, False):
        old_weight = layer.weight.clone()
        x, dy = make_batch(0)
        dy[3, 5] = torch.inf if overflows else 1
        optimizer.zero_grad()
        scaler.scale((layer(x) * dy).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.weight, old_weight) == overflows
    assert all(tensor.isfinite().all() for tensor in layer.state_dict().values())


def save_only_blocks(context, op, *_, **__):
    return CheckpointPolicy.MUST_SAVE if op is forward_op.overload else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINT_OPTIONS = {
    "non_reentrant": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(save_only_blocks)},
}


@each_recipe
@pytest.mark.parametrize("options", CHECKPOINT_OPTIONS.values(), ids=CHECKPOINT_OPTIONS)
def test_checkpointing_keeps_gradients_and_scales(recipe, options):
    model = make_model(recipe)

    def run_checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, **options)
        return x

    assert_same_bits(train(model, range(3), run_checkpointed), train(make_model(recipe), range(3)))


@pytest.mark.parametrize("recipe_name", [mark_slow("current"), mark_slow("row"), mark_slow("block"), "delayed"])
def test_one_compilation_matches_eager_at_any_token_count(recipe_name):
    torch.use_deterministic_algorithms(False)
    torch.compiler.reset()
    model = make_model(RECIPES[recipe_name])
    eager_model = make_model(RECIPES[recipe_name])
    compiler_backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler_backend)
    assert_same_bits(train(model, range(3), compiled), train(eager_model, range(3)))
    x, dy = make_batch(0, token_count=50)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_bits(run_passes(model, x, dy, compiled), run_passes(eager_model, x, dy))


def test_operators_pass_opcheck():
    x = randn(32, 64)
    config = CastConfig(E4M3, "block", needs_transposed=True, column_sum_dtype=HALF_DTYPE, size_multiple=16)
    quantized = bb.fp8.quantize(x)
    operand = quantized.data, quantized.scale_inv, quantized.granularity
    history = randn(4, 1, dtype=torch.float32).abs()
    scale = torch.ones(1, device=DEVICE)
    policy = ScalePolicy(margin=0.0, use_most_recent=False)
    for op, args in [
        (cast_op, CastArgs(CastInputs(x, "layer_norm"), config, running_amax=None, backend=None)),
        (gemm_op, GemmArgs(*operand, *operand, None, (30, 32), HALF_DTYPE)),
        (update_scales_op, UpdateScalesArgs(history, scale, scale.clone(), None, 448.0, policy, backend=None)),
    ]:
        flat_args = tuple(op.schema.flatten_args(args))
        torch.library.opcheck(op.overload, flat_args, test_utils=("test_faketensor", "test_autograd_registration"))


@pytest.mark.gpu
@each_recipe
@pytest.mark.parametrize("warmup_step_count", [0, 1])
def test_cuda_graph_matches_eager_steps(recipe, warmup_step_count):
    model = make_model(recipe)
    static_batch = make_batch(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    graph = torch.cuda.CUDAGraph()
    captures_optimizer_step = warmup_step_count > 0
    expected = train(make_model(recipe), range(4))
    for step in range(warmup_step_count):
        run_passes(model, *make_batch(step))
        optimizer.step()
    with torch.cuda.graph(graph):
        results = run_passes(model, *static_batch)
        if captures_optimizer_step:
            optimizer.step()
    for step in range(warmup_step_count, 4):
        static_batch.copy_(make_batch(step))
        graph.replay()
        if not captures_optimizer_step:
            optimizer.step()
    assert_same_bits(results | {f"state {name}": x for name, x in model.state_dict().items()}, expected)


@pytest.mark.parametrize("amax_algorithm", ["max", "most_recent"])
def test_delayed_scales_follow_amax_history(layer_backend, amax_algorithm):
    recipe = bb.fp8.DelayedScaling(margin=1, history=3, amax=amax_algorithm)
    layer = bb.nn.Linear(128, 128, recipe=recipe, **FACTORY_KWARGS)
    unrelated_optimizer = torch.optim.SGD([nn.Parameter(randn(1))])
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
    fp8_max = torch.tensor([448, 448, 57344], device=DEVICE)
    amaxes = []
    for step in (2, 0, 1, 0):
        x, dy = make_batch(step)
        scale = layer.fp8_scale.clone()
        y = run_passes(layer, x, dy)["y"]
        if amaxes:
            rounded_x = bb.fp8.quantize(x, scale=scale[INPUT]).dequantize()
            rounded_weight = bb.fp8.quantize(layer.weight, scale=scale[WEIGHT]).dequantize()
            assert_gemm_close(y, rounded_x, rounded_weight, layer.bias.double())
        amaxes.append(torch.stack([tensor.detach().abs().max().float() for tensor in (x, layer.weight, dy)]))
        unrelated_optimizer.step()
        assert torch.equal(layer.fp8_scale, scale)
        optimizer.step()
        used_amaxes = amaxes[-3:] if amax_algorithm == "max" else amaxes[-1:]
        assert torch.equal(layer.fp8_scale, fp8_max / torch.stack(used_amaxes).amax(0) / 2)
    assert torch.equal(layer.fp8_amax_history, torch.stack([amaxes[0] * 0, *amaxes[-2:]]))


def test_delayed_scaling_uses_current_scales_on_first_step_in_eval_and_when_frozen(layer_backend):
    delayed_model = make_model(DELAYED)
    current_model = make_model(None)
    assert_same_bits(train(current_model, [0]), train(delayed_model, [0]))
    layer = delayed_model[-1]
    x = make_batch(0)[0] * 100
    expected = current_model[-1](x)
    history = layer.state_dict()["fp8_amax_history"].clone()
    assert torch.equal(layer.eval()(x), expected)
    assert torch.equal(layer.train().requires_grad_(False)(x), expected)
    assert torch.equal(layer.state_dict()["fp8_amax_history"], history)  # row 0 would show a recorded amax
    assert not torch.equal(layer.requires_grad_(True)(x), expected)
    assert not torch.equal(layer.state_dict()["fp8_amax_history"], history)


def test_scales_update_once_when_bias_has_its_own_optimizer():
    layer = make_linear(DELAYED)
    expected = train(make_linear(DELAYED), [0])
    run_passes(layer, *make_batch(0))
    for parameter in layer.parameters():
        torch.optim.SGD([parameter]).step()
    assert torch.equal(layer.fp8_amax_history, expected["state fp8_amax_history"])


def test_recipe_may_change_from_delayed_to_current():
    layer = make_linear(DELAYED)
    layer.recipe = RECIPES["current"]
    assert_same_bits(train(make_linear(None), range(2)), train(layer, range(2)))


def test_one_launch_updates_all_layers(monkeypatch):
    update_kernels = pytest.importorskip("backburn.fp8.kernels.update")
    grid_sizes = []
    model = make_model(DELAYED)
    monkeypatch.setattr(update_kernels, "launch_kernel", lambda kernel, grid_size, *_: grid_sizes.append(grid_size))
    with bb.backend("portable"):
        torch.optim.SGD(model.parameters()).step()
    assert grid_sizes == [4 * len(TENSOR_ROLES)]


def round_trip_torch(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def round_trip_safetensors(state_dict):
    return safetensors.torch.load(safetensors.torch.save(state_dict))


@pytest.mark.parametrize("round_trip", [round_trip_torch, round_trip_safetensors])
def test_resumed_training_is_bitwise_identical(round_trip):
    stopped_model = make_model(DELAYED)
    resumed_model = make_model(DELAYED)
    train(stopped_model, range(3))
    train(resumed_model, [7])
    resumed_model.load_state_dict(round_trip(stopped_model.state_dict()))
    assert_same_bits(train(resumed_model, range(3, 6)), train(make_model(DELAYED), range(6)))


@pytest.mark.parametrize(
    "copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["deepcopy", "pickle"]
)
def test_copy_trains_independently(copy_module):
    model = make_model(DELAYED)
    train(model, [0])
    assert_same_bits(train(copy_module(model), [1, 2]), train(model, [1, 2]))


def test_state_stays_float32_and_starts_at_zero():
    model = make_model(DELAYED)
    train(model, [0])
    expected_buffers = {name: x.clone() for name, x in model.named_buffers()}
    assert_same_bits(dict(model.bfloat16().half().double().to(HALF_DTYPE).named_buffers()), expected_buffers)
    assert all(x.dtype == torch.float32 and x.any() for x in model.buffers())

    def make_meta_layer():
        return bb.nn.Linear(128, 128, device="meta", recipe=DELAYED)

    loaded_without_state = make_meta_layer()
    loaded_without_state.load_state_dict(nn.Linear(128, 128, device=DEVICE).state_dict(), assign=True)
    loaded_from_half = make_meta_layer()
    half_state_dict = {name: x.half() for name, x in loaded_without_state.state_dict().items()}
    loaded_from_half.load_state_dict(half_state_dict, assign=True)
    reset_layer = model[-1]
    reset_layer.reset_parameters()
    for layer in (make_meta_layer().to_empty(device=DEVICE), loaded_without_state, loaded_from_half, reset_layer):
        assert all(x.dtype == torch.float32 and not x.any() for x in layer.buffers())


@each_recipe
def test_only_per_tensor_scales_depend_on_later_tokens(recipe):
    layer = make_linear(recipe)
    x, _ = make_batch(0)
    modified_x = x.clone()
    modified_x[-1] *= 100
    assert torch.equal(layer(x)[:-1], layer(modified_x)[:-1]) == (recipe.granularity != "tensor")


def test_uncached_weight_is_cast_on_every_call():
    layer = bb.nn.Linear(128, 128, bias=False, **FACTORY_KWARGS)
    x = randn(32, 128)
    y = layer(x)
    layer.weight.data.neg_()  # does not increment the version counter
    assert torch.equal(layer(x), -y)


@each_recipe
def test_cached_weights_give_same_results_without_weight_casts(recipe, monkeypatch):
    model = make_model(recipe)
    expected = train(make_model(recipe), range(3))
    write_casts = quantized.write_casts
    cast_roles = set()

    def spy_write_casts(casts, backend):
        cast_roles.update(cast.config.tensor_role for cast in casts)
        write_casts(casts, backend)

    with bb.nn.cached_fp8_weights(model):
        train(model, range(2))
        isolate_replay_cache(monkeypatch)  # a replay would not call the spy
        monkeypatch.setattr(quantized, "write_casts", spy_write_casts)
        run_passes(model, *make_batch(2))
        assert cast_roles == {INPUT, GRAD_OUTPUT}
    assert_same_bits(train(model, [2]), expected)
    assert WEIGHT in cast_roles


def test_load_state_dict_updates_cached_weight():
    layer = bb.nn.Linear(16, 16, device=DEVICE)
    other_layer = bb.nn.Linear(16, 16, device=DEVICE)
    x = randn(4, 16)
    with bb.nn.cached_fp8_weights(layer):
        layer.load_state_dict(other_layer.state_dict())
        assert torch.equal(layer(x), other_layer(x))


def test_pruned_weight_is_not_cached():
    layer = prune.identity(make_linear(DELAYED), "weight")
    uncached_layer = prune.identity(make_linear(DELAYED), "weight")
    with bb.nn.cached_fp8_weights(layer):
        assert_same_bits(train(layer, range(3)), train(uncached_layer, range(3)))
    assert layer.fp8_scale.all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bb.nn.Linear(8, 8)(torch.ones(4, 9)), r"last dimension must be 8, got shape \(4, 9\)"),
        (lambda: bb.nn.Linear(8, 8)(torch.ones(8, device="meta")), "input must be on cpu"),
        (lambda: bb.nn.Linear(8, 8).double()(torch.ones(8)), "each parameter must be a float16"),
        (lambda: bb.nn.Linear(8, 8, recipe=bb.fp8.RowScaling), "recipe must be None or a bb.fp8 recipe instance"),
        (lambda: bb.nn.NormMLP(8, 8, activation="relu"), "activation must be one of"),
        (lambda: bb.nn.NormLinear(8, 8, norm="batch"), "norm must be one of"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("in_features", "out_features", "expected"),
    [(512, 512, False), (1024, 1024, False), (256, 65536, False), (2048, 1024, True), (768, 3072, True)],
)
def test_only_wide_layers_count_as_faster_in_fp8(in_features, out_features, expected):
    assert is_fp8_faster(in_features, out_features) == is_fp8_faster(out_features, in_features) == expected
