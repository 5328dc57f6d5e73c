"""Recognize a model that would give another result on a shard of the sequence than on the whole."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from backburn.interop.transformers.architecture import inspect_architecture
from backburn.interop.transformers.source import find_interface_keywords

_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
_SCORE_KEYWORDS = frozenset({"indices", "position_bias"})


def get_unsupported_reason(model: PreTrainedModel) -> str | None:
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return "it has an encoder, or inputs other than text"
    token_mixing, padding_position = inspect_architecture(model)
    if token_mixing != "attention":
        return "it mixes tokens outside attention, in recurrent or convolutional layers"
    if "position_ids" not in inspect.signature(model.forward).parameters or padding_position is not None:
        return "it does not take position_ids that start at 0"
    if model.loss_function is not ForCausalLMLoss or not _passes_loss_keywords(model):
        return "it does not pass its keyword arguments to transformers' causal LM loss"
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        rope_types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
        if any(x in _LENGTH_DEPENDENT_ROPE_TYPES for x in rope_types):
            return f"its rope_type {rope_type!r} depends on the largest position, which differs between shards"
        if keywords := _SCORE_KEYWORDS.intersection(find_interface_keywords(type(module)) or ()):
            return f"{type(module).__name__} passes {min(keywords)}, which covers only the keys of one shard"
        if getattr(module, "attn_temperature_tuning", False):
            return "its attn_temperature_tuning ignores position_ids"
    return None


def derives_positions_from_mask(model: PreTrainedModel) -> bool:
    """Return whether the default `position_ids` count the tokens of `attention_mask`, as in OPT."""
    owners = (x for x in model.modules() if isinstance(x, (PreTrainedModel, nn.Embedding)))
    return any("cumsum" in forward.__code__.co_names for x in owners for forward in _get_forwards(x))


def _get_forwards(module: nn.Module) -> list[Callable[..., Any]]:
    return [inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base)]


def _passes_loss_keywords(model: PreTrainedModel) -> bool:
    """Return whether `shift_labels` and `num_items_in_batch` reach `loss_function`."""
    calls = [
        node
        for forward in _get_forwards(model)
        if "loss_function" in forward.__code__.co_names
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward))))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "self.loss_function"
    ]
    return bool(calls) and all(any(keyword.arg is None for keyword in call.keywords) for call in calls)
