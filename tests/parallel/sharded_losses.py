"""Compare the losses on DTensors with their formula. These functions run on every rank, on the CPU or a GPU."""

import functools

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tests.utils.references.losses import (
    call_loss,
    compute_loss_results,
    compute_uncancelled_gradients,
    loss_reference,
    make_output_gradients,
)
from tests.utils.tolerance import assert_error_within_bound

_VOCABULARY_DIMS = {"logits": -1, "weight": 0, "bias": 0}


def shard_tensor(x, mesh, placements):
    """The backward pass is an all-reduce, since DTensor's all-gather crashes with gloo on a GPU in torch 2.11."""
    replicated = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    local = replicated.to_local(grad_placements=[Partial() if p.is_shard() else p for p in placements])
    for mesh_dim, placement in enumerate(placements):
        if placement.is_shard():
            chunk_size = -(-local.shape[placement.dim] // mesh.size(mesh_dim))
            bounds = [chunk_size * rank for rank in range(1, mesh.size(mesh_dim))]
            local = local.tensor_split(bounds, placement.dim)[mesh.get_local_rank(mesh_dim)].contiguous()
    return DTensor.from_local(local, mesh, placements, shape=x.shape, stride=x.stride())


def call_sharded_loss(mesh, split_dims, *, target, **arguments):
    """Shard the global `arguments`, and gather the outputs. Each of `split_dims` is "vocabulary" or "token"."""

    def get_placement(name, x, split_dim):
        if split_dim == "vocabulary":
            return Shard(_VOCABULARY_DIMS[name] % x.dim()) if name in _VOCABULARY_DIMS else Replicate()
        return Shard(0) if name in ("logits", "x") else Replicate()

    for name, x in arguments.items():
        if isinstance(x, torch.Tensor):
            arguments[name] = shard_tensor(x, mesh, [get_placement(name, x, dim) for dim in split_dims])
    outputs = call_loss(target=target, **arguments)
    if outputs["loss"].dim() == 0:
        assert all(placement.is_replicate() for placement in outputs["loss"].placements)
    return {name: x.full_tensor() for name, x in outputs.items()}


def assert_sharded_loss_close(mesh, split_dims, inputs, target, fp8=None, **options):
    """Apply the tolerance rule. With `fp8`, the low-precision reference is the unsharded call."""
    gradients = make_output_gradients(target, **options)
    fp8_options = {} if fp8 is None else {"fp8": fp8}
    function = functools.partial(call_sharded_loss, mesh, split_dims, **fp8_options)
    actual = compute_loss_results(inputs, target, gradients, function, **options)
    float64_inputs = {name: x.double() for name, x in inputs.items()}
    exact = compute_loss_results(float64_inputs, target, gradients, loss_reference, **options)
    reference = loss_reference if fp8 is None else functools.partial(call_loss, fp8=fp8)
    low_precision = compute_loss_results(inputs, target, gradients, reference, **options)
    uncancelled = exact | compute_uncancelled_gradients(float64_inputs, target, gradients, **options)
    dtype = next(iter(inputs.values())).dtype
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        case = f"{name} with {split_dims}, {fp8=} and {options}"
        assert_error_within_bound(case, result, exact[name], low_precision[name], uncancelled[name], dtype)
    return actual
