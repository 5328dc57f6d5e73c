"""Train a small language model on packed documents with FSDP2, context parallelism and tensor parallelism.

    torchrun --standalone --nproc-per-node 4 examples/train_distributed.py --context-size 2

The ranks that context and tensor parallelism leave split the batch. Each rank uses one GPU if there are enough, and
otherwise the CPU. Up to rounding, the losses do not depend on the mesh. With --checkpoint, a later run continues
the training, on any mesh.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import backburn as bb

VOCAB_SIZE = 64
BATCH_SIZE = 24
LOG_INTERVAL = 5
MODEL_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
ATTENTION_PLAN = {"[qkv]_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
MLP_PLAN = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}


def sample_batch(seqlen: int) -> dict[str, Tensor]:
    """Return rows of about four documents. Each is an arithmetic progression with its own stride."""
    is_start = torch.rand(BATCH_SIZE, seqlen) < 4 / seqlen
    indices = torch.arange(seqlen)
    position_ids = indices - indices.where(is_start, 0).cummax(1).values
    strides = torch.randint(1, 5, (BATCH_SIZE, seqlen + 1)).gather(1, is_start.cumsum(1))
    input_ids = strides.cumsum(1) % VOCAB_SIZE
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": input_ids.where(position_ids > 0, -100)}


def build_model(device: torch.device, mesh: DeviceMesh, *, moe: bool, fp8: bool) -> torch.nn.Module:
    """`mesh` has the dimensions "dp", "cp" and "tp"."""
    torch.manual_seed(0)  # all ranks must build the same model
    config_class = transformers.MixtralConfig if moe else transformers.LlamaConfig
    config = config_class(vocab_size=VOCAB_SIZE, num_hidden_layers=2, **MODEL_SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    bb.optimize_model(model, fp8=bb.fp8.CurrentScaling() if fp8 else None)
    data_size, context_size, tensor_size = mesh.shape
    if context_size > 1:
        bb.enable_context_parallel(model, mesh.get_group("cp"))

    # FSDP2 must average the gradients over the ranks of both data and context parallelism.
    mesh = init_device_mesh(device.type, (data_size * context_size, tensor_size), mesh_dim_names=("fsdp", "tp"))
    if tensor_size > 1:
        parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
        for layer in model.model.layers:
            parallelize_module(layer.self_attn, mesh["tp"], ATTENTION_PLAN)
            if not moe:
                parallelize_module(layer.mlp, mesh["tp"], MLP_PLAN)
    policy = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["fsdp"], mp_policy=policy)
    if fp8 and mesh["fsdp"].size() > 1:
        bb.nn.enable_fp8_all_gather(model)
    return model


def get_training_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def load_checkpoint(model: torch.nn.Module, optimizer: torch.optim.Optimizer, directory: Path) -> int:
    """Return the number of the next step."""
    state = get_training_state(model, optimizer, step=0)
    dcp.load(state, checkpoint_id=directory)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return state["step"]


def train_model(device: torch.device, args: argparse.Namespace) -> list[float]:
    """Return the loss of each step."""
    data_size, remainder = divmod(dist.get_world_size(), args.context_size * args.tensor_size)
    if remainder or BATCH_SIZE % data_size:
        raise ValueError(f"world size / (context size * tensor size) must be an integer that divides {BATCH_SIZE}")
    mesh_shape = data_size, args.context_size, args.tensor_size
    mesh = init_device_mesh(device.type, mesh_shape, mesh_dim_names=("dp", "cp", "tp"))
    model = build_model(device, mesh, moe=args.moe, fp8=args.fp8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)  # the parameters are on two meshes
    has_checkpoint = args.checkpoint is not None and (args.checkpoint / ".metadata").exists()
    first_step = load_checkpoint(model, optimizer, args.checkpoint) if has_checkpoint else 0

    losses = []
    steps = range(first_step, first_step + args.steps)
    for step in steps:
        torch.manual_seed(step)  # all ranks must sample the same batch
        batch = sample_batch(args.length)
        mean_label_count = int((batch["labels"] != -100).sum()) / data_size
        # The ranks of one context-parallel group get the same rows, with their whole length.
        rows = {name: x.chunk(data_size)[mesh.get_local_rank("dp")].to(device) for name, x in batch.items()}
        loss = model(**rows, num_items_in_batch=mean_label_count, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss_sum = loss.detach()
        dist.all_reduce(loss_sum, group=mesh.get_group("dp"))
        losses.append(loss_sum.item() / data_size)
        if dist.get_rank() == 0 and (step % LOG_INTERVAL == 0 or step == steps[-1]):
            print(f"step {step:3}  loss {losses[-1]:.4f}")
    if args.checkpoint is not None:
        dcp.save(get_training_state(model, optimizer, steps.stop), checkpoint_id=args.checkpoint)
    return losses


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="number of optimizer steps")
    parser.add_argument("--length", type=int, default=101, help="sequence length")
    parser.add_argument("--context-size", type=int, default=1, help="number of ranks that share a sequence")
    parser.add_argument("--tensor-size", type=int, default=1, choices=(1, 2, 4), help="number of ranks per weight")
    parser.add_argument("--moe", action="store_true", help="train a Mixtral instead of a Llama")
    parser.add_argument(
        "--fp8", action="store_true", help="run the projections in FP8, and gather their weights in FP8"
    )
    parser.add_argument("--checkpoint", type=Path, help="directory to resume from, and to save to at the end")
    return parser


def main() -> None:
    args = make_parser().parse_args()
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train_model(device, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
