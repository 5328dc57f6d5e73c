"""The `steps` suites, at tiny sizes. No test asserts a speed."""

import functools
import itertools
import sys
import types

import pytest
import torch

from backburn.bench.case import assert_relative_error
from backburn.bench.results import BenchmarkRun, Measurement
from backburn.bench.steps import baseline_attention, kernel_profile, layer, stacks, suites, worker, workloads
from backburn.bench.steps.summary import format_summary_rows
from backburn.bench.steps.timing import make_step, measure_step
from backburn.bench.steps.verification import verify_step
from backburn.bench.steps.worker import StepResult
from tests.utils.environment import DEVICE

TINY_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 64,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
}
GEMMA = workloads.UNTUNED[0]


def shrink_workload(workload, **overrides):
    return workload.override_config(**TINY_CONFIG | overrides)._replace(batch_size=2, seqlen=20)


def compute_step_results(workload, stack, attn_implementation="sdpa"):
    model = stack.build_model(workload, DEVICE, attn_implementation)
    loss = make_step(model, workload.generate_batches(DEVICE))()
    return loss, model.model.embed_tokens.weight.grad


@pytest.mark.parametrize(
    ("workload", "expected_millions"),
    [(workloads.LLAMA, 1236), (workloads.DENSE[1], 596), (GEMMA, 1000)],
    ids=["Llama", "Qwen3", "Gemma"],
)
def test_models_have_published_parameter_counts(workload, expected_millions):
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(workload.make_config())
    assert round(model.num_parameters() / 1e6) == expected_millions


def test_two_layers_include_both_attention_types():
    assert set(GEMMA.reduce_to_two_layers().make_config().layer_types) == {"full_attention", "sliding_attention"}


def test_ignored_fraction_of_labels():
    batch = next(shrink_workload(workloads.LLAMA._replace(ignored_fraction=0.6)).generate_batches("cpu"))
    assert (batch["labels"] == -100).sum(1).tolist() == [12, 12]


def test_varying_batches_have_new_lengths_and_ignore_their_padding():
    workload = shrink_workload(workloads.LLAMA._replace(has_varying_length=True))
    batches = list(itertools.islice(workload.generate_batches("cpu"), 5))
    assert [batch["input_ids"].shape[1] for batch in batches] == [20, 19, 22, 17, 24]
    assert batches[0]["attention_mask"].sum(1).tolist() == [20, 15]
    assert torch.equal(batches[0]["labels"] != -100, batches[0]["attention_mask"].bool())


@pytest.mark.parametrize(
    "workload",
    [
        workloads.LLAMA._replace(has_lora=True),
        *(pytest.param(workload, marks=pytest.mark.slow) for workload in workloads.WORKLOADS.values()),
    ],
    ids=lambda workload: workload.name,
)
def test_converted_model_passes_verification(workload):
    verify_step(shrink_workload(workload), stacks.BFLOAT16, DEVICE)


@pytest.mark.parametrize(
    ("corrupt_weight", "message"),
    [
        (
            lambda weight: weight.register_hook(lambda gradient: 1.2 * gradient),
            "the gradient of .*norm.weight is wrong",
        ),
        (lambda weight: weight.requires_grad_(False), "these parameters have no gradient"),
        (lambda weight: weight.data.mul_(50), "the loss is wrong"),
    ],
)
def test_verification_detects_wrong_result(corrupt_weight, message):
    stack = stacks.Stack("backburn", lambda model: corrupt_weight(model.model.norm.weight))
    with pytest.raises(AssertionError, match=message):
        verify_step(shrink_workload(workloads.LLAMA), stack, DEVICE)


def test_layer_case_computes_the_stock_gradients():
    workload = layer.prepare_layer(shrink_workload(workloads.LLAMA), stacks.BFLOAT16, DEVICE)
    actual_gradients, expected_gradients = (x.run() for x in workload.implementations.values())
    assert len(expected_gradients) == 10
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        assert_relative_error("gradient", actual, expected, tolerance=0.05)


def test_baselines_fall_back_to_cudnn(monkeypatch):
    monkeypatch.setitem(sys.modules, "backburn.bench.steps.flash_attention", None)
    with pytest.warns(UserWarning, match="the baselines use cuDNN"):
        attention = baseline_attention.select_attention(shrink_workload(workloads.LLAMA), DEVICE)
    assert attention == baseline_attention.CUDNN


def compute_mock_attention(q, k, v, softmax_scale, window_size_left):
    q, k, v = (x.float().expand_as(q) for x in (q, k, v))  # the tiny models have one KV head
    positions = torch.arange(q.shape[1], device=q.device)
    distances = positions[:, None] - positions
    is_masked = (distances < 0) | (distances > (q.shape[1] if window_size_left is None else window_size_left))
    scores = (softmax_scale * torch.einsum("bqhd,bkhd->bhqk", q, k)).masked_fill(is_masked, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).bfloat16().contiguous(), scores.logsumexp(-1)


class MockFlashInterface:
    """The three functions of `flash_attn.cute.interface` that the baselines call."""

    @staticmethod
    def flash_attn_func(q, k, v, softmax_scale, causal, window_size):
        return compute_mock_attention(q, k, v, softmax_scale, window_size[0])

    @staticmethod
    def _flash_attn_fwd(q, k, v, softmax_scale, causal, window_size_left, return_lse):
        return compute_mock_attention(q, k, v, softmax_scale, window_size_left)

    @staticmethod
    def _flash_attn_bwd(q, k, v, out, d_out, lse, softmax_scale, causal, window_size_left, dq, dk, dv):
        _, compute_gradients = torch.func.vjp(
            lambda *qkv: compute_mock_attention(*qkv, softmax_scale, window_size_left)[0], q, k, v
        )
        for destination, gradient in zip((dq, dk, dv), compute_gradients(d_out), strict=True):
            destination.copy_(gradient)


@pytest.mark.parametrize("stack", [stacks.STOCK, pytest.param(stacks.COMPILED_PYTORCH, marks=pytest.mark.slow)])
def test_flash_attention_baseline_matches_sdpa_without_graph_breaks(stack, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", types.SimpleNamespace(interface=MockFlashInterface))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    workload = shrink_workload(GEMMA.reduce_to_two_layers(), num_hidden_layers=2, sliding_window=4)
    attention = baseline_attention.select_attention(workload, DEVICE)
    assert attention == baseline_attention.FLASH_ATTENTION_4
    actual_results = compute_step_results(workload, stack, attention.attn_implementation)
    for actual, expected in zip(actual_results, compute_step_results(workload, stacks.STOCK), strict=True):
        assert_relative_error("result", actual, expected, tolerance=0.03)


def measure_mock_step(workload_name, stack_name):
    if stack_name == "stock":
        raise RuntimeError("out of memory")
    milliseconds = {"backburn": 100, "backburn FP8": 80, "backburn FP8 with head": 60, "Liger": 150, "compiled": 120}
    return StepResult("cuDNN", Measurement(1e3 * milliseconds.get(stack_name, 96), 2**30, saved_bytes=0))


def collect_mock_results():
    name = workloads.LLAMA.name
    comparisons = [comparison for comparison in suites.COMPARISONS if workloads.LLAMA in comparison.workloads]
    return [comparison.collect_result(name, measure_mock_step) for comparison in comparisons]


def test_each_suite_compares_its_own_stacks():
    results = collect_mock_results()
    assert {result.suite: (result.fastest_baseline, result.speedup) for result in results} == {
        "steps": ("compiled + cuDNN", 1.2),
        "steps-fp8": ("compiled torchao + cuDNN", 1.2),
        "steps-fp8-head": ("compiled torchao with head + cuDNN", 1.6),
        "steps-fp8-over-liger": ("Liger + cuDNN", 2.5),
        "steps-fp8-over-compiled": ("compiled + cuDNN", 2),
    }
    assert results[0].skip_reasons == {"stock": "out of memory"}


def test_summary_has_a_row_per_measured_stack():
    header, *rows = format_summary_rows(BenchmarkRun({}, collect_mock_results()))
    assert header[:2] == ["Stack", "Llama-3.2-1B 4x4096"]
    assert len(rows) == 7
    assert rows[0] == ["Liger + cuDNN", "150 ms, 1.0 GiB", "", "", ""]
    assert rows[-1] == ["backburn FP8 with head", "60 ms, 1.0 GiB", "", "", ""]


@pytest.mark.slow
def test_worker_failure_raises_its_last_error_line():
    with pytest.raises(RuntimeError, match="invalid choice: 'GPT-9'"):
        worker.measure_in_subprocess("GPT-9", "stock")


@pytest.mark.parametrize(
    ("name", "expected_kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "GEMM"),
        ("gemm_kernel", "GEMM"),
        ("backward_kernel", "attention"),
        ("kernel_cutlass_kernel_flash_attncuteflash_fwd_sm90", "attention"),
        ("norm_backward_kernel", "norm"),
        ("rotary_backward_kernel", "RoPE"),
        ("amax_kernel", "cast or amax only"),
        ("transpose_gradient_kernel", "cast or amax only"),
        ("gated_backward_cast_kernel", "other"),
        ("finish_fp8_rows_kernel", "loss"),
        ("void at::native::unrolled_elementwise_kernel<LoadWithCast<1>>", "other"),
    ],
)
def test_kernel_classification(name, expected_kind):
    assert kernel_profile.classify_kernel(name) == expected_kind


def test_profile_sums_each_kind():
    kernels = [("gemm_kernel", 2, 2000), ("nvjet_tst", 1, 1000), ("cast_kernel", 4, 1000)]
    lines = kernel_profile.format_profile([kernel_profile.KernelTime(*x) for x in kernels]).splitlines()
    assert lines[1].split() == ["3.00", "ms", "75.0%", "GEMM"]


@pytest.mark.gpu
def test_measurement_counts_the_weights_and_profile_finds_gemms():
    workload = shrink_workload(workloads.LLAMA)
    model = workload.build_model(DEVICE)
    run_step = make_step(model, workload.generate_batches(DEVICE))
    assert measure_step(run_step).peak_bytes >= 2 * sum(x.nbytes for x in model.parameters())
    assert "GEMM" in {kernel_profile.classify_kernel(x.name) for x in kernel_profile.profile_kernels(run_step)}
