"""Small transformers models with random weights, and helpers that compare backburn with eager attention on them."""

import copy
import functools
from typing import NamedTuple

import torch
import transformers as hf

import backburn.interop.transformers  # noqa: F401
from tests.utils.environment import DEVICE

VOCAB_SIZE = 50
SEQLEN = 21
WINDOW_SIZE = 5

# Large initial weights make the softmax peaked, so that an incorrect mask, softcap or scale changes the results.
_ENCODER = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
_ENCODER |= {"initializer_range": 0.2}
_TEXT = _ENCODER | {"vocab_size": VOCAB_SIZE, "pad_token_id": 0}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 16, "bos_token_id": None, "eos_token_id": None}
_SLIDING = _DECODER | {"sliding_window": WINDOW_SIZE, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _SLIDING | {"query_pre_attn_scalar": 9}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
_WHISPER = {"d_model": 32, "num_mel_bins": 4, "max_source_positions": SEQLEN, "init_std": 0.2}
_WHISPER |= {f"{stack}_{name}": 2 for stack in ("encoder", "decoder") for name in ("layers", "attention_heads")}
_WHISPER |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": VOCAB_SIZE, "begin_suppress_tokens": None}
_WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": VOCAB_SIZE}
_GPT2 = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": VOCAB_SIZE, "initializer_range": 0.2}
_GPT2 |= {"bos_token_id": None, "eos_token_id": None, "scale_attn_by_inverse_layer_idx": True}
_GPT2 |= dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
_SIGLIP = {name: size for name, size in _ENCODER.items() if name != "initializer_range"}
_HYBRID = _DECODER | {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
_HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_SPARSE = _TEXT | {"num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2}
_SPARSE |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "bos_token_id": None, "eos_token_id": None}
_SPARSE |= {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 4}
_MAMBA = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "vocab_size": VOCAB_SIZE}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "temporal_patch_size": 1, "window_size": 8, "fullatt_block_indexes": [0]}

# For each name, the model class and the arguments of its config.
MODELS = {
    "bert": ("BertForMaskedLM", _TEXT),
    "roberta": ("RobertaForMaskedLM", _TEXT | {"pad_token_id": 1}),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "t5": (
        "T5ForConditionalGeneration",
        _T5 | {"decoder_start_token_id": 0, "dropout_rate": 0.0, "feed_forward_proj": "gelu"},
    ),
    "vit": ("ViTForImageClassification", _ENCODER | {"image_size": 16, "patch_size": 4}),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
    "llama": ("LlamaForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
    "gpt_oss": ("GptOssForCausalLM", _SLIDING | _EXPERTS),
    # A bidirectional window, chunked attention, image token blocks, and cross-attention that receives `position_ids`.
    "modernbert": ("ModernBertForMaskedLM", _TEXT | {"local_attention": 6, "global_attn_every_n_layers": 2}),
    "llama4": (
        "Llama4ForCausalLM",
        _DECODER | {"attention_chunk_size": WINDOW_SIZE, "moe_layers": [], "intermediate_size_mlp": 32},
    ),
    "gemma3_multimodal": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA,
            "vision_config": _SIGLIP | {"image_size": 16, "patch_size": 4},
            "mm_tokens_per_image": 4,
            "image_token_index": 1,
        },
    ),
    "bert_decoder": ("BertLMHeadModel", _TEXT | {"is_decoder": True, "add_cross_attention": True}),
    # A model-built dense mask, custom attention code, recurrent layers, sparse attention, and vision encoders.
    "layoutlm": ("LayoutLMForMaskedLM", _TEXT),
    "deberta": ("DebertaV2ForMaskedLM", _TEXT),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _HYBRID | {"layer_types": ["full_attention", "linear_attention"], "mlp_only_layers": [0, 1]},
    ),
    "lfm2": ("Lfm2ForCausalLM", _DECODER | {"layer_types": ["full_attention", "conv"]}),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _SPARSE),
    "glm_dsa": ("GlmMoeDsaForCausalLM", _SPARSE),
    "qwen4": (
        "Qwen4ForCausalLM",
        _HYBRID
        | _MROPE
        | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8, "indexer_head_dim": 16}
        | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _ENCODER | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
            "image_token_index": 1,
            "vision_feature_layer": -1,
        },
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": _DECODER | _MROPE, "vision_config": _QWEN_VISION, "image_token_id": 1},
    ),
    "qformer": ("Blip2QFormerModel", _ENCODER | {"encoder_hidden_size": 32, "cross_attention_frequency": 1}),
    "falcon": ("FalconForCausalLM", _TEXT),
    # Layers that mix tokens outside attention, and that ignore the offsets and `seq_idx`.
    "mamba": ("MambaForCausalLM", _MAMBA),
    "falcon_mamba": ("FalconMambaForCausalLM", _MAMBA),
    "fnet": ("FNetForMaskedLM", _TEXT),
    "mobilebert": ("MobileBertForMaskedLM", _TEXT | {"embedding_size": 16, "intra_bottleneck_size": 16}),
    "minimax": ("MiniMaxForCausalLM", _DECODER | _EXPERTS),
}


class ModelPair(NamedTuple):
    backburn: hf.PreTrainedModel
    eager: hf.PreTrainedModel


class ModelResults(NamedTuple):
    logits: torch.Tensor
    gradients: dict[str, torch.Tensor]


def build_model(name, implementation="backburn", **config_overrides):
    class_name, config_arguments = MODELS[name]
    model_class = getattr(hf, class_name)
    config_arguments = copy.deepcopy(config_arguments | config_overrides)
    torch.manual_seed(0)
    config = model_class.config_class(**config_arguments, attn_implementation=implementation)
    return model_class(config).to(DEVICE).eval()


@functools.cache
def get_model_pair(name):
    """Return the model with each implementation and equal weights. Tests share them, so they must not modify them."""
    return ModelPair(build_model(name), build_model(name, "eager"))


def make_input_ids(batch_size=3, seqlen=SEQLEN):
    return torch.randint(2, VOCAB_SIZE, (batch_size, seqlen), device=DEVICE)


def make_padding_mask(side):
    """Return an `attention_mask` for three rows, of which the first has no padding."""
    is_valid = torch.arange(SEQLEN, device=DEVICE) < torch.tensor([[SEQLEN], [13], [2]], device=DEVICE)
    return {"right": is_valid, "left": is_valid.flip(1), "interior": is_valid.roll(9, 1) | is_valid}[side].long()


def compute_logits_and_gradients(model, inputs, padding_mask=None, forward=None):
    """Return the logits of the tokens that are not padding, and the parameter gradients of a loss on them.

    `forward` is a wrapper of `model` to call instead of it.
    """
    logits = (model if forward is None else forward)(**inputs).logits.float()
    if padding_mask is not None:
        logits = logits[padding_mask.bool()]
    model.zero_grad()
    logits.backward(torch.arange(logits.numel(), device=DEVICE).view_as(logits).sin())
    return ModelResults(logits.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None})


def assert_close(actual, expected, name="logits", min_magnitude=0.0):
    """Allow a few hundred float32 rounding errors relative to the largest element, which two layers accumulate."""
    tolerance = 2**-14 * max(expected.abs().max().item(), min_magnitude)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda message: f"{name}: {message}")


def assert_results_close(actual, expected):
    assert_close(actual.logits, expected.logits)
    assert actual.gradients.keys() == expected.gradients.keys()
    # The exact gradient of a key projection's bias is zero, so its tolerance cannot be relative to its own magnitude.
    min_magnitude = max(x.abs().max().item() for x in expected.gradients.values()) / 100
    for name, gradient in expected.gradients.items():
        assert_close(actual.gradients[name], gradient, name, min_magnitude)


def assert_matches_eager(name, inputs, padding_mask=None):
    assert_results_close(*(compute_logits_and_gradients(model, inputs, padding_mask) for model in get_model_pair(name)))
