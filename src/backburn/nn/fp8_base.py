"""The recipe and FP8 state of a linear layer, which `Linear` and `Conv1D` share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from backburn.blocks.interface import apply_projections
from backburn.fp8 import delayed_scaling
from backburn.fp8.cast_args import CastInputs
from backburn.fp8.ddp import STATE_NAMES
from backburn.fp8.delayed_scaling import DelayedState
from backburn.fp8.linear import Fp8Linear, Fp8LinearState, LinearParams, cast_operand
from backburn.fp8.loaded_state import sanitize_history, sanitize_scale
from backburn.fp8.recipes import TENSOR_ROLES, WEIGHT, DelayedScaling, Recipe
from backburn.runtime.backends import get_forced_backend

_SANITIZERS = dict(zip(STATE_NAMES, (sanitize_scale, sanitize_history), strict=True))


class Fp8LinearBase(torch.nn.Module):
    """A mixin for a module that has a `weight` and a `bias`. The subclass calls `_init_fp8_state` once they exist."""

    weight: Tensor
    bias: torch.nn.Parameter
    recipe: Recipe
    fp8_scale: Tensor
    fp8_amax_history: Tensor
    # The amax since the last update. It is not a buffer, so that DDP cannot overwrite it with rank 0's. Row 0 of the
    # history holds it in a state dict, and the update takes the maximum of the two.
    _running_amax: Tensor
    # Within `cached_fp8_weights`, the four weight fields of `Fp8LinearState`. Otherwise empty.
    _cached_weight: tuple = ()

    def _init_fp8_state(self, recipe: Recipe) -> None:
        self.recipe = recipe
        if isinstance(recipe, DelayedScaling):
            role_count = len(TENSOR_ROLES)
            for name, shape in zip(STATE_NAMES, ((role_count,), (recipe.history, role_count)), strict=True):
                self.register_buffer(name, torch.zeros(shape, dtype=torch.float32, device=self.weight.device))
            self._running_amax = torch.zeros_like(self.fp8_scale)
            delayed_scaling.register_delayed_layer(self)

    def _reset_fp8_state(self) -> None:
        if buffers := self._get_state_buffers():
            for tensor in (*buffers.values(), self._running_amax):
                tensor.zero_()

    def _apply_linear(self, x: Tensor) -> Tensor:
        params = self._get_linear_params()
        if hasattr(params.weight, "placements"):
            from backburn.blocks.sharding import apply_sharded_linear  # deferred, since DTensor is slow to import

            return apply_sharded_linear(self._apply_local_weight, x, params.weight, params.bias)
        (y,), _ = apply_projections(x, (params,), granularity=self.recipe.granularity)
        return y

    def _apply_local_weight(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        params = LinearParams(weight, bias, self._get_fp8_state())
        (y,), _ = apply_projections(x, (params,), granularity=self.recipe.granularity)
        return y

    def _get_linear_params(self) -> LinearParams:
        return LinearParams(self.weight, self.bias, self._get_fp8_state())

    def _get_fp8_state(self) -> Fp8LinearState:
        """Return the state for a call. Delayed scales apply only while the weight is being trained."""
        scale = running_amax = None
        if isinstance(self.recipe, DelayedScaling) and self.training and self.weight.requires_grad:
            scale = self._get_delayed_state().scale
            running_amax = self._get_running_amax()
        return Fp8LinearState(scale, running_amax, *self._cached_weight)

    def _get_delayed_state(self) -> DelayedState:
        """Return the scales and the history. Kernels write them by address, so their layout is validated here."""
        scale, history = self.fp8_scale, self.fp8_amax_history
        if hasattr(scale, "placements"):
            scale, history = self._get_state_buffers().values()
        if not all(x.dtype == torch.float32 and x.is_contiguous() for x in (scale, history)):
            raise TypeError(
                f"fp8_scale and fp8_amax_history must be contiguous float32, got {scale.dtype} and {history.dtype}"
            )
        expected_length = getattr(self.recipe, "history", None)
        if history.shape[0] != expected_length:
            raise ValueError(f"recipe.history is {expected_length}, but fp8_amax_history has {history.shape[0]} rows")
        return DelayedState(scale, history)

    def _get_state_buffers(self) -> dict[str, Tensor]:
        """Return the delayed-scaling buffers by name. A layer that was built with another recipe has none."""
        for name in STATE_NAMES:
            # `parallelize_module` makes every buffer a replicated DTensor, which the kernels cannot write.
            if hasattr(buffer := self._buffers.get(name), "placements"):
                self._buffers[name] = buffer.to_local()  # type: ignore[union-attr]
        return {name: buffer for name, buffer in self._buffers.items() if name in STATE_NAMES and buffer is not None}

    def _get_running_amax(self) -> Tensor:
        """Return the running amax.

        `fully_shard` moves buffers without `_apply`. Row 0 of the history is then used until the next update.
        """
        history = self.fp8_amax_history
        return self._running_amax if self._running_amax.device == history.device else history[0]

    def _move_running_amax(self) -> None:
        """Reallocate the running amax if the buffers are on another device."""
        if self._running_amax.device != self.fp8_amax_history.device:
            self._running_amax = self.fp8_amax_history.new_zeros(len(TENSOR_ROLES))

    def _store_running_amax(self) -> None:
        """Merge the running amax into row 0 of the history."""
        if self._get_state_buffers():
            with torch.inference_mode():  # the layer may have been created in this mode
                row = self.fp8_amax_history.data[0]
                row.copy_(delayed_scaling.merge_amax(row, self._get_running_amax()))

    @torch.no_grad()
    def _cache_weight(self) -> None:
        layer = Fp8Linear([self.weight], self._get_fp8_state(), self.recipe.granularity, get_forced_backend())
        outputs = cast_operand(layer, CastInputs(self.weight), WEIGHT, needs_transposed=True)
        new_tensors = outputs.data, outputs.scale_inv, outputs.data_t, outputs.scale_inv_t
        if not self._cached_weight:
            self._cached_weight = new_tensors
            return
        for cached, new in zip(self._cached_weight, new_tensors, strict=True):
            cached.copy_(new)  # in place, since a CUDA graph may read it

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the state to the layer's new device, but keep its dtype and its values, even under `to_empty`."""
        self._store_running_amax()
        old_buffers = self._get_state_buffers()
        super()._apply(fn, recurse)
        for name, new in self._get_state_buffers().items():
            old = old_buffers[name]
            self._buffers[name] = torch.zeros_like(old, device=new.device) if old.is_meta else old.to(new.device)
        if old_buffers:
            self._move_running_amax()
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        self._store_running_amax()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        """Sanitize the loaded state. A weight without state, as from a 16-bit checkpoint, resets the state."""
        weight = state_dict.get(prefix + "weight")
        buffers = self._get_state_buffers()
        has_state = any(prefix + name in state_dict for name in buffers)
        for name, buffer in buffers.items():
            if isinstance(weight, Tensor) and not has_state:
                state_dict[prefix + name] = torch.zeros_like(buffer, device=weight.device)
            elif isinstance(loaded := state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = _SANITIZERS[name](loaded)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if any(prefix + name in state_dict for name in buffers):
            self._move_running_amax()
            self._running_amax.zero_()
            delayed_scaling.mark_loaded(self)
        if self._cached_weight:
            self._cache_weight()

    def __getstate__(self) -> dict[str, Any]:
        self._store_running_amax()
        transient_names = "_cached_weight", "_running_amax"
        return {name: value for name, value in super().__getstate__().items() if name not in transient_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if buffers := self._get_state_buffers():
            self._buffers = self._buffers | {name: _SANITIZERS[name](buffer) for name, buffer in buffers.items()}
            self._running_amax = torch.zeros_like(self.fp8_scale)
            delayed_scaling.register_delayed_layer(self, is_loaded=True)
