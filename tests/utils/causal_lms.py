"""A tiny random model of each causal LM in transformers, made by shrinking the sizes in its default config."""

import re

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB_SIZE = 96
# The assistants take another model's KV states instead of tokens. The text models of the others are covered.
_EXCLUDED_TYPES = {"gemma4_assistant", "gemma4_unified_assistant", "gemma3n"}
MODEL_TYPES = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - _EXCLUDED_TYPES)
_MAX_PARAMETER_COUNT = 50_000_000

_LAYER_COUNT = re.compile(r"(num_(hidden_|decoder_|encoder_)?|n_|decoder_|encoder_)layers?|depth|num_blocks")
# The first pattern that matches the name of an integer option gives its value.
_SIZES = {
    r".*vocab_size.*": VOCAB_SIZE,
    r"(num|n)_(global_)?(key_value|kv)_heads|swa_num_key_value_heads": 2,
    r"(num_(decoder_|encoder_)?(attention_)?|n_|(de|en)coder_attention_|swa_num_attention_)heads?": 4,
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|out_hidden_size|lru_width": 64,
    r".*(intermediate|ffn).*(size|dim).*|d_ff|dff|n_inner|d_inner|feed_forward_size|dim_ff": 48,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"mamba_(d_head|head_dim)": 16,
    r"mamba_(n|num)_heads": 8,
    r".*head_(dim|size)|d_head|kv_channels|dim_head|.*lora_rank|hidden_size_per_layer_input|.*low_?rank.*": 16,
    r".*(experts_per_tok(en)?|moe_topk|moe_k|top_k_experts)": 2,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups": 1,
    r".*(d_state|state_size)|.*chunk_size|(sliding_|attention_)?window(_size)?": 8,
    r"linear_num_(key_|value_)?heads|index_n_heads": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers": 0,
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
_DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 100.0}
# What the patterns cannot derive, for each `model_type` of a config.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys(
            ("full_attention", "sliding_attention"), _DEFAULT_ROPE | {"mrope_section": [2, 3, 3]}
        )
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 0.5, "rope_theta": 100.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "git_vision_model": {"image_size": 32},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    "mamba2": {"num_heads": 8},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
# Options whose default of None is invalid in some models.
_REQUIRED_OPTIONS = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")


def build_causal_lm(model_type, **config_overrides):
    """Return the model in training mode, with no dropout, and with weights that are far from their initial values."""
    model_class = getattr(hf, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    default_config = model_class.config_class()
    options = _shrink_options(default_config) | config_overrides
    config = model_class.config_class(**options, attn_implementation="eager")
    with torch.device("meta"):
        parameter_count = sum(x.numel() for x in model_class(config).parameters())
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"the tiny {model_type} has {parameter_count} parameters")
    torch.manual_seed(0)
    model = model_class(config).float().train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1 and parameter.is_floating_point():
                parameter += 0.05 * torch.randn_like(parameter)
            elif parameter.is_floating_point():  # norm weights of 0 or 1 would hide an incorrect formula
                parameter += 0.2 * torch.randn_like(parameter) * parameter.where(parameter != 0, 1.0)
    return model


def make_batch(model, has_padding):
    """Return the arguments of a training step."""
    input_ids = torch.randint(3, VOCAB_SIZE - 1, (2, 13), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": input_ids, "labels": input_ids}
    if has_padding:
        is_valid = torch.arange(13) < torch.tensor([[13], [9]])
        batch |= {"attention_mask": is_valid.long(), "labels": input_ids.where(is_valid, -100), "use_cache": False}
    if model.config.model_type in ("blt", "dory", "xlstm"):  # the stock model cannot train with a cache
        batch["use_cache"] = False
    if model.config.model_type.startswith("musicgen"):  # one label for each codebook
        batch["labels"] = batch["labels"][..., None]
    if model.config.model_type == "moshi":  # in 5.17, its eager attention is not causal without a mask
        batch.setdefault("attention_mask", torch.ones_like(input_ids))
    if model.config.model_type == "git":  # its loss requires an image
        image_size = model.config.vision_config.image_size
        batch["pixel_values"] = torch.linspace(-1, 1, 6 * image_size**2).view(2, 3, image_size, image_size)
    return {name: x.to(model.device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


def _shrink_options(config):
    defaults = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    options = {}
    for name, value in defaults.items():
        sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]
        if isinstance(value, hf.PreTrainedConfig):
            options[name] = _shrink_options(value) | {"model_type": value.model_type}
        elif re.search("drop|jitter", name) and isinstance(value, float):
            options[name] = 0.0
        elif name == "is_decoder":
            options[name] = True
        elif type(value) is int and re.search(r"token_(id|index)$", name):
            options[name] = value if value < 3 else 1 if name[:3] in ("pad", "bos", "eos") else VOCAB_SIZE - 1
        elif sizes and (type(value) is int or (value is None and name in _REQUIRED_OPTIONS)):
            options[name] = sizes[0]
    options |= _select_layers(defaults)
    if "qk_rope_head_dim" in defaults:
        options |= {name: size for name, size in _LATENT.items() if name in defaults}
    return options | _OVERRIDES.get(config.model_type, {})


def _select_layers(defaults):
    """Keep the first layer of each kind in the options that have one element for each layer."""
    counts = {name: value for name, value in defaults.items() if _LAYER_COUNT.fullmatch(name) and type(value) is int}
    lists = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, (list, tuple)) and len(value) > 2 and len(value) in counts.values()
    }
    kinds = [str(kind) for kind in zip(*lists.values(), strict=False)]
    indices = sorted({0, 1, *map(kinds.index, kinds)})[:5]
    return dict.fromkeys(counts, len(indices)) | {name: [x[i] for i in indices] for name, x in lists.items()}
