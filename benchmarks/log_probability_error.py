"""Measure how much each FP8 recipe changes a pretrained model's per-token log-probabilities, against float32.

DPO and GRPO take differences of these log-probabilities, so the error of single tokens matters, not only the mean.

    python benchmarks/log_probability_error.py benchmarks/fp8-log-probability-error.json
"""

import argparse
import copy
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import backburn as bb
from backburn.bench.fp8 import RECIPES

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_LENGTH = 512
# Sections of the Python language reference, with one row of tokens each
MEASURED_TOPICS = ("objects", "execmodel")
CALIBRATION_TOPICS = ("import",)


def tokenize_topics(names: tuple[str, ...], device: str) -> Tensor:
    """Return a row for each topic, with one more token than `ROW_LENGTH` for the last target."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    rows = [tokenizer(" ".join(topics[name].split())).input_ids[: ROW_LENGTH + 1] for name in names]
    return torch.tensor(rows, device=device)


def compute_stock_log_probabilities(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], use_cache=False).logits.float()
    return -F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


def calibrate_scales(model: PreTrainedModel, tokens: Tensor) -> None:
    """Give `DelayedScaling` the amaxes of another text. There are no gradients, so the step only updates the scales."""
    with torch.enable_grad():
        model.model(tokens[:, :-1], use_cache=False)
    torch.optim.SGD(model.parameters()).step()


def summarize_errors(actual: Tensor, expected: Tensor) -> dict[str, float]:
    errors = actual - expected
    statistics = {
        "mean": errors.mean(),
        "mean_absolute": errors.abs().mean(),
        "percentile_99": errors.abs().quantile(0.99),
        "maximum": errors.abs().max(),
    }
    return {name: round(value.item(), 4) for name, value in statistics.items()}


@torch.no_grad()
def measure_errors(device: str) -> dict[str, object]:
    tokens = tokenize_topics(MEASURED_TOPICS, device)
    stock_model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.bfloat16).to(device).train()
    expected = compute_stock_log_probabilities(copy.deepcopy(stock_model).float(), tokens)
    errors = {"stock bfloat16": summarize_errors(compute_stock_log_probabilities(stock_model, tokens), expected)}

    # The recipes are explicit, because `fp8=True` leaves layers of this width in 16 bits.
    for name, recipe in {"bfloat16": None, **RECIPES}.items():
        model = copy.deepcopy(stock_model)
        bb.optimize_model(model, fp8=recipe)
        is_delayed = isinstance(recipe, bb.fp8.DelayedScaling)
        if is_delayed:
            calibrate_scales(model, tokenize_topics(CALIBRATION_TOPICS, device))
        hidden_states = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        # With `DelayedScaling`, `fp8_head=True` gives the head the default recipe, since the loss holds no state.
        head_recipes = {name: None} | ({f"{name} with head": True if is_delayed else recipe} if recipe else {})
        for label, head_recipe in head_recipes.items():
            losses = bb.linear_cross_entropy(
                hidden_states, model.lm_head.weight, tokens[:, 1:], reduction="none", fp8=head_recipe
            )
            errors[label] = summarize_errors(-losses.flatten(), expected)
            print(label, errors[label], flush=True)
    return {
        "model": MODEL_NAME,
        "device": device,
        "token_count": len(expected),
        "float32_loss": round(-expected.mean().item(), 4),
        "errors": errors,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("json", type=Path, help="the file to write; errors are in nats")
    args = parser.parse_args()
    result = measure_errors("cuda" if torch.cuda.is_available() else "cpu")
    args.json.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
