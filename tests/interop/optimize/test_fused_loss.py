"""The fused loss of a converted transformers model."""

import copy
import inspect
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from transformers import DynamicCache

import backburn as bb
from backburn.interop.transformers import deferred_logits
from backburn.interop.transformers.loss import fuse_loss
from tests.utils.causal_lms import build_causal_lm, make_batch
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import (
    VOCAB_SIZE,
    ModelResults,
    assert_close,
    assert_results_close,
    build_model,
    make_input_ids,
)


def make_model_pair(name="llama"):
    stock = build_model(name, "eager").train()
    converted = copy.deepcopy(stock)
    assert set(fuse_loss(converted, set(), None).values()) == {None}
    return converted, stock


def run_step(model, **inputs):
    torch.manual_seed(0)
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return ModelResults(output.loss.detach(), gradients), output.logits


def assert_step_matches(converted, stock, *, is_fused=True, **inputs):
    input_ids = make_input_ids()
    inputs = {"input_ids": input_ids, "labels": input_ids.where(input_ids > 10, -100)} | inputs
    (actual, logits), (expected, expected_logits) = (run_step(model, **inputs) for model in (converted, stock))
    assert_results_close(actual, expected)
    if is_fused:
        assert logits is None
    else:
        assert type(logits) is torch.Tensor
        assert_close(logits, expected_logits)


@pytest.fixture
def forbid_logits(monkeypatch):
    monkeypatch.delattr(deferred_logits.LogitsTape, "compute_tensors")


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5"])
def test_loss_and_gradients_match_without_logits(name, forbid_logits):
    assert_step_matches(*make_model_pair(name))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 0.25}),
        ("cohere", {"logit_scale": 3.0}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    ],
)
def test_operations_around_the_loss_are_absorbed(model_type, options, forbid_logits):
    stock = build_causal_lm(model_type, **options).to(DEVICE)
    converted = copy.deepcopy(stock)
    fuse_loss(converted, set(), None)
    assert_step_matches(converted, stock, **make_batch(stock, has_padding=True))


def test_loss_keywords_apply(forbid_logits):
    models = make_model_pair()
    labels = make_input_ids()
    assert_step_matches(*models, shift_labels=labels, labels=labels.flip(0), ignore_index=int(labels[0, 0]))
    assert_step_matches(*models, labels=labels[:, -4:], logits_to_keep=4)


def test_micro_batch_gradients_add_up():
    converted, stock = make_model_pair()
    input_ids = make_input_ids(2, 14)
    labels = input_ids.clone()
    labels[0, 4:] = -100  # 3 and 13 labels after the shift
    for rows in (slice(0, 1), slice(1, 2)):
        converted(input_ids[rows], labels=labels[rows], num_items_in_batch=16).loss.backward()
    stock(input_ids, labels=labels).loss.backward()
    for (name, actual), expected in zip(converted.named_parameters(), stock.parameters(), strict=True):
        assert_close(actual.grad, expected.grad, name)


def compute_cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def mask_through_alias(logits, labels):
    scaled = logits * 2
    logits.view(-1, VOCAB_SIZE)[:, :2] = -5.0  # changes `logits`, but not `scaled`
    return compute_cross_entropy(logits, labels) + compute_cross_entropy(scaled, labels)


ABSORBED_LOSSES = {
    "shift": lambda z, y: compute_cross_entropy(z[..., :-1, :].contiguous(), y[:, 1:], label_smoothing=0.1),
    "token_weights": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none").cumsum(0).mean(),
    "boolean_index": lambda z, y: F.cross_entropy(z[y > 20].to(y.device, torch.float32), y[y > 20]),
    "cap": lambda z, y: compute_cross_entropy(3 * torch.tanh(z.div(2)) / 5, y),
    "bias": lambda z, y: compute_cross_entropy(z + torch.linspace(-1, 1, VOCAB_SIZE, device=DEVICE)[None], y),
}
OTHER_LOSSES = {
    "class_weights": lambda z, y: compute_cross_entropy(z, y, weight=torch.arange(float(VOCAB_SIZE), device=DEVICE)),
    "transpose": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "class_slice": lambda z, y: compute_cross_entropy(z[..., :20], y.clamp(max=19)),
    "two_caps": lambda z, y: compute_cross_entropy(z.tanh().tanh(), y),
    "negative_scale": lambda z, y: compute_cross_entropy(z.tanh() * -2, y),
    "operators": lambda z, y: (torch.cat([1 - z, z**2]) * (z > 0).sum()).mean(),
    "alias": mask_through_alias,
}


@pytest.mark.parametrize("name", [*ABSORBED_LOSSES, *OTHER_LOSSES])
def test_replaced_loss_function(name):
    models = make_model_pair()
    for model in models:
        model.loss_function = lambda logits, labels, **_: (ABSORBED_LOSSES | OTHER_LOSSES)[name](logits, labels)
    assert_step_matches(*models, is_fused=name in ABSORBED_LOSSES)


def test_custom_autograd_function_gets_gradients():
    class SquaredMean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.save_for_backward(logits)
            return logits.square().mean()

        @staticmethod
        def backward(ctx, d_loss):
            return 2 * d_loss * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()

    models = make_model_pair()
    for model in models:
        model.loss_function = lambda logits, **_: SquaredMean.apply(logits)
    input_ids = make_input_ids()
    with pytest.raises(RuntimeError, match="fused_loss=False"):  # a second pass would append to the cache twice
        models[0](input_ids, labels=input_ids, past_key_values=DynamicCache())
    assert_step_matches(*models, is_fused=False)


def test_other_calls_return_logits():
    converted, stock = make_model_pair()
    input_ids = make_input_ids()
    expected = stock(input_ids).logits
    assert torch.equal(converted(input_ids).logits, expected)
    assert torch.equal(converted.eval()(input_ids, labels=input_ids).logits, expected)


def test_fused_loss_false_returns_logits():
    model = build_model("llama", "eager").train()
    assert "loss" not in bb.optimize_model(model, fused_loss=False).replaced
    assert model(make_input_ids(), labels=make_input_ids()).logits is not None


def test_tuple_output_and_positional_labels():
    converted, stock = make_model_pair()
    input_ids = make_input_ids()
    assert inspect.signature(converted.forward) == inspect.signature(stock.forward)
    assert type(converted.lm_head) is nn.Linear
    arguments = (input_ids, None, None, None, None, input_ids)
    actual, expected = (model(*arguments, return_dict=False) for model in (converted, stock))
    assert (len(actual), actual[1]) == (len(expected), None)
    assert_close(actual[0], expected[0])


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


HEAD_CHANGES = {
    "hook": lambda model: model.lm_head.register_forward_hook(lambda module, args, y: 2 * y),
    "pre_hook": lambda model: model.lm_head.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "backward_hook": lambda model: model.lm_head.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "parametrization": lambda model: parametrize.register_parametrization(model.lm_head, "weight", Doubling()),
    "forward": lambda model: setattr(model.lm_head, "forward", lambda x: 2 * F.linear(x, model.lm_head.weight)),
    "lora": lambda model: peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model
    ),
}


@pytest.mark.parametrize("is_before", [False, True])
@pytest.mark.parametrize("change", HEAD_CHANGES)
def test_changed_head_is_called(change, is_before):
    converted, stock = (build_model("llama", "eager").train() for _ in range(2))
    if not is_before:
        fuse_loss(converted, set(), None)
    for model in (converted, stock):
        torch.manual_seed(0)
        HEAD_CHANGES[change](model)
    if is_before:
        assert fuse_loss(converted, set(), None)["lm_head"] is not None
    assert_step_matches(converted, stock, is_fused=False)


def test_report_names_heads_that_are_left():
    model = build_model("llama", "eager").train()
    assert fuse_loss(model, {model.lm_head}, None) == {"lm_head": "it matches skip"}
    assert model(make_input_ids(), labels=make_input_ids()).logits is not None
    (reason,) = fuse_loss(build_model("mobilebert", "eager"), set(), None).values()
    assert reason == "the model reads its weight instead of calling it"


def test_resized_head_stays_fused():
    models = make_model_pair()
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    assert_step_matches(*models)


def test_copies_and_pickles_stay_fused():
    converted, stock = make_model_pair()
    buffer = io.BytesIO()
    torch.save(converted, buffer)
    buffer.seek(0)
    for model in (copy.deepcopy(converted), torch.load(buffer, weights_only=False)):
        assert_step_matches(model, stock)
    assert all(x.grad is None for x in converted.parameters())


def test_data_parallel_replica_uses_its_own_head():
    converted, stock = make_model_pair()
    replica = converted._replicate_for_data_parallel()
    replica.lm_head = converted.lm_head._replicate_for_data_parallel()
    replica.lm_head.weight = 2 * converted.lm_head.weight  # a replica's weights are not leaves
    replica.lm_head.bias = None
    parametrize.register_parametrization(stock.lm_head, "weight", Doubling())
    input_ids = make_input_ids()
    output = replica(input_ids, labels=input_ids)
    assert output.logits is None
    assert_close(output.loss, stock(input_ids, labels=input_ids).loss)


def test_other_threads_get_logits_during_a_fused_call():
    converted, _ = make_model_pair()
    input_ids = make_input_ids()
    outputs = []

    def call_in_other_thread(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as executor:
                outputs.append(executor.submit(converted, input_ids).result())

    converted.model.register_forward_hook(call_in_other_thread)
    assert converted(input_ids, labels=input_ids).logits is None
    assert type(outputs[0].logits) is torch.Tensor


def test_exception_does_not_leave_the_head_deferred():
    converted, _ = make_model_pair()
    with pytest.raises(ValueError, match="batch_size"):
        converted(make_input_ids(), labels=make_input_ids(1))
    assert type(converted(make_input_ids()).logits) is torch.Tensor


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_loss_has_the_stock_dtype(name, uses_autocast, forbid_logits):
    input_ids = make_input_ids()
    models = [model if uses_autocast else model.bfloat16() for model in make_model_pair(name)]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=uses_autocast):
        actual, expected = (model(input_ids, labels=input_ids).loss for model in models)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)


def test_recipe_reaches_the_loss():
    model = build_model("llama", "eager").train()
    fuse_loss(model, set(), bb.fp8.RowScaling())
    input_ids = make_input_ids()
    x = model.model(input_ids).last_hidden_state
    expected = bb.linear_cross_entropy(x, model.lm_head.weight, input_ids, fp8=bb.fp8.RowScaling())
    assert torch.equal(model(input_ids, labels=input_ids, shift_labels=input_ids).loss, expected)


@pytest.mark.parametrize(
    ("name", "has_graph_break"),
    [
        pytest.param("gemma2", False, marks=pytest.mark.slow),
        ("llama", False),
        pytest.param("t5", False, marks=pytest.mark.slow),
        pytest.param("t5", True, marks=pytest.mark.slow),
    ],
)
def test_compiled_model_stays_fused(name, has_graph_break, forbid_logits):
    converted, stock = make_model_pair(name)
    if has_graph_break:
        converted.decoder.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch._dynamo.reset()
    converted.compile(backend="eager", fullgraph=not has_graph_break)
    assert_step_matches(converted, stock, use_cache=False)
    assert inspect.getmodule(stock).__dict__.get("CrossEntropyLoss", nn.CrossEntropyLoss) is nn.modules.CrossEntropyLoss
