"""Fine-tune T5, including its relative position bias, to predict a function's name from its docstring."""

import torch
from common import DEVICE, FunctionSample, parse_args, set_seed, train_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

import backburn.interop.transformers  # noqa: F401 (registers attn_implementation="backburn")

args = parse_args(__doc__, default_model="google-t5/t5-small")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSeq2SeqLM.from_pretrained(args.model, attn_implementation="backburn").to(DEVICE)
# When the sequence lengths are multiples of 8, the kernels read the bias without copying it.
collator = DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8)


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    features = [
        tokenizer(sample.docstring, text_target=sample.name, truncation=True, max_length=args.length)
        for sample in samples
    ]
    return model(**collator(features).to(DEVICE)).loss


bias = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
initial_bias = bias.detach().clone()
train_model(model, compute_loss, args)
print(f"the encoder's relative position bias changed by up to {(bias - initial_bias).abs().max():.1e}")
