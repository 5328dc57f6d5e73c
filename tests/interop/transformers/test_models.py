"""Models that use the attention registry in unusual ways."""

import pytest
import torch
import transformers as hf

from tests.utils.environment import DEVICE
from tests.utils.tiny_models import (
    MODELS,
    assert_close,
    assert_matches_eager,
    build_model,
    get_model_pair,
    make_input_ids,
    make_padding_mask,
)


@pytest.mark.parametrize("has_mask", [False, True])
def test_query_batch_of_one_is_broadcast(has_mask):
    arguments = {
        "query_embeds": torch.randn(1, 5, 32, device=DEVICE),
        "encoder_hidden_states": torch.randn(3, 21, 32, device=DEVICE),
        "encoder_attention_mask": make_padding_mask("right") if has_mask else None,
    }
    assert_close(*(model(**arguments).last_hidden_state for model in get_model_pair("qformer")))


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_dsa", "qwen4"])
def test_sparse_attention_matches_eager(name):
    class_name, _ = MODELS[name]
    if not hasattr(hf, class_name):
        pytest.skip(f"transformers {hf.__version__} has no {name}")
    padding_mask = make_padding_mask("right")
    assert_matches_eager(name, {"input_ids": make_input_ids(), "attention_mask": padding_mask}, padding_mask)


def test_indices_select_keys_without_a_mask():
    q, k, v = torch.randn(3, 1, 2, 3, 16, device=DEVICE)
    indices = torch.tensor([[[0, -1], [1, -1], [2, 0]]], dtype=torch.int32, device=DEVICE)
    is_selected = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]], dtype=torch.bool, device=DEVICE)
    actual, _ = hf.AttentionInterface()["backburn"](torch.nn.Module(), q, k, v, None, indices=indices)
    assert_close(actual, ((q @ k.mT / 4).where(is_selected, -torch.inf).softmax(3) @ v).transpose(1, 2))


def test_block_indices_error_recommends_sdpa():
    with pytest.raises(ValueError, match='block_indices needs attn_implementation="sdpa"'):
        get_model_pair("llama").backburn(make_input_ids(1), block_indices=torch.zeros(1))


def test_output_attentions_raises_if_model_does_not_pass_it_to_layers():
    with pytest.raises(ValueError, match='output_attentions needs attn_implementation="eager"'):
        get_model_pair("gpt2").backburn(make_input_ids(1), output_attentions=True)


@pytest.mark.skipif(hf.__version__.startswith("5.17."), reason="Falcon has its own table of attention classes")
def test_falcon_matches_eager_and_raises_with_alibi():
    assert_matches_eager("falcon", {"input_ids": make_input_ids()})
    with pytest.raises((ValueError, AttributeError), match='Use "sdpa"'):
        build_model("falcon", alibi=True)(make_input_ids())
