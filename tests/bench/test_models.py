"""The benchmark's whole-model cases, at tiny sizes. No test asserts a speed."""

import pytest

import backburn as bb
from backburn.bench import models
from backburn.interop.transformers import attention as attention_adapter
from tests.interop.transformers.conftest import attention_calls, disable_cudnn_tf32  # noqa: F401
from tests.utils.environment import DEVICE

COMMON_CONFIG = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY_CONFIGS = {
    "BertForSequenceClassification": COMMON_CONFIG | {"intermediate_size": 32},
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 32, "n_head": 2, "n_layer": 1},
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1},
    "LlamaForCausalLM": COMMON_CONFIG | {"intermediate_size": 32, "num_key_value_heads": 1},
}
# The two T5 cases differ only in size, so one of them is enough.
TRAINING_BENCHMARKS = {benchmark.name: benchmark for benchmark in models.TRAINING_BENCHMARKS}.values()
CASES = [
    *(
        pytest.param(models.prepare_training, benchmark, 0.1, id=f"train {benchmark.name}")
        for benchmark in TRAINING_BENCHMARKS
    ),
    *(
        pytest.param(models.prepare_generation, benchmark, 0.0, id=f"generate {benchmark.name}")
        for benchmark in models.GENERATION_BENCHMARKS
    ),
]


@pytest.mark.parametrize(("prepare", "benchmark_case", "expected_dropout_p"), CASES)
def test_case_runs_each_implementation_and_detects_wrong_result(
    prepare,
    benchmark_case,
    expected_dropout_p,
    attention_calls,  # noqa: F811
    monkeypatch,
):
    spec = benchmark_case.spec
    tiny_spec = spec._replace(config=spec.config | TINY_CONFIGS[spec.class_name])
    workload = prepare(benchmark_case._replace(spec=tiny_spec, batch_size=2, seqlen=16), DEVICE)
    workload.verify()

    for name, implementation in workload.implementations.items():
        attention_calls.clear()
        with implementation.make_context():
            implementation.run()
        actual_dropout_ps = {options["dropout_p"] for options in attention_calls}
        assert actual_dropout_ps == ({expected_dropout_p} if name == "backburn" else set())

    monkeypatch.setattr(attention_adapter, "attention", lambda *qkv, **options: -bb.attention(*qkv, **options))
    with pytest.raises(AssertionError, match="is wrong"):
        workload.verify()
