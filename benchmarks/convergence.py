"""Train one Llama-shaped model on installed Python sources, and report its validation loss.

The weights, the batches and the schedule are the same for every variant. Each run is a process, so several can share
a GPU:

    python benchmarks/convergence.py tokenize tokens.npy
    python benchmarks/convergence.py train tokens.npy fp8-head --steps 1000 --json fp8-head.json
"""

import argparse
import json
import math
import random
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import backburn as bb

VOCAB_SIZE = 16384
CORPUS_CHARACTER_COUNT = 20_000_000
MAX_DOCUMENT_LENGTH = 20_000  # keeps generated tables from dominating the corpus
TOKENIZER_DOCUMENT_COUNT = 600
END_OF_DOCUMENT = "<|end|>"

# 106 million parameters
MODEL_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "use_cache": False,
}
BATCH_SIZE = 8
SEQLEN = 512
VALIDATION_BATCH_COUNT = 64
PEAK_LEARNING_RATE = 4e-4
WARMUP_FRACTION = 0.1
# The arguments of `bb.optimize_model` for each variant
CONVERSIONS = {
    "stock": None,
    "bfloat16": {},
    "fp8": {"fp8": True},
    "fp8-head": {"fp8": True, "fp8_head": True},
}


def read_documents() -> list[str]:
    """Return Python files of the standard library and of installed packages, in a seeded random order."""
    directories = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = sorted({path for directory in directories for path in directory.rglob("*.py") if path.is_file()})
    random.Random(0).shuffle(paths)
    documents = []
    character_count = 0
    for path in paths:
        documents.append(path.read_text("utf-8", errors="replace")[:MAX_DOCUMENT_LENGTH])
        character_count += len(documents[-1])
        if character_count >= CORPUS_CHARACTER_COUNT:
            break
    return documents


def write_tokens(path: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer

    documents = read_documents()
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        documents[-TOKENIZER_DOCUMENT_COUNT:], VOCAB_SIZE, show_progress=False, special_tokens=[END_OF_DOCUMENT]
    )
    token_arrays = [np.array(tokenizer.encode(text + END_OF_DOCUMENT).ids, dtype=np.int16) for text in documents]
    tokens = np.concatenate(token_arrays)
    np.save(path, tokens)
    print(f"{len(tokens):,} tokens from {len(documents):,} files")


def load_batches(path: Path, step_count: int, device: str) -> tuple[Tensor, Tensor]:
    """Return the training and validation batches. Validation takes the first files, and no token is used twice."""
    tokens = torch.from_numpy(np.load(path)).to(device, torch.int64)
    rows = tokens[: len(tokens) // SEQLEN * SEQLEN].view(-1, SEQLEN)
    validation_rows, training_rows = rows.tensor_split([VALIDATION_BATCH_COUNT * BATCH_SIZE])
    if len(training_rows) < step_count * BATCH_SIZE:
        raise ValueError(f"{path} has tokens for {len(training_rows) // BATCH_SIZE} steps, got --steps {step_count}")
    order = torch.randperm(len(training_rows), generator=torch.Generator().manual_seed(0))[: step_count * BATCH_SIZE]
    return training_rows[order].view(-1, BATCH_SIZE, SEQLEN), validation_rows.view(-1, BATCH_SIZE, SEQLEN)


def build_model(device: str) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with torch.device(device):
        return LlamaForCausalLM(LlamaConfig(**MODEL_CONFIG))


def compute_loss(model: nn.Module, input_ids: Tensor) -> Tensor:
    with torch.autocast(input_ids.device.type, torch.bfloat16):
        return model(input_ids=input_ids, labels=input_ids).loss


def train_model(model: nn.Module, batches: Tensor) -> list[float]:
    """Train float32 weights under autocast, with linear warm-up and cosine decay. Return the loss of each step."""
    step_count = len(batches)

    def get_learning_rate_factor(step_index: int) -> float:
        warmup_factor = min(1, (step_index + 1) / (WARMUP_FRACTION * step_count))
        return warmup_factor * (1 + math.cos(math.pi * step_index / step_count)) / 2

    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, PEAK_LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_learning_rate_factor)
    losses = []
    for input_ids in batches:
        loss = compute_loss(model, input_ids)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


@torch.no_grad()
def compute_validation_loss(trained_model: nn.Module, batches: Tensor) -> float:
    """Evaluate the trained weights in a stock model, so that no variant is scored by its own kernels."""
    model = build_model(batches.device.type).eval()
    model.load_state_dict(trained_model.state_dict())
    return torch.stack([compute_loss(model, input_ids) for input_ids in batches]).mean().item()


def run_variant(tokens_path: Path, variant: str, step_count: int, device: str) -> dict[str, object]:
    training_batches, validation_batches = load_batches(tokens_path, step_count, device)
    model = build_model(device).train()
    fp8_fraction = 0.0
    if (conversion := CONVERSIONS[variant]) is not None:
        report = bb.optimize_model(model, **conversion)
        fp8_fraction = report.fp8_fraction
        print(report, flush=True)
    training_losses = train_model(model, training_batches)
    return {
        "variant": variant,
        "step_count": step_count,
        "fp8_fraction": round(fp8_fraction, 3),
        "validation_loss": round(compute_validation_loss(model, validation_batches), 5),
        "training_losses": [round(loss, 3) for loss in training_losses],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("tokenize").add_argument("tokens", type=Path, help="the .npy file to write")
    train_parser = commands.add_parser("train")
    train_parser.add_argument("tokens", type=Path, help="the .npy file that `tokenize` wrote")
    train_parser.add_argument("variant", choices=CONVERSIONS)
    train_parser.add_argument("--steps", type=int, default=1000)
    train_parser.add_argument("--json", type=Path, metavar="FILE", help="write the result with every step's loss")
    args = parser.parse_args()
    if args.command == "tokenize":
        write_tokens(args.tokens)
        return
    result = run_variant(args.tokens, args.variant, args.steps, "cuda" if torch.cuda.is_available() else "cpu")
    print(f"{args.variant}, {args.steps} steps: validation loss {result['validation_loss']}")
    if args.json:
        args.json.write_text(json.dumps(result) + "\n")


if __name__ == "__main__":
    main()
