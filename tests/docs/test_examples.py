"""The scripts in examples/. The transformers ones get tiny models and a byte-level tokenizer, so none downloads."""

import re
import runpy

import pytest
import transformers

from tests.interop.transformers.conftest import attention_calls, disable_cudnn_tf32  # noqa: F401
from tests.utils.environment import ROOT, mark_slow
from tests.utils.tiny_models import build_model


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example in this process, and returns its output."""

    def run_script(script_name, *arguments):
        monkeypatch.setattr("sys.argv", [script_name, *arguments])
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(ROOT / f"examples/{script_name}.py", run_name="__main__")
        return capsys.readouterr().out

    return run_script


def parse_losses(output):
    return [float(loss) for loss in re.findall(r"^step +\d+ +loss (\S+)", output, re.MULTILINE)]


@pytest.mark.parametrize(
    ("script_name", "model_name"),
    [
        mark_slow("finetune_bert", "bert"),
        mark_slow("finetune_t5", "t5"),
        ("train_packed", "gpt2"),
        mark_slow("tune_preferences", "llama"),
        ("finetune_smollm", "llama"),
    ],
)
def test_transformers_example_reduces_loss(script_name, model_name, run_example, attention_calls, tmp_path):  # noqa: F811
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    tokenizer.chat_template = "{{ messages[0]['content'][-8:] }}"
    tokenizer.save_pretrained(tmp_path)
    build_model(model_name, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    arguments = ["--steps=60", "--batch=8", "--length=16", "--learning-rate=3e-3", f"--model={tmp_path}"]
    first_loss, *_, last_loss = parse_losses(run_example(script_name, *arguments))
    assert last_loss < 0.95 * first_loss
    assert any(options["mask"] is not None for options in attention_calls)


def test_fp8_example_converts_layers_and_runs(run_example):
    output = run_example("train_fp8", "--steps=2", "--recipes=delayed")
    assert re.search(r"[1-9]\d* of \d+ linear layers \w+ to FP8", output)
    assert re.search(r"delayed +final loss \d", output)


@pytest.mark.slow
def test_moe_example_converts_the_experts_and_reduces_loss(run_example):
    output = run_example("train_moe", "--steps=20", "--width=32", "--length=32", "--learning-rate=1e-2", "--fp8")
    first_loss, last_loss = parse_losses(output)
    assert "FP8 experts" in output
    assert last_loss < 0.8 * first_loss


@pytest.mark.slow
def test_fp8_example_reduces_loss(run_example):
    first_loss, *_, last_loss = parse_losses(run_example("train_fp8", "--steps=20", "--recipes=delayed"))
    assert last_loss < 0.8 * first_loss
