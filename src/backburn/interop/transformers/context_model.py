"""Run the `forward` of a causal LM on this rank's shard, and return the outputs of the whole sequence."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from backburn.fusion.subclass import wrap_forward
from backburn.interop.transformers import context_inputs
from backburn.interop.transformers.context_meshes import validate_meshes
from backburn.interop.transformers.context_shard import ContextShard, active_shard
from backburn.interop.transformers.context_support import derives_positions_from_mask, get_unsupported_reason
from backburn.interop.transformers.deferred_logits import DeferredLogits
from backburn.interop.transformers.selection import select_attention
from backburn.parallel.consistency import Group, validate_across_ranks

_SETTINGS_ATTRIBUTE = "_backburn_context_parallel"
# A model may be sharded after its conversion, so its meshes are validated in its first call.
_validated_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _SharedGroup:
    """A process group cannot be copied, so the copies of a model share it."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict) -> Self:
        return self


class _Settings(NamedTuple):
    shared_group: _SharedGroup
    attention_modules: tuple[nn.Module, ...]
    positional_names: tuple[str, ...]
    derives_positions_from_mask: bool


def convert_model(model: nn.Module, group: Group) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers causal LM without a wrapper, got {type(model).__name__}")
    group = None if group is dist.group.WORLD else group
    if (settings := vars(model).get(_SETTINGS_ATTRIBUTE)) is not None:
        if settings.shared_group.group is not group:
            raise ValueError("model already has context parallelism with another group")
        return
    reason = "its forward has been replaced" if "forward" in vars(model) else get_unsupported_reason(model)
    if reason is not None:
        raise ValueError(f"model does not support context parallelism, since {reason}")
    outcomes = select_attention(model, skipped=())
    for name, reason in (outcomes or {"model": "it has no attention module"}).items():
        if reason is not None:
            raise ValueError(f"{name} does not support context parallelism, since {reason}")
    parameters = inspect.signature(model.forward).parameters.values()
    settings = _Settings(
        _SharedGroup(group),
        tuple(map(model.get_submodule, outcomes)),
        tuple(x.name for x in parameters if x.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD),
        derives_positions_from_mask(model),
    )
    setattr(model, _SETTINGS_ATTRIBUTE, settings)
    wrap_forward(model, _run_on_shard)


@torch.compiler.disable  # a compiled `create_mask` cannot recognize a window
def _run_on_shard(model: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """The wrapper of the model's `forward`."""
    settings: _Settings | None = vars(model).get(_SETTINGS_ATTRIBUTE)
    if settings is None:  # transformers creates instances of `type(model)`, as in `from_pretrained`
        return forward(model, *args, **kwargs)
    group = settings.shared_group.group
    with validate_across_ranks("a context-parallel model", group) as summary:
        if model not in _validated_models:
            validate_meshes(model, group)
            _validated_models.add(model)
        arguments = _bind_arguments(settings.positional_names, args, kwargs)
        context_inputs.validate_arguments(model, arguments)
        if settings.derives_positions_from_mask and "attention_mask" in arguments and "position_ids" not in arguments:
            raise ValueError("context parallelism needs position_ids, which this model derives from attention_mask")
        summary |= context_inputs.summarize_arguments(model, arguments)
        shard = ContextShard(group, context_inputs.get_tokens(arguments).shape[1])
        shard.mask = context_inputs.make_global_mask(model, settings.attention_modules[0], arguments, shard)

    local_arguments = context_inputs.shard_arguments(arguments, shard)
    label_count = None
    if "labels" in arguments and "num_items_in_batch" not in arguments:
        label_count = (context_inputs.shift_labels(arguments) != context_inputs.get_ignore_index(arguments)).sum()
        local_arguments["num_items_in_batch"] = label_count.clamp(min=1)
    token = active_shard.set(shard)
    try:
        local_output = forward(model, **local_arguments)
    finally:
        active_shard.reset(token)
    for module in settings.attention_modules:
        if not shard.has_run_attention(module):
            raise ValueError(
                f"context parallelism needs backburn's attention, which {type(module).__name__} did not run"
            )

    output = _gather_output(local_output, shard, arguments.get("logits_to_keep", 0))
    if label_count is not None:  # as on one device, a mean over no labels is NaN, and its gradients are zero
        output.loss = output.loss.where(label_count.to(output.loss.device) > 0, torch.nan)
    return output if arguments.get("return_dict", model.config.return_dict) else output.to_tuple()


def _bind_arguments(positional_names: tuple[str, ...], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that are not None, by name."""
    if len(args) > len(positional_names) or not kwargs.keys().isdisjoint(positional_names[: len(args)]):
        raise TypeError(f"forward got too many positional arguments ({len(args)}) for the keywords {sorted(kwargs)}")
    arguments = dict(zip(positional_names, args, strict=False)) | kwargs
    return {name: value for name, value in arguments.items() if value is not None}


def _gather_output(output: ModelOutput, shard: ContextShard, logits_to_keep: int | Tensor) -> Any:
    fields = dict(output.items())
    if unknown_names := [x for x in fields.keys() - {"loss", "logits", "hidden_states"} if fields[x] not in (None, ())]:
        raise ValueError(f"context parallelism cannot gather the outputs {sorted(unknown_names)}")
    if fields.get("loss") is not None:
        fields["loss"] = _SumLoss.apply(fields["loss"], shard.group)
    logits = fields.get("logits")
    if isinstance(logits, DeferredLogits):  # the wrapper of the fused loss is outside this one
        logits = fields["logits"] = None if logits.tape.is_loss_fused else logits.materialize()
    if logits is not None:
        indices = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        fields["logits"] = shard.gather_sequence(logits)[:, indices]
    if (hidden_states := fields.get("hidden_states")) is not None:
        fields["hidden_states"] = tuple(None if x is None else shard.gather_sequence(x) for x in hidden_states)
    return type(output)(**fields)


class _SumLoss(torch.autograd.Function):
    """An all-reduce. All ranks have the same output gradient, so the backward sums it without communication."""

    @staticmethod
    def forward(ctx: Any, local_loss: Tensor, group: Group) -> Tensor:
        ctx.world_size = dist.get_world_size(group)
        loss = local_loss.clone()
        dist.all_reduce(loss, group=group)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None]:
        return d_loss * ctx.world_size, None
