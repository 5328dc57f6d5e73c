"""The wrapper of transformers' `find_packed_sequence_indices`."""

import pytest
import torch
import transformers as hf
from transformers import masking_utils

from tests.utils.environment import DEVICE
from tests.utils.tiny_models import assert_close, get_model_pair, make_input_ids


class InPlacePackingModel(hf.LlamaModel):
    """It creates `position_ids` with the same statements as Llama, and then restarts them in place."""

    def forward(self, input_ids, position_ids=None, **kwargs):
        inputs_embeds = self.embed_tokens(input_ids)
        if position_ids is None:
            past_seen_tokens = 0
            position_ids = torch.arange(inputs_embeds.shape[1], device=inputs_embeds.device) + past_seen_tokens
            position_ids = position_ids.unsqueeze(0)
        position_ids[:, 8:] -= 8
        mask = masking_utils.create_causal_mask(self.config, inputs_embeds, None, None, position_ids=position_ids)
        position_embeddings = self.rotary_emb(inputs_embeds, position_ids)
        return self.layers[0](inputs_embeds, attention_mask=mask, position_embeddings=position_embeddings, **kwargs)


def record_attention_masks(model, run_model):
    """Return the masks that the first layer of `model` receives during `run_model()`."""
    attention_masks = []
    with model.model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: attention_masks.append(kwargs["attention_mask"]), with_kwargs=True
    ):
        run_model()
    return attention_masks


@pytest.mark.parametrize("make_context", [torch.enable_grad, torch.inference_mode])
def test_default_positions_create_no_document_mask(make_context):
    model, _ = get_model_pair("llama")
    with make_context():
        (mask,) = record_attention_masks(model, lambda: model(make_input_ids(), use_cache=False))
    assert mask.document_ids is None


def test_subclass_that_restarts_default_positions_in_place():
    input_ids = make_input_ids()
    outputs = []
    for model in get_model_pair("llama"):
        packing_model = InPlacePackingModel(model.config).to(DEVICE).eval()
        packing_model.load_state_dict(model.model.state_dict())
        outputs.append(packing_model(input_ids))
    assert_close(*outputs)


def test_function_transform_raises_the_error_of_attention():
    model, _ = get_model_pair("llama")
    inputs_embeds = model.model.embed_tokens(make_input_ids()).detach()
    with pytest.raises(RuntimeError, match=r"functorch|torch\.func"):
        torch.func.grad(lambda x: model(inputs_embeds=x, use_cache=False).logits.sum())(inputs_embeds)
