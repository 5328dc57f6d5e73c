"""Validate and draw dropout seeds.

An operator receives its seed as an int64 tensor on the device of its inputs. So drawing a seed needs no device
synchronization, and a CUDA graph draws a new one at each replay.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from backburn.random.spec import ELEMENTS_PER_PHILOX_CALL
from backburn.runtime.library import define_op
from backburn.runtime.transfer import snapshot_to_device
from backburn.runtime.validation import normalize_int, validate_device


def resolve_seed(seed: int | Tensor | None, dropout_p: float, device: torch.device) -> Tensor | None:
    """Validate an operator's `seed` argument, and return it as a 0-D int64 tensor on `device`.

    Return None if `dropout_p` is 0. Otherwise, a `seed` of None is drawn from PyTorch's generator for `device`.
    """
    if seed is not None:
        validate_seed(seed, device)
    return make_seed_tensor(seed, device) if dropout_p > 0 else None


def validate_seed(seed: object, device: torch.device) -> None:
    """Require a signed or unsigned 64-bit int, or a one-element int64 tensor on `device` or the CPU."""
    if isinstance(seed, Tensor):
        if seed.dtype != torch.int64:
            raise TypeError(f"seed must be an int or an int64 tensor, got a {seed.dtype} tensor")
        if seed.numel() != 1:
            raise ValueError(f"seed must have one element, got shape {tuple(seed.shape)}")
        validate_device("seed", seed.device, device, allow_cpu=True)
    elif not -(2**63) <= normalize_int("seed", seed, "an int or an int64 tensor") < 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")


def make_seed_tensor(seed: int | Tensor | None, device: torch.device) -> Tensor:
    """Return a validated `seed` as a 0-D int64 tensor on `device`. None is drawn from the generator for `device`."""
    if seed is None:
        return _draw_traced_seed(device) if torch.compiler.is_compiling() else _draw_seed(device)
    if isinstance(seed, Tensor):
        return snapshot_to_device(seed.reshape(()), device)
    if not isinstance(seed, (int, torch.SymInt)):
        seed = int(seed)  # a NumPy integer
    signed_seed = seed - 2**64 if seed >= 2**63 else seed
    return torch.full((), signed_seed, dtype=torch.int64, device=device)


def _draw_seed(device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (), device=device)


class _DrawSeedArgs(NamedTuple):
    # Each call passes a new uninitialized tensor, so that common subexpression elimination cannot merge two draws.
    placeholder: Tensor


# The operator is opaque to Inductor, which would otherwise replace `randint` with its own generator.
_draw_seed_op = define_op(
    "draw_seed",
    _DrawSeedArgs,
    Tensor,
    implementation=lambda args: _draw_seed(args.placeholder.device),
    allocate_outputs=lambda args: torch.empty_like(args.placeholder),
    tags=[torch.Tag.nondeterministic_seeded],
)


def _call_draw_seed_op(placeholder: Tensor) -> Tensor:
    return _draw_seed_op(_DrawSeedArgs(placeholder))


def _draw_traced_seed(device: torch.device) -> Tensor:
    """Draw a seed under `torch.compile` or `torch.export`, such that the backward pass uses the same seed."""
    from torch._functorch import config

    placeholder = torch.empty((), dtype=torch.int64, device=device)
    if config.activation_memory_budget < 1:
        # The partitioner may then recompute the seed in the backward pass instead of saving it, and it restores the
        # generator state only inside a checkpoint. A checkpoint is not the default, because the compiled draw inside
        # one ignores later calls of `torch.manual_seed`.
        return checkpoint(_call_draw_seed_op, placeholder, use_reentrant=False)
    return _call_draw_seed_op(placeholder)


def make_shard_seed(
    seed: Tensor, global_shape: Sequence[int], shard_starts: Sequence[int], shard_shape: Sequence[int]
) -> Tensor:
    """Return a seed with which elementwise dropout on a shard drops the same elements as on the global tensor.

    The elementwise dropout operators accept the result as their seed tensor. It holds `seed`, then `first_index`, and
    then a `run_length` and a `gap` for each sharded dimension after the first. Element `n` of the shard is element
    `first_index + n + sum(n // run_length * gap)` of the global tensor.

    The result has a second dimension, of size 1, if the shard is not aligned to `ELEMENTS_PER_PHILOX_CALL`.
    """
    global_strides = [math.prod(global_shape[dim + 1 :]) for dim in range(len(global_shape))]
    first_index = sum(start * stride for start, stride in zip(shard_starts, global_strides, strict=True))
    shard_layout = [first_index]
    for dim in range(1, len(global_shape)):
        if shard_shape[dim] != global_shape[dim]:
            run_length = max(math.prod(shard_shape[dim:]), 1)
            gap = (global_shape[dim] - shard_shape[dim]) * global_strides[dim]
            shard_layout += [run_length, gap]
    # The values are filled on the device, since a CUDA graph cannot capture a copy from the host.
    shard_seed = torch.stack([seed, *(seed.new_full((), value) for value in shard_layout)])
    is_unaligned = any(value % ELEMENTS_PER_PHILOX_CALL for value in shard_layout)
    return shard_seed[:, None] if is_unaligned else shard_seed
