"""Train a causal language model on functions that are packed into one sequence, with no padding."""

import torch
from common import DEVICE, FunctionSample, parse_args, set_seed, train_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import backburn.interop.transformers  # noqa: F401 (registers attn_implementation="backburn")

args = parse_args(__doc__, default_model="distilbert/distilgpt2")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="backburn").to(DEVICE)
collator = DataCollatorWithFlattening()


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    # The collator returns one row whose `position_ids` restart at each function. backburn derives a document mask from
    # them, so no function attends to another.
    inputs = collator([tokenizer(sample.source, truncation=True, max_length=args.length) for sample in samples])
    return model(**{name: x.to(DEVICE) for name, x in inputs.items()}, use_cache=False).loss


train_model(model, compute_loss, args)
