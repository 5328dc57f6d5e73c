"""transformers' `Trainer` and TRL's trainers log the same losses for a converted model as for the stock model."""

import peft
import pytest
import torch
import transformers as hf

import backburn as bb
from tests.interop.transformers.conftest import attention_calls  # noqa: F401
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import build_model

TEXTS = ["a", "the quick brown fox", "jumps", "over the lazy dog", "and", "runs far away", "at night", "alone, again"]


@pytest.fixture
def tokenizer():
    return hf.ByT5Tokenizer(extra_ids=0, padding_side="right")


@pytest.fixture
def training_options(tmp_path):
    """SGD, unlike Adam, does not amplify the rounding errors of small gradients."""
    return {
        "output_dir": tmp_path / "output",
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
    }


@pytest.fixture
def assert_same_training(tokenizer, attention_calls, tmp_path):  # noqa: F811
    """A function that trains each model with the result of `make_trainer(model)`, and compares the logs."""
    options = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    build_model("llama", "eager", **options).save_pretrained(tmp_path / "model")  # TRL loads its reference from there

    def train(make_trainer, is_converted):
        hf.set_seed(0)
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
        if is_converted:
            bb.optimize_model(model)
        trainer = make_trainer(model)
        attention_calls.clear()
        trainer.train()
        assert bool(attention_calls) == is_converted
        logs = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
        return torch.tensor([[entry["loss"], entry["grad_norm"]] for entry in logs])

    def compare(make_trainer):
        actual, expected = train(make_trainer, True), train(make_trainer, False)
        assert expected.shape == (3, 2)
        assert expected[:, 1].min() > 0
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)

    return compare


def test_trainer_trains_and_evaluates(assert_same_training, tokenizer, training_options):
    dataset = [dict(tokenizer(text), unused_column=0) for text in TEXTS]
    logit_widths = []

    def compute_metrics(prediction):
        logit_widths.append(prediction.predictions.shape[-1])
        return {}

    assert_same_training(
        lambda model: hf.Trainer(
            model,
            hf.TrainingArguments(**training_options, eval_strategy="steps", eval_steps=3),
            hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=dataset,
            eval_dataset=dataset,
            compute_metrics=compute_metrics,
        )
    )
    assert logit_widths == [len(tokenizer)] * 2


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def make_dataset(**columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


@pytest.mark.slow
@pytest.mark.parametrize("uses_lora", [False, True])
@pytest.mark.parametrize("uses_packing", [False, True])
def test_sft(uses_packing, uses_lora, trl, assert_same_training, tokenizer, training_options):
    assert_same_training(
        lambda model: trl.SFTTrainer(
            model,
            trl.SFTConfig(**training_options, packing=uses_packing, max_length=24),
            train_dataset=make_dataset(text=TEXTS * 2),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if uses_lora else None,
        )
    )


@pytest.mark.slow
def test_dpo(trl, assert_same_training, tokenizer, training_options):
    assert_same_training(
        lambda model: trl.DPOTrainer(
            model,
            args=trl.DPOConfig(**training_options),
            train_dataset=make_dataset(prompt=TEXTS, chosen=TEXTS[::-1], rejected=TEXTS[1:] + TEXTS[:1]),
            processing_class=tokenizer,
        )
    )


@pytest.mark.slow
def test_grpo(trl, assert_same_training, tokenizer, training_options):
    def compute_rewards(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    assert_same_training(
        lambda model: trl.GRPOTrainer(
            model,
            compute_rewards,
            trl.GRPOConfig(**training_options, num_generations=2, max_completion_length=5, beta=0.1),
            train_dataset=make_dataset(prompt=TEXTS),
            processing_class=tokenizer,
        )
    )
