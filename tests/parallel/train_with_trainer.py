"""Train stock and converted models with transformers' `Trainer`, and compare their logs. Run it with `torchrun`.

This uses DDP, since Accelerate has no other scheme for CPU processes.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import backburn as bb
from tests.parallel.models import make_batch

STEP_COUNT = 2


def train_model(model_directory, output_directory, optimize_options):
    """Return the loss and the gradient norm of each step. Every third sample has no labels."""
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    if optimize_options is not None:
        bb.optimize_model(model, **optimize_options)
    input_ids = make_batch(batch_size=24)["input_ids"]
    dataset = [{"input_ids": x, "labels": x if index % 3 else x * 0 - 100} for index, x in enumerate(input_ids)]
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=STEP_COUNT, per_device_train_batch_size=1, gradient_accumulation_steps=2,
        optim="sgd", learning_rate=0.1, logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True,
        use_cpu=True, ddp_backend="gloo",
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset)
    with bb.record_calls() as calls:
        trainer.train()
    assert ("linear_cross_entropy" in {call.operator for call in calls}) == (optimize_options is not None)
    logs = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "grad_norm" in entry]
    assert len(logs) == STEP_COUNT
    return torch.tensor(logs)


def main(directory):
    dist.init_process_group("gloo")
    for model_type in "llama", "mixtral":
        expected, converted, fp8 = (
            train_model(directory / model_type, directory / "output", options)
            for options in (None, {}, {"fp8": bb.fp8.DelayedScaling()})
        )
        torch.testing.assert_close(converted, expected, rtol=1e-4, atol=0)
        torch.testing.assert_close(fp8, expected, rtol=0.1, atol=0)
        assert not torch.equal(fp8, converted)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
