"""The `models` and `generation` suites: whole transformers models with random weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.bench.case import (
    BACKBURN,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compute_relative_error,
    import_optional_module,
)
from backburn.bench.patterns import MEAN_DOCUMENT_LENGTH

if TYPE_CHECKING:  # transformers is optional
    from transformers import PreTrainedModel
    from transformers.generation.utils import GenerateOutput

ModelInputs = dict[str, Tensor | bool]

DROPOUT_P = 0.1
NEW_TOKEN_COUNT = 16
_SDPA = "sdpa"
_EAGER_ATTENTION = "eager attention"

# Results are verified on a smaller model and batch.
_VERIFIED_LAYER_COUNT = 2
_VERIFIED_BATCH_SIZE = 2
_NEGLIGIBLE_DROPOUT_P = 1e-12  # selects the dropout kernels, but drops nothing
_ROUNDING_TOLERANCE = 4 * torch.finfo(torch.bfloat16).eps


class ModelSpec(NamedTuple):
    class_name: str  # in the `transformers` namespace
    config: dict[str, object]
    layer_count_keys: tuple[str, ...]  # the config keys that hold layer counts
    dropout_keys: tuple[str, ...]  # the config keys that hold dropout probabilities

    def build_model(self, device: str, dropout_p: float = 0.0, layer_count: int | None = None) -> "PreTrainedModel":
        import_optional_module("backburn.interop.transformers")  # registers the attention implementation
        model_class = getattr(import_optional_module("transformers"), self.class_name)
        config = self.config | dict.fromkeys(self.dropout_keys, dropout_p)
        if layer_count is not None:
            config |= dict.fromkeys(self.layer_count_keys, layer_count)
        with torch.device(device):
            return model_class(model_class.config_class(**config))


class ModelBenchmark(NamedTuple):
    name: str
    spec: ModelSpec
    make_inputs: Callable[[Tensor], ModelInputs]  # takes random `input_ids`
    batch_size: int
    seqlen: int
    baselines: tuple[str, ...] = (_SDPA, _EAGER_ATTENTION)

    def __str__(self) -> str:
        return f"{self.name} {self.batch_size}x{self.seqlen}"

    def sample_inputs(self, model: "PreTrainedModel", batch_size: int) -> ModelInputs:
        return self.make_inputs(torch.randint(model.config.vocab_size, (batch_size, self.seqlen), device=model.device))


def _make_right_padding_mask(input_ids: Tensor) -> Tensor:
    """Return an `attention_mask` whose valid lengths decrease from all of a row to half of it."""
    batch_size, seqlen = input_ids.shape
    valid_lengths = torch.linspace(seqlen, seqlen // 2, batch_size, device=input_ids.device)
    return (torch.arange(seqlen, device=input_ids.device) < valid_lengths[:, None]).long()


def _make_classification_inputs(input_ids: Tensor) -> ModelInputs:
    attention_mask = _make_right_padding_mask(input_ids)
    return {"input_ids": input_ids, "attention_mask": attention_mask, "labels": input_ids[:, 0] % 2}


def _make_causal_lm_inputs(input_ids: Tensor) -> ModelInputs:
    return {"input_ids": input_ids, "labels": input_ids, "use_cache": False}


def _make_seq2seq_inputs(input_ids: Tensor) -> ModelInputs:
    label_count = input_ids.shape[1] // 4
    return {"input_ids": input_ids, "labels": input_ids[:, :label_count].contiguous(), "use_cache": False}


def _make_packed_inputs(input_ids: Tensor) -> ModelInputs:
    """Split each row into documents at uniformly random positions, by restarting `position_ids` there.

    The attention implementations of transformers detect the document boundaries only with `use_cache=False`.
    """
    batch_size, seqlen = input_ids.shape
    boundary_count = max(1, seqlen // MEAN_DOCUMENT_LENGTH - 1)
    boundaries = torch.randint(1, seqlen, (batch_size, boundary_count)).to(input_ids.device)
    document_starts = torch.zeros_like(input_ids).scatter(1, boundaries, boundaries).cummax(1).values
    position_ids = torch.arange(seqlen, device=input_ids.device) - document_starts
    return _make_causal_lm_inputs(input_ids) | {"position_ids": position_ids}


def _make_left_padded_prompts(input_ids: Tensor) -> ModelInputs:
    return {"input_ids": input_ids, "attention_mask": _make_right_padding_mask(input_ids).flip(1)}


def _make_attention_selector(model: "PreTrainedModel") -> Callable[[str], AbstractContextManager[None]]:
    """Return a context manager that switches `model` to the named attention implementation.

    All implementations share one model. `set_attn_implementation` would miss the copies of the config that T5 holds.
    """
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}

    @contextlib.contextmanager
    def select_attention(name: str) -> Iterator[None]:
        for config in configs.values():
            config._attn_implementation = "eager" if name == _EAGER_ATTENTION else name
        yield

    return select_attention


def _make_implementations(
    benchmark: ModelBenchmark, model: "PreTrainedModel", run: Callable[[], object]
) -> dict[str, Implementation]:
    select_attention = _make_attention_selector(model)
    return {
        name: Implementation(run, functools.partial(select_attention, name))
        for name in (BACKBURN, *benchmark.baselines)
    }


def _assert_as_accurate_as_sdpa(name: str, actual: Tensor, sdpa_result: Tensor, float32_result: Tensor) -> None:
    """Allow twice the error that SDPA has in bfloat16, plus a few rounding errors."""
    tolerance = 2 * compute_relative_error(sdpa_result, float32_result) + _ROUNDING_TOLERANCE
    assert_relative_error(name, actual, float32_result, tolerance)


def _verify_training(benchmark: ModelBenchmark, device: str) -> None:
    """Verify the gradient of every weight matrix."""
    model = benchmark.spec.build_model(device, _NEGLIGIBLE_DROPOUT_P, _VERIFIED_LAYER_COUNT).train()
    select_attention = _make_attention_selector(model)
    inputs = benchmark.sample_inputs(model, min(benchmark.batch_size, _VERIFIED_BATCH_SIZE))
    weights = {name: weight for name, weight in model.named_parameters() if weight.dim() == 2}

    def compute_gradients(implementation_name: str, *, autocast: bool) -> tuple[Tensor, ...]:
        with select_attention(implementation_name), torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        return torch.autograd.grad(loss, list(weights.values()))

    for name, actual, sdpa_gradient, float32_gradient in zip(
        weights,
        compute_gradients(BACKBURN, autocast=True),
        compute_gradients(_SDPA, autocast=True),
        compute_gradients(_SDPA, autocast=False),
        strict=True,
    ):
        _assert_as_accurate_as_sdpa(f"{benchmark}: the gradient of {name}", actual, sdpa_gradient, float32_gradient)


def prepare_training(benchmark: ModelBenchmark, device: str = "cuda") -> Workload:
    model = benchmark.spec.build_model(device, DROPOUT_P).train()
    inputs = benchmark.sample_inputs(model, benchmark.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def run_training_step() -> None:
        with torch.autocast(device, torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    implementations = _make_implementations(benchmark, model, run_training_step)
    return Workload(implementations, functools.partial(_verify_training, benchmark, device))


def _generate_tokens(model: "PreTrainedModel", inputs: ModelInputs, **options: bool) -> "GenerateOutput":
    return model.generate(
        **inputs, do_sample=False, max_new_tokens=NEW_TOKEN_COUNT, eos_token_id=None, pad_token_id=0, **options
    )


@torch.no_grad()
def _verify_generation(benchmark: ModelBenchmark, device: str) -> None:
    """Compare the logits of each decoding step with one forward pass over the generated sequence."""
    model = benchmark.spec.build_model(device, layer_count=_VERIFIED_LAYER_COUNT).eval().bfloat16()
    select_attention = _make_attention_selector(model)
    inputs = benchmark.sample_inputs(model, min(benchmark.batch_size, _VERIFIED_BATCH_SIZE))
    with select_attention(BACKBURN):
        generated = _generate_tokens(model, inputs, output_logits=True, return_dict_in_generate=True)
    prompt_mask = inputs["attention_mask"]
    assert isinstance(prompt_mask, Tensor)
    attention_mask = F.pad(prompt_mask, (0, NEW_TOKEN_COUNT - 1), value=1)
    full_inputs = {
        "input_ids": generated.sequences[:, :-1],
        "attention_mask": attention_mask,
        "position_ids": (attention_mask.cumsum(1) - 1) * attention_mask,
    }
    with select_attention(_SDPA):
        sdpa_logits = model(**full_inputs, logits_to_keep=NEW_TOKEN_COUNT).logits
        float32_logits = model.float()(**full_inputs, logits_to_keep=NEW_TOKEN_COUNT).logits
    actual_logits = torch.stack(generated.logits, 1)
    _assert_as_accurate_as_sdpa(f"{benchmark}: the logits tensor", actual_logits, sdpa_logits, float32_logits)


def prepare_generation(benchmark: ModelBenchmark, device: str = "cuda") -> Workload:
    model = benchmark.spec.build_model(device).eval().bfloat16()
    inputs = benchmark.sample_inputs(model, benchmark.batch_size)
    implementations = _make_implementations(benchmark, model, functools.partial(_generate_tokens, model, inputs))
    return Workload(implementations, functools.partial(_verify_generation, benchmark, device))


_BERT = ModelSpec(
    "BertForSequenceClassification",
    config={},
    layer_count_keys=("num_hidden_layers",),
    dropout_keys=("attention_probs_dropout_prob", "hidden_dropout_prob"),
)
_GPT2 = ModelSpec(
    "GPT2LMHeadModel",
    config={},
    layer_count_keys=("n_layer",),
    dropout_keys=("attn_pdrop", "resid_pdrop", "embd_pdrop"),
)
_T5 = ModelSpec(
    "T5ForConditionalGeneration",
    config={"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12, "decoder_start_token_id": 0},
    layer_count_keys=("num_layers",),
    dropout_keys=("dropout_rate",),
)
_LLAMA = ModelSpec(
    "LlamaForCausalLM",
    config={
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    layer_count_keys=("num_hidden_layers",),
    dropout_keys=("attention_dropout",),
)

TRAINING_BENCHMARKS = [
    ModelBenchmark("BERT-base padded", _BERT, _make_classification_inputs, batch_size=64, seqlen=512),
    ModelBenchmark("GPT-2", _GPT2, _make_causal_lm_inputs, batch_size=16, seqlen=1024),
    ModelBenchmark("T5-base", _T5, _make_seq2seq_inputs, batch_size=48, seqlen=512),
    ModelBenchmark("T5-base", _T5, _make_seq2seq_inputs, batch_size=6, seqlen=2048),
    # Eager attention would save over 200 GB of attention probabilities here.
    ModelBenchmark("Llama 1.2B packed", _LLAMA, _make_packed_inputs, batch_size=1, seqlen=8192, baselines=(_SDPA,)),
]
GENERATION_BENCHMARKS = [
    ModelBenchmark("GPT-2", _GPT2, _make_left_padded_prompts, batch_size=1, seqlen=128, baselines=(_SDPA,)),
    ModelBenchmark(
        "Llama 1.2B padded", _LLAMA, _make_left_padded_prompts, batch_size=8, seqlen=2048, baselines=(_SDPA,)
    ),
    ModelBenchmark("Llama 1.2B", _LLAMA, _make_left_padded_prompts, batch_size=1, seqlen=512, baselines=(_SDPA,)),
]

CASES = [
    *(
        Case("models", str(benchmark), functools.partial(prepare_training, benchmark))
        for benchmark in TRAINING_BENCHMARKS
    ),
    *(
        Case("generation", f"{benchmark}+{NEW_TOKEN_COUNT}", functools.partial(prepare_generation, benchmark))
        for benchmark in GENERATION_BENCHMARKS
    ),
]
