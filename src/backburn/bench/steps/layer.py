"""The `steps-host` suite: one decoder layer on so few tokens that its CPU overhead sets the time."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from backburn.bench.case import BACKBURN, Case, Implementation, Workload
from backburn.bench.steps import stacks
from backburn.bench.steps.verification import reduce_workload, verify_step
from backburn.bench.steps.workloads import LLAMA, Batch, StepWorkload

if TYPE_CHECKING:  # transformers is optional
    from transformers import PreTrainedModel

_WORKLOAD = LLAMA._replace(model_name=f"{LLAMA.model_name} layer", batch_size=1, seqlen=128)


def _make_layer_step(model: "PreTrainedModel", batch: Batch) -> Callable[[], object]:
    """Return the forward and backward pass of the first layer, with the mask and positions that the model passes."""
    layer = model.model.layers[0]
    layer_options: dict[str, Any] = {}
    with layer.register_forward_pre_hook(lambda _, args, kwargs: layer_options.update(kwargs), with_kwargs=True):
        model(**batch)
    x = model.model.embed_tokens(batch["input_ids"]).detach().requires_grad_()
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    leaves: list[Tensor] = [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x, **layer_options), leaves, dy)


def prepare_layer(workload: StepWorkload, stack: stacks.Stack, device: str = "cuda") -> Workload:
    workload = reduce_workload(workload)
    batch = next(workload.generate_batches(device))
    implementations = {
        name: Implementation(_make_layer_step(timed_stack.build_model(workload, device), batch))
        for name, timed_stack in ((BACKBURN, stack), (stacks.STOCK.name, stacks.STOCK))
    }
    return Workload(implementations, functools.partial(verify_step, workload, stack, device))


CASES = [
    Case("steps-host", _WORKLOAD.name + suffix, functools.partial(prepare_layer, _WORKLOAD, stack), "wall_clock")
    for suffix, stack in (("", stacks.BFLOAT16), (" FP8", stacks.FP8))
]
