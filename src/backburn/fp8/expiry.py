"""Expire the delayed scales of a layer whose weight changes without a scale update.

A checksum detects the change, since a write through `.data` keeps the version counter. It is compared on the device,
so nothing synchronizes. The checks run in hooks, outside compiled graphs and after a layer's recomputation.
"""

import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

# Checksums are compared when the event count is a power of 2 from this value on. The first checksum is recorded at half
# of it, so that short steps compute none, or at the first event after loading, so that it precedes a graph capture.
_FIRST_COMPARISON_EVENT = 8
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32}  # by element size
_captured_tensors: list[Tensor] = []  # kept alive for the CUDA graphs that captured a check


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class WeightMonitor:
    """Zeroes the scales of a layer once its weight changes.

    An event is a gradient of the weight, or a step of an optimizer that does not hold the weight.
    """

    def __init__(self, layer: torch.nn.Module) -> None:
        self._layer = weakref.ref(layer)
        self._hook_handle: RemovableHandle | None = None
        self._is_loaded = False
        self._event_count = 0
        self._checksum: Tensor | None = None
        self._is_checksum_valid: Tensor | None = None  # on the device, so that `restart` disables a captured check
        self._has_captured_check = False

    def restart(self, *, is_loaded: bool) -> None:
        """Start counting events for scales that have just been loaded or updated."""
        if self._has_captured_check and self._is_checksum_valid is not None:
            with torch.inference_mode():
                self._is_checksum_valid.zero_()
        self._checksum = self._is_checksum_valid = None
        self._has_captured_check = False
        self._is_loaded = is_loaded
        self._event_count = 0
        self._register_hook()

    def record_event(self) -> None:
        """Count an event, and check the weight if a check is due."""
        if (weight := self._get_weight()) is None:
            return
        self._event_count += 1
        count = self._event_count
        if is_capturing(weight.device):
            # A replay counts no events, so it always checks scales that have had no update since loading.
            if self._is_loaded and self._checksum is not None:
                self._check_weight(weight)
        elif count == (1 if self._is_loaded else _FIRST_COMPARISON_EVENT // 2) or (
            count >= _FIRST_COMPARISON_EVENT and count.bit_count() == 1
        ):
            self._check_weight(weight)

    def _get_weight(self) -> Tensor | None:
        """Return the weight parameter. A pruned or parametrized weight has another name."""
        if (layer := self._layer()) is None:
            return None
        if (weight := layer._parameters.get("weight")) is not None:
            return weight
        return next((x for name, x in layer.named_parameters() if name != "bias"), None)

    def _register_hook(self) -> None:
        """Count the gradients of the current weight, unless it already has the hook."""
        weight = self._get_weight()
        if weight is None or not weight.is_floating_point() or weight.is_inference() or not weight.is_leaf:
            return
        # No weak reference identifies the weight, since `torch.utils.swap_tensors` rejects a tensor that has one.
        if self._hook_handle is not None:
            if self._hook_handle.id in (weight._backward_hooks or ()):
                return
            self._hook_handle.remove()

        @unserializable_hook
        def handle_gradient(_: Tensor) -> None:
            if not torch.compiler.is_compiling():
                self.record_event()

        requires_grad = weight.requires_grad  # a frozen weight may be trained later
        self._hook_handle = weight.requires_grad_().register_hook(handle_gradient)
        weight.requires_grad_(requires_grad)

    def _check_weight(self, weight: Tensor) -> None:
        """Record the checksum of `weight`, or zero the scales if it differs from the recorded one."""
        scale = getattr(self._layer(), "fp8_scale", None)
        weight = weight.detach()
        if hasattr(weight, "to_local"):  # the shard of a DTensor
            weight = weight.to_local()
        dtype = _INTEGER_DTYPES.get(weight.element_size())
        # Fake or malformed state must not fail the step of an unrelated optimizer.
        if type(scale) is not Tensor or type(weight) is not Tensor or dtype is None or weight.is_meta:
            return
        with torch.inference_mode():  # the layer may have been created in this mode
            checksum = weight.view(dtype).sum(dtype=dtype).to(scale.device, non_blocking=scale.is_cuda)
            if self._checksum is None or self._is_checksum_valid is None or self._checksum.device != scale.device:
                self._checksum = checksum
                self._is_checksum_valid = torch.ones_like(checksum, dtype=torch.bool)
                return
            # `.data` keeps the version counter, since a compiled backward pass may have saved the scales.
            scale.data.masked_fill_((checksum != self._checksum) & self._is_checksum_valid, 0)
        if is_capturing(scale.device):
            self._has_captured_check = True
            _captured_tensors.extend((scale, weight, self._checksum, self._is_checksum_valid))
