"""Validate that the other kinds of parallelism in a model are compatible with its context-parallel group."""

import torch.distributed as dist
from torch import nn

from backburn.nn.fsdp_extension import iterate_parameter_groups
from backburn.nn.tensor_parallel import get_parallel_style
from backburn.parallel.consistency import Group


def validate_meshes(model: nn.Module, group: Group) -> None:
    ranks = set(range(dist.get_world_size()) if group is None else dist.get_process_group_ranks(group))
    for name, module in model.named_modules():
        # FSDP2 adds its mesh dimensions in front of that of tensor parallelism.
        if get_parallel_style(module) and (mesh := getattr(module.weight, "device_mesh", None)) is not None:
            tensor_ranks = dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))
            if len(ranks.intersection(tensor_ranks)) > 1:
                raise ValueError(
                    f"{name} is tensor-parallel over the ranks {tensor_ranks}, which must have the same tokens, but "
                    f"context parallelism splits the tokens over {sorted(ranks)}: use separate mesh dimensions"
                )
    meshes = {x.sharded_param.device_mesh for parameters in iterate_parameter_groups(model) for x in parameters}
    for mesh in meshes:
        if not ranks.issubset(fsdp_ranks := mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"fully_shard averages gradients over the ranks {fsdp_ranks}, which must include the context-parallel "
                f"ranks {sorted(ranks)}: pass it a mesh that has that dimension too"
            )
