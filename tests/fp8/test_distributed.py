"""FP8 modules under DDP, FSDP2 and other multi-process setups. Each `check_*` function runs on every rank."""

import copy
import inspect
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import backburn as bb
from tests.utils.distributed import run_on_ranks
from tests.utils.environment import mark_slow

DELAYED = bb.fp8.DelayedScaling(history=4)


def make_model(recipe=DELAYED):
    torch.manual_seed(0)
    return nn.Sequential(bb.nn.NormMLP(32, 48, recipe=recipe), bb.nn.Linear(32, 32, recipe=recipe))


def apply_fsdp(module):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for submodule in (*module, module):
        fully_shard(submodule, mesh=mesh)
    return module


def make_batch(step, rank):
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(10 * step + rank)) * (1 + rank)


def train_model(module, steps, ranks):
    """Return the state dict after training. One process emulates several `ranks` by accumulating their batches."""
    optimizer = torch.optim.SGD(module.parameters(), 2**-4)
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            module(make_batch(step, rank)).square().mean().backward()
        for parameter in module.parameters():
            parameter.grad /= len(ranks)
        optimizer.step()
    return gather_state_dict(module)


def gather_state_dict(module):
    state = get_model_state_dict(module)
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for name, x in state.items()}


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def check_training_matches_single_process(recipe):
    with mock.patch.object(dist, "is_initialized", return_value=False):
        expected = train_model(make_model(recipe), range(3), range(2))
    for wrap in (DDP, apply_fsdp):
        assert_equal(train_model(wrap(make_model(recipe)), range(3), [dist.get_rank()]), expected)


@pytest.mark.parametrize(
    "recipe",
    [DELAYED, *map(mark_slow, (bb.fp8.CurrentScaling(), bb.fp8.RowScaling(), bb.fp8.BlockScaling()))],
    ids=lambda recipe: type(recipe).__name__,
)
def test_ddp_and_fsdp2_match_single_process(recipe):
    run_on_ranks(2, check_training_matches_single_process, recipe)


def check_accumulation_without_no_sync():
    def rename_after_wrapping(layer):
        wrapped = DDP(nn.Sequential(layer, nn.BatchNorm1d(32)))
        wrapped.module[0] = nn.Sequential(layer)  # as compiling a block does
        return wrapped

    def convert_after_wrapping(_):
        wrapped = DDP(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)))
        bb.nn.to_fp8(wrapped.module, DELAYED, include="0")
        return wrapped

    wrap_functions = DDP, lambda layer: DDP(nn.Sequential(layer)), rename_after_wrapping, convert_after_wrapping
    for wrap, method in itertools.product(wrap_functions, ("__call__", "forward")):
        wrapped = wrap(make_model()[1])
        for amax in (1.0 + 6 * dist.get_rank(), 1.0):
            getattr(wrapped, method)(torch.full((16, 32), amax)).sum().backward()
        torch.optim.SGD(wrapped.parameters()).step()
        [layer] = [module for module in wrapped.modules() if isinstance(module, bb.nn.Linear)]
        assert layer.fp8_scale[0] == 448 / 7


def test_ddp_keeps_the_amax_of_every_rank_and_micro_batch():
    run_on_ranks(2, check_accumulation_without_no_sync)


def check_resume_from_rank_0():
    ranks = [dist.get_rank()]
    uninterrupted = DDP(make_model())
    resumed = make_model()
    saved = train_model(uninterrupted, range(2), ranks)
    if dist.get_rank() == 0:
        resumed.load_state_dict(saved)
    assert_equal(train_model(DDP(resumed), [2], ranks), train_model(uninterrupted, [2], ranks))


def test_ddp_broadcasts_state_when_it_wraps_a_model():
    run_on_ranks(2, check_resume_from_rank_0)


def check_different_creation_order():
    ranks = [dist.get_rank()]
    reversed_model = nn.Sequential(*reversed(make_model()))
    expected = train_model(DDP(copy.deepcopy(reversed_model)), [0], ranks)  # a copy creates its layers in module order
    module = copy.deepcopy(reversed_model) if dist.get_rank() else reversed_model
    assert_equal(train_model(DDP(module), [0], ranks), expected)


def test_ddp_matches_layers_created_in_different_orders():
    run_on_ranks(2, check_different_creation_order)


def check_layer_order_validation():
    reversed_model = nn.Sequential(*reversed(make_model()))
    with pytest.raises(ValueError, match="in different orders"):
        train_model(apply_fsdp(copy.deepcopy(reversed_model) if dist.get_rank() else reversed_model), [0], [0])
    parameters = list(DDP(module := make_model()).parameters())
    module(make_batch(0, dist.get_rank()))
    torch.optim.SGD(parameters[:: -1 if dist.get_rank() else 1]).step()  # the order of a list made from a set can vary
    return module[1].fp8_scale


def test_different_layer_orders_raise_only_without_ddp():
    assert_equal(*run_on_ranks(2, check_layer_order_validation))


def check_other_buffers_are_broadcast():
    wrapped = DDP(nn.Sequential(make_model(), norm := nn.BatchNorm1d(32).eval()))
    norm.running_mean.fill_(dist.get_rank())
    wrapped(make_batch(0, 0))
    assert not norm.running_mean.any()


def test_ddp_still_broadcasts_other_buffers():
    run_on_ranks(2, check_other_buffers_are_broadcast)


def check_per_rank_scales():
    layer = make_model(bb.fp8.DelayedScaling(reduce_amax=False))[1]
    amax = 1.0 + 6 * dist.get_rank()
    wrapped = DDP(layer)
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(2):
        optimizer.step()
        wrapped(torch.full((16, 32), amax)).sum().backward()
    assert layer.fp8_scale[0] == 448 / amax


def test_ddp_keeps_per_rank_scales_without_reduce_amax():
    run_on_ranks(2, check_per_rank_scales)


def check_two_compiled_forwards():
    gradients = []
    for wrapped in (DDP(make_model()), torch.compile(DDP(make_model()), backend="aot_eager")):
        sum(wrapped(make_batch(step, dist.get_rank())).square().mean() for step in range(2)).backward()
        gradients.append([parameter.grad for parameter in wrapped.parameters()])
    assert_equal(*gradients)


@pytest.mark.slow
def test_compiled_ddp_allows_two_forwards_before_backward():
    run_on_ranks(2, check_two_compiled_forwards)


def check_compiled_ddp_call():
    x = make_batch(0, dist.get_rank())
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        wrapped = DDP(make_model()[1])
        assert_equal(torch.compile(lambda: wrapped(x), backend="aot_eager", fullgraph=True)(), make_model()[1](x))


@pytest.mark.slow
def test_ddp_call_compiles_without_graph_breaks():
    run_on_ranks(2, check_compiled_ddp_call)


def check_zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    module = make_model()
    optimizer = ZeroRedundancyOptimizer(module.parameters(), torch.optim.SGD, lr=2**-4)
    for step in range(2):
        optimizer.zero_grad()
        module(make_batch(step, 0)).square().mean().backward()
        optimizer.step()
    assert_equal(gather_state_dict(module), train_model(make_model(), range(2), [0]))


def test_zero_redundancy_optimizer_updates_scales_once():
    run_on_ranks(2, check_zero_redundancy_optimizer)


def check_amax_reduction():
    rank = dist.get_rank()
    module = make_model()
    optimizer = torch.optim.SGD(module.parameters())
    optimizer.step()
    module[1](make_batch(0, rank) * (torch.nan if rank == 1 else 1)).sum().backward()
    module[0](make_batch(0, rank))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert all_reduce.call_count == 1
    assert module[1].fp8_scale[0] == 0  # a NaN on one rank keeps the old scale on all ranks
    assert module[0].up.fp8_scale[0] > 0

    stage = make_model()[rank % 2 :]
    with pytest.raises(ValueError, match="ranks hold from 1 to 3 layers"):
        torch.optim.SGD(stage.parameters()).step()
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    layer = make_model(bb.fp8.DelayedScaling(group=groups[rank % 2]))[1]
    scale = train_model(layer, [0], [rank])["fp8_scale"][0]
    group_ranks = [1] if rank == 1 else [0, 2]
    assert scale == torch.tensor(448.0) / max(make_batch(0, peer).abs().max() for peer in group_ranks)
    return gather_state_dict(module[0])


def test_one_collective_reduces_every_amax():
    first, *others = run_on_ranks(3, check_amax_reduction)
    for other in others:
        assert_equal(other, first)


def train_and_save(directory):
    module = apply_fsdp(make_model())
    state = train_model(module, range(3), [dist.get_rank()])
    dcp.save(get_model_state_dict(module), checkpoint_id=directory)
    return state


def load_checkpoint(directory):
    module = apply_fsdp(make_model())
    dcp.load(state := get_model_state_dict(module), checkpoint_id=directory)
    set_model_state_dict(module, state)
    return gather_state_dict(module)


def test_distributed_checkpoint_loads_with_another_world_size(tmp_path):
    saved = run_on_ranks(2, train_and_save, tmp_path)[1]
    assert saved["1.fp8_scale"].all()
    for loaded in run_on_ranks(3, load_checkpoint, tmp_path):
        assert_equal(loaded, saved)


def test_delayed_scaling_replaces_no_method_of_ddp():
    make_model()
    modules = {method.__module__ for method in vars(DDP).values() if inspect.isfunction(method)}
    assert not any(module.startswith("backburn") for module in modules)


def check_loaded_per_rank_scales():
    amax = 1.0 + 6 * dist.get_rank()
    for method in ("__call__", "forward"):
        layer = make_model(bb.fp8.DelayedScaling(history=4, reduce_amax=False))[1]
        wrapped = DDP(layer)
        layer.load_state_dict(layer.state_dict() | {"fp8_scale": torch.full((3,), amax)})
        getattr(wrapped, method)(torch.full((16, 32), amax)).sum().backward()
        assert layer.fp8_scale[0] == amax

        layer = make_model(bb.fp8.DelayedScaling(history=4, reduce_amax=False))[1]
        wrapped = DDP(layer)
        optimizer = torch.optim.SGD(layer.parameters())
        for _ in range(2):
            optimizer.step()
            getattr(wrapped, method)(torch.full((16, 32), amax)).sum().backward()
        assert layer.fp8_scale[0] == 448 / amax


def test_ddp_keeps_per_rank_scales_after_loading_and_in_direct_forward_calls():
    run_on_ranks(2, check_loaded_per_rank_scales)


def check_unwrapped_pipeline_stages():
    rank = dist.get_rank()
    stage = make_model()  # both ranks use the same seed, so only the gradients differ
    stage(make_batch(0, rank)).sum().backward()
    with pytest.raises(ValueError, match="different weights or gradients"):
        torch.optim.SGD(stage.parameters(), lr=0).step()

    stage = make_model()
    optimizer = torch.optim.SGD(stage.parameters(), lr=0)
    optimizer.step()  # without gradients, as torch.distributed.checkpoint initializes an optimizer
    stage(make_batch(0, rank)).sum().backward()
    with pytest.raises(ValueError, match="different weights or gradients"):
        [optimizer.step() for _ in range(3)]

    layer = make_model(bb.fp8.DelayedScaling(group=dist.group.WORLD))[1]
    assert train_model(layer, [0], [rank])["fp8_scale"][0] == torch.tensor(448.0) / make_batch(0, 1).abs().max()


def test_pipeline_stages_with_equal_layer_counts_raise():
    run_on_ranks(2, check_unwrapped_pipeline_stages)


def check_wrapped_pipeline_stages():
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))["data"]
    amax = max(make_batch(0, peer).abs().max() for peer in mesh.mesh.tolist())
    for wrapped in (DDP(make_model()[1], process_group=mesh.get_group()), fully_shard(make_model()[1], mesh=mesh)):
        assert train_model(wrapped, [0], [rank])["fp8_scale"][0] == torch.tensor(448.0) / amax


def test_wrapped_pipeline_stages_share_amax_within_their_data_parallel_group():
    run_on_ranks(4, check_wrapped_pipeline_stages)


def check_layer_that_ddp_ignores():
    module = nn.Sequential(make_model()[1], make_model()[1])
    module._ddp_params_and_buffers_to_ignore = ["1.weight", "1.bias"]  # as for each rank's own expert
    wrapped = DDP(module)
    wrapped(make_batch(0, dist.get_rank())).square().sum().backward()
    with pytest.raises(ValueError, match="different weights or gradients"):
        torch.optim.SGD(module.parameters()).step()


def test_layers_that_ddp_does_not_replicate_raise():
    run_on_ranks(2, check_layer_that_ddp_ignores)
