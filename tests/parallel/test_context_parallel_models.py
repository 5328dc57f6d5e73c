"""`enable_context_parallel`. Each `check_*` function runs on every rank."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import backburn as bb
from tests.parallel.models import (
    TP_PLAN,
    apply_fsdp,
    assert_same_accuracy,
    assert_same_results,
    build_fp8_model,
    get_world_mesh,
    make_batch,
    run_recorded_step,
    run_step,
)
from tests.utils.causal_lms import build_causal_lm
from tests.utils.distributed import run_checks, run_on_ranks
from tests.utils.environment import ROOT

DOCUMENT_LENGTHS = 5, 1, 9, 4


def make_parallel_copy(stock, steps=(bb.enable_context_parallel,)):
    model = copy.deepcopy(stock)
    for step in steps:
        step(model)
    return model


def make_packed_batch(seed=0):
    """Return one row of packed documents, and the arguments with which a stock model separates them."""
    batch = make_batch(1, sum(DOCUMENT_LENGTHS), seed)
    batch["position_ids"] = torch.cat([torch.arange(length) for length in DOCUMENT_LENGTHS])[None]
    batch["labels"][batch["position_ids"] == 0] = -100
    return batch, batch | {"use_cache": False}


def check_packed_training():
    stock = build_causal_lm("llama")
    batch, stock_batch = make_packed_batch()
    model = DDP(make_parallel_copy(stock, (bb.optimize_model, bb.enable_context_parallel)))
    shard_lengths = []
    model.module.model.embed_tokens.register_forward_hook(lambda _, __, y: shard_lengths.append(y.shape[1]))
    assert_same_results(run_step(model, batch), run_step(stock, stock_batch))
    assert shard_lengths == [10]
    with pytest.raises(ValueError, match=r"disagree on .* input_ids"):
        model(**make_batch(seed=dist.get_rank()))


def test_packed_training_matches_single_process():
    run_on_ranks(2, run_checks, check_packed_training, check_mesh_errors)


def make_batch_cases():
    """Return the batch of the parallel model and that of the stock model, for each case."""
    packed, stock_packed = make_packed_batch()
    offsets = torch.tensor([0, *DOCUMENT_LENGTHS]).cumsum(0).int()
    is_valid = (torch.arange(13) >= torch.tensor([[0], [3]])) & (torch.arange(13) < torch.tensor([[9], [13]]))
    batch = make_batch()
    padded_labels = batch["labels"].where(is_valid & is_valid.roll(1, 1), -100)
    shared_batches = {
        "two tokens": make_batch(seqlen=2),
        "divisible length": make_batch(seqlen=24),
        "padding": batch | {"attention_mask": is_valid.long(), "labels": padded_labels},
        "labels on one rank": batch | {"labels": batch["labels"].where(torch.arange(13) < 2, -100)},
        "no labels": batch | {"labels": torch.full((2, 13), -100)},
        "num_items_in_batch": batch | {"num_items_in_batch": torch.tensor(50)},
        "shift_labels": batch | {"shift_labels": batch["labels"].flip(1)},
    }
    return {name: (x, x) for name, x in shared_batches.items()} | {
        "position_ids": (packed, stock_packed),
        "offsets": (packed | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}, stock_packed),
        "seq_idx": (packed | {"seq_idx": (packed["position_ids"] == 0).cumsum(1)}, stock_packed),
    }


def check_batches_and_outputs():
    stock = build_causal_lm("llama")
    enable, optimize = bb.enable_context_parallel, bb.optimize_model
    for steps in (enable, enable), (optimize, enable), (enable, optimize):
        model = make_parallel_copy(stock, steps)
        wrapped = DDP(model)
        for name, (batch, stock_batch) in make_batch_cases().items():
            assert_same_results(run_step(wrapped, batch), run_step(stock, stock_batch), f"{name}, {steps}")
        assert (model(**make_batch()).logits is None) == (optimize in steps)

        input_ids = make_batch()["input_ids"]
        results = []
        for module in wrapped, stock:  # a loss that the caller computes from the outputs
            module.zero_grad()
            output = module(input_ids, output_hidden_states=True)
            (output.logits.square().mean() + output.hidden_states[1].square().mean()).backward()
            gradients = {str(index): x.grad for index, x in enumerate(module.parameters())}
            results.append({"logits": output.logits, "hidden": output.hidden_states[-1]} | gradients)
        assert_same_results(*results)
        with torch.no_grad():
            inputs_embeds = stock.model.embed_tokens(input_ids)
            (logits,) = copy.deepcopy(model).eval()(inputs_embeds=inputs_embeds, logits_to_keep=3, return_dict=False)
        assert_same_results({"logits": logits}, {"logits": results[1]["logits"][:, -3:]})


def check_architectures():
    batch, _ = make_packed_batch()
    # Not every stock model separates packed documents, so it gets one at a time. `run_step` averages them.
    mean_label_count = sum(DOCUMENT_LENGTHS) / len(DOCUMENT_LENGTHS) - 1
    documents = [
        {"input_ids": x, "labels": x, "num_items_in_batch": mean_label_count}
        for x in batch["input_ids"].split(DOCUMENT_LENGTHS, 1)
    ]
    for model_type in "qwen3", "gemma2", "gpt_oss", "mixtral", "gpt2":  # with windows, softcap, sinks and experts
        stock = build_causal_lm(model_type)
        model = make_parallel_copy(stock, (bb.optimize_model, bb.enable_context_parallel))
        model.gradient_checkpointing_enable()
        assert_same_results(run_step(DDP(model), batch), run_step(stock, *documents), model_type)


def check_lora():
    import peft

    stock = build_causal_lm("llama")
    batch, stock_batch = make_packed_batch()
    models = []
    for model in make_parallel_copy(stock, (bb.optimize_model, bb.enable_context_parallel)), stock:
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)))
    assert_same_results(run_step(DDP(models[0]), batch), run_step(models[1], stock_batch))
    with pytest.raises(ValueError, match="does not support a cache"):  # PEFT does not bypass context parallelism
        models[0](**batch, use_cache=True)


@pytest.mark.slow
def test_lora_matches_single_process():
    run_on_ranks(2, check_lora)


def check_errors():
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    for model, message in (
        (build_causal_lm("lfm2_moe"), "mixes tokens outside attention"),
        (build_causal_lm("mamba"), "mixes tokens outside attention"),
        (build_causal_lm("bloom"), "position_ids"),
        (build_causal_lm("llama", rope_parameters=rope_parameters), "rope_type 'dynamic'"),
    ):
        with pytest.raises(ValueError, match=message):
            bb.enable_context_parallel(model)
    stock = build_causal_lm("llama")
    with pytest.raises(TypeError, match="model must be a transformers causal LM"):
        bb.enable_context_parallel(DDP(copy.deepcopy(stock)))

    model = make_parallel_copy(stock)
    with pytest.raises(ValueError, match="another group"):
        bb.enable_context_parallel(model, dist.new_group())
    batch = make_batch()
    for arguments, message in (
        ({"use_cache": True}, "does not support a cache"),
        ({"past_key_values": transformers.DynamicCache()}, "does not support a cache"),
        ({"attention_mask": torch.ones(2, 1, 13, 13)}, "attention_mask of shape"),
        ({"pixel_values": torch.ones(2)}, "cannot shard the argument pixel_values"),
        ({"output_router_logits": True}, "output_router_logits"),
        ({"logits_to_keep": 1}, "logits_to_keep"),
        ({"labels": batch["labels"].flip(1)}, "disagree on .* labels"),
        ({"labels": None}, "disagree on .* arguments"),
    ):
        with pytest.raises(ValueError, match=message):  # only one rank has the invalid argument
            model(**batch | (arguments if dist.get_rank() == 1 else {}))
    with pytest.raises(ValueError, match="does not support a cache"):
        model.generate(batch["input_ids"], max_new_tokens=1)
    assert_same_results(run_step(DDP(model), batch), run_step(stock, batch))  # the ranks are still in step
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="needs backburn's attention"):
        model(**batch)


def check_mesh_errors():
    stock = build_fp8_model()
    model = parallelize_module(make_parallel_copy(stock), get_world_mesh(), TP_PLAN)
    with pytest.raises(ValueError, match=r"q_proj is tensor-parallel over .* use separate mesh dimensions"):
        model(**make_batch())
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "cp"))
    with pytest.raises(ValueError, match="must include the context-parallel ranks"):
        apply_fsdp(make_parallel_copy(stock), mesh["dp"])(**make_batch())


def check_fsdp():
    """Four ranks form two context-parallel groups, each with its own batch."""
    group_count = 2 if dist.get_world_size() == 4 else 1
    mesh = init_device_mesh("cpu", (group_count, dist.get_world_size() // group_count), mesh_dim_names=("dp", "cp"))
    batches, stock_batches = zip(*map(make_packed_batch, range(group_count)), strict=True)
    stock = build_fp8_model()
    exact = run_step(stock, *stock_batches)
    for recipe in None, bb.fp8.CurrentScaling():
        optimized = copy.deepcopy(stock)
        bb.optimize_model(optimized, fp8=recipe)
        expected = run_step(optimized, *batches)
        for fsdp_mesh, is_sharded_first in (mesh, False), (init_device_mesh("cpu", (mesh.size(),)), True):
            model = copy.deepcopy(optimized)
            if is_sharded_first:
                apply_fsdp(model, fsdp_mesh, ("lm_head",))
            bb.enable_context_parallel(model, mesh.get_group("cp"))
            if not is_sharded_first:
                apply_fsdp(model, fsdp_mesh)
            actual, operators = run_recorded_step(model, batches[mesh.get_local_rank("dp")])
            assert "linear_cross_entropy" in operators
            dist.all_reduce(actual["loss"], group=mesh.get_group("dp"))
            actual["loss"] /= group_count
            if recipe is None:
                assert_same_results(actual, exact)
            else:
                assert_same_accuracy(actual, expected, exact, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_context_parallel_model(world_size):
    checks = check_batches_and_outputs, check_architectures, check_errors, check_mesh_errors, check_fsdp
    run_on_ranks(world_size, run_checks, *checks)


def check_compilation():
    stock = build_causal_lm("mistral")
    batch, stock_batch = make_packed_batch()
    expected = run_step(stock, stock_batch)
    model = make_parallel_copy(stock, (bb.optimize_model, bb.enable_context_parallel))
    wrapped = DDP(model)
    model.compile(backend="aot_eager")
    assert_same_results(run_step(wrapped, batch), expected, "compiled model")
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    assert_same_results(run_step(wrapped, batch), expected, "compiled layers")


@pytest.mark.slow
def test_compiled_model_matches_single_process():
    run_on_ranks(2, check_compilation)


def run_example(*options):
    example = runpy.run_path(ROOT / "examples/train_distributed.py")
    args = example["make_parser"]().parse_args(["--steps=2", "--length=37", *options])
    return example["train_model"](torch.device("cpu"), args)


@pytest.mark.slow
def test_example_losses_do_not_depend_on_the_mesh(tmp_path):
    expected = run_on_ranks(1, run_example, "--steps=4")[0]
    assert expected[-1] < expected[0]
    losses = run_on_ranks(4, run_example, "--context-size=2", "--tensor-size=2", f"--checkpoint={tmp_path}")[0]
    losses += run_on_ranks(3, run_example, f"--checkpoint={tmp_path}")[0]
    assert losses == pytest.approx(expected, rel=1e-4)


def test_missing_process_group_raises():
    with pytest.raises(ValueError, match="init_process_group"):
        bb.enable_context_parallel(torch.nn.Identity())
