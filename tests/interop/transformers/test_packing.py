"""Packed documents are either separated or raise an error, whichever arguments mark them."""

import copy
import functools
import pickle

import pytest
import torch
import transformers as hf

import backburn as bb
from backburn.interop.transformers import packing
from backburn.interop.transformers.model_inputs import ModelInputs
from tests.utils.environment import DEVICE, mark_slow
from tests.utils.tiny_models import assert_close, build_model, get_model_pair, make_input_ids

LENGTHS = [6, 10]
TOKEN_COUNT = sum(LENGTHS)

cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="a device-side assertion invalidates the CUDA context")


def make_row(values):
    return torch.tensor([list(values)], device=DEVICE)


def make_markers(*names):
    offsets = torch.tensor([0, LENGTHS[0], TOKEN_COUNT], dtype=torch.int32, device=DEVICE)
    markers = {
        "positions": {"position_ids": make_row(index for length in LENGTHS for index in range(length))},
        "offsets": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "seq_idx": {"seq_idx": make_row([0] * LENGTHS[0] + [1] * LENGTHS[1]).int()},
        "mask": {"attention_mask": make_row([1] * TOKEN_COUNT)},
        "no_cache": {"use_cache": False},
    }
    return {key: value for name in names for key, value in markers[name].items()}


def compute_separate_logits(model, input_ids):
    return torch.cat([model(document).logits for document in input_ids.split(LENGTHS, 1)], 1)


def assert_documents_separate(name, **arguments):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    assert_close(model(input_ids, **arguments).logits, compute_separate_logits(eager, input_ids))


def make_user_mask(mask_type, is_causal):
    is_valid = torch.ones(1, TOKEN_COUNT, dtype=torch.bool, device=DEVICE)
    dense = is_valid[:, None, None].repeat(1, 1, TOKEN_COUNT, 1)
    dense = dense.tril() if is_causal else dense
    return {
        "2-D": lambda: is_valid.long(),
        "key_padding": lambda: bb.masks.key_padding(is_valid),
        "padding": lambda: bb.masks.padding(is_valid, is_valid),
        "global_window": lambda: bb.masks.global_window(1, TOKEN_COUNT),
        "bool": lambda: dense,
        "additive": lambda: torch.where(dense, 0, torch.finfo(torch.float32).min),
    }[mask_type]()


USER_MASK_TYPES = ["2-D", "key_padding", "padding", "global_window", "bool", "additive"]


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize(
    "positions",
    [[0, 0, 0, 1, 2, 3, 4, 5], [3, 1, 4, 0, 5, 2, 7, 6], [0, 0, 1, 1, 2, 2, 3, 3], [0, 1, 2, 0, 1, 5, 6, 7]],
    ids=str,
)
def test_irregular_positions_with_mask_are_one_sequence(name, positions):
    arguments = {
        "input_ids": make_input_ids(1, 8),
        "attention_mask": make_row([1] * 8),
        "position_ids": make_row(positions),
    }
    assert_close(*(model(**arguments).logits for model in get_model_pair(name)))


@pytest.mark.parametrize(("name", "options"), [("bert", {}), ("llama", {}), ("llama", {"use_cache": False})], ids=str)
@pytest.mark.parametrize(
    "positions",
    [
        [0, 1, 2, 3, 4, 1, 2, 3],
        [0, 5, 6, 7, 8, 1, 2, 3],
        [0, 1, 2, 3, 1, 1, 1, 1],
        [0, 0, 1, 1, 2, 2, 3, 3],
        [7, 6, 5, 4, 3, 2, 1, 0],
        [3, 1, 4, 0, 5, 2, 7, 6],
    ],
    ids=str,
)
def test_irregular_positions_without_mask_match_eager(name, options, positions):
    arguments = {"input_ids": make_input_ids(1, 8), "position_ids": make_row(positions), **options}
    assert_close(*(model(**arguments).logits for model in get_model_pair(name)))


@pytest.mark.parametrize(
    ("name", "document_positions"),
    [
        ("llama", [[5, 6, 7], [0, 1, 2]]),
        ("llama", [[0], [0], [0, 1, 2]]),
        ("llama", [[0, 1, 2], [0, 1, 5, 6]]),
        ("roberta", [[0, 1, 2, 3], [0, 1, 2]]),
        ("roberta", [[4, 5], [2, 3, 4], [2, 3], [1]]),
    ],
    ids=str,
)
def test_returns_to_the_start_position_mark_documents_without_mask(name, document_positions):
    model, eager = get_model_pair(name)
    rows = [make_row(positions) for positions in document_positions]
    documents = [make_input_ids(1, row.shape[1]) for row in rows]
    expected = [eager(ids, position_ids=row).logits for ids, row in zip(documents, rows, strict=True)]
    assert_close(model(torch.cat(documents, 1), position_ids=torch.cat(rows, 1)).logits, torch.cat(expected, 1))


@cpu_only
@pytest.mark.parametrize("positions", [[0, 0, 1, 1, 0, 0, 1, 1], [2, 3, 4, 2, 3, 4, 1, 1]], ids=str)
def test_irregular_positions_that_restart_raise_without_mask(positions):
    with pytest.raises(ValueError, match=r"repeat or decrease.*seq_idx"):
        get_model_pair("llama").backburn(make_input_ids(1, 8), position_ids=make_row(positions))


INSEPARABLE_MODELS = ["mamba", "falcon_mamba", "fnet", "mobilebert", "minimax"]


@cpu_only
@pytest.mark.parametrize(
    "names", [["positions"], ["positions", "mask"], ["seq_idx"], ["positions", "offsets", "seq_idx"]], ids=str
)
@pytest.mark.parametrize("name", INSEPARABLE_MODELS)
def test_packed_documents_raise_in_model_that_mixes_tokens_outside_attention(name, names):
    with pytest.raises(ValueError, match=r"outside attention.*its own row"):
        get_model_pair(name).backburn(make_input_ids(1, TOKEN_COUNT), **make_markers(*names))


@pytest.mark.parametrize("name", INSEPARABLE_MODELS)
def test_model_that_mixes_tokens_outside_attention_runs_one_document_per_row(name):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(2, 8)
    offsets = make_row([0, 8, 16])[0].int()
    expected = eager(input_ids).logits
    assert_close(model(input_ids, position_ids=make_row(range(8))).logits, expected)
    assert_close(model(input_ids, seq_idx=torch.zeros_like(input_ids)).logits, expected)
    assert_close(model(input_ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits, expected)


def test_documents_are_separate_in_mobilebert_without_trigram_input():
    model, eager = (build_model("mobilebert", name, trigram_input=False) for name in ("backburn", "eager"))
    input_ids = make_input_ids(1, TOKEN_COUNT)
    assert_close(model(input_ids, **make_markers("positions")).logits, compute_separate_logits(eager, input_ids))


@cpu_only
def test_hybrid_model_without_attention_layers_requires_offsets_and_seq_idx():
    model = build_model("lfm2", layer_types=["conv", "conv"])
    with pytest.raises(ValueError, match=r"offsets.*seq_idx"):
        model(make_input_ids(1, TOKEN_COUNT), **make_markers("positions", "no_cache"))


@cpu_only
@pytest.mark.parametrize("mask_type", USER_MASK_TYPES)
def test_restarting_positions_with_mask_raise_in_bidirectional_model(mask_type):
    with pytest.raises(ValueError, match=r"ambiguous.*offsets.*seq_idx"):
        get_model_pair("bert").backburn(
            make_input_ids(1, TOKEN_COUNT), make_user_mask(mask_type, is_causal=False), **make_markers("positions")
        )


@pytest.mark.parametrize("name", ["bert", "modernbert", "layoutlm"])
def test_explicit_markers_resolve_ambiguous_positions(name):
    arguments = make_markers("positions", "mask")
    assert_documents_separate(name, **arguments, **make_markers("offsets"))
    assert_documents_separate(name, **arguments, **make_markers("seq_idx"))
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    actual = model(input_ids, **arguments, seq_idx=torch.zeros_like(input_ids)).logits
    assert_close(actual, eager(input_ids, **arguments).logits)


def test_mask_with_boundaries_is_not_ambiguous():
    mask = bb.masks.documents(make_markers("seq_idx")["seq_idx"])
    assert_documents_separate("bert", attention_mask=mask, **make_markers("positions"))
    assert_documents_separate("bert", attention_mask=mask.to_dense(), **make_markers("positions"))


@pytest.mark.parametrize("mask_type", USER_MASK_TYPES)
def test_positions_mark_documents_with_mask_without_boundaries(mask_type):
    assert_documents_separate(
        "llama", attention_mask=make_user_mask(mask_type, is_causal=True), **make_markers("positions")
    )


@pytest.mark.parametrize(
    "names",
    [["positions"], ["positions", "no_cache"], ["positions", "mask"], ["positions", "offsets"], ["seq_idx"]],
    ids=str,
)
def test_chunks_and_temperature_count_from_the_start_of_each_document(names):
    options = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 1.0}
    model = build_model("llama4", **options)
    eager = build_model("llama4", "eager", **options)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    assert_close(model(input_ids, **make_markers(*names)).logits, compute_separate_logits(eager, input_ids))


def test_chunks_skip_left_padding():
    model, eager = get_model_pair("llama4")
    input_ids = make_input_ids(1, TOKEN_COUNT)
    unpadded = {"input_ids": input_ids} | make_markers("positions", "mask")
    padded = {name: torch.nn.functional.pad(value, (3, 0)) for name, value in unpadded.items()}
    assert_close(model(**padded).logits[:, 3:], compute_separate_logits(eager, input_ids))


@pytest.mark.parametrize("name", ["llama4", mark_slow("modernbert"), mark_slow("llama")])
@pytest.mark.slow
def test_documents_are_separate_in_compiled_model(name):
    torch.compiler.reset()
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    arguments = make_markers("positions", "no_cache")
    if name == "llama":
        arguments["attention_mask"] = make_user_mask("key_padding", is_causal=True)
    with torch.no_grad():
        actual = torch.compile(model, fullgraph=True, backend="eager")(input_ids, **arguments).logits
    assert_close(actual, compute_separate_logits(eager, input_ids))


@pytest.mark.parametrize("marker", ["offsets", "seq_idx", "no_cache"])
@pytest.mark.parametrize("name", ["llava", "qwen2_5_vl"])
def test_text_markers_do_not_apply_to_the_vision_encoder(name, marker):
    model, eager = get_model_pair(name)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    input_ids[0, 1:5] = 1  # an image, in the first document
    image = {"pixel_values": torch.randn(1, 3, 8, 8, device=DEVICE)}
    if name == "qwen2_5_vl":  # as many patches as tokens
        image = {"pixel_values": torch.randn(TOKEN_COUNT, 12, device=DEVICE), "image_grid_thw": make_row([1, 4, 4])}
    markers = make_markers("positions", marker)
    document_inputs = zip(
        input_ids.split(LENGTHS, 1), markers["position_ids"].split(LENGTHS, 1), [image, {}], strict=True
    )
    expected = [eager(ids, position_ids=positions, **pixels).logits for ids, positions, pixels in document_inputs]
    assert_close(model(input_ids, **image, **markers).logits, torch.cat(expected, 1))


@pytest.mark.parametrize("axis_count", [3, 4])
def test_multimodal_positions_mark_documents(axis_count):
    position_ids = make_markers("positions")["position_ids"].expand(axis_count, 1, -1)
    assert_documents_separate("qwen2_5_vl", position_ids=position_ids)


def test_one_dimensional_positions_mark_documents():
    assert_documents_separate("layoutlm", position_ids=make_markers("positions")["position_ids"][0])


def test_positions_mark_documents_in_model_that_makes_a_dense_mask():
    assert_documents_separate("layoutlm", **make_markers("positions"))


@pytest.mark.parametrize("method", ["set_attn_implementation", "config", "forward", "deepcopy", "pickle"])
def test_positions_mark_documents_for_each_selection_method(method):
    eager = get_model_pair("modernbert").eager.model
    input_ids = make_input_ids(1, TOKEN_COUNT)
    model = build_model("modernbert", "sdpa" if method in ("set_attn_implementation", "config") else "backburn")
    if method == "set_attn_implementation":
        model.set_attn_implementation("backburn")
    elif method == "config":
        model.config._attn_implementation = "backburn"
    elif method == "deepcopy":
        model = copy.deepcopy(model)
    elif method == "pickle":
        model = pickle.loads(pickle.dumps(model))
    call = model.model.forward if method == "forward" else model.model
    expected = torch.cat([eager(document).last_hidden_state for document in input_ids.split(LENGTHS, 1)], 1)
    assert_close(call(input_ids, **make_markers("positions")).last_hidden_state, expected)


def test_hook_is_registered_once_per_model_and_not_globally():
    model = build_model("modernbert")
    model.set_attn_implementation("backburn")
    assert len(model._forward_pre_hooks) == 1
    global_hooks = torch.nn.modules.module._global_module_registration_hooks.values()
    assert all(hook.__module__.startswith("backburn.fp8.") for hook in global_hooks)  # other tests use delayed scaling


@pytest.mark.parametrize("lengths", [[6, 10], [3, 1, 1, 4]], ids=str)
def test_unmasked_padding_below_the_start_position_does_not_merge_documents(lengths):
    model, eager = get_model_pair("roberta")
    input_ids = make_input_ids(1, sum(lengths) + 2)
    documents = input_ids[:, :-2].split(lengths, 1)
    positions = [make_row(range(2, 2 + length)) for length in lengths]
    expected = torch.cat(
        [eager(ids, position_ids=row).logits for ids, row in zip(documents, positions, strict=True)], 1
    )
    actual = model(input_ids, position_ids=torch.cat([*positions, make_row([1, 1])], 1)).logits
    assert_close(actual[:, :-2], expected)


@cpu_only
@pytest.mark.parametrize("mask_type", [None, "2-D", "4-D"])
@pytest.mark.parametrize("is_static", [False, True])
def test_packed_positions_raise_with_a_static_cache_or_cached_tokens(is_static, mask_type):
    model = get_model_pair("llama").backburn
    cached_count = 0 if is_static else 3
    cache = hf.StaticCache(model.config, max_cache_len=30) if is_static else model(make_input_ids(1, 3)).past_key_values
    mask = {
        None: None,
        "2-D": make_row([1] * (cached_count + TOKEN_COUNT)),
        "4-D": torch.ones(1, 1, TOKEN_COUNT, 30 if is_static else 3 + TOKEN_COUNT).tril(cached_count).bool(),
    }[mask_type]
    with torch.no_grad(), pytest.raises(ValueError, match="static cache or cached tokens"):
        model(make_input_ids(1, TOKEN_COUNT), mask, past_key_values=cache, **make_markers("positions"))


@cpu_only
@pytest.mark.parametrize("names", [[], ["no_cache"], ["mask"], ["offsets"], ["seq_idx"]], ids=str)
@pytest.mark.parametrize("name", ["qwen3_next", "lfm2"])
def test_hybrid_model_requires_offsets_and_seq_idx(name, names):
    with pytest.raises(ValueError, match=r"offsets.*seq_idx"):
        get_model_pair(name).backburn(make_input_ids(1, TOKEN_COUNT), **make_markers("positions", *names))


def test_hybrid_model_runs_unpacked_or_with_offsets_and_seq_idx():
    model, eager = get_model_pair("lfm2")
    input_ids = make_input_ids(1, TOKEN_COUNT)
    assert_close(model(input_ids, position_ids=make_row(range(TOKEN_COUNT))).logits, eager(input_ids).logits)
    # The real layers need optional kernels for packed documents, so this model only declares one.
    model = build_model("llama")
    model.config.layers_block_type = ["attention", "mamba"]
    actual = model(input_ids, **make_markers("positions", "offsets", "seq_idx")).logits
    assert_close(actual, compute_separate_logits(get_model_pair("llama").eager, input_ids))


@cpu_only
@pytest.mark.parametrize("names", [["positions"], ["positions", "mask"], ["offsets"]], ids=str)
def test_packed_documents_raise_in_model_with_its_own_attention(names):
    model, eager = get_model_pair("deberta")
    input_ids = make_input_ids(1, TOKEN_COUNT)
    assert_close(model(input_ids, position_ids=make_row(range(TOKEN_COUNT))).logits, eager(input_ids).logits)
    with pytest.raises(ValueError, match="runs its own attention"):
        model(input_ids, **make_markers(*names))


def test_dense_mask_separates_documents_in_model_with_its_own_attention():
    model = get_model_pair("deberta").backburn
    mask = bb.masks.documents(make_markers("seq_idx")["seq_idx"]).to_dense()[:, 0].long()
    inputs = ModelInputs(model, {"attention_mask": mask, **make_markers("positions")})
    packing.validate_unpacked(inputs, packing.OWN_ATTENTION_MESSAGE)


@cpu_only
def test_sparse_attention_raises_unless_its_indexer_separates_documents():
    with pytest.raises(ValueError, match="select keys of other packed documents"):
        get_model_pair("deepseek_v32").backburn(make_input_ids(1, TOKEN_COUNT), **make_markers("positions"))
    assert_documents_separate("deepseek_v32", **make_markers("positions", "offsets", "no_cache"))


def test_messages_fit_a_device_side_assertion():
    messages = [value for name, value in vars(packing).items() if name.endswith("_MESSAGE")]
    assert messages
    assert [message for message in messages if len(message) >= 255 or '"' in message] == []


def test_model_pickled_with_format_version_1_hook_separates_documents():
    model = get_model_pair("modernbert").backburn
    stored_model = copy.deepcopy(model)
    for module in stored_model.modules():
        module._forward_pre_hooks.clear()
    old_hook = pickle.loads(b"cbackburn.interop.transformers.positions\n_repeat_positions\n.")
    position_ids_index = 2
    stored_model.model.register_forward_pre_hook(functools.partial(old_hook, position_ids_index), with_kwargs=True)
    input_ids = make_input_ids(1, TOKEN_COUNT)
    actual = stored_model(input_ids, **make_markers("positions")).logits
    assert_close(actual, compute_separate_logits(model, input_ids))


def test_prefix_mask_raises_after_a_sliding_cache_drops_keys():
    create_mask = hf.AttentionMaskInterface()["backburn"]
    with pytest.raises(ValueError, match="sliding-window cache has dropped 5"):
        create_mask(
            1, 1, 4, q_offset=8, kv_offset=5, attention_mask=bb.masks.prefix_lm(torch.tensor([3])), device=DEVICE
        )
