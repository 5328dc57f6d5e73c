"""Train a small causal model on packed documents, with each sequence sharded across the ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

Each rank uses one GPU if there are enough, and otherwise the CPU. Up to rounding, the losses do not depend on the
number of ranks, because the ranks apply the same dropout mask as a single process.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import backburn as bb

VOCAB_SIZE = 32
HIDDEN_SIZE = 128
NUM_HEADS = 2
LOG_INTERVAL = 10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = bb.nn.RMSNorm(HIDDEN_SIZE)
        self.qkv_proj = nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.out_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.mlp_norm = bb.nn.RMSNorm(HIDDEN_SIZE)
        self.gate_up_proj = nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        self.down_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, x: Tensor, mask: bb.masks.Mask) -> Tensor:
        q, k, v = self.qkv_proj(self.attention_norm(x)).unflatten(2, (3, NUM_HEADS, -1)).unbind(2)
        attention_output = bb.parallel.context_attention(q, k, v, causal=True, mask=mask, dropout_p=0.1)
        x = x + self.out_proj(attention_output.flatten(2))
        return x + self.down_proj(bb.swiglu(self.gate_up_proj(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.lm_head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, input_ids: Tensor, mask: bb.masks.Mask) -> Tensor:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, mask)
        return self.lm_head(x)


def sample_batch(seqlen: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input IDs, target IDs and document IDs of a sequence of about four documents.

    Each document is an arithmetic progression with its own stride, which the model can infer only through attention.
    """
    document_ids = (torch.rand(1, seqlen + 1) < 4 / seqlen).cumsum(1)
    strides = torch.randint(1, 5, (seqlen + 2,))
    tokens = strides[document_ids].cumsum(1) % VOCAB_SIZE
    return tokens[:, :-1].to(device), tokens[:, 1:].to(device), document_ids[:, :-1].to(device)


def train_model(step_count: int, seqlen: int, device: torch.device) -> None:
    torch.manual_seed(0)  # all ranks must sample the same batches
    model = nn.parallel.DistributedDataParallel(Model().to(device))  # averages the gradients of the ranks
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(step_count):
        input_ids, target_ids, document_ids = sample_batch(seqlen, device)
        mask = bb.masks.documents(document_ids)  # covers the whole sequence, and is not sharded
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(bb.parallel.shard(input_ids), mask)
            loss = F.cross_entropy(logits.mT, bb.parallel.shard(target_ids))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % LOG_INTERVAL == 0 or step == step_count - 1:
            loss_sum = loss.detach()
            dist.all_reduce(loss_sum)
            if dist.get_rank() == 0:
                print(f"step {step:3}  loss {loss_sum.item() / dist.get_world_size():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=50, help="number of optimizer steps")
    parser.add_argument("--length", type=int, default=384, help="sequence length, a multiple of 2 * world size")
    args = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train_model(args.steps, args.length, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
