"""What `optimize_model` must leave unchanged, and its arguments."""

import copy
import inspect
import io

import peft
import pytest
import torch
import transformers
from torch import nn

import backburn as bb
from tests.fusion.helpers import assert_same_function, make_module_pair
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import assert_close, build_model, make_input_ids, make_padding_mask


def make_model_pair(name="llama", options=None, **config_overrides):
    converted, stock, _ = make_module_pair(build_model(name, "eager", **config_overrides).train(), **(options or {}))
    return converted, stock


def compute_gradients(model, input_ids, **inputs):
    model.zero_grad()
    loss = model(input_ids=input_ids, labels=input_ids, **inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_same_gradients(converted, stock):
    input_ids = make_input_ids()
    actual, expected = (compute_gradients(model, input_ids) for model in (converted, stock))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(actual[name], value, name)


def count_nodes(loss):
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [child for child, _ in node.next_functions]
    return sum(type(node).__name__ != "AccumulateGrad" for node in nodes)


def test_parameters_classes_and_other_models_are_unchanged():
    model = build_model("llama", "eager", tie_word_embeddings=True)
    other = type(model)(model.config)
    classes = [type(module) for module in other.modules()]
    forwards = [cls.forward for cls in classes]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    keys = list(model.state_dict())
    bb.optimize_model(model)
    assert all(x is parameters[name] for name, x in model.named_parameters(remove_duplicate=False))
    assert list(model.state_dict()) == keys
    assert [type(module) for module in other.modules()] == classes
    assert [cls.forward for cls in classes] == forwards
    assert other.config._attn_implementation == "eager"
    for module, stock_class in zip(model.modules(), classes, strict=True):
        assert isinstance(module, stock_class)
        assert type(module).__name__ == stock_class.__name__
        assert inspect.signature(type(module).forward) == inspect.signature(stock_class.forward)


def test_a_layer_has_few_autograd_nodes():
    input_ids = make_input_ids()
    counts = []
    for layer_count in 1, 2:
        converted, _ = make_model_pair(num_hidden_layers=layer_count)
        counts.append(count_nodes(converted(input_ids, labels=input_ids, use_cache=False).loss))
    assert counts[1] - counts[0] <= 9


def test_copies_and_pickles_stay_converted_and_independent():
    converted, stock = make_model_pair()
    buffer = io.BytesIO()
    torch.save(converted, buffer)
    buffer.seek(0)
    copies = copy.deepcopy(converted), torch.load(buffer, weights_only=False)
    for parameter in converted.parameters():
        parameter.data.zero_()
    for model in copies:
        assert [type(x) for x in model.modules()] == [type(x) for x in converted.modules()]
        assert_same_gradients(model, stock)


def test_meta_model_converts_before_it_has_weights():
    _, stock = make_model_pair()
    with torch.device("meta"):
        model = type(stock)(copy.deepcopy(stock.config))
    assert {"norm", "RoPE", "MLP", "loss"} <= bb.optimize_model(model).replaced.keys()
    model.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    for buffer, stock_buffer in zip(model.buffers(), stock.buffers(), strict=True):
        buffer.copy_(stock_buffer)
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_generation_and_hidden_states_match(context):
    converted, stock = make_model_pair("gemma3")
    inputs = {"input_ids": make_input_ids(), "attention_mask": make_padding_mask("left")}
    with context():
        actual, expected = (x.eval().generate(**inputs, max_new_tokens=3, do_sample=False) for x in (converted, stock))
        assert torch.equal(actual, expected)
        actual, expected = (x(inputs["input_ids"], output_hidden_states=True) for x in (converted, stock))
    for actual_state, expected_state in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert type(actual_state) is torch.Tensor
        assert_close(actual_state, expected_state)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_and_gives_the_same_bits(use_reentrant):
    converted, _ = make_model_pair()
    input_ids = make_input_ids()
    expected = compute_gradients(converted, input_ids, use_cache=False)
    converted.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    saved_shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_shapes.append(x.shape) or x, lambda x: x):
        actual = compute_gradients(converted, input_ids, use_cache=False)
    assert use_reentrant or not any(len(shape) == 4 for shape in saved_shapes)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_autocast_with_float32_weights_is_as_accurate_as_stock():
    converted, stock = make_model_pair("gemma3")
    input_ids = make_input_ids()
    exact = compute_gradients(stock, input_ids)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = [compute_gradients(model, input_ids) for model in (converted, stock)]
        states = [model.model(input_ids).last_hidden_state for model in (converted, stock)]
    assert states[0].dtype == states[1].dtype
    actual_error, stock_error = (
        sum((x[name] - exact[name]).norm() / exact[name].norm() for name in exact) for x in results
    )
    assert actual_error <= 2 * stock_error


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"]
)
def test_hooks_run_on_real_tensors(name, is_before):
    stock = build_model("llama", "eager").train()
    converted = copy.deepcopy(stock)
    if not is_before:
        bb.optimize_model(converted)
    seen_types = []

    def scale_output(module, args, output):
        seen_types.extend(map(type, args))
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    for model in converted, stock:
        model.model.layers[0].get_submodule(name).register_forward_hook(scale_output)
    bb.optimize_model(converted)
    assert not seen_types
    assert_same_gradients(converted, stock)
    assert set(seen_types) <= {torch.Tensor}


@pytest.mark.parametrize("is_before", [False, True])
def test_lora_keeps_the_fused_operators(is_before):
    stock = build_model("llama", "eager").train()
    converted = copy.deepcopy(stock)
    if not is_before:
        bb.optimize_model(converted)
    models = []
    for model in converted, stock:
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    bb.optimize_model(models[0])
    with bb.record_calls() as calls:
        assert_same_gradients(*models)
    assert all(name in str(calls) for name in ("norm", "rotary", "activation", "linear_cross_entropy"))


def test_compiled_model_matches():
    converted, stock = make_model_pair()
    converted.compile(backend="aot_eager", fullgraph=True)
    assert_same_gradients(converted, stock)


def test_skip_leaves_a_module_and_its_children():
    model = build_model("llama", "eager").train()
    stock = copy.deepcopy(model)
    report = bb.optimize_model(model, skip=["*.layers.0", "*.1.mlp.up_proj"])
    assert report.left["it matches skip"] == ["model.layers.0", "model.layers.1.mlp.up_proj"]
    assert "MLP" not in report.replaced
    assert [type(x) for x in model.model.layers[0].modules()] == [type(x) for x in stock.model.layers[0].modules()]
    assert_same_gradients(model, stock)


def test_second_call_changes_nothing_or_raises():
    model = build_model("llama", "eager")
    report = bb.optimize_model(model, skip="*.mlp")
    classes = [type(module) for module in model.modules()]
    assert bb.optimize_model(model, skip=lambda name, _: name.endswith(".mlp")) == report
    for options in {}, {"skip": "*.mlp", "fp8": True}, {"skip": "*.mlp", "fused_loss": False}:
        with pytest.raises(ValueError, match="already optimized"):
            bb.optimize_model(model, **options)
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fp8": "e4m3"}, TypeError, "fp8 must be"),
        ({"fp8_head": True}, ValueError, "fp8_head"),
        ({"fused_loss": 1}, TypeError, "fused_loss"),
        ({"skip": "*.missing"}, ValueError, "matches no module"),
        ({"skip": [3]}, TypeError, "skip must be"),
    ],
)
def test_bad_argument_raises_before_any_change(options, error, message):
    model = build_model("llama", "eager")
    classes = [type(module) for module in model.modules()]
    with pytest.raises(error, match=message):
        bb.optimize_model(model, **options)
    assert [type(module) for module in model.modules()] == classes
    assert model.config._attn_implementation == "eager"


def test_pytorch_transformer_is_converted():
    converted, stock, report = make_module_pair(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True))
    assert report.replaced == {"attention": ["self_attn"], "norm": ["norm1", "norm2"]}
    assert_same_function(converted, stock, torch.randn(2, 5, 16, device=DEVICE))


@pytest.mark.parametrize(
    ("hidden_size", "options", "expected_names"),
    [
        (512, {"fp8": True}, set()),
        (768, {"fp8": True}, {"gate_proj", "up_proj", "down_proj"}),
        (1024, {"fp8": True}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}),
        (
            512,
            {"fp8": bb.fp8.RowScaling(), "skip": "*.self_attn", "fp8_head": True, "fused_loss": False},
            {"gate_proj", "up_proj", "down_proj", "lm_head"},
        ),
    ],
)
def test_fp8_is_chosen_for_each_block_by_its_width(hidden_size, options, expected_names):
    config = transformers.LlamaConfig(hidden_size=hidden_size, intermediate_size=2048, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    report = bb.optimize_model(model, **options)
    layers = {name: x for name, x in model.named_modules() if isinstance(x, bb.nn.Linear)}
    assert {name.rpartition(".")[2] for name in layers} == expected_names
    assert report.replaced.get("FP8", []) == list(layers)
    assert report.fp8_fraction == sum(x.weight.numel() for x in layers.values()) / model.num_parameters()
