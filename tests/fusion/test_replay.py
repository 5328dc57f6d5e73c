"""A replay must detect every change that running the `forward` would, and never skip a side effect."""

import copy
import gc
import logging
import random
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backburn as bb
from backburn.fusion import containers
from backburn.fusion.replay import cache
from tests.fusion.helpers import assert_same_function, make_module_pair
from tests.fusion.test_deferral import WIDTH, Block, make_input, run_mlp
from tests.utils.environment import DEVICE

SETTINGS = types.SimpleNamespace(scale=2.0)
GLOBAL_SCALE = 2.0


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """Count traces, and calls that run the `forward` because they have no replay."""
    counts = types.SimpleNamespace(traces=0, forwards=0)

    def count_calls(owner, function_name, count_name):
        function = getattr(owner, function_name)

        def call(*args):
            vars(counts)[count_name] += 1
            return function(*args)

        monkeypatch.setattr(owner, function_name, call)

    count_calls(cache.ContainerTracer, "trace", "traces")
    count_calls(containers, "Graph", "forwards")
    cache._get_class_cache.cache_clear()
    return counts


def make_pair(program, **attributes):
    converted, stock, _ = make_module_pair(Block(run_mlp))
    for module in converted, stock:
        vars(module).update(copy.deepcopy(attributes), program=program)
    return converted, stock


def scale_by_default(y, scale=2.0, *, offset=0.0):
    return y * scale + offset


def replace_weight(m):
    m.a.weight = nn.Parameter(m.b.weight.detach().flip(0))


CHANGES = {
    "attribute": (lambda m, x: run_mlp(m, x) * m.scale, lambda m: setattr(m, "scale", 3.0)),
    "new attribute": (lambda m, x: run_mlp(m, x) * getattr(m, "other", 1), lambda m: setattr(m, "other", 3)),
    "nested attribute": (lambda m, x: run_mlp(m, x) * m.options.scale, lambda m: setattr(m.options, "scale", 3.0)),
    "list element": (lambda m, x: run_mlp(m, x) * m.scales[0], lambda m: m.scales.insert(0, 3.0)),
    "dict entry": (lambda m, x: run_mlp(m, x) * m.table.get("scale", 1), lambda m: m.table.update(scale=3)),
    "truth value": (lambda m, x: run_mlp(m, x) * (2 if m.table else 3), lambda m: m.table.update(scale=3)),
    "identity": (lambda m, x: run_mlp(m, x) * (2 if m.a is m.b else 3), lambda m: setattr(m, "b", m.a)),
    "class": (lambda m, x: run_mlp(m, x) * isinstance(m.scales, list), lambda m: setattr(m, "scales", {})),
    "tensor class": (lambda m, x: x * isinstance(m.scale, torch.Tensor), lambda m: setattr(m, "scale", m.a.weight)),
    "training": (lambda m, x: run_mlp(m, x) * (2 if m.training else 3), lambda m: m.eval()),
    "eps": (run_mlp, lambda m: setattr(m.norm, "eps", 0.5)),
    "weight": (run_mlp, replace_weight),
    "shadowed weight": (run_mlp, lambda m: vars(m.norm).update(weight=m.norm.weight.detach().flip(0))),
    "frozen weight": (run_mlp, lambda m: m.a.weight.requires_grad_(False)),
    "bias": (run_mlp, lambda m: setattr(m.c, "bias", nn.Parameter(m.a.weight[0].detach().clone()))),
    "submodule": (run_mlp, lambda m: setattr(m, "a", nn.Tanh())),
    "hook": (run_mlp, lambda m: m.a.register_forward_hook(lambda *args: 2 * args[2])),
    "patched forward": (run_mlp, lambda m: setattr(m.b, "forward", torch.tanh)),
}


@pytest.mark.parametrize(("program", "change_module"), CHANGES.values(), ids=CHANGES)
def test_change_to_the_module_is_detected(program, change_module, counts):
    options = types.SimpleNamespace(scale=2.0)
    converted, stock = make_pair(program, scale=2.0, options=options, scales=[2.0], table={})
    x = make_input()
    converted(x.clone().requires_grad_())
    assert counts.forwards == 0
    change_module(converted)
    change_module(stock)
    assert_same_function(converted, stock, x)


def test_change_outside_the_module_is_detected(monkeypatch, counts):
    closure_scale = 2.0

    def program(m, x):
        return scale_by_default(run_mlp(m, x)) * GLOBAL_SCALE * SETTINGS.scale * closure_scale * type(m).class_scale

    monkeypatch.setattr(Block, "class_scale", 2.0, raising=False)
    converted, stock = make_pair(program)
    x = make_input()
    changes = [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GLOBAL_SCALE", 3.0),
        lambda: monkeypatch.setattr(SETTINGS, "scale", 3.0),
        lambda: monkeypatch.setattr(Block, "class_scale", 3.0),
        lambda: setattr(program.__closure__[0], "cell_contents", 3.0),
        lambda: monkeypatch.setattr(scale_by_default, "__defaults__", (3.0,)),
        lambda: monkeypatch.setitem(scale_by_default.__kwdefaults__, "offset", 1.0),
        lambda: monkeypatch.setitem(globals(), "scale_by_default", lambda y: -y),
        lambda: monkeypatch.setattr(F, "silu", torch.tanh),
    ]
    for apply_change in changes:
        apply_change()
        for _ in range(2):
            torch.testing.assert_close(converted(x), stock(x))
    assert (counts.traces, counts.forwards) == (len(changes), 0)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazy_import_is_resolved(tmp_path, monkeypatch):
    (tmp_path / "lazy_settings.py").write_text("SCALE = None")
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    exec("lazy from lazy_settings import SCALE\nprogram = lambda m, x: x if SCALE is None else -x", namespace)
    converted, stock = make_pair(namespace["program"])
    x = make_input()
    torch.testing.assert_close(converted(x), stock(x))


def call_with_seed(module, x, seed):
    random.seed(seed)
    torch.manual_seed(seed)
    return module(x)


class Schedule:
    def __init__(self):
        self.call_count = 0
        self.base = 2.0

    def increment(self, *_):
        self.call_count += 1
        return self.call_count

    @property
    def scale(self):
        return 2 * self.base

    step_index = property(increment)
    __getitem__ = __contains__ = increment


@pytest.mark.parametrize(
    "program",
    [
        lambda m, x: m.a(x) * m.schedule.step_index,
        lambda m, x: m.a(x) * m.schedule["scale"],
        lambda m, x: m.a(x) * ("scale" in m.schedule),
    ],
)
def test_accessor_with_a_side_effect_runs_once_in_each_call(program):
    converted, stock = make_pair(program, schedule=Schedule())
    x = make_input()
    for _ in range(3):
        torch.testing.assert_close(converted(x), stock(x))
    assert converted.schedule.call_count == 3


def test_property_is_traced(monkeypatch, counts):
    monkeypatch.setattr(Block, "scale", property(lambda m: m.schedule.scale), raising=False)
    converted, stock = make_pair(lambda m, x: m.a(x) * m.scale, schedule=Schedule())
    x = make_input()
    for base in 2.0, 2.0, 3.0:
        converted.schedule.base = stock.schedule.base = base
        torch.testing.assert_close(converted(x), stock(x))
    assert (counts.traces, counts.forwards) == (2, 0)


def store_attribute(m, x):
    m.events = [*m.events, 0]
    return run_mlp(m, x)


def append_in_place(m, x):
    events = m.events
    events += [0]
    return run_mlp(m, x)


def catch_error(m, x):
    try:
        m.events.append(0)
    except Exception:
        return x
    return run_mlp(m, x)


def draw_random_number(m, x):
    return run_mlp(m, x) * random.random()


@pytest.mark.parametrize(
    "program", [store_attribute, append_in_place, catch_error, lambda m, x: m.events.append(0) or run_mlp(m, x)]
)
def test_side_effect_happens_once_in_each_call(program):
    converted, stock = make_pair(program, events=[])
    x = make_input()
    for _ in range(3):
        torch.testing.assert_close(converted(x), stock(x))
    assert converted.events == [0, 0, 0]


@pytest.mark.parametrize(
    "program",
    [
        draw_random_number,
        lambda m, x: run_mlp(m, x) * torch.Tensor([0.5]).uniform_().item(),
        lambda m, x: run_mlp(m, x) * (2 if isinstance(x, (torch.FloatTensor, torch.cuda.FloatTensor)) else 3),
        lambda m, x: run_mlp(m, x) * (2 if x._version else 3),
        lambda m, x: run_mlp(m, x) * (2 if x.sum() > 0 else 3),
        lambda m, x: run_mlp(m, x) * getattr(x, "scale", 1),
        lambda m, x: run_mlp(m, x) * (2 if isinstance(m.a.weight, nn.Parameter) else 3),
        lambda m, x: run_mlp(m, x) * (2 if x.is_contiguous() else 3),
    ],
)
def test_result_that_depends_on_more_than_reads_is_not_replayed(program, counts):
    converted, stock = make_pair(program)
    for seed, x in enumerate([make_input().abs(), -make_input().abs()]):
        x.mul_(2).scale = seed + 2
        torch.testing.assert_close(call_with_seed(converted, x, seed), call_with_seed(stock, x, seed))
    assert (counts.traces, counts.forwards) == (1, 2)


def test_replay_draws_the_same_dropout_masks(counts):
    converted, _, _ = make_module_pair(Block(lambda m, x: m.norm(m.dropout(m.a(x)) + x)))
    x = make_input()
    torch.manual_seed(0)
    replayed = [converted(x) for _ in range(2)]
    assert counts.forwards == 0
    torch.manual_seed(0)
    with bb.record_calls():
        assert all(torch.equal(y, converted(x)) for y in replayed)
    assert not torch.equal(*replayed)


def test_forward_that_reads_a_counter_is_rarely_traced(counts):
    converted, _ = make_pair(lambda m, x: x + m.a(x) * m.step_index)
    x = torch.ones(1, WIDTH, device=DEVICE)
    for converted.step_index in range(100):
        converted(x)
    assert counts.traces < 25


def test_layers_that_differ_are_traced_once_each(counts):
    layers = [make_pair(lambda m, x: m.a(x) * m.scale, scale=index)[0] for index in range(12)]
    x = make_input()
    for layer in layers * 3:
        layer(x)
    assert (counts.traces, counts.forwards) == (len(layers), 0)


def test_trace_with_no_replay_earns_no_credit(counts):
    converted, _ = make_pair(lambda m, x: (x * m.step_index).exp())
    x = torch.ones(1, WIDTH, device=DEVICE)
    for converted.step_index in sorted([*range(100)] * 4):
        converted(x)
    assert counts.traces < 30


def test_checkpoint_recomputes_a_replayed_call_without_replay(monkeypatch):
    def program(m, x):
        x.tanh()  # its result is unused, but it saves a tensor
        return x.sigmoid().tanh()

    converted, stock = make_pair(program)
    x = make_input().requires_grad_()
    y = checkpoint(converted, x, use_reentrant=False)
    monkeypatch.setattr(containers, "find_replay", lambda *args: None)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in (y, stock(x))))


@pytest.mark.parametrize("program", [run_mlp, store_attribute])
def test_trace_keeps_no_module_or_tensor_alive(program):
    converted, _ = make_pair(program, events=[])
    converted(make_input(3))  # the first call of an operator imports modules, whose frames may be in a cycle
    x = make_input()
    references = [weakref.ref(value) for value in (converted, converted.a.weight, x)]
    gc.collect()
    gc.disable()
    try:
        converted(x)
        del converted, x
        assert [reference() is None for reference in references] == [True] * 3
    finally:
        gc.enable()


def test_reason_for_not_replaying_is_logged(caplog):
    converted, _ = make_pair(store_attribute, events=[])
    with caplog.at_level(logging.DEBUG, "backburn"):
        converted(make_input())
    assert "store_attribute" in caplog.text


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize(("model_type", "has_autocast"), [("llama", True), ("qwen3", False), ("phi3", False)])
def test_layers_of_a_transformers_model_share_one_trace(model_type, has_autocast, use_cache, counts):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, pad_token_id=0, eos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    bb.optimize_model(model)
    input_ids = torch.randint(2, 32, (2, 9), device=DEVICE)

    def run_model():
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
            outputs = model(input_ids, labels=input_ids, use_cache=use_cache)
            tokens = model.generate(input_ids, max_new_tokens=2, min_new_tokens=2) if use_cache else None
        outputs.loss.backward()
        return outputs.loss, tokens, [parameter.grad for parameter in model.parameters()]

    replayed = run_model()
    assert (counts.traces, counts.forwards) == (3 if use_cache else 1, 0)
    with bb.record_calls():
        torch.testing.assert_close(replayed, run_model(), rtol=0, atol=0)


def test_cache_has_its_class():
    transformers = pytest.importorskip("transformers")
    from backburn.interop.transformers.replay import register_replay_rules

    register_replay_rules()
    converted, stock = make_pair(lambda m, x: m.a(x) * (2 if m.cache.__class__.__name__ == "DynamicCache" else 3))
    converted.cache = stock.cache = transformers.DynamicCache()
    x = make_input()
    torch.testing.assert_close(converted(x), stock(x))


def test_traced_attention_has_the_autocast_dtype(counts):
    pytest.importorskip("transformers")
    from backburn.interop.transformers.attention import compute_attention
    from backburn.interop.transformers.replay import register_replay_rules

    def program(m, x):
        y, _ = compute_attention(m, x, x, x, None)
        return x.to(y.dtype)

    register_replay_rules()
    converted, stock = make_pair(program)
    x = make_input(1, 2, 6)
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(converted(x), stock(x))
    assert counts.forwards == 0
