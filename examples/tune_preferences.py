"""Direct preference optimization (DPO) with a shared-prompt mask, which computes each prompt once for both answers.

The prompt is a function's docstring. The chosen answer is its source, and the rejected answer is that source with its
words shuffled.
"""

import copy
import random

import torch
import torch.nn.functional as F
from common import DEVICE, FunctionSample, parse_args, set_seed, train_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import backburn as bb
import backburn.interop.transformers  # registers attn_implementation="backburn"

BETA = 0.1
BRANCHES = PROMPT, CHOSEN, REJECTED = range(3)
UNUSED_TARGET = 0  # the loss ignores the predictions within a prompt

args = parse_args(__doc__, default_model="distilbert/distilgpt2")
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
policy_model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="backburn").to(DEVICE)
reference_model = copy.deepcopy(policy_model).eval().requires_grad_(False)


def pack_samples(samples: list[FunctionSample]) -> tuple[torch.Tensor, ...]:
    """Return the input IDs, target IDs, position IDs, document IDs and branch IDs of one row, each `[1, seqlen]`."""
    records = []
    for document_id, sample in enumerate(samples):
        words = sample.source.split(" ")
        texts = [sample.docstring, sample.source, " ".join(random.sample(words, len(words)))]
        prompt, chosen, rejected = tokenizer(texts, truncation=True, max_length=args.length).input_ids
        # The last token of the prompt predicts the first token of an answer, so each answer starts with a copy of it.
        *shared_prompt, last_prompt_token = prompt
        for position, token in enumerate(shared_prompt):
            records.append((token, UNUSED_TARGET, position, document_id, PROMPT))
        for branch_id, answer in ((CHOSEN, chosen), (REJECTED, rejected)):
            token_target_pairs = zip([last_prompt_token, *answer], answer, strict=False)
            for position, (token, target) in enumerate(token_target_pairs, start=len(shared_prompt)):
                records.append((token, target, position, document_id, branch_id))
    return tuple(torch.tensor([column], device=DEVICE) for column in zip(*records, strict=True))


def compute_loss(samples: list[FunctionSample]) -> torch.Tensor:
    input_ids, target_ids, position_ids, document_ids, branch_ids = pack_samples(samples)
    mask = bb.masks.shared_prompt(document_ids, branch_ids)

    def compute_log_likelihoods(model: torch.nn.Module) -> torch.Tensor:
        """Return the log-likelihood of each branch of each document."""
        logits = model(input_ids, attention_mask=mask, position_ids=position_ids, use_cache=False).logits
        token_log_probs = -F.cross_entropy(logits[0].float(), target_ids[0], reduction="none")
        log_likelihoods = token_log_probs.new_zeros(len(samples), len(BRANCHES))
        return log_likelihoods.index_put((document_ids[0], branch_ids[0]), token_log_probs, accumulate=True)

    rewards = BETA * (compute_log_likelihoods(policy_model) - compute_log_likelihoods(reference_model))
    return -F.logsigmoid(rewards[:, CHOSEN] - rewards[:, REJECTED]).mean()


train_model(policy_model, compute_loss, args)
