"""Run the experts of Llama 4 with `bb.moe`. They do not use `ExpertsInterface`.

The stock block multiplies every token by its score for every expert, and runs all experts on the products. All but
`top_k` of a token's scores are 0, and an expert maps 0 to 0, so only those products are computed here. That argument
rests on three `forward` methods, so their source must be the one that it was made for.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from backburn.experts.interface import moe
from backburn.fusion.subclass import get_stock_class, is_call_observed
from backburn.interop.transformers.experts import RECIPE_ATTRIBUTE, are_plain_operands
from backburn.interop.transformers.source import compute_forward_digest
from backburn.interop.transformers.stored_proof import get_proof
from backburn.ops.activation.args import ActivationFunction

_BLOCK_DIGEST = "ee8c74103a9b7a89"  # Llama4TextMoe
_ROUTER_DIGEST = "6242f55b4598081f"  # Llama4Router
_EXPERTS_DIGEST = "0946c5fe920467d2"  # Llama4TextExperts


def is_llama4_block(module: nn.Module) -> bool:
    has_children = {"router", "experts", "shared_expert"} <= module._modules.keys()
    is_block = has_children and compute_forward_digest(get_stock_class(module)) == _BLOCK_DIGEST
    return is_block and get_proof(module, _prove_activation) is not None


def _prove_activation(block: Any) -> tuple[ActivationFunction | None, Iterable[str]]:
    """The `Prover` of the experts' activation. Its result is None if a child is hooked or computes anything else."""
    from backburn.fusion.proofs import ProvenActivation, prove_module  # deferred, since it imports SymPy

    act_fn = getattr(block.experts, "act_fn", None)
    digests = compute_forward_digest(type(block.router)), compute_forward_digest(type(block.experts))
    proof = None
    is_expected = digests == (_ROUTER_DIGEST, _EXPERTS_DIGEST) and isinstance(act_fn, nn.Module)
    if is_expected and not any(map(is_call_observed, (block.router, block.experts, block.experts.act_fn))):
        proof = prove_module(block.experts.act_fn, 1, torch.float32, torch.device("cpu"))
    return proof.function if isinstance(proof, ProvenActivation) else None, ("router", "experts", "experts.act_fn")


def forward_llama4_block(block: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The `ForwardWrapper` of the block. Pickled modules refer to it by its path."""
    experts = block.experts
    activation = get_proof(block, _prove_activation)
    if (
        activation is None
        or len(args) != 1
        or kwargs
        or not are_plain_operands(args[0], experts.gate_up_proj, experts.down_proj)
    ):
        return forward(block, *args, **kwargs)
    x = args[0].reshape(-1, block.hidden_dim)
    scores, router_logits = block.router(x)
    top_scores, expert_indices = scores.topk(block.router.top_k, dim=1)
    routed_inputs = (x[:, None] * top_scores[..., None]).flatten(0, 1)
    routed_outputs = moe(
        routed_inputs,
        experts.gate_up_proj.mT,
        experts.down_proj.mT,
        expert_indices.reshape(-1, 1),
        routed_inputs.new_ones(len(routed_inputs), 1),
        activation=activation,
        fp8=getattr(experts, RECIPE_ATTRIBUTE, None),
    )
    output = block.shared_expert(x)
    return output + routed_outputs.unflatten(0, top_scores.shape).sum(1).to(output.dtype), router_logits
