"""Fuse the loss of a head that has its own `fully_shard`, or that tensor parallelism has sharded by vocabulary.

The hooks of such a head gather its weight or convert its input to a DTensor, and they attach to its output for the
backward pass. So the whole call is deferred. When the loss is known, the head is called with its hooks, and the
`F.linear` in it returns that loss.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backburn.fp8.recipes import Recipe
from backburn.interop.transformers.deferred_logits import DeferredLogits, LogitsTape
from backburn.interop.transformers.logits_formula import LogitsFormula
from backburn.nn.tensor_parallel import get_call_hooks, get_parallel_style
from backburn.runtime.validation import FLOAT_DTYPES


def get_unsharded_class(module: nn.Module) -> type:
    """Return the class that `module` had before `fully_shard`."""
    first_base, *other_bases = type(module).__bases__
    return other_bases[0] if first_base.__name__ == "FSDPModule" and other_bases else type(module)


def is_sharded_head(head: Any, ignored_hooks: Collection[Callable[..., Any]]) -> bool:
    """Return whether `head` is a `Linear` with hooks, which only shard it and leave its input and output whole."""
    if head is None or get_unsharded_class(head) is not nn.Linear or head.weight.dtype not in FLOAT_DTYPES:
        return False
    style = get_parallel_style(head)
    if style is not None and not (
        style.name == "ColwiseParallel"
        and style.input_placement.is_replicate()
        and style.output_placement.is_replicate()
    ):
        return False
    hooks = [hook for hook in get_call_hooks(head) if hook not in ignored_hooks]
    style_hooks = () if style is None else style.hooks
    return bool(hooks) and all(hook in style_hooks or _is_fsdp_hook(hook) for hook in hooks)


def _is_fsdp_hook(hook: Callable[..., Any]) -> bool:
    return str(getattr(hook, "__module__", None)).startswith("torch.distributed.fsdp._fully_shard.")


@contextlib.contextmanager
def defer_head_calls(head: Any, recipe: Recipe | None) -> Iterator[None]:
    """Make `head` return `DeferredLogits` without running its hooks."""

    def defer_call(*args: Any, **kwargs: Any) -> Any:
        # Without gradients, transformers' wrapper multiplies local shards, which are not marked as such.
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.is_nested or not torch.is_grad_enabled():
            return head._call_impl(*args, **kwargs)
        tape = _HeadCallTape(head, x, recipe)
        return DeferredLogits(tape, 0, LogitsFormula(x, head.weight, head.bias, tape.dtype))

    head._compiled_call_impl = defer_call  # `Module.__call__` calls this in place of the hooks and `forward`
    try:
        yield
    finally:
        del head._compiled_call_impl


class _HeadCallTape(LogitsTape):
    def __init__(self, head: Any, x: Tensor, recipe: Recipe | None) -> None:
        super().__init__(x, head.weight, head.bias, recipe)
        self.head = head

    def compute_logits(self) -> Tensor:
        return self.head._call_impl(self.operands[0])

    def apply_loss(self, formula: LogitsFormula, compute_loss: Callable[..., Tensor]) -> Tensor | None:
        if formula.bias is not self.operands[2]:  # the model has added a bias that is not sharded like the head
            return None
        with _ReplacedLinear(compute_loss) as mode:
            output = self.head._call_impl(formula.x)
        if output.dtype == mode.loss.dtype:
            return output
        # FSDP2 has rounded it to its `output_dtype`. It stays in the graph, since it has the hook of the backward pass.
        loss = mode.loss.to_local() if hasattr(mode.loss, "to_local") else mode.loss
        return torch.where(torch.ones_like(loss, dtype=torch.bool), loss, output)


class _ReplacedLinear(TorchFunctionMode):
    loss: Tensor

    def __init__(self, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.compute_loss = compute_loss

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not F.linear:
            return function(*args, **(kwargs or {}))
        self.loss = self.compute_loss(*args)
        return self.loss
