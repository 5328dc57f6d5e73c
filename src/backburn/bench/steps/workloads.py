"""The models and batches of the `steps` suites."""

import itertools
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from backburn.bench.case import import_optional_module

if TYPE_CHECKING:  # transformers is optional
    from transformers import PreTrainedConfig, PreTrainedModel

Batch = dict[str, Tensor]

_IGNORE_INDEX = -100
_WEIGHT_STD = 0.02
_LORA_RANK = 16


class StepWorkload(NamedTuple):
    """A causal language model with random bfloat16 weights, and its batches of random tokens."""

    model_name: str
    config: dict[str, Any]  # the arguments of `AutoConfig.for_model`
    batch_size: int
    seqlen: int
    ignored_fraction: float = 0.0  # of the labels, at the start of each row
    has_lora: bool = False
    has_checkpointing: bool = False
    has_varying_length: bool = False

    @property
    def name(self) -> str:
        suffixes = {
            f" {self.ignored_fraction:.0%} ignored": self.ignored_fraction,
            " LoRA": self.has_lora,
            " checkpointing": self.has_checkpointing,
            " varying length": self.has_varying_length,
        }
        suffix = "".join(text for text, is_selected in suffixes.items() if is_selected)
        return f"{self.model_name} {self.batch_size}x{self.seqlen}{suffix}"

    def override_config(self, **overrides: object) -> Self:
        return self._replace(config=self.config | overrides)

    def reduce_to_two_layers(self) -> Self:
        """Return the workload with two layers. A model that has sliding-window and full layers keeps one of each."""
        layer_types = sorted(set(getattr(self.make_config(), "layer_types", None) or ()))
        reduced = self.override_config(num_hidden_layers=2)
        return reduced.override_config(layer_types=layer_types) if len(layer_types) == 2 else reduced

    def make_config(self) -> "PreTrainedConfig":
        return import_optional_module("transformers").AutoConfig.for_model(**self.config, use_cache=False)

    def build_model(self, device: str, attn_implementation: str = "sdpa") -> "PreTrainedModel":
        model_factory = import_optional_module("transformers").AutoModelForCausalLM
        config = self.make_config()
        with torch.device(device):
            model = model_factory.from_config(config, dtype=torch.bfloat16, attn_implementation=attn_implementation)
            if self.has_checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            if self.has_lora:
                peft = import_optional_module("peft")
                lora_config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=_LORA_RANK, target_modules="all-linear")
                model = peft.get_peft_model(model, lora_config, autocast_adapter_dtype=False)
        _initialize_matrices(model, device)
        return model.train()

    def generate_batches(self, device: str) -> Iterator[Batch]:
        """Yield batches without end. They are the same in every process."""
        shape = (self.batch_size, 2 * self.seqlen)
        tokens = torch.randint(self.config["vocab_size"], shape, generator=torch.Generator().manual_seed(0)).to(device)
        if not self.has_varying_length:
            yield from itertools.repeat(self._make_batch(tokens[:, : self.seqlen]))
        for step_index in itertools.count():
            # Lengths alternate around `seqlen`, so that the mean does not depend on the number of timed steps.
            offset = (-1) ** step_index * (step_index % (self.seqlen // 2))
            yield _pad_rows(self._make_batch(tokens[:, : self.seqlen + offset]))

    def _make_batch(self, input_ids: Tensor) -> Batch:
        labels = input_ids.clone(memory_format=torch.contiguous_format)
        labels[:, : round(self.ignored_fraction * labels.shape[1])] = _IGNORE_INDEX
        return {"input_ids": input_ids.contiguous(), "labels": labels}


@torch.no_grad()
def _initialize_matrices(model: torch.nn.Module, device: str) -> None:
    """Seed each matrix by its name, so that its values do not depend on which classes a baseline has replaced."""
    generator = torch.Generator(device)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=_WEIGHT_STD, generator=generator.manual_seed(zlib.crc32(name.encode())))


def _pad_rows(batch: Batch) -> Batch:
    """Pad on the right, so that the valid lengths decrease from all of a row to three quarters of it."""
    labels = batch["labels"]
    batch_size, seqlen = labels.shape
    valid_lengths = torch.linspace(seqlen, 3 * seqlen // 4, batch_size, device=labels.device)
    is_valid = torch.arange(seqlen, device=labels.device) < valid_lengths[:, None]
    return batch | {"attention_mask": is_valid.long(), "labels": labels.masked_fill(~is_valid, _IGNORE_INDEX)}


def _make_config(
    model_type: str,
    *,
    layer_count: int,
    sizes: tuple[int, int, int],
    heads: tuple[int, int, int],
    **other_options: object,
) -> dict[str, Any]:
    """`sizes` has the hidden, intermediate and vocabulary sizes; `heads` has both head counts and their dimension."""
    return {
        "model_type": model_type,
        "num_hidden_layers": layer_count,
        "max_position_embeddings": 32768,
        **dict(zip(("hidden_size", "intermediate_size", "vocab_size"), sizes, strict=True)),
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        **other_options,
    }


LLAMA = StepWorkload(
    "Llama-3.2-1B",
    _make_config("llama", layer_count=16, sizes=(2048, 8192, 128256), heads=(32, 8, 64), tie_word_embeddings=True),
    batch_size=4,
    seqlen=4096,
)
DENSE = [
    LLAMA,
    StepWorkload(
        "Qwen3-0.6B",
        _make_config("qwen3", layer_count=28, sizes=(1024, 3072, 151936), heads=(16, 8, 128), tie_word_embeddings=True),
        batch_size=6,
        seqlen=2048,
    ),
    StepWorkload(
        "Qwen3-8B (8 layers)",
        _make_config("qwen3", layer_count=8, sizes=(4096, 12288, 151936), heads=(32, 8, 128)),
        batch_size=2,
        seqlen=6144,
    ),
]
MOE = StepWorkload(
    "Qwen3-30B-A3B (4 layers)",
    _make_config(
        "qwen3_moe",
        layer_count=4,
        sizes=(2048, 6144, 151936),
        heads=(32, 4, 128),
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    batch_size=4,
    seqlen=4096,
)
VARIANTS = [
    LLAMA._replace(ignored_fraction=0.6),
    LLAMA._replace(has_lora=True),
    LLAMA._replace(has_checkpointing=True),
    LLAMA._replace(batch_size=1, seqlen=1024),
    LLAMA._replace(seqlen=2048, has_varying_length=True),
]
UNTUNED = [
    StepWorkload(
        "Gemma-3-1B",
        _make_config("gemma3_text", layer_count=26, sizes=(1152, 6912, 262144), heads=(4, 1, 256), sliding_window=512),
        batch_size=3,
        seqlen=3000,
    ),
    StepWorkload(
        "Phi-3.5-mini (8 layers)",
        _make_config("phi3", layer_count=8, sizes=(3072, 8192, 32064), heads=(32, 32, 96), pad_token_id=None),
        batch_size=5,
        seqlen=2500,
    ),
]
WORKLOADS = {workload.name: workload for workload in (*DENSE, MOE, *VARIANTS, *UNTUNED)}
