"""Models from `optimize_model` under DDP and FSDP2. Each `check_*` function runs on every rank."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import backburn as bb
from tests.parallel.models import (
    apply_fsdp,
    assert_same_accuracy,
    assert_same_results,
    build_fp8_model,
    gather_tensor,
    get_world_mesh,
    make_batch,
    make_rank_batches,
    optimize_copy,
    run_data_parallel_step,
    run_recorded_step,
    run_step,
)
from tests.utils.distributed import run_checks, run_on_ranks

pytestmark = pytest.mark.xdist_group("ranks")

MIXED_PRECISION = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
PROJECTION_NAMES = "model.layers.0.self_attn.k_proj", "model.layers.1.self_attn.o_proj", "model.norm"


def check_data_parallelism(model_type):
    mesh = get_world_mesh()
    batches = make_rank_batches(mesh.size())
    stock = build_fp8_model(model_type)
    exact = run_step(stock, *batches)
    fused_names = ["lm_head", *(name for name, _ in stock.named_modules() if name.endswith(".experts"))]
    for recipe in None, bb.fp8.CurrentScaling():
        options = {"fp8": recipe, "fp8_head": recipe is not None}
        expected, expected_operators = run_recorded_step(optimize_copy(stock, **options), *batches)
        if recipe is None:
            assert_same_results(expected, exact)
        actual, operators = run_data_parallel_step(DDP(optimize_copy(stock, **options)))
        assert_same_results(actual, expected, f"DDP, {recipe}")
        assert operators == expected_operators
        for separate_names, is_sharded_first in (fused_names, False), (fused_names, True), (PROJECTION_NAMES, False):
            case = f"FSDP2, {recipe}, {separate_names=}, {is_sharded_first=}"
            model = copy.deepcopy(stock) if is_sharded_first else optimize_copy(stock, **options)
            apply_fsdp(model, mesh, separate_names)
            bb.optimize_model(model, **options)
            actual, operators = run_data_parallel_step(model)
            if recipe is not None and separate_names is PROJECTION_NAMES:  # they no longer share their scales
                assert_same_accuracy(actual, expected, exact, torch.bfloat16, case)
            else:
                assert_same_results(actual, expected, case)
            assert operators == expected_operators or separate_names is PROJECTION_NAMES, case


def check_wrapped_head():
    """The head is wrapped together with the tied embedding, or with a policy that rounds its output."""
    mesh = get_world_mesh()
    batches = make_rank_batches(mesh.size())
    stock = build_fp8_model(tie_word_embeddings=True)
    model = optimize_copy(stock)
    fully_shard([model.model.embed_tokens, model.lm_head], mesh=mesh)
    apply_fsdp(model, mesh)
    for _ in range(2):
        actual, operators = run_data_parallel_step(model)
        assert_same_results(actual, run_step(stock, *batches), "tied head")
        assert "linear_cross_entropy" in operators
    assert_same_results(*({"logits": x(batches[0]["input_ids"]).logits} for x in (model, stock)))

    stock = build_fp8_model()
    model = optimize_copy(stock)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16))
    assert_same_results(run_data_parallel_step(apply_fsdp(model, mesh))[0], run_step(stock, *batches), "output_dtype")
    hook_outputs = []
    model.lm_head.register_forward_hook(lambda _, __, y: hook_outputs.append(y))
    assert model(**batches[0]).logits is hook_outputs[0]

    model = apply_fsdp(optimize_copy(stock), mesh, ["lm_head"], mp_policy=MIXED_PRECISION)
    model.gradient_checkpointing_enable()
    expected = run_step(optimize_copy(stock).bfloat16(), *batches)
    actual, _ = run_data_parallel_step(model)
    assert_same_accuracy(actual, expected, run_step(stock, *batches), torch.bfloat16, "mixed precision")


def train_sharded_copy(stock, recipe, gathers_in_fp8):
    """Return the names of the layers that are gathered in FP8, and the results of two optimizer steps."""
    model = apply_fsdp(optimize_copy(stock, fp8=recipe), get_world_mesh(), mp_policy=MIXED_PRECISION)
    names = bb.nn.enable_fp8_all_gather(model) if gathers_in_fp8 else []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    results = []
    for _ in range(2):
        results.append(run_data_parallel_step(model)[0])
        optimizer.step()
    assert all(type(x.to_local()) is torch.Tensor and not vars(x.to_local()) for x in model.state_dict().values())
    return names, results


def check_fp8_all_gather():
    """The results have the same bits as with a 16-bit all-gather."""
    block_sizes = {"hidden_size": 128, "intermediate_size": 128 * dist.get_world_size(), "num_attention_heads": 8}
    for recipe, sizes, expected_count in (
        (bb.fp8.CurrentScaling(), {"intermediate_size": 131}, 7),  # the shards are uneven
        (bb.fp8.BlockScaling(), block_sizes | {"num_key_value_heads": 8}, 2),  # only gate and up have whole blocks
    ):
        stock = build_fp8_model(num_hidden_layers=1, **sizes)
        names, actual = train_sharded_copy(stock, recipe, gathers_in_fp8=True)
        assert len(names) == expected_count
        torch.testing.assert_close(actual, train_sharded_copy(stock, recipe, gathers_in_fp8=False)[1], rtol=0, atol=0)


def check_fp8_all_gather_errors():
    def make_sharded_layer(recipe=None):
        return fully_shard(bb.nn.Linear(16, 16, recipe=recipe), mesh=get_world_mesh())

    called_layer = make_sharded_layer()
    called_layer(torch.ones(16))
    for model, message in (
        (bb.nn.Linear(16, 16), "no FP8 linear layer under fully_shard"),
        (make_sharded_layer(bb.fp8.RowScaling()), "RowScaling, which needs the exact weight"),
        (make_sharded_layer(bb.fp8.DelayedScaling()), "DelayedScaling, which needs the exact weight"),
        (make_sharded_layer(bb.fp8.BlockScaling()), "whole 128 x 128 blocks"),
        (called_layer, "before the first forward pass"),
    ):
        with pytest.raises(ValueError, match=message):
            bb.nn.enable_fp8_all_gather(model)


def test_wrapped_head_and_fp8_all_gather():
    run_on_ranks(2, run_checks, check_wrapped_head, check_fp8_all_gather, check_fp8_all_gather_errors)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "dense_type"), [(2, "qwen3"), (3, "llama"), (4, "llama")])
def test_ddp_and_fsdp2_match_single_process(world_size, dense_type):
    checks = [functools.partial(check_data_parallelism, model_type) for model_type in (dense_type, "mixtral")]
    run_on_ranks(world_size, run_checks, *checks, check_wrapped_head, check_fp8_all_gather)


def train_from_checkpoint(model_type, recipe, directory, is_resumed):
    """Save or load the state after two steps, and return the loss and state of the third. All ranks share a batch."""
    model = optimize_copy(build_fp8_model(model_type), fp8=recipe)
    apply_fsdp(model, get_world_mesh(), ["lm_head"], mp_policy=MIXED_PRECISION)
    if isinstance(recipe, bb.fp8.CurrentScaling):
        bb.nn.enable_fp8_all_gather(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def train_step(seed):
        loss = run_step(model, make_batch(seed=seed))["loss"]
        optimizer.step()
        return {"loss": loss} | {name: gather_tensor(x) for name, x in model.state_dict().items()}

    if not is_resumed:
        train_step(0)
        train_step(1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if is_resumed:
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    else:
        dcp.save(state, checkpoint_id=directory)
    return train_step(2)


def train_each_model(directory, is_resumed):
    cases = {
        "16-bit": ("llama", None),
        "delayed scaling": ("llama", bb.fp8.DelayedScaling(history=4)),
        "experts and FP8 all-gather": ("mixtral", bb.fp8.CurrentScaling()),
    }
    return {name: train_from_checkpoint(*case, directory / name, is_resumed) for name, case in cases.items()}


@pytest.mark.slow
def test_distributed_checkpoint_resumes_on_another_world_size(tmp_path):
    uninterrupted = run_on_ranks(2, train_each_model, tmp_path, False)[0]
    for resumed in run_on_ranks(3, train_each_model, tmp_path, True):
        for name, expected in uninterrupted.items():
            assert_same_results(resumed[name], expected, name)
