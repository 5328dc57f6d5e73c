"""Models with `attn_implementation="backburn"`, against the same models with transformers' eager attention."""

import gc
import itertools
import weakref

import pytest
import torch
import transformers as hf
from transformers import masking_utils

import backburn as bb
from backburn.attn.common.bias import align_bias
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.tiny_models import (
    SEQLEN,
    WINDOW_SIZE,
    assert_close,
    assert_matches_eager,
    assert_results_close,
    build_model,
    compute_logits_and_gradients,
    get_model_pair,
    make_input_ids,
    make_padding_mask,
)

ENCODER_DECODER_MODELS = ["t5", "whisper"]
SINGLE_STACK_MODELS = ["bert", "roberta", "modernbert", "gpt2", "llama", "llama4", "gemma2", "gemma3", "gpt_oss"]
DOCUMENT_LENGTHS = [8, 1, 12]


def make_padded_inputs(name, padding_mask):
    if name == "whisper":
        inputs = {"input_features": torch.randn(3, 4, 2 * SEQLEN, device=DEVICE)}
    else:
        inputs = {"input_ids": make_input_ids(), "attention_mask": padding_mask}
    if name in ENCODER_DECODER_MODELS:
        inputs |= {"decoder_input_ids": make_input_ids(), "decoder_attention_mask": padding_mask}
    return inputs


def make_packed_positions():
    return torch.cat([torch.arange(length, device=DEVICE) for length in DOCUMENT_LENGTHS])[None]


def make_offsets(*offsets):
    return torch.tensor(offsets, dtype=torch.int32, device=DEVICE)


def assert_no_bitmask(attention_calls):
    """Require every mask to use memory that is linear in the sequence length."""
    assert attention_calls
    assert all(call["mask"] is None or call["mask"]._rules.bitmask is None for call in attention_calls)


@pytest.mark.parametrize("padding_side", ["left", "right", None])
@pytest.mark.parametrize("name", SINGLE_STACK_MODELS + ENCODER_DECODER_MODELS)
def test_logits_and_gradients_match_eager_without_dense_mask(name, padding_side, attention_calls):
    padding_mask = make_padding_mask(padding_side) if padding_side else None
    assert_matches_eager(name, make_padded_inputs(name, padding_mask), padding_mask)
    assert_no_bitmask(attention_calls)
    assert len(attention_calls) == (6 if name in ENCODER_DECODER_MODELS else 2)


def test_vit_matches_eager(attention_calls):
    assert_matches_eager("vit", {"pixel_values": torch.randn(3, 3, 16, 16, device=DEVICE)})
    assert [call["mask"] for call in attention_calls] == [None, None]


@pytest.mark.parametrize("name", ["bert", "t5", "llama", "gemma2", "gpt_oss"])
def test_autocast_error_is_at_most_twice_that_of_eager(name):
    def compute_flat_results(model, use_autocast):
        forward = torch.autocast(DEVICE, torch.bfloat16, enabled=use_autocast)(model)
        logits, gradients = compute_logits_and_gradients(model, inputs, padding_mask, forward)
        return logits, torch.cat([x.flatten() for x in gradients.values()])

    padding_mask = make_padding_mask("right")
    inputs = make_padded_inputs(name, padding_mask)
    model, eager = get_model_pair(name)
    for actual, low_precision_reference, expected in zip(
        compute_flat_results(model, use_autocast=True),
        compute_flat_results(eager, use_autocast=True),
        compute_flat_results(eager, use_autocast=False),
        strict=True,
    ):
        assert (actual - expected).norm() <= 2 * (low_precision_reference - expected).norm()


@pytest.mark.parametrize("padding_side", ["left", "right", "interior"])
def test_padding_positions_do_not_start_documents(padding_side):
    padding_mask = make_padding_mask(padding_side)
    position_ids = (padding_mask.cumsum(1) - 1) * padding_mask
    inputs = make_padded_inputs("llama", padding_mask) | {"position_ids": position_ids}
    assert_matches_eager("llama", inputs, padding_mask)


@pytest.mark.parametrize("positions", [[3] * SEQLEN, [0, 1, 1, 1, *range(30, 47)]], ids=["constant", "irregular"])
def test_positions_that_never_restart_are_one_document(positions):
    inputs = make_padded_inputs("bert", torch.ones(3, SEQLEN, dtype=torch.int64, device=DEVICE))
    assert_matches_eager("bert", inputs | {"position_ids": torch.tensor([positions], device=DEVICE)})


def test_positions_do_not_apply_to_cross_attention():
    model, eager = get_model_pair("bert_decoder")
    input_ids = make_input_ids(batch_size=1)
    options = {"encoder_hidden_states": torch.randn(1, SEQLEN, 32, device=DEVICE)}
    expected = torch.cat([eager(document, **options).logits for document in input_ids.split(DOCUMENT_LENGTHS, 1)], 1)
    assert_close(model(input_ids, position_ids=make_packed_positions(), **options).logits, expected)


@pytest.mark.parametrize(
    ("name", "scenario"),
    [
        (name, scenario)
        for name in ("bert", "gpt2", "llama", "gemma2", "gpt_oss")
        for scenario in ("no_cache", "cache", "padding_mask", "offsets", "seq_idx")
        if (name, scenario) != ("bert", "padding_mask")  # this is ambiguous, so it raises
    ],
)
def test_packed_documents_do_not_attend_to_each_other(name, scenario, attention_calls):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(batch_size=1)
    offsets = make_offsets(0, *itertools.accumulate(DOCUMENT_LENGTHS))
    inputs = {
        "no_cache": {"use_cache": False},
        "cache": {},
        "padding_mask": {"attention_mask": torch.ones_like(input_ids)},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone(), "max_length_q": 12, "max_length_k": 12},
        "seq_idx": {"seq_idx": (make_packed_positions() == 0).cumsum(1).int()},
    }[scenario]
    if name in ("bert", "gpt2") or scenario not in ("offsets", "seq_idx"):  # RoPE positions need not restart
        inputs["position_ids"] = make_packed_positions()
    with torch.no_grad():
        expected = torch.cat([eager(document).logits for document in input_ids.split(DOCUMENT_LENGTHS, 1)], 1)
        assert_close(model(input_ids, **inputs).logits, expected)
    assert_no_bitmask(attention_calls)


@pytest.mark.parametrize("name", ["modernbert", "llama4"])
def test_positions_mark_documents_if_model_does_not_pass_them_to_layers(name):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(1, 4 * WINDOW_SIZE)
    position_ids = torch.arange(2 * WINDOW_SIZE, device=DEVICE).repeat(1, 2)
    with torch.no_grad():
        expected = torch.cat([eager.model(document).last_hidden_state for document in input_ids.chunk(2, 1)], 1)
        assert_close(model.model(input_ids, position_ids=position_ids).last_hidden_state, expected)
        assert_close(model.model(input_ids, None, position_ids).last_hidden_state, expected)  # passed by position
    assert not any(module._forward_pre_hooks for module in eager.modules())


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_rows_with_different_packing_match_eager(name):
    position_ids = torch.cat([make_packed_positions().roll(shift, 1) for shift in (0, -8, 5)])
    assert_matches_eager(name, {"input_ids": make_input_ids(), "position_ids": position_ids, "use_cache": False})


@pytest.mark.parametrize("name", ["llama", "modernbert"])
def test_offsets_index_the_flattened_batch(name):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(batch_size=2)
    offsets = make_offsets(0, 8, SEQLEN, SEQLEN, SEQLEN + 3, 2 * SEQLEN)
    expected = torch.cat([eager(document).logits for document in input_ids.view(1, -1).split([8, 13, 3, 18], 1)], 1)
    actual = model(input_ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(actual.view(1, 2 * SEQLEN, -1), expected)


def test_layers_share_one_mask(attention_calls):
    model = build_model("llama")
    model(make_input_ids(), attention_mask=make_padding_mask("left"), position_ids=make_packed_positions())
    first_call, second_call = attention_calls
    assert first_call["mask"] is second_call["mask"] is not None


def test_layers_share_one_aligned_bias(attention_calls):
    get_model_pair("t5").backburn(make_input_ids(seqlen=24), decoder_input_ids=make_input_ids(seqlen=8))
    biases = [call["bias"] for call in attention_calls]
    encoder_biases, decoder_biases, cross_attention_biases = biases[:2], biases[2::2], biases[3::2]
    for first_bias, second_bias in (encoder_biases, decoder_biases, cross_attention_biases):
        assert first_bias is second_bias is align_bias(first_bias)


@pytest.mark.gpu
def test_forward_does_not_synchronize():
    model = get_model_pair("llama").backburn
    offsets = make_offsets(0, 8, 3 * SEQLEN)
    position_inputs = make_padded_inputs("llama", make_padding_mask("left")) | {"position_ids": make_packed_positions()}
    offset_inputs = position_inputs | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    torch.use_deterministic_algorithms(False)
    try:
        for sync_debug_mode in ("default", "error"):  # the first iteration compiles the kernels
            torch.cuda.set_sync_debug_mode(sync_debug_mode)
            model(**position_inputs, use_cache=False)
            model(**offset_inputs, use_cache=False)
            model(position_inputs["input_ids"], use_cache=False)
            model(position_inputs["input_ids"], position_ids=position_inputs["position_ids"], use_cache=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("is_packed", [False, True])
def test_search_for_documents_reads_no_value(is_packed, attention_calls, monkeypatch):
    """transformers calls `is_tracing` just before it reads whether the positions restart."""
    tested_tensors = []
    monkeypatch.setattr(masking_utils, "is_tracing", lambda x=None: tested_tensors.append(x))
    inputs = {"input_ids": make_input_ids(), "position_ids": make_packed_positions() if is_packed else None}
    models = get_model_pair("llama")
    actual = models.backburn(**inputs, use_cache=False).logits
    assert tested_tensors == []
    assert [call["mask"] is not None for call in attention_calls] == [is_packed] * 2
    assert_close(actual, models.eager(**inputs, use_cache=False).logits)
    assert tested_tensors != []


def test_image_token_blocks_attend_bidirectionally():
    input_ids = make_input_ids(batch_size=2)
    input_ids[0, 3:7] = input_ids[1, 10:14] = 1
    is_image_token = input_ids == 1
    padding_mask = make_padding_mask("right")[:2] | is_image_token
    inputs = {
        "input_ids": input_ids,
        "attention_mask": padding_mask,
        "token_type_ids": is_image_token.long(),
        "pixel_values": torch.randn(2, 3, 16, 16, device=DEVICE),
    }
    assert_matches_eager("gemma3_multimodal", inputs, padding_mask)


def causal_mask_function(batch_idx, head_idx, q_idx, kv_idx):
    """An arbitrary mask function that has the same name as one that the adapter recognizes."""
    return (q_idx + kv_idx + batch_idx) % 3 != 1


@pytest.mark.parametrize("cached_count", [0, 7])
@pytest.mark.parametrize("overlay_keyword", ["or_mask_function", "and_mask_function"])
def test_arbitrary_mask_function_matches_eager_mask(overlay_keyword, cached_count):
    def create_mask(model):
        cache = hf.DynamicCache(config=model.config)
        if cached_count:
            model(input_ids[:, :cached_count], past_key_values=cache)
        embeddings = torch.empty(3, SEQLEN - cached_count, 0, device=DEVICE)
        return masking_utils.create_sliding_window_causal_mask(
            model.config, embeddings, make_padding_mask("interior"), cache, **{overlay_keyword: causal_mask_function}
        )

    input_ids = make_input_ids()
    model_mask, additive_mask = map(create_mask, get_model_pair("gemma3"))
    _, _, seqlen_q, seqlen_k = additive_mask.shape
    query_positions = torch.arange(seqlen_q, device=DEVICE)[:, None] + model_mask.q_offset
    key_distances = torch.arange(seqlen_k, device=DEVICE) - query_positions
    left, right = (SEQLEN if bound is None else bound for bound in model_mask.window)
    is_in_window = (-left <= key_distances) & (key_distances <= right)
    assert torch.equal(model_mask.mask.to_dense(seqlen_q) & is_in_window, additive_mask == 0)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_dense_mask_replaces_causal_and_document_masks(name):
    diagonal = torch.eye(SEQLEN, dtype=torch.bool, device=DEVICE)
    bool_mask = (torch.rand(3, 1, SEQLEN, SEQLEN, device=DEVICE) < 0.5) | diagonal
    additive_mask = torch.where(bool_mask, 0, torch.finfo(torch.float32).min)
    inputs = {"input_ids": make_input_ids()}
    inputs |= {"decoder_input_ids": make_input_ids()} if name == "t5" else {"position_ids": make_packed_positions()}
    model, eager = get_model_pair(name)
    expected = compute_logits_and_gradients(eager, inputs | {"attention_mask": additive_mask})
    for mask in (bool_mask, additive_mask):
        assert_results_close(compute_logits_and_gradients(model, inputs | {"attention_mask": mask}), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_shared_prompt_matches_separate_sequences(name):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(batch_size=1)
    prompt, *answers = input_ids.split([6, 7, 8], 1)
    branch_ids = torch.tensor([[0] * 6 + [1] * 7 + [2] * 8], device=DEVICE)
    position_ids = torch.tensor([[*range(13), *range(6, 14)]], device=DEVICE)
    mask = bb.masks.shared_prompt(torch.zeros_like(branch_ids), branch_ids)
    actual = model(input_ids, attention_mask=mask, position_ids=position_ids).logits[:, 6:]
    assert_close(actual, torch.cat([eager(torch.cat([prompt, answer], 1)).logits[:, 6:] for answer in answers], 1))


def test_backburn_mask_keeps_causality_unless_is_causal_is_false():
    model, eager = get_model_pair("llama")
    input_ids = make_input_ids(batch_size=1)
    mask = bb.masks.prefix_lm(make_offsets(9), length=SEQLEN)
    assert_close(model(input_ids, attention_mask=mask).logits, eager(input_ids).logits)
    expected = eager(input_ids, attention_mask=torch.where(mask.to_dense(), 0, -torch.inf)).logits
    assert_close(model(input_ids, attention_mask=mask, is_causal=False).logits, expected)


@pytest.mark.parametrize(
    ("module_is_causal", "is_causal", "expects_causal"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_layer_arguments_define_window_without_mask(module_is_causal, is_causal, expects_causal):
    module = torch.nn.Module()
    module.is_causal = module_is_causal
    q, k, v = torch.randn(3, 2, 2, SEQLEN, 16, device=DEVICE)
    window_mask = torch.ones(SEQLEN, SEQLEN, dtype=torch.bool, device=DEVICE).triu(1 - WINDOW_SIZE)
    window_mask = window_mask.tril(0 if expects_causal else WINDOW_SIZE - 1)
    compute_attention = hf.AttentionInterface()["backburn"]
    actual, _ = compute_attention(module, q, k, v, None, is_causal=is_causal, sliding_window=WINDOW_SIZE)
    assert_close(actual, ((q @ k.mT / 4).where(window_mask, -torch.inf).softmax(3) @ v).transpose(1, 2))


def test_dropout_applies_only_in_training(attention_calls):
    model = build_model("llama", attention_dropout=0.25)
    input_ids = make_input_ids()
    assert not torch.equal(model.train()(input_ids).logits, model(input_ids).logits)
    assert torch.equal(model.eval()(input_ids).logits, model(input_ids).logits)
    assert [call["dropout_p"] for call in attention_calls] == [0.25] * 4 + [0] * 4


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("name", "dropout_option"), [("t5", "dropout_rate"), ("llama", "attention_dropout")])
def test_gradient_checkpointing_preserves_results(name, dropout_option, use_reentrant):
    model = build_model(name, **{dropout_option: 0.1}).train()
    inputs = make_padded_inputs(name, make_padding_mask("right"))
    if name != "t5":
        inputs["position_ids"] = make_packed_positions()
    torch.manual_seed(1)
    expected = compute_logits_and_gradients(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    torch.manual_seed(1)
    assert_results_close(compute_logits_and_gradients(model, inputs), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_forward_without_backward_frees_bias(use_reentrant, attention_calls):
    model = build_model("t5").train()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model(make_input_ids(), decoder_input_ids=make_input_ids())
    bias_refs = [weakref.ref(call.pop("bias")) for call in attention_calls]
    gc.collect()
    assert [bias_ref() for bias_ref in bias_refs] == [None] * 6


@pytest.mark.parametrize(
    ("name", "is_checkpointed"), [mark_slow("t5", False), mark_slow("gemma2", False), ("gpt2", True)]
)
def test_model_compiles_without_graph_breaks(name, is_checkpointed):
    model = build_model(name).train()
    inputs = make_padded_inputs(name, make_padding_mask("right")) | {"use_cache": False}
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    if name != "t5":
        inputs["position_ids"] = make_packed_positions()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    actual = compute_logits_and_gradients(model, inputs, forward=compiled)
    assert_results_close(actual, compute_logits_and_gradients(model, inputs))


def test_model_mask_moves_to_another_device():
    config = get_model_pair("llama").backburn.config
    embeddings = torch.empty(3, SEQLEN, 0, device=DEVICE)
    model_mask = masking_utils.create_causal_mask(config, embeddings, make_padding_mask("left"), None)
    assert model_mask.to(embeddings.device) is model_mask
    moved_mask = model_mask.to("meta", non_blocking=True)
    assert moved_mask.mask.device.type == moved_mask.padding_mask.device.type == "meta"
    assert moved_mask.window == model_mask.window


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, 'output_attentions needs attn_implementation="eager"'),
        ({"block_indices": torch.zeros(1)}, "block_indices needs"),
        ({"cu_seq_lens_q": torch.tensor([0, SEQLEN])}, "must both be provided"),
    ],
)
def test_unsupported_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_model_pair("llama").backburn(make_input_ids(batch_size=1), **arguments)


def test_offsets_that_do_not_cover_the_keys_raise():
    model = get_model_pair("llama").backburn
    offsets = torch.tensor([0, 8, SEQLEN])  # on the CPU, where a failed assertion can be caught
    options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    with pytest.raises(RuntimeError, match="must end at the number of tokens"):
        model(make_input_ids(batch_size=2), **options)
    cache = model(make_input_ids(batch_size=1)).past_key_values
    with pytest.raises(ValueError, match="self-attention with no cached tokens"):
        model(make_input_ids(batch_size=1), past_key_values=cache, **options)


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "xglm"])
def test_model_that_uses_mask_as_tensor_raises(model_type):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.AutoConfig.for_model(model_type, **sizes)
    with pytest.raises((ValueError, AttributeError), match="uses attention_mask as a tensor"):
        hf.AutoModel.from_config(config, attn_implementation="backburn").to(DEVICE)(make_input_ids())
