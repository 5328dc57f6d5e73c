"""Fine-tune a chat model to write docstrings. One call moves it to backburn's kernels."""

import torch
from common import DEVICE, FunctionSample, parse_args, set_seed, train_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import backburn as bb

args = parse_args(__doc__, default_model="HuggingFaceTB/SmolLM2-135M-Instruct")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
print(bb.optimize_model(model))
collator = DataCollatorForSeq2Seq(tokenizer)


def tokenize_sample(sample: FunctionSample) -> dict[str, list[int]]:
    question = [{"role": "user", "content": f"What does {sample.module_name}'s {sample.name} do?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(sample.docstring + tokenizer.eos_token, add_special_tokens=False)[: args.length]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    inputs = collator([tokenize_sample(sample) for sample in samples]).to(DEVICE)
    return model(**inputs, use_cache=False).loss  # `logits` is None, because the loss is fused with the head


train_model(model, compute_loss, args)
