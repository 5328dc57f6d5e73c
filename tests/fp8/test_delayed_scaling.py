"""Delayed scaling with loaded state, and with optimizers that nest their steps or hold master weights."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import backburn as bb
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE

DELAYED = bb.fp8.DelayedScaling(history=6)


def make_layer(recipe=DELAYED):
    torch.manual_seed(0)
    return bb.nn.Linear(32, 32, bias=False, device=DEVICE, recipe=recipe)


def make_batch(seed, gradient_scale=1.0):
    x, dy = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return x.requires_grad_(), dy * gradient_scale


def run_passes(layer, seed, gradient_scale=1.0):
    layer.zero_grad()
    x, dy = make_batch(seed, gradient_scale)
    y = layer(x)
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad, "d_weight": layer.weight.grad}


def train(layer, seeds, gradient_scale=1.0):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    for seed in seeds:
        results = run_passes(layer, seed, gradient_scale)
        optimizer.step()
    return results | layer.state_dict()


def make_master_optimizer(layer):
    return torch.optim.SGD([layer.weight.detach().clone()], lr=0)


def load_state(layer, state, **options):
    layer.load_state_dict(state, **options)
    return layer


def round_trip_pickle(state):
    layer = make_layer()
    layer.fp8_scale, layer.fp8_amax_history = state["fp8_scale"], state["fp8_amax_history"]
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


LOADERS = {
    "state_dict": lambda state: load_state(make_layer(), state),
    "assign": lambda state: load_state(make_layer(), state, assign=True),
    "pickle": round_trip_pickle,
}
each_loader = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


def make_trained_state(gradient_scale=1.0):
    layer = make_layer()
    train(layer, range(2), gradient_scale)
    return layer.state_dict()


def scale_weight(layer):
    layer.weight.data.mul_(0.99)


def assert_uses_current_scaling(layer):
    expected_layer = load_state(make_layer(None), {"weight": layer.weight})
    assert_same_bits(run_passes(layer, 3, 1e4), run_passes(expected_layer, 3, 1e4))


@each_loader
def test_loaded_scales_expire_with_master_weights(load):
    layer = load(make_trained_state())
    optimizer = make_master_optimizer(layer)
    for seed in range(4):
        assert layer.fp8_scale.all()
        run_passes(layer, seed)
        optimizer.step()
        scale_weight(layer)
    assert_uses_current_scaling(layer)


@pytest.mark.parametrize("mode", ["eager", "compiled", "checkpointed"])
@pytest.mark.parametrize("source", [*LOADERS, "optimizer"])
def test_scales_expire_with_manual_updates(source, mode):
    if source == "optimizer":
        train(layer := make_layer(), [0])
    else:
        layer = LOADERS[source](make_trained_state())
    forward = {
        "eager": layer,
        "compiled": torch.compile(layer, backend="aot_eager", fullgraph=True),
        "checkpointed": lambda x: checkpoint(layer, x, use_reentrant=False),
    }[mode]
    for seed in range(8):
        assert layer.fp8_scale.all()
        x, dy = make_batch(seed)
        forward(x).backward(dy)
        scale_weight(layer)
    assert_uses_current_scaling(layer)


@each_loader
def test_scales_do_not_expire_while_the_weight_is_unchanged(load):
    layer = load(make_trained_state())
    other_optimizer = make_master_optimizer(layer)
    for seed in range(40):
        run_passes(layer, seed)
        other_optimizer.step()
    assert torch.equal(layer.fp8_scale, make_trained_state()["fp8_scale"])


def test_scales_may_expire_between_forward_and_backward(layer_backend):
    layer = load_state(make_layer(), make_trained_state())
    optimizer = make_master_optimizer(layer)
    optimizer.step()
    scale_weight(layer)
    x, dy = make_batch(2)
    y = layer(x)
    for _ in range(7):
        optimizer.step()
    y.backward(dy)
    assert torch.equal(x.grad, run_passes(load_state(make_layer(None), {"weight": layer.weight}), 2)["dx"])


def test_resuming_with_alternating_optimizers_is_bitwise_identical():
    def train_alternately(model, seeds):
        optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in model]
        for seed in seeds:
            for optimizer in optimizers:
                model.zero_grad()
                x, dy = make_batch(seed, 1 + seed % 3)
                model(x).backward(dy)
                optimizer.step()
        return copy.deepcopy(model.state_dict())

    model, resumed = (torch.nn.Sequential(make_layer(), make_layer()) for _ in range(2))
    resumed.load_state_dict(train_alternately(model, range(4)))
    assert_same_bits(train_alternately(resumed, range(4, 7)), train_alternately(model, range(4, 7)))


@each_loader
def test_resuming_with_a_second_optimizer_is_bitwise_identical(load):
    layer = load(make_trained_state())
    expected = train(make_layer(), range(4))
    other_optimizer = make_master_optimizer(layer)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    other_optimizer.step()
    for seed in (2, 3):
        results = run_passes(layer, seed)
        other_optimizer.step()
        optimizer.step()
    assert_same_bits(results | layer.state_dict(), expected)


@pytest.mark.parametrize("gradient_scale", [100.0, float("inf")])
@pytest.mark.parametrize("copy_layer", [copy.deepcopy, lambda layer: load_state(make_layer(), layer.state_dict())])
def test_the_running_amax_is_saved(copy_layer, gradient_scale):
    layer, uninterrupted = make_layer(), make_layer()
    for module in (layer, uninterrupted):
        train(module, [0])
        run_passes(module, 1, gradient_scale)
    assert_same_bits(train(copy_layer(layer), [2]), train(uninterrupted, [2]))


@each_loader
def test_a_scale_that_overflows_float16_is_unknown(load):
    state = make_trained_state(1e-3)
    layer = load({name: x if name == "weight" else x.half() for name, x in state.items()})
    assert layer.fp8_scale.tolist() == [*state["fp8_scale"][:2].half().tolist(), 0]
    assert run_passes(layer, 2, 1e-3)["d_weight"].isfinite().all()


@each_loader
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *((value, torch.float32) for value in (float("inf"), float("nan"), -1.0, 0.0, 1e-42)),
        (1e300, torch.float64),
        (1e-7, torch.float16),
        (448.0, torch.float8_e4m3fn),
        (1, torch.int8),
    ],
    ids=str,
)
def test_invalid_loaded_scales_are_unknown(load, value, dtype):
    scale = torch.full((3,), value, dtype=torch.float64).to(dtype).to(DEVICE)
    layer = load(make_trained_state() | {"fp8_scale": scale})
    assert_same_bits(run_passes(layer, 2), run_passes(make_layer(None), 2))


@each_loader
@pytest.mark.parametrize("value", [float("inf"), float("nan"), -1e4])
def test_an_invalid_loaded_history_does_not_affect_the_scales(load, value):
    history = torch.full((6, 3), value, dtype=torch.float16, device=DEVICE)
    layer = load(make_trained_state() | {"fp8_amax_history": history})
    assert torch.equal(train(layer, [2])["fp8_scale"], train(make_layer(), [2])["fp8_scale"])


def test_invalid_scales_written_in_place_are_unknown(layer_backend):
    layer = make_layer()
    layer.state_dict()["fp8_scale"].copy_(torch.tensor([torch.nan, -torch.inf, torch.inf]))
    assert_same_bits(run_passes(layer, 2), run_passes(make_layer(None), 2))


def test_update_scales_ignores_non_finite_earlier_rows(layer_backend):
    history = torch.tensor([[2.0, 2.0], [torch.inf, 4.0], [1.0, torch.nan]], device=DEVICE)
    scale, scale_inv = torch.ones(2, 2, device=DEVICE)
    bb.fp8.update_scales(history, scale, scale_inv, torch.float8_e4m3fn)
    assert scale.tolist() == [224, 112]
    assert history.tolist() == [[0, 0], [1, 0], [2, 2]]


class SubclassOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class ChainedOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.optimizers = [SubclassOptimizer(parameters, lr)]

    def step(self, closure=None):
        for optimizer in self.optimizers:
            optimizer.step(closure)


@pytest.mark.parametrize("optimizer_class", [SubclassOptimizer, ChainedOptimizer])
@pytest.mark.parametrize("mode", ["eager", "after_exception", "compiled"])
def test_nested_steps_update_once(optimizer_class, mode):
    layer = make_layer()
    torch.optim.SGD(layer.parameters())  # instantiating the base class makes its `step` run the hooks too
    optimizer = optimizer_class(layer.parameters(), lr=0)
    step = torch.compile(optimizer.step, backend="eager") if mode == "compiled" else optimizer.step
    if mode == "after_exception":
        with pytest.raises(ZeroDivisionError):
            step(lambda: 1 / 0)
    for amax in (1.0, 2.0, 3.0, 4.0):
        layer(torch.full((16, 32), amax, device=DEVICE)).sum().backward()
        step()
    assert layer.fp8_amax_history[:, 0].tolist() == [0, 0, 1, 2, 3, 4]


def test_buffers_may_move_without_apply():
    layer = bb.nn.Linear(32, 32, bias=False, device="meta", recipe=DELAYED)
    for name, tensor in make_layer().state_dict(keep_vars=True).items():
        setattr(layer, name, tensor)
    assert_same_bits(train(layer, range(3)), train(make_layer(), range(3)))


def test_cached_weight_is_not_stale_after_a_step_on_master_weights():
    layer = bb.nn.Linear(16, 16, device=DEVICE)
    master_weight = torch.nn.Parameter(2 * layer.weight.detach())
    x = torch.randn(4, 16, device=DEVICE)
    with bb.nn.cached_fp8_weights(layer):
        torch.optim.SGD([master_weight]).step()
        layer.weight.data.copy_(master_weight)
        actual = layer(x)
    assert torch.equal(actual, layer(x))
