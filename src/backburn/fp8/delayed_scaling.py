"""Update the delayed scales of each layer after each step of the optimizer that holds its weight.

The scales then change only when the weights do. So a recomputed forward pass casts as the original one did,
accumulated micro-batches share their scales, and the training loop needs no extra call. `expiry` resets the scales
of a weight that changes without such a step.

The first layer with `DelayedScaling` installs two process-wide hooks. One runs after each optimizer step. The other
runs on each module registration, which is the only public way to learn that DDP has wrapped a layer before DDP's first
buffer broadcast.
"""

import functools
import inspect
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from backburn.fp8 import ddp, reference, replicas
from backburn.fp8.expiry import WeightMonitor, is_capturing
from backburn.fp8.recipes import TENSOR_ROLES, DelayedScaling, Recipe, get_fp8_dtype, normalize_scale_policy
from backburn.quantization.formats import FP8_MAX
from backburn.runtime.backends import get_forced_backend, make_device_guard, should_use_triton

_FP8_MAX_BY_ROLE = tuple(FP8_MAX[get_fp8_dtype(DelayedScaling.granularity, role)] for role in TENSOR_ROLES)


class DelayedState(NamedTuple):
    scale: Tensor
    history: Tensor


class DelayedLayer(Protocol):
    """The members of a layer that the update uses. `nn.fp8_base.Fp8LinearBase` implements and documents them."""

    recipe: Recipe
    fp8_scale: Tensor
    fp8_amax_history: Tensor

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...
    def _get_delayed_state(self) -> DelayedState: ...
    def _get_running_amax(self) -> Tensor: ...
    def _move_running_amax(self) -> None: ...


@dataclass
class _LayerInfo:
    monitor: WeightMonitor
    is_ordered: bool = False  # whether DDP set the layer's position in `_layers`
    ddp_group: "dist.ProcessGroup | None" = None  # None unless DDP replicates the weight


class _BatchKey(NamedTuple):
    """Layers with equal keys are updated in one launch."""

    recipe: DelayedScaling
    device: torch.device
    # The process groups to reduce the amax over, or None if nothing states which ranks hold the layers.
    replica_groups: "tuple[dist.ProcessGroup, ...] | None"


@dataclass
class _BatchCache:
    """The state that one optimizer keeps between the updates of one batch of layers."""

    update_count: int = 0
    addresses: list[tuple[int, int]] = field(default_factory=list)  # of each layer's history and scales
    address_table: Tensor | None = None  # `addresses` on the device; a CUDA graph may read it


_layers: weakref.WeakKeyDictionary[DelayedLayer, _LayerInfo] = weakref.WeakKeyDictionary()  # same order on all ranks
_batch_caches: weakref.WeakKeyDictionary[Optimizer, dict[_BatchKey, _BatchCache]] = weakref.WeakKeyDictionary()
_nested_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # an ordered set


def register_delayed_layer(layer: DelayedLayer, *, is_loaded: bool = False) -> None:
    """Update the scales of `layer` after optimizer steps."""
    _install_hooks()
    monitor = WeightMonitor(cast(torch.nn.Module, layer))
    _layers[layer] = _LayerInfo(monitor)
    if is_loaded:
        monitor.restart(is_loaded=True)


def mark_loaded(layer: DelayedLayer) -> None:
    """Make the scales of `layer` expire if its weight changes before an optimizer step updates them."""
    _layers[layer].monitor.restart(is_loaded=True)
    ddp.exclude_state_from_broadcasts()


def merge_amax(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise maximum. NaN propagates, with its sign bit cleared so that it is the largest as int32."""
    return first.maximum(second).abs()


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_handle_optimizer_step))
    register_module_module_registration_hook(_handle_module_registration)


def _handle_module_registration(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
    """When DDP wraps `child`, record its process group, and order the layers as they are in `child`.

    A rank that unpickled its model may have created the layers in a different order than a rank that built it.
    """
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    layers = {name: layer for name, layer in child.named_modules() if layer in _layers}
    for name, layer in layers.items():
        info = _layers.pop(layer)
        _layers[layer] = info  # moves the layer to the end
        is_replicated = f"{name}.weight".removeprefix(".") not in parent.parameters_to_ignore
        info.is_ordered = True
        info.ddp_group = parent.process_group if is_replicated else None
    if layers:
        ddp.register_wrapper(parent)


@functools.cache
def _get_step_wrapper_name() -> str:
    """Return the name of the function that runs the step hooks. `torch.compile` replaces its code, but not its name."""
    return Optimizer.profile_hook_step(print).__code__.co_qualname


def _is_nested_step() -> bool:
    """Return whether another `step` encloses the one that runs this hook, as with `super().step()` or a wrapper.

    The call stack decides, because a depth counter would stay incremented after a step that raises.
    """
    wrapper_name = _get_step_wrapper_name()
    stack = traceback.walk_stack(inspect.currentframe())
    return sum(frame.f_code.co_qualname == wrapper_name for frame, _ in stack) > 1


def _handle_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """Update the scales of the layers whose weights `optimizer` holds, and expire the stale scales of other layers."""
    # Only the outermost step counts. The inner one of `ZeroRedundancyOptimizer` has different layers on each rank.
    if _is_nested_step():
        _nested_optimizers[optimizer] = None
        return
    parameter_indices = _index_parameters(optimizer, *_nested_optimizers)
    _nested_optimizers.clear()
    batches: dict[_BatchKey, dict[DelayedLayer, int]] = {}
    for layer, info in list(_layers.items()):
        if not isinstance(layer.recipe, DelayedScaling):
            continue
        if weights := [x for x in _get_weights(layer) if id(x) in parameter_indices]:
            key = _BatchKey(layer.recipe, layer.fp8_scale.device, _get_replica_groups(layer.recipe, info, weights[0]))
            batches.setdefault(key, {})[layer] = 0 if info.is_ordered else parameter_indices[id(weights[0])]
            info.monitor.restart(is_loaded=False)
        else:
            info.monitor.record_event()
    for key, optimizer_indices in batches.items():
        cache = _batch_caches.setdefault(optimizer, {}).setdefault(key, _BatchCache())
        _update_batch(key, optimizer_indices, cache)
    if batches:
        ddp.exclude_state_from_broadcasts()


def _index_parameters(*optimizers: Optimizer) -> dict[int, int]:
    """Map the id of each distinct parameter of `optimizers` to its index among them."""
    parameter_ids = dict.fromkeys(
        id(parameter) for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]
    )
    return {parameter_id: index for index, parameter_id in enumerate(parameter_ids)}


def _get_weights(layer: DelayedLayer) -> list[Tensor]:
    """Return all parameters but the bias, which may have its own optimizer. A pruned weight has another name."""
    return [x for name, x in layer.named_parameters() if name != "bias"]


def _get_replica_groups(
    recipe: DelayedScaling, info: _LayerInfo, weight: Tensor
) -> "tuple[dist.ProcessGroup, ...] | None":
    """Return the value of `_BatchKey.replica_groups` for a layer."""
    if not (recipe.reduce_amax and dist.is_available() and dist.is_initialized()):
        return ()
    if recipe.group is not None:
        return (recipe.group,)
    return (info.ddp_group,) if info.ddp_group is not None else replicas.get_mesh_groups(weight) or None


def _update_batch(key: _BatchKey, optimizer_indices: dict[DelayedLayer, int], cache: _BatchCache) -> None:
    """Update the layers of one batch. `optimizer_indices` maps each to the index of its weight in the optimizer."""
    layers = list(optimizer_indices)
    states = [layer._get_delayed_state() for layer in layers]
    groups = (replicas.get_world_group(),) if key.replica_groups is None else key.replica_groups
    if cache.update_count == 0:
        for group in groups:
            replicas.validate_layer_order([*optimizer_indices.values()], key.device, group)
    if key.replica_groups is None and _should_validate(cache.update_count + 1) and not is_capturing(key.device):
        replicas.validate_replicated([x for layer in layers for x in _get_weights(layer)], key.device, groups[0])
    cache.update_count += 1

    running_amaxes = [layer._get_running_amax() for layer in layers]
    current_amaxes = merge_amax(torch.stack(running_amaxes), torch.stack([state.history[0] for state in states]))
    # `.data` keeps the version counters, since a compiled backward pass may have saved these tensors.
    torch._foreach_zero_([amax.data for amax in running_amaxes])
    for group in groups:
        dist.all_reduce(current_amaxes.view(torch.int32), dist.ReduceOp.MAX, group)  # as int32, so that NaN propagates
    _update_states(states, current_amaxes, key.recipe, cache)
    for layer in layers:
        layer._move_running_amax()


def _update_states(
    states: list[DelayedState], current_amaxes: Tensor, recipe: DelayedScaling, cache: _BatchCache
) -> None:
    policy = normalize_scale_policy(recipe.margin, recipe.amax)
    if should_use_triton(get_forced_backend(), current_amaxes.device, current_amaxes.dtype):
        from backburn.fp8.kernels.update import update_layer_scales

        address_table = _get_address_table(states, cache)
        with make_device_guard(current_amaxes):
            update_layer_scales(address_table, current_amaxes, recipe.history, _FP8_MAX_BY_ROLE, policy)
        return
    for (scale, history), current_amax in zip(states, current_amaxes, strict=True):
        reference.update_history_and_scale(history, scale, current_amax, scale.new_tensor(_FP8_MAX_BY_ROLE), policy)


def _get_address_table(states: list[DelayedState], cache: _BatchCache) -> Tensor:
    """Return the addresses of `states` as a device tensor, which is copied again only if an address has changed."""
    addresses = [(state.history.data_ptr(), state.scale.data_ptr()) for state in states]
    if cache.address_table is None or addresses != cache.addresses:
        device = states[0].history.device
        cache.address_table = torch.tensor(addresses, pin_memory=device.type == "cuda").to(device, non_blocking=True)
        cache.addresses = addresses
    return cache.address_table


def _should_validate(step_number: int) -> bool:
    """Return True at powers of 4, since validation synchronizes. A first step without gradients can pass by chance."""
    return step_number.bit_count() == 1 and step_number.bit_length() % 2 == 1
