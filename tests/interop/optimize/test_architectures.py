"""`optimize_model` on every causal LM in transformers, and on models of other kinds and libraries."""

import copy

import pytest
import torch

import backburn as bb
from tests.interop.transformers.conftest import attention_calls, disable_cudnn_tf32  # noqa: F401
from tests.utils.causal_lms import MODEL_TYPES, build_causal_lm, make_batch
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import ModelResults, assert_results_close, build_model, make_input_ids

FULLY_CONVERTED_TYPES = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "olmo2", "granite"]


def run_backward(model, loss):
    model.zero_grad()
    loss.backward()
    return ModelResults(loss.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None})


def run_causal_lm(model, batch):
    torch.manual_seed(0)  # some models sample their experts or hash functions
    output = model(**batch)
    return run_backward(model, output.loss), output.logits


def assert_causal_lm_matches_stock(model_type, attention_calls):  # noqa: F811
    stock = build_causal_lm(model_type).to(DEVICE)
    converted = copy.deepcopy(stock)
    report = bb.optimize_model(converted)
    for has_padding in (True, False):
        batch = make_batch(stock, has_padding)
        expected, _ = run_causal_lm(stock, batch)
        actual, logits = run_causal_lm(converted, batch)
        assert_results_close(actual, expected)
        assert (logits is None) == ("loss" in report.replaced), "the report is incorrect about the loss"
    assert bool(attention_calls) == ("attention" in report.replaced), "the report is incorrect about attention"
    return report


@pytest.mark.parametrize("model_type", FULLY_CONVERTED_TYPES)
def test_common_family_is_fully_converted(model_type, attention_calls):  # noqa: F811
    report = assert_causal_lm_matches_stock(model_type, attention_calls)
    assert {"attention", "norm", "RoPE", "MLP", "loss"} <= report.replaced.keys()
    assert report.left == {}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_causal_lm_matches_stock(model_type, attention_calls):  # noqa: F811
    assert_causal_lm_matches_stock(model_type, attention_calls)


def assert_matches_stock(stock, compute_output, expected_patterns):
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.dim() < 2 else 0.02)
    converted = copy.deepcopy(stock)
    assert expected_patterns <= bb.optimize_model(converted).replaced.keys()
    assert_results_close(*(run_backward(x, compute_output(x).square().mean()) for x in (converted, stock)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_patterns"),
    [("bert", set()), ("t5", set()), ("modernbert", {"MLP"})],
)
def test_encoder_matches_stock(name, expected_patterns):
    input_ids = make_input_ids()
    model = build_model(
        name, "eager", **({"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0} if name == "bert" else {})
    )
    assert_matches_stock(
        model.train(), lambda x: x(input_ids, labels=input_ids).loss, {"attention", "norm", "loss"} | expected_patterns
    )


@pytest.mark.slow
def test_vit_matches_stock():
    images = torch.randn(2, 3, 16, 16, device=DEVICE)
    assert_matches_stock(build_model("vit", "eager").train(), lambda x: x(images).logits, {"attention", "norm"})


@pytest.mark.slow
def test_timm_vit_matches_stock():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=48, depth=2, num_classes=5, qk_norm=True)
    images = torch.randn(2, 3, 32, 32, device=DEVICE)
    assert_matches_stock(model.to(DEVICE), lambda x: x(images), {"norm"})


@pytest.mark.slow
def test_diffusers_transformer_matches_stock():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    shapes = {"hidden_states": (2, 9, 4), "encoder_hidden_states": (2, 5, 32), "pooled_projections": (2, 32)}
    shapes |= {"timestep": (2,), "img_ids": (9, 3), "txt_ids": (5, 3)}
    inputs = {name: torch.rand(shape, device=DEVICE) for name, shape in shapes.items()}
    assert_matches_stock(model.to(DEVICE), lambda x: x(**inputs).sample, {"norm"})
