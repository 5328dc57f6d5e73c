"""Generation with each type of KV cache, against eager attention."""

import pytest
import torch
import transformers as hf

import backburn as bb
from backburn.interop.transformers.attention import compute_attention
from backburn.interop.transformers.mask import create_mask
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.tiny_models import SEQLEN, assert_close, get_model_pair, make_input_ids, make_padding_mask

GREEDY_OPTIONS = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}


def assert_generation_matches(models, inputs, **options):
    actual, expected = (model.generate(**inputs, **GREEDY_OPTIONS, **options) for model in models)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


def make_left_padded_prompts(seqlen=SEQLEN):
    return {"input_ids": make_input_ids(seqlen=seqlen), "attention_mask": make_padding_mask("left")[:, -seqlen:]}


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "prompt_length"),
    [("gpt2", 21), ("t5", 21), ("llama", 21), ("gemma2", 21), ("gemma2", 3), ("gpt_oss", 3)],
)
def test_greedy_generation(name, prompt_length, cache_implementation):
    """A sliding-window cache overflows during decoding with a prompt of 3 tokens, and during prefill with 21."""
    inputs = make_left_padded_prompts(prompt_length)
    assert_generation_matches(get_model_pair(name), inputs, max_new_tokens=6, cache_implementation=cache_implementation)


@pytest.mark.parametrize("cache_implementation", ["dynamic", mark_slow("static")])
def test_generation_with_decoding_kernel(
    cache_implementation,
):
    """The portable backend also runs on the CPU, where the other tests use the reference."""
    inputs = make_left_padded_prompts(seqlen=3)
    with bb.backend("portable"):
        assert_generation_matches(
            get_model_pair("gpt_oss"), inputs, max_new_tokens=3, cache_implementation=cache_implementation
        )


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_repeated_launches_have_same_bits_as_separate_calls(name):
    """Without gradients, the later layers of a step repeat the launches of the first. `record_calls` disables that."""
    model, _ = get_model_pair(name)
    options = {**make_left_padded_prompts(seqlen=2), **GREEDY_OPTIONS, "max_new_tokens": 2}
    with bb.backend("portable"):
        actual = model.generate(**options)
        with bb.record_calls():
            expected = model.generate(**options)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))


def test_layers_that_overwrite_one_indices_buffer_attend_to_their_own_keys():
    query = torch.randn(1, 2, 1, 16, device=DEVICE)
    key, value = torch.randn(2, 1, 2, 24, 16, device=DEVICE)
    indices = torch.empty(1, 1, 1, dtype=torch.int64, device=DEVICE)
    with bb.backend("portable"), torch.no_grad():
        mask = create_mask(batch_size=1, q_length=1, kv_length=24, q_offset=23, device=DEVICE)
        for key_index in 3, 17:
            out, _ = compute_attention(torch.nn.Module(), query, key, value, mask, indices=indices.fill_(key_index))
            assert_close(out[:, 0], value[:, :, key_index])


@pytest.mark.parametrize("name", ["t5", "gemma2", "llama4"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}], ids=["beam_search", "no_cache"])
def test_beam_search_and_generation_without_cache(name, options):
    assert_generation_matches(get_model_pair(name), make_left_padded_prompts(), max_new_tokens=4, **options)


@pytest.mark.parametrize("is_static", [False, True])
def test_chunked_prefill(is_static):
    model, eager = get_model_pair("gemma2")
    input_ids = make_input_ids()
    cache = hf.StaticCache(model.config, max_cache_len=30) if is_static else hf.DynamicCache(config=model.config)
    with torch.no_grad():
        chunk_logits = [model(chunk, past_key_values=cache).logits for chunk in input_ids.split([3, 4, 1, 13], 1)]
        assert_close(torch.cat(chunk_logits, 1), eager(input_ids).logits)


@pytest.mark.slow
def test_decoding_with_static_cache_compiles_without_graph_breaks(monkeypatch):
    torch.compiler.reset()  # every model's `forward` has the same wrapper, so they share one recompile limit
    model, eager = get_model_pair("llama")
    monkeypatch.setattr(model, "forward", torch.compile(model.forward, fullgraph=True, backend="eager", dynamic=False))
    inputs = make_left_padded_prompts()
    with torch._dynamo.config.patch(recompile_limit=2):  # one graph for prefill and one for decoding
        assert_generation_matches((model, eager), inputs, max_new_tokens=5, cache_implementation="static")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model_class", "name", "prompts"),
    [
        (hf.AutoModelForCausalLM, "distilbert/distilgpt2", ["The fire had been burning for three days when", "Once"]),
        (
            hf.AutoModelForSeq2SeqLM,
            "google-t5/t5-small",
            [
                "translate English to German: The wind turned, and the fire went out.",
                "translate English to French: No.",
            ],
        ),
    ],
    ids=["distilgpt2", "t5-small"],
)
@pytest.mark.slow
def test_pretrained_model_generates_same_tokens_as_eager(model_class, name, prompts):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    models = [
        model_class.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32).to(DEVICE)
        for implementation in ("backburn", "eager")
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    assert_generation_matches(models, inputs, max_new_tokens=16)
