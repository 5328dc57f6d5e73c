"""Train a small byte-level Qwen3-MoE from scratch, with its experts and its other layers on backburn's kernels."""

import argparse

import torch
from common import DEVICE, FunctionSample, set_seed, train_model
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import backburn as bb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=50, help="number of optimizer steps")
parser.add_argument("--batch", type=int, default=8, help="number of functions per step")
parser.add_argument("--length", type=int, default=128, help="number of bytes per function")
parser.add_argument("--width", type=int, default=256, help="hidden size, a multiple of 16")
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--fp8", action="store_true", help="run the projections and the experts in FP8")
args = parser.parse_args()

set_seed(0)
config = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=args.width,
    moe_intermediate_size=args.width,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_experts=8,
    num_experts_per_tok=2,
    output_router_logits=True,  # adds the router's load-balancing loss
    use_cache=False,
)
model = Qwen3MoeForCausalLM(config).to(DEVICE)
print(bb.optimize_model(model, fp8=bb.fp8.CurrentScaling() if args.fp8 else None))


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    rows = [list(sample.source.encode().ljust(args.length)[: args.length]) for sample in samples]
    input_ids = torch.tensor(rows, device=DEVICE)
    return model(input_ids=input_ids, labels=input_ids).loss


train_model(model, compute_loss, args)
