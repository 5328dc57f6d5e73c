"""Train a small GPT-2 without FP8 and with each FP8 recipe, from the same weights and on the same batches."""

import argparse
import json
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from train_gpt import DEFAULT_CONFIG, DEVICE, VOCAB_SIZE, Config, load_corpus, train_model

import backburn as bb

RECIPES = {
    "plain": None,  # no FP8
    "current": bb.fp8.CurrentScaling(),
    "row": bb.fp8.RowScaling(),
    "block": bb.fp8.BlockScaling(),
    "delayed": bb.fp8.DelayedScaling(),
}
FINAL_LOSS_STEP_COUNT = 100


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_heads = config.num_heads
        self.qkv_proj = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size))
        self.out_proj = nn.Linear(hidden_size, hidden_size)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).unflatten(2, (3, self.num_heads, -1)).unbind(2)
        attention_output = bb.attention(q, k, v, causal=True, dropout_p=0.1 if self.training else 0.0)
        x = x + self.out_proj(attention_output.flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB_SIZE, config.hidden_size)
        self.position_embedding = nn.Embedding(config.seqlen, config.hidden_size)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.num_layers)))
        self.lm_head = nn.Sequential(nn.LayerNorm(config.hidden_size), nn.Linear(config.hidden_size, VOCAB_SIZE))

    def forward(self, input_ids: Tensor, target_ids: Tensor) -> Tensor:
        """Return the mean loss."""
        x = self.token_embedding(input_ids) + self.position_embedding.weight[: input_ids.shape[1]]
        return F.cross_entropy(self.lm_head(self.blocks(x)).flatten(0, 1), target_ids.flatten())


def fuse_mlp(block: Block, recipe: bb.fp8.Recipe) -> None:
    """Replace the block's MLP with `NormMLP`. This optional step fuses the FP8 casts into the norm and the GELU."""
    norm, up, _, down = block.mlp
    block.mlp = bb.nn.NormMLP(
        up.in_features,
        up.out_features,
        bias=True,
        norm="layer",
        activation="gelu",
        recipe=recipe,
        device=up.weight.device,
    )
    block.mlp.load_state_dict(nn.ModuleDict({"norm": norm, "up": up, "down": down}).state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES), help="plain means no FP8")
    parser.add_argument("--steps", type=int, default=DEFAULT_CONFIG.step_count, help="number of optimizer steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the loss of each step to FILE")
    args = parser.parse_args()
    config = DEFAULT_CONFIG._replace(step_count=args.steps)
    corpus = load_corpus()

    loss_curves = {}
    for recipe_name in args.recipes:
        torch.manual_seed(0)
        model = GPT2(config).to(DEVICE)
        if recipe := RECIPES[recipe_name]:
            # This call alone enables FP8. `include` is needed only for the CPU's model, whose hidden size is below 128.
            print(bb.nn.to_fp8(model, recipe, include="blocks"))
            for block in model.blocks:
                fuse_mlp(block, recipe)
        torch.manual_seed(1)
        loss_curves[recipe_name] = [round(loss, 4) for loss in train_model(model, corpus, config)]

    for recipe_name, losses in loss_curves.items():
        print(f"{recipe_name:8} final loss {fmean(losses[-FINAL_LOSS_STEP_COUNT:]):.3f}")
    if args.json:
        args.json.write_text(json.dumps(loss_curves) + "\n")


if __name__ == "__main__":
    main()
