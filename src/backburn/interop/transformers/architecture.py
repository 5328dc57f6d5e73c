"""Inspect a model's modules for layers that mix tokens outside attention, and for the position of padding."""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Literal

from torch import nn
from transformers import PreTrainedModel

# "attention": only attention mixes tokens. "hybrid": other layers also do, and they can receive the offsets and
# `seq_idx`. "inseparable": other layers also do, and no argument makes them separate documents.
type TokenMixing = Literal["attention", "hybrid", "inseparable"]

# The value is a plain tuple, because it is pickled with the model.
_CACHE_ATTRIBUTE = "_backburn_architecture"
_MARKER_PARAMETERS = {"seq_idx", "cu_seqlens", "cu_seq_lens_q"}


def inspect_architecture(model: PreTrainedModel) -> tuple[TokenMixing, int | None]:
    """Return how `model` mixes tokens, and its `padding_idx` if its positions start after that. The model caches it."""
    architecture = getattr(model, _CACHE_ATTRIBUTE, None)
    if architecture is None:
        architecture = _classify_token_mixing(model), _find_padding_position(model)
        setattr(model, _CACHE_ATTRIBUTE, architecture)
    return architecture


def _classify_token_mixing(model: PreTrainedModel) -> TokenMixing:
    if model.config.sub_configs or not _takes_input_ids(model):  # a text submodel has its own hook
        return "attention"
    if mixers_receive_markers := list(_inspect_token_mixers(model, parent_passes_markers=True)):
        return "hybrid" if all(mixers_receive_markers) else "inseparable"
    # Class names are reliable only in transformers' own models.
    is_builtin = any(base.__module__.startswith("transformers.models.") for base in type(model).__mro__)
    has_attention = any("Attention" in type(module).__name__ for module in model.modules())
    return "inseparable" if is_builtin and not has_attention else "attention"


def _inspect_token_mixers(module: nn.Module, parent_passes_markers: bool) -> Iterator[bool]:
    """Yield, for each layer in `module` that mixes text tokens outside attention, whether markers can reach it."""
    if isinstance(module, PreTrainedModel) and not _takes_input_ids(module):  # an audio or vision encoder
        return
    if isinstance(module, nn.Conv1d):
        if module.kernel_size[0] > 1:
            yield parent_passes_markers  # the parent passes the weights and `seq_idx` to a kernel
    elif isinstance(module, nn.RNNBase) or getattr(module, "trigram_input", False):  # MobileBERT's embedding
        yield False
    else:
        module_type: type = type(module)
        is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict))
        passes_markers = parent_passes_markers and (is_container or _reads_markers(module_type))
        if module_type.__name__.endswith(("LightningAttention", "LinearAttention")):
            yield passes_markers
        for name, child in module.named_children():
            for receives_markers in _inspect_token_mixers(child, passes_markers):
                # A direct call of an `nn.Conv1d` is the fallback for input that is not packed.
                yield receives_markers and (isinstance(child, nn.Conv1d) or not _omits_markers(module_type, name))


def _takes_input_ids(model: PreTrainedModel) -> bool:
    return "input_ids" in inspect.signature(type(model).forward).parameters


@functools.cache
def _reads_markers(module_type: type[nn.Module]) -> bool:
    """Return whether `forward` uses a marker parameter or its `**kwargs`. Many layers accept and discard the latter."""
    code = getattr(inspect.unwrap(module_type.forward), "__code__", None)
    if code is None:
        return True
    names = _MARKER_PARAMETERS | {inspect.getargs(code).varkw}
    return any(
        not names.isdisjoint(op.argval if isinstance(op.argval, tuple) else (op.argval,))
        for op in dis.get_instructions(code)
        if "LOAD_FAST" in op.opname or op.opname == "LOAD_DEREF"
    )


@functools.cache
def _omits_markers(module_type: type[nn.Module], child_name: str) -> bool:
    """Return whether `forward` calls the submodule `child_name`, and never with a marker or with `**` arguments."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(module_type.forward)))
    except (OSError, TypeError, SyntaxError):
        return False
    calls = [
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == f"self.{child_name}"
    ]
    return bool(calls) and not any(
        any(keyword.arg is None for keyword in call.keywords)
        or any(name in ast.unparse(call) for name in _MARKER_PARAMETERS)
        for call in calls
    )


def _find_padding_position(model: PreTrainedModel) -> int | None:
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") or hasattr(module, "create_position_ids_from_input_ids"):
            padding_idx = getattr(module, "padding_idx", None)
            if padding_idx is not None:
                return padding_idx
    return None
