"""Count the bytes that each scheme sends in a training step, and compare them with `benchmarks/scaling.py`."""

import copy
import runpy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import backburn as bb
from tests.parallel.models import (
    HEAD_PLAN,
    TP_PLAN,
    apply_fsdp,
    build_fp8_model,
    get_world_mesh,
    make_batch,
    optimize_copy,
)
from tests.utils.distributed import run_on_ranks
from tests.utils.environment import ROOT

pytestmark = pytest.mark.xdist_group("ranks")

scaling = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/scaling.py"))
MODEL = scaling.Model(layer_count=2, hidden_size=144, intermediate_size=192, kv_size=144, vocabulary_size=96)
BATCH_SIZE = 2
SEQLEN = 24


class SentByteCounter(TorchDispatchMode):
    """Counts what this rank sends if each collective is a ring over all ranks. An unknown collective raises."""

    def __init__(self):
        super().__init__()
        self.byte_count = 0
        rank_count = dist.get_world_size()
        share = (rank_count - 1) / rank_count
        # The index of the input among the arguments, and the number of times that it is sent.
        self.rules = {
            **dict.fromkeys(("allreduce_", "all_reduce"), (0, 2 * share)),
            **dict.fromkeys(("_allgather_base_", "allgather_"), (1, rank_count - 1)),
            "all_gather_into_tensor": (0, rank_count - 1),
            "_reduce_scatter_base_": (1, share),
            "broadcast_": (0, share),
            "send": (0, 1),
            **dict.fromkeys(("recv_", "wait_tensor", "_wrap_tensor_autograd", "check_for_nan"), (0, 0)),
        }

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then runs its collectives under this mode
        if "c10d" in function.namespace:
            index, factor = self.rules[function._opname]
            self.byte_count += factor * sum(x.nbytes for x in tree_leaves(args[index]))
        return function(*args, **(kwargs or {}))


def count_step_bytes(model):
    """Return the mean over the ranks for the third step, since DDP rebuilds its buckets in the second."""
    batch = make_batch(BATCH_SIZE, SEQLEN)
    for _ in range(2 if isinstance(model, DDP) else 0):
        model(**batch).loss.backward()
    with SentByteCounter() as counter:
        model(**batch).loss.backward()
    total = torch.tensor(counter.byte_count, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def count_each_scheme():
    mesh = get_world_mesh()
    stock = build_fp8_model(head_dim=12)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    models = {
        "FSDP2": apply_fsdp(optimize_copy(stock), mesh, mp_policy=policy),
        "FP8 all-gather": apply_fsdp(optimize_copy(stock, fp8=bb.fp8.CurrentScaling()), mesh, mp_policy=policy),
    }
    bb.nn.enable_fp8_all_gather(models["FP8 all-gather"])
    stock.bfloat16()
    models |= {
        "DDP": DDP(optimize_copy(stock), broadcast_buffers=False),
        "tensor": parallelize_module(optimize_copy(stock), mesh, TP_PLAN | HEAD_PLAN),
        "stock tensor": parallelize_module(copy.deepcopy(stock), mesh, TP_PLAN | HEAD_PLAN),
        "context": optimize_copy(stock),
    }
    bb.enable_context_parallel(models["context"])
    return {name: count_step_bytes(model) for name, model in models.items()}


@pytest.mark.parametrize("world_size", [2, *(pytest.param(x, marks=pytest.mark.slow) for x in (3, 4))])
def test_sent_bytes_match_formulas(world_size):
    token_count = BATCH_SIZE * SEQLEN
    tensor_bytes = scaling.count_tensor_parallel_bytes(MODEL, world_size, token_count)
    # Without backburn, each projection reduces its own input gradient, and the head gathers the logits.
    extra_token_bytes = 2 * 3 * MODEL.layer_count * MODEL.hidden_size * 2 + MODEL.vocabulary_size * 2 - 2 * 5 * 8
    # The model and each attention call compare an 8-byte checksum, and the float32 loss is summed.
    control_bytes = (1 + MODEL.layer_count) * 8 * (world_size - 1) + 2 * scaling.count_ring_bytes(4, world_size)
    assert run_on_ranks(world_size, count_each_scheme)[0] == pytest.approx(
        {
            "DDP": scaling.count_ddp_bytes(MODEL, world_size),
            "FSDP2": scaling.count_fsdp_bytes(MODEL, world_size),
            "FP8 all-gather": scaling.count_fsdp_bytes(MODEL, world_size, gathers_in_fp8=True),
            "tensor": tensor_bytes,
            "stock tensor": tensor_bytes + scaling.count_ring_bytes(token_count * extra_token_bytes, world_size),
            "context": scaling.count_context_parallel_bytes(MODEL, world_size, token_count) + control_bytes,
        },
        rel=1e-9,
    )


def test_scaling_table_has_each_scheme_on_both_gpu_counts():
    rows = [line.split(" | ") for line in scaling.format_table().splitlines()[2:]]
    assert [row[1] for row in rows] == ["8", "64"] * 5
