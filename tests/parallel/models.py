"""Tiny causal LMs and batches, and the comparison of a distributed step with that of one process."""

import copy
import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import backburn as bb
from tests.utils.causal_lms import VOCAB_SIZE, build_causal_lm
from tests.utils.tolerance import ERROR_NORMS, assert_error_within_bound

# Wide enough for FP8, with heads that 2, 3 and 4 ranks can split.
WIDE_SIZES = {"hidden_size": 144, "intermediate_size": 192, "num_attention_heads": 12, "num_key_value_heads": 12}
TP_PLAN = {
    **{f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
    **{f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
    "model.layers.*.self_attn.o_proj": RowwiseParallel(),
    "model.layers.*.mlp.down_proj": RowwiseParallel(),
}
HEAD_PLAN = {"lm_head": ColwiseParallel(output_layouts=Replicate())}


def build_fp8_model(model_type="llama", **config_overrides):
    return build_causal_lm(model_type, **WIDE_SIZES | config_overrides)


def optimize_copy(model, **options):
    bb.optimize_model(model := copy.deepcopy(model), **options)
    return model


@functools.cache
def get_world_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def make_batch(batch_size=2, seqlen=13, seed=0):
    input_ids = torch.randint(3, VOCAB_SIZE - 1, (batch_size, seqlen), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": input_ids, "labels": input_ids.clone()}


def make_rank_batches(rank_count, seed=0):
    """Return the batch of each rank. The last has no labels, so the loss is normalized by the count of all ranks."""
    batches = [make_batch(seed=seed + rank) | {"num_items_in_batch": 24} for rank in range(rank_count)]
    batches[-1]["labels"].fill_(-100)
    return batches


def apply_fsdp(model, mesh, separate_names=(), **options):
    """Shard each decoder layer, and each module in `separate_names` on its own."""
    for module in (*map(model.get_submodule, separate_names), *model.model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def gather_tensor(x):
    if hasattr(x, "placements") and x.device_mesh.ndim == 1 and hasattr(placement := x.placements[0], "split_factor"):
        # torch 2.11 cannot gather the packed gate and up weights that transformers has sharded.
        shards = [torch.empty_like(x.to_local()) for _ in range(x.device_mesh.size())]
        dist.all_gather(shards, x.to_local().contiguous(), x.device_mesh.get_group())
        parts = zip(*(shard.chunk(placement.split_factor, placement.dim) for shard in shards), strict=True)
        return torch.cat([shard for part in parts for shard in part], placement.dim)
    return x.full_tensor() if hasattr(x, "full_tensor") else x.detach().clone()


def run_step(model, *batches):
    """Return the mean loss and the mean gradients of `batches`."""
    model.zero_grad()
    losses = []
    for batch in batches:
        losses.append(model(**batch).loss)
        losses[-1].backward()  # unscaled, as on each rank, since a factor would change the rounding to FP8
    parameters = getattr(model, "module", model).named_parameters()
    sums = {name: gather_tensor(x.grad) for name, x in parameters if x.grad is not None}
    return {name: x / len(batches) for name, x in ({"loss": sum(losses).detach()} | sums).items()}


def run_recorded_step(model, *batches):
    """Also return the names of the operators that ran."""
    with bb.record_calls() as calls:
        results = run_step(model, *batches)
    return results, {call.operator for call in calls}


def run_data_parallel_step(model, mesh=None):
    """Run this rank's batch of `make_rank_batches`, and average the loss over the one-dimensional `mesh`."""
    mesh = mesh or get_world_mesh()
    results, operators = run_recorded_step(model, make_rank_batches(mesh.size())[mesh.get_local_rank()])
    dist.all_reduce(results["loss"], group=mesh.get_group())
    return results | {"loss": results["loss"] / mesh.size()}, operators


def assert_same_results(actual, expected, case=""):
    """Compare float32 results that differ only in the order of their sums."""
    assert actual.keys() == expected.keys(), case
    for name, value in expected.items():
        tolerance = 1e-7 + 2e-5 * value.nan_to_num().abs().max().item()
        torch.testing.assert_close(
            actual[name], value, rtol=0, atol=tolerance, equal_nan=True, msg=lambda x, name=name: f"{case} {name}: {x}"
        )


def assert_same_accuracy(actual, single_process, exact, dtype, case=""):
    """Apply the tolerance rule to results that each rank rounds differently, as with its own FP8 scales.

    The two errors are then independent, and their maxima over a small tensor differ by up to a factor of 3 either way.
    So the RMS error is bounded for each tensor, and the maximum error over all of them, each relative to its own RMS.
    """
    assert actual.keys() == exact.keys(), case
    compute_rms = ERROR_NORMS["RMS"]
    scales = {name: compute_rms(x).maximum(compute_rms(single_process[name] - x)) for name, x in exact.items()}
    for name, x in exact.items():
        bound = 2 * compute_rms(single_process[name] - x) + torch.finfo(dtype).eps * compute_rms(x)
        assert compute_rms(actual[name] - x) <= bound, f"{case} {name}"
    actual, single_process, exact = (
        torch.cat([results[name].double().flatten() / scale for name, scale in scales.items()])
        for results in (actual, single_process, exact)
    )
    assert_error_within_bound(case, actual, exact, single_process, exact, dtype)
