"""Fine-tune BERT on padded batches to predict a function's module from its docstring."""

import torch
from common import DEVICE, MODULE_NAMES, FunctionSample, parse_args, set_seed, train_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import backburn.interop.transformers  # noqa: F401 (registers attn_implementation="backburn")

args = parse_args(__doc__, default_model="google-bert/bert-base-uncased")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(
    args.model, num_labels=len(MODULE_NAMES), attn_implementation="backburn"
).to(DEVICE)


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    texts = [sample.docstring for sample in samples]
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
    labels = torch.tensor([MODULE_NAMES.index(sample.module_name) for sample in samples])
    return model(**inputs.to(DEVICE), labels=labels.to(DEVICE)).loss


train_model(model, compute_loss, args)
