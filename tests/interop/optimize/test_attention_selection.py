"""The selection of backburn's attention in an existing transformers model."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention

from backburn.interop.transformers.selection import select_attention
from backburn.interop.transformers.source import uses_mask_as_tensor
from tests.interop.transformers.conftest import attention_calls  # noqa: F401
from tests.utils.causal_lms import build_causal_lm
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import (
    assert_close,
    assert_results_close,
    build_model,
    compute_logits_and_gradients,
    make_input_ids,
    make_padding_mask,
)


def assert_matches_stock(converted, stock, **inputs):
    padding_mask = make_padding_mask("right")
    inputs |= {"input_ids": make_input_ids(), "attention_mask": padding_mask}
    assert_results_close(*(compute_logits_and_gradients(model, inputs, padding_mask) for model in (converted, stock)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "gpt_oss"])
def test_every_attention_module_is_converted(name, attention_calls):  # noqa: F811
    converted, stock = (build_model(name, "eager") for _ in range(2))
    report = select_attention(converted, set())
    assert set(report.values()) == {None}
    assert converted.config._attn_implementation == "backburn"
    assert_matches_stock(converted, stock, **({"decoder_input_ids": make_input_ids()} if name == "t5" else {}))
    assert len(attention_calls) == len(report)


def test_sub_configs_stay_shared_with_their_submodels():
    wrapper = nn.ModuleDict({"policy": build_model("llava", "sdpa")})
    report = select_attention(wrapper, set())
    assert report["policy.model.language_model.layers.0.self_attn"] is None
    model = wrapper.policy
    assert model.config.text_config is model.model.language_model.config
    assert model.config.vision_config is model.model.vision_tower.config
    assert {model.config.text_config._attn_implementation, model.config.vision_config._attn_implementation} == {
        "backburn"
    }


def test_model_with_the_same_config_object_is_untouched(attention_calls):  # noqa: F811
    stock = build_model("llava", "sdpa")
    converted = type(stock)(stock.config)
    assert converted.config is stock.config
    select_attention(converted, set())
    stock(make_input_ids())
    assert (stock.config._attn_implementation, stock.config.text_config._attn_implementation) == ("sdpa", "sdpa")
    assert attention_calls == []


def test_saved_model_does_not_mention_backburn(tmp_path):
    model = build_model("t5", "eager")
    select_attention(model, set())
    model.save_pretrained(tmp_path)
    assert not any(b"backburn" in path.read_bytes() for path in tmp_path.iterdir())
    assert hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).config._attn_implementation != "backburn"


def test_packed_documents_are_separated():
    model = build_model("modernbert", "eager")  # only the model's hook passes `position_ids` to the layers
    select_attention(model, set())
    input_ids = make_input_ids(1, 8)
    logits = model(input_ids, position_ids=torch.arange(8, device=DEVICE)[None] % 4).logits
    assert_close(logits.view(2, 4, -1), model(input_ids.view(2, 4)).logits)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("layer_index", [0, 1], ids=["sliding", "full"])
def test_skipped_layer_keeps_its_implementation(implementation, layer_index, attention_calls):  # noqa: F811
    converted, stock = (build_model("gemma3", implementation) for _ in range(2))
    report = select_attention(converted, set(converted.model.layers[layer_index].modules()))
    assert report[f"model.layers.{layer_index}.self_attn"] == "it matches skip"
    assert_matches_stock(copy.deepcopy(converted), stock)
    assert len(attention_calls) == 1
    input_ids = make_input_ids(2, 7)
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
        assert torch.equal(converted.generate(input_ids, **options), stock.generate(input_ids, **options))


def test_skipped_submodel_keeps_its_config():
    model = build_model("llava", "sdpa")
    select_attention(model, set(model.model.vision_tower.modules()))
    assert model.config.vision_config is model.model.vision_tower.config
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert model.config.text_config._attn_implementation == "backburn"


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("bloom", {}, "does not use AttentionInterface"),
        ("gpt_neo", {}, "does not use AttentionInterface"),
        ("doge", {}, "uses the attention mask as a tensor"),
        ("llama", {"head_dim": 520}, "head dimension of 520 exceeds 512"),
        ("llama", {"output_attentions": True}, "output_attentions"),
    ],
)
def test_unsupported_model_is_unchanged(model_type, options, reason):
    model = build_causal_lm(model_type, **options)
    config = model.config
    assert all(reason in text for text in select_attention(model, set()).values() or [""])
    assert model.config is config
    assert config._attn_implementation == "eager"


class ScaledMaskAttention(LlamaAttention):
    def forward(self, hidden_states, attention_mask=None, **kwargs):
        return super().forward(hidden_states, attention_mask=self.scale_mask(attention_mask), **kwargs)

    def scale_mask(self, mask):
        return mask / 2


def test_subclass_that_processes_the_mask_gets_a_tensor():
    converted, stock = (build_model("llama", "eager") for _ in range(2))
    for model in (converted, stock):
        model.model.layers[0].self_attn.__class__ = ScaledMaskAttention
    assert list(select_attention(converted, set()).values()) == ["it uses the attention mask as a tensor", None]
    assert_matches_stock(converted, stock)


class ConcatenatingLayer(nn.Module):
    def forward(self, x, attention_mask):
        return self.attention(x, torch.cat([attention_mask, attention_mask], -1))


class SlicingLayer(nn.Module):
    def forward(self, x, attention_mask):
        return self.attention(x, {name: mask[:, :, -1:] for name, mask in attention_mask.items()})


class TypeCheckingLayer(nn.Module):
    def forward(self, x, attention_mask):
        return self.attention(x, attention_mask if isinstance(attention_mask, torch.Tensor) else None)


class ForwardingLayer(nn.Module):
    def forward(self, x, attention_mask):
        mask = attention_mask["full_attention"].to(x.device) if attention_mask is not None else None
        if self.config._attn_implementation == "eager":
            return x + mask
        return self.attention(x, mask)


@pytest.mark.parametrize("layer_class", [ConcatenatingLayer, SlicingLayer, TypeCheckingLayer, ForwardingLayer])
def test_tensor_use_of_a_mask_is_detected(layer_class):
    assert uses_mask_as_tensor(layer_class, receives_mask=True) == (layer_class is not ForwardingLayer)
