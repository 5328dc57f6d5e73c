"""Models from `optimize_model` under tensor and expert parallelism. Each `check_*` function runs on every rank."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module

import backburn as bb
from tests.parallel.models import (
    HEAD_PLAN,
    TP_PLAN,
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

RECIPES = bb.fp8.CurrentScaling(), bb.fp8.RowScaling(), bb.fp8.BlockScaling(), bb.fp8.DelayedScaling(history=4)


def check_parallelize_module():
    """The biases and the uneven shards of the MLP and the head test the reproduced hooks."""
    batch = make_batch()
    stock = build_fp8_model(attention_bias=True, mlp_bias=True, vocab_size=97, intermediate_size=193)
    exact = run_step(stock, batch)
    for is_sharded_first in False, True:
        for recipe in None, *RECIPES:
            case = f"{recipe}, {is_sharded_first=}"
            model = copy.deepcopy(stock) if is_sharded_first else optimize_copy(stock, fp8=recipe)
            parallelize_module(model, get_world_mesh(), TP_PLAN | HEAD_PLAN)
            report = bb.optimize_model(model, fp8=recipe)
            assert report.replaced["loss"] == ["lm_head"], case
            actual, operators = run_recorded_step(model, batch)
            single_model = optimize_copy(stock, fp8=recipe)
            expected, expected_operators = run_recorded_step(single_model, batch)
            assert operators >= expected_operators, case
            if recipe is None:
                assert_same_results(actual, exact, case)
                continue
            assert len(report.replaced["FP8"]) == 14, case
            if isinstance(recipe, bb.fp8.DelayedScaling):
                for module in model, single_model:
                    torch.optim.SGD(module.parameters(), lr=0, foreach=False).step()
                # The weight's scale comes from its amax over all shards.
                scales = (x.model.layers[0].mlp.up_proj.fp8_scale[1] for x in (model, single_model))
                assert torch.equal(*scales), case
                # With equal scales, a shard is rounded like the whole tensor.
                single_model.load_state_dict({name: gather_tensor(x) for name, x in model.state_dict().items()})
                actual, expected = run_step(model, batch), run_step(single_model, batch)
            assert_same_accuracy(actual, expected, exact, torch.bfloat16, case)


def check_hooks_and_outputs():
    batch = make_batch()
    stock = build_fp8_model()
    exact = run_step(stock, batch)
    model = parallelize_module(optimize_copy(stock), get_world_mesh(), TP_PLAN | HEAD_PLAN)
    assert model(**batch).logits is None
    with torch.no_grad():
        assert_same_results(*({"logits": x(**batch).logits} for x in (model, stock)))
    with pytest.raises(ValueError, match="target must be equal on all ranks"):
        model(**make_batch(seed=dist.get_rank()))

    model.gradient_checkpointing_enable()
    assert_same_results(run_step(model, batch), exact, "checkpointing")
    hooked_layers = []
    for layer in model.lm_head, model.model.layers[0].self_attn.k_proj, model.model.layers[1].mlp.down_proj:
        layer.register_forward_hook(lambda layer, *_: hooked_layers.append(layer))
    assert_same_results(run_step(model, batch), exact, "hooks")
    assert len(set(hooked_layers)) == 3


def load_distributed_model(directory, size_name, has_experts, **options):
    """Experts are sharded too. transformers 5.17 has no `ep_size`, and shards the intermediate size of each expert."""
    config_class = transformers.distributed.DistributedConfig
    size_names = (size_name, "ep_size") if has_experts and hasattr(config_class, "ep_size") else (size_name,)
    config = config_class(**dict.fromkeys(size_names, dist.get_world_size()), **options)
    return transformers.AutoModelForCausalLM.from_pretrained(directory, distributed_config=config).train()


def check_tp_plan(directory):
    batch = make_batch()
    stock = transformers.AutoModelForCausalLM.from_pretrained(directory).train()
    exact = run_step(stock, batch)
    is_dense = hasattr(stock.model.layers[0].mlp, "up_proj")
    for recipe in None, bb.fp8.CurrentScaling():
        fp8_options = {"fp8": recipe, "fp8_head": recipe is not None}
        model = load_distributed_model(directory, "tp_size", has_experts=not is_dense, tp_plan="auto")
        sharded_names = [
            "lm_head.weight",
            f"model.layers.0.mlp.{'up_proj.weight' if is_dense else 'experts.down_proj'}",
        ]
        assert all(not model.get_parameter(name).placements[0].is_replicate() for name in sharded_names)
        report = bb.optimize_model(model, **fp8_options)
        actual, operators = run_recorded_step(model, batch)
        assert operators >= run_recorded_step(optimize_copy(stock, **fp8_options), batch)[1], operators
        if recipe is None:
            assert_same_results(actual, exact, directory.name)
            continue
        single_model = copy.deepcopy(stock)
        assert report.fp8_fraction == bb.optimize_model(single_model, **fp8_options).fp8_fraction
        assert_same_accuracy(actual, run_step(single_model, batch), exact, torch.bfloat16, directory.name)
        # transformers passes local shards to the layers' `forward` here.
        with torch.inference_mode():
            logits = [{"logits": x.eval()(batch["input_ids"]).logits} for x in (model, single_model, stock)]
        assert_same_accuracy(*logits, torch.bfloat16, directory.name)
        assert not torch.allclose(logits[0]["logits"], logits[2]["logits"], atol=1e-3)


def check_fsdp_plan(directory):
    """Each rank has its own batch, so expert parallelism exchanges the tokens."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(directory).train()
    model = load_distributed_model(directory, "fsdp_size", has_experts=True)
    bb.optimize_model(model)
    actual, operators = run_data_parallel_step(model)
    assert_same_results(actual, run_step(stock, *make_rank_batches(dist.get_world_size())))
    assert {"moe", "linear_cross_entropy"} <= operators


def check_fsdp_with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    batches = make_rank_batches(2)
    stock = build_fp8_model()
    exact = run_step(stock, *batches)
    for recipe in None, bb.fp8.CurrentScaling():
        model = parallelize_module(optimize_copy(stock, fp8=recipe), mesh["tp"], TP_PLAN | HEAD_PLAN)
        apply_fsdp(model, mesh["dp"], ["lm_head"])
        if recipe is not None:
            assert len(bb.nn.enable_fp8_all_gather(model)) == 14
        actual, operators = run_data_parallel_step(model, mesh["dp"])
        assert "linear_cross_entropy" in operators
        if recipe is None:
            assert_same_results(actual, exact)
        else:
            assert_same_accuracy(actual, run_step(optimize_copy(stock, fp8=recipe), *batches), exact, torch.bfloat16)


def make_tp_plan_check(directory, model_type, **config_overrides):
    build_fp8_model(model_type, **config_overrides).save_pretrained(directory / model_type)
    return functools.partial(check_tp_plan, directory / model_type)


def test_tp_plan_and_hooks(tmp_path):
    run_on_ranks(2, run_checks, make_tp_plan_check(tmp_path, "llama"), check_hooks_and_outputs)


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "dense_type"), [(2, "qwen3"), (3, "llama"), (4, "gemma2")])
def test_tensor_parallelism_matches_single_process(world_size, dense_type, tmp_path):
    checks = [check_parallelize_module, make_tp_plan_check(tmp_path, dense_type)]
    checks.append(make_tp_plan_check(tmp_path, "mixtral", num_local_experts=12))
    checks.append(functools.partial(check_fsdp_plan, tmp_path / "mixtral"))
    run_on_ranks(world_size, run_checks, *checks, *([check_fsdp_with_tensor_parallelism] if world_size == 4 else []))
