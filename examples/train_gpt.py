"""Train a small character-level GPT on the source of Python's standard library.

Its attention, QK-norm with rotary embeddings, gated MLPs, norms and loss are backburn's operators.
"""

import argparse
import sysconfig
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor, nn

import backburn as bb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 128  # ASCII
ROPE_BASE = 10_000
SAMPLING_TEMPERATURE = 0.7


class Config(NamedTuple):
    num_layers: int
    num_heads: int
    hidden_size: int
    seqlen: int
    batch_size: int
    step_count: int
    learning_rate: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


CPU_CONFIG = Config(
    num_layers=2, num_heads=4, hidden_size=96, seqlen=64, batch_size=24, step_count=600, learning_rate=6e-3
)
GPU_CONFIG = Config(
    num_layers=4, num_heads=4, hidden_size=256, seqlen=512, batch_size=32, step_count=1000, learning_rate=3e-3
)
DEFAULT_CONFIG = GPU_CONFIG if DEVICE == "cuda" else CPU_CONFIG


class Attention(nn.Module):
    """Causal self-attention with QK-norm, rotary embeddings and dropout."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.num_heads = config.num_heads
        self.qkv_proj = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.q_norm_weight = nn.Parameter(torch.ones(config.head_dim))
        self.k_norm_weight = nn.Parameter(torch.ones(config.head_dim))
        self.out_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def project_qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return Q, K and V as `[batch, seqlen, heads, head_dim]` views, which the kernels read without a copy."""
        return self.qkv_proj(x).unflatten(2, (3, self.num_heads, -1)).unbind(2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.project_qkv(x)
        q, k = bb.apply_rotary(q, k, cos, sin, q_weight=self.q_norm_weight, k_weight=self.k_norm_weight)
        attention_output = bb.attention(q, k, v, causal=True, dropout_p=0.1 if self.training else 0.0)
        return self.out_proj(attention_output.flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return bb.gated_mlp(x, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = bb.nn.RMSNorm(config.hidden_size)
        self.attention = Attention(config)
        self.mlp_norm = bb.nn.RMSNorm(config.hidden_size)
        self.mlp = GatedMLP(config.hidden_size, 3 * config.hidden_size)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCAB_SIZE, config.hidden_size)
        nn.init.normal_(self.token_embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_norm = bb.nn.RMSNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, VOCAB_SIZE, bias=False)
        frequencies = ROPE_BASE ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        angles = torch.arange(config.seqlen)[:, None] * frequencies
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def compute_hidden_states(self, input_ids: Tensor) -> Tensor:
        seqlen = input_ids.shape[1]
        x = self.token_embedding(input_ids)
        for block in self.blocks:
            x = block(x, self.cos[:seqlen], self.sin[:seqlen])
        return self.final_norm(x)

    def forward(self, input_ids: Tensor, target_ids: Tensor) -> Tensor:
        """Return the mean loss. The output projection is part of the loss operator."""
        return bb.linear_cross_entropy(self.compute_hidden_states(input_ids), self.lm_head.weight, target_ids)


def load_corpus() -> Tensor:
    """Return the ASCII characters of the standard library's top-level modules, as token IDs on `DEVICE`."""
    source = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    corpus = torch.frombuffer(bytearray(source), dtype=torch.uint8)
    return corpus[corpus < VOCAB_SIZE].long().to(DEVICE)


def make_autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def train_model(model: nn.Module, corpus: Tensor, config: Config) -> list[float]:
    """Train `model`, which maps input and target IDs to a loss, on `corpus`. Return the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.learning_rate, total_steps=config.step_count)
    sequences = corpus.unfold(0, size=config.seqlen + 1, step=1)
    log_interval = max(1, config.step_count // 10)
    losses = []
    with Progress() as progress:
        for step in progress.track(range(1, config.step_count + 1), description="training"):
            batch = sequences[torch.randint(len(sequences), (config.batch_size,), device=DEVICE)]
            with make_autocast():
                loss = model(batch[:, :-1], batch[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            if step == 1 or step % log_interval == 0:
                print(f"step {step:4}  loss {fmean(losses[-log_interval:]):.3f}")
    return losses


@torch.no_grad()
def generate_text(model: GPT, prompt: str, new_token_count: int, config: Config) -> str:
    token_ids = torch.tensor([list(prompt.encode())], device=DEVICE)
    for _ in range(new_token_count):
        with make_autocast():
            logits = model.lm_head(model.compute_hidden_states(token_ids[:, -config.seqlen :])[:, -1])
        probs = (logits.float() / SAMPLING_TEMPERATURE).softmax(-1)
        token_ids = torch.cat([token_ids, torch.multinomial(probs, num_samples=1)], dim=1)
    return bytes(token_ids[0].tolist()).decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=DEFAULT_CONFIG.step_count, help="number of optimizer steps")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    config = DEFAULT_CONFIG._replace(step_count=args.steps)

    torch.manual_seed(0)
    corpus = load_corpus()
    model = GPT(config).to(DEVICE)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameter_count:,} parameters, {len(corpus):,} characters, on {DEVICE}")
    with make_autocast():
        q, k, v = model.blocks[0].attention.project_qkv(model.token_embedding(corpus[None, : config.seqlen]))
        print("attention backend:", bb.explain(q, k, v))

    start_time = time.perf_counter()
    train_model(model, corpus, config)
    print(f"Training took {time.perf_counter() - start_time:.0f} seconds. A sample for the prompt `def `:\n")
    print(generate_text(model.eval(), prompt="def ", new_token_count=240, config=config))


if __name__ == "__main__":
    main()
