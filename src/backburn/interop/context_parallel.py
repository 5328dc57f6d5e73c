"""`enable_context_parallel`, which imports transformers only when it is called."""

import torch.distributed as dist
from torch.nn import Module

from backburn.nn.convert import validate_model
from backburn.parallel.consistency import Group, validate_across_ranks


def enable_context_parallel(model: Module, group: Group = None) -> None:
    """Make a transformers causal LM compute only this rank's shard of each sequence, in place.

    Every rank of the group must call this function, and then pass the model the same whole batch. The loss and the
    logits are those of the whole batch. The gradients equal one device's once they are averaged over the group, as DDP
    and FSDP do. A model whose result would differ raises `ValueError` on every rank.

    Args:
        group: The process group. None is the default group.
    """
    if not dist.is_initialized():
        raise ValueError("enable_context_parallel needs a process group: call torch.distributed.init_process_group")
    with validate_across_ranks("enable_context_parallel", group):
        validate_model(model)
        from backburn.interop.transformers.context_model import convert_model

        convert_model(model, group)
