"""The command-line options, the data set and the training loop that the transformers examples share.

The data set is the documented functions of Python's standard library, so it needs no download.
"""

import argparse
import ast
import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODULE_NAMES = ("calendar", "ipaddress", "statistics", "threading")
LOG_INTERVAL = 10


class FunctionSample(NamedTuple):
    module_name: str
    name: str
    docstring: str
    source: str


def parse_args(description: str, default_model: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=default_model, help="a model ID on the Hugging Face Hub, or a directory")
    parser.add_argument("--steps", type=int, default=50, help="number of optimizer steps")
    parser.add_argument("--batch", type=int, default=8, help="number of functions per step")
    parser.add_argument("--length", type=int, default=128, help="maximum number of tokens per text")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    return parser.parse_args()


def set_seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def load_samples() -> list[FunctionSample]:
    """Return every function with a docstring in the standard library modules `MODULE_NAMES`."""
    return [
        FunctionSample(module_name, node.name, " ".join(docstring.split()), ast.unparse(node))
        for module_name in MODULE_NAMES
        for node in ast.walk(ast.parse(Path(sysconfig.get_path("stdlib"), f"{module_name}.py").read_bytes()))
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node))
    ]


def train_model(
    model: nn.Module, compute_loss: Callable[[list[FunctionSample]], Tensor], args: argparse.Namespace
) -> None:
    model.train()  # enables attention dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    samples = load_samples()
    recent_losses = []
    for step in range(1, args.steps + 1):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = compute_loss(random.sample(samples, args.batch))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        recent_losses.append(loss.item())
        if step % LOG_INTERVAL == 0 or step == args.steps:
            print(f"step {step:4}  loss {fmean(recent_losses):.3f}")
            recent_losses.clear()
