"""The experts of transformers models, through `optimize_model` and through `experts_implementation="backburn"`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from transformers.models.llama4.modeling_llama4 import Llama4Router, Llama4TextMoe
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import backburn as bb
from backburn.interop.transformers import experts as experts_adapter
from backburn.interop.transformers import experts_llama4
from backburn.interop.transformers.experts_selection import convert_experts
from tests.interop.optimize.test_architectures import run_causal_lm
from tests.interop.transformers.conftest import disable_cudnn_tf32  # noqa: F401
from tests.utils.causal_lms import MODEL_TYPES, build_causal_lm, make_batch
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.tiny_models import assert_close, assert_results_close

# Some of their experts have no gate or a gate of another formula, or do not use `ExpertsInterface`.
UNSUPPORTED_TYPES = {"ergo", "nemotron_h", "bailing_hybrid", "inkling2_text", "inkling2_loop_text"}
UNSUPPORTED_TYPES |= {"dbrx", "inkling_text", "jetmoe"}


@pytest.fixture
def moe_calls(monkeypatch):
    """A list of the keyword arguments of each `bb.moe` call that the adapter makes for real tensors."""
    calls = []

    def spy_moe(x, *tensors, **options):
        if not x.is_meta:
            calls.append(options)
        return bb.moe(x, *tensors, **options)

    monkeypatch.setattr(experts_adapter, "moe", spy_moe)
    monkeypatch.setattr(experts_llama4, "moe", spy_moe)
    return calls


def build_stock_model(model_type, **config_overrides):
    return build_causal_lm(model_type, experts_implementation="eager", **config_overrides).to(DEVICE)


def assert_matches_stock(converted, stock):
    batch = make_batch(stock, has_padding=False)
    assert_results_close(run_causal_lm(converted, batch)[0], run_causal_lm(stock, batch)[0])


@pytest.mark.parametrize(
    ("model_type", "config_overrides"),
    [
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        mark_slow("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
        ("deepseek_v3", {}),  # it has shared experts
        ("gpt_oss", {"swiglu_limit": 0.3}),
        ("llama4_text", {}),
    ],
)
def test_optimized_model_matches_stock(model_type, config_overrides, moe_calls):
    stock = build_stock_model(model_type, **config_overrides)
    converted = copy.deepcopy(stock)
    report = bb.optimize_model(converted)
    assert_matches_stock(converted, stock)
    assert len(moe_calls) == len(report.replaced["experts"])


def make_llama4_block():
    config = hf.Llama4TextConfig(hidden_size=8, intermediate_size=8, num_local_experts=3)
    block = Llama4TextMoe(config).to(DEVICE)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter)
    return block


def test_llama4_with_another_router_keeps_its_experts():
    class DenseRouter(Llama4Router):
        def forward(self, hidden_states):
            logits = F.linear(hidden_states, self.weight)
            return logits.sigmoid(), logits

    block = make_llama4_block()
    block.router.__class__ = DenseRouter
    assert convert_experts(block, skipped=()) == {block.experts: "it does not use ExpertsInterface"}


def test_llama4_compiles_and_calls_hooked_experts():
    block = make_llama4_block()
    x = torch.randn(5, 8, device=DEVICE)
    expected, _ = block(x)
    convert_experts(block, skipped=())
    assert_close(torch.compile(block, fullgraph=True, backend="eager")(x)[0], expected)
    block.experts.register_forward_hook(lambda module, args, output: output * 0)
    assert_close(block(x)[0], block.shared_expert(x))


def test_registry_selects_the_experts(moe_calls):
    stock = build_stock_model("gpt_oss", swiglu_limit=0.3)
    converted = copy.deepcopy(stock)
    converted.set_experts_implementation("backburn")
    assert_matches_stock(converted, stock)
    assert len(moe_calls) == stock.config.num_hidden_layers


def has_experts(model_type):
    config_class = hf.CONFIG_MAPPING[model_type]
    config_classes = [config_class, *config_class.sub_configs.values()]
    return any("expert" in name for x in config_classes for name in getattr(x, "__dataclass_fields__", ()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs its own forward")
def test_every_architecture_matches_its_eager_experts(moe_calls, subtests):
    for model_type in filter(has_experts, MODEL_TYPES):
        with subtests.test(model_type):
            stock = build_stock_model(model_type)
            for module in stock.modules():  # the default limits are too large to clamp anything
                vars(module).update({name: 0.3 for name in ("limit", "swiglu_limit") if name in vars(module)})
            selected = copy.deepcopy(stock)
            selected.set_experts_implementation("backburn")
            assert_matches_stock(selected, stock)
            reasons = convert_experts(converted := copy.deepcopy(stock), skipped=())
            moe_calls.clear()
            assert_matches_stock(converted, stock)
            assert bool(moe_calls) == (None in reasons.values())
            assert model_type in UNSUPPORTED_TYPES or not any(reasons.values()), set(reasons.values())


class GatedExperts(MixtralExperts):
    """Mixtral's experts with another gate."""

    def __init__(self, compute_gate, implementation="batched_mm"):
        config = hf.MixtralConfig(hidden_size=8, intermediate_size=8, num_local_experts=2)
        config._experts_implementation = implementation
        super().__init__(config)
        self.compute_gate = compute_gate
        self.limit = 0.5
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)
        self.to(DEVICE)

    def _apply_gate(self, gate_up):
        return self.compute_gate(self, *gate_up.chunk(2, dim=-1))


def apply_clamped_gate(module, gate, up):
    return module.act_fn(gate.clamp(max=module.limit)) * up.clamp(-module.limit, module.limit)


def make_routed_inputs():
    return torch.randn(5, 8).to(DEVICE), torch.randint(2, (5, 2)).to(DEVICE), torch.rand(5, 2).to(DEVICE)


@pytest.mark.parametrize(
    ("compute_gate", "is_proven"),
    [
        (apply_clamped_gate, True),
        (lambda module, gate, up: F.gelu(gate) * (up - 2), True),
        (lambda module, gate, up: module.act_fn(up) * gate, False),
        (lambda module, gate, up: module.act_fn(gate) * up * 2, False),
        (lambda module, gate, up: module.act_fn(gate).clamp(max=1e4) * up.clamp(-1e4, 1e4), False),
        (lambda module, gate, up: module.act_fn(gate.clamp(max=1e4)) * up, False),
        (lambda module, gate, up: module.act_fn(gate.clamp(max=1)) * up.clamp(-2, 2), False),
        (lambda module, gate, up: F.relu(gate) * up, False),
    ],
)
def test_only_a_proven_gate_is_replaced(compute_gate, is_proven, moe_calls):
    module = GatedExperts(compute_gate)
    inputs = make_routed_inputs()
    expected = module(*inputs)
    reasons = convert_experts(module, skipped=())
    assert (reasons[module] is None) == is_proven
    assert_close(module(*inputs), expected)
    assert len(moe_calls) == is_proven


def test_a_later_change_of_the_gate_is_followed(moe_calls):
    stock = GatedExperts(apply_clamped_gate)
    converted = copy.deepcopy(stock)
    convert_experts(converted, skipped=())
    converted = pickle.loads(pickle.dumps(converted))
    inputs = make_routed_inputs()
    for module in converted, stock:
        module.limit = 1.5
    assert_close(converted(*inputs), stock(*inputs))
    for module in converted, stock:
        module.act_fn.register_forward_hook(lambda module, args, output: output + 1)
    assert_close(converted(*inputs), stock(*inputs))
    assert len(moe_calls) == 1


def test_registry_warns_and_runs_the_own_forward_for_an_unknown_gate():
    module = GatedExperts(lambda module, gate, up: module.act_fn(gate) * up, "eager")
    module.act_fn = torch.nn.ReLU()
    inputs = make_routed_inputs()
    expected = module(*inputs)
    module.config._experts_implementation = "backburn"
    with pytest.warns(UserWarning, match="GatedExperts runs its own forward, since its gate uses Tensor.relu"):
        assert torch.equal(module(*inputs), expected)


def test_compiled_layers_with_different_gates_do_not_share_a_graph():
    torch.compiler.reset()
    inputs = make_routed_inputs()
    compiled = torch.compile(lambda module: module(*inputs), fullgraph=True, backend="eager")
    for limit in 0.5, 1.5:
        module = GatedExperts(apply_clamped_gate, "backburn")
        module.limit = limit
        convert_experts(module, skipped=())
        assert torch.equal(compiled(module), module(*inputs))


def test_experts_of_a_new_model_compile_without_an_eager_call():
    model = build_causal_lm("mixtral", hidden_size=8, experts_implementation="backburn").to(DEVICE)
    experts = model.model.layers[0].mlp.experts
    inputs = make_routed_inputs()
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))


def test_a_compiled_call_follows_a_change_after_the_last_proof():
    torch.compiler.reset()
    module = GatedExperts(apply_clamped_gate)
    convert_experts(module, skipped=())
    module.limit = 1.5
    inputs = make_routed_inputs()
    assert torch.equal(torch.compile(module, backend="eager")(*inputs), module(*inputs))


def test_fp8_and_skip_apply_to_experts(moe_calls):
    model = build_stock_model("mixtral")
    report = bb.optimize_model(model, fp8=bb.fp8.CurrentScaling(), skip="*.0.mlp.experts")
    run_causal_lm(model, make_batch(model, has_padding=False))
    assert report.replaced["FP8 experts"] == ["model.layers.1.mlp.experts"]
    assert [options["fp8"] for options in moe_calls] == [bb.fp8.CurrentScaling()]
    expert_size = sum(x.numel() for x in model.model.layers[1].mlp.experts.parameters())
    assert report.fp8_fraction >= expert_size / model.num_parameters()
