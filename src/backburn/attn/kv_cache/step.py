"""Attention for the layers of one decoding step, with the CPU overhead of validation and planning paid once.

A growing KV cache has a new length in every step. `runtime.replay` would trace each of those lengths, which takes
longer than all of the step's other attention calls together.
"""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from backburn.attn.args import MAX_DECODE_QUERY_COUNT, AttentionOptions, ForwardArgs
from backburn.attn.dispatch import is_decoding_call, select_attention_backend
from backburn.attn.op import allocate_outputs, make_args_contiguous
from backburn.attn.validation import normalize_attention_call
from backburn.masks import Mask, key_padding
from backburn.runtime import torch_private
from backburn.runtime.backends import get_forced_backend, make_device_guard
from backburn.runtime.fast_path import needs_dispatcher_for_inference
from backburn.runtime.replay import cache
from backburn.runtime.replay.cache_key import Guard
from backburn.runtime.replay.inlining import is_dispatch_trivial

type _Forward = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class _DeferredKeyPadding(Mask):
    """A `key_padding` mask that is built at its first use. The decoding kernel reads `valid` instead."""

    def __init__(self, valid: Tensor) -> None:
        self.valid = valid

    def __getattr__(self, name: str) -> Any:
        if torch.compiler.is_compiling():  # a separately compiled layer must not leave its tensors in this object
            return getattr(key_padding(self.valid), name)
        if "shape" not in vars(self):
            vars(self).update(vars(key_padding(self.valid)))
        return object.__getattribute__(self, name)


def make_step_key_padding(valid: Tensor, seqlen_q: int) -> Mask:
    """Return `key_padding(valid)` for one forward pass, during which `valid` must not change."""
    is_eager_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled())
    if is_eager_inference and seqlen_q <= MAX_DECODE_QUERY_COUNT and valid.dtype == torch.bool:
        return _DeferredKeyPadding(valid)
    return key_padding(valid)


def describe_call(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: Mapping[str, object]) -> tuple:
    """Return the values that a `Guard` compares. Each layer has its own tensors, and shares the other objects."""
    stream = torch_private.get_current_cuda_stream(q.get_device()) if q.is_cuda else None
    return q, k, v, sinks, stream, *options, *[x if type(x) in (int, float) else id(x) for x in options.values()]


class StepAttention:
    """The decoding calls of one forward pass, during which no tensor among their options changes."""

    def __init__(self) -> None:
        self._last_launch: tuple[_Forward, list[int]] | None = None  # with the addresses of q, k and v
        # An entry holds the options, so that no other object can get the id of one of them.
        self._entries: list[tuple[Guard, Mapping[str, object], _Forward]] = []

    def try_decode(self, q: Tensor, k: Tensor, v: Tensor, **options: Unpack[AttentionOptions]) -> Tensor | None:
        """Return the result of `attention`, or None unless the decoding kernels alone can compute it."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or q.shape[1] > MAX_DECODE_QUERY_COUNT:
            return None
        sinks = options.pop("sinks", None)
        call = describe_call(q, k, v, sinks, options)
        if (forward := self.find_forward(call)) is None:
            if (forward := _prepare_forward(q, k, v, {**options, "sinks": sinks})) is None:
                return None
            self._entries.append((Guard(call), options, forward))
        self._last_launch = forward, [x.data_ptr() for x in (q, k, v)]
        return forward(q, k, v, sinks)

    def find_forward(self, call: tuple) -> _Forward | None:
        """Return the launches that were added for an equal result of `describe_call`."""
        # A guard also compares the thread-local dispatch keys, but not these modes.
        if not (cache.has_observer(call) or has_torch_function(call[:1]) or torch_private.is_forward_ad_enabled()):
            for guard, _, forward in self._entries:
                if guard.matches(call):
                    return forward
        return None

    def run_adapter[ResultT](
        self, adapter: Callable[[], ResultT], call: tuple, options: Mapping[str, object]
    ) -> ResultT:
        """Return `adapter()`. If it calls `try_decode` with views of the inputs in `call`, `call` gets an entry too."""
        self._last_launch = None
        results = adapter()
        if self._last_launch is not None and is_dispatch_trivial(call):
            forward, addresses = self._last_launch
            if addresses == [x.data_ptr() for x in call[:3]]:
                self._entries.insert(0, (Guard(call), options, forward))
        return results


def _prepare_forward(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> _Forward | None:
    """Validate a call, and return None unless it consists of the decoding kernels alone."""
    if k.shape[1] <= q.shape[1]:  # as in a short prefill
        return None
    key_mask = None
    mask = options.get("mask")
    if isinstance(mask, _DeferredKeyPadding) and mask.valid.shape == k.shape[:2] and mask.valid.device == k.device:
        key_mask = mask.valid
        options = {**options, "mask": None}
    values = q, k, v, key_mask, *options.values()
    if not cache.IS_ENABLED or needs_dispatcher_for_inference(values) or not is_dispatch_trivial(values):
        return None
    cast_q, cast_k, cast_v, args = normalize_attention_call(q, k, v, **options)
    has_casts = cast_q is not q or cast_k is not k or cast_v is not v
    if has_casts or args.dropout_p > 0 or not q.numel() or not is_decoding_call(q, k, args):
        return None
    backend = get_forced_backend()
    head_dims = q.shape[3], v.shape[3]
    explanation = select_attention_backend(
        backend, q.device, q.dtype, head_dims, args.bias is not None, is_decoding=True
    )
    if explanation.backend != "portable":
        return None
    from backburn.attn.decode.repeat import RepeatedForward  # imports Triton

    outputs = allocate_outputs(ForwardArgs(q, k, v, args, backend))
    with make_device_guard(q):
        return RepeatedForward(q, k, v, outputs, make_args_contiguous(args), key_mask)
