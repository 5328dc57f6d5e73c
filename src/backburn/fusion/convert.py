"""Convert the norms, the containers and `torch.nn`'s own modules in a model."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from backburn import nn
from backburn.fusion.containers import forward_container
from backburn.fusion.dry_run import DryRun, find_patterns, get_structure_key, is_linear_layer
from backburn.fusion.evaluator import Pattern
from backburn.fusion.norms import forward_norm
from backburn.fusion.proofs import ProvenNorm, Unproven, prove_module
from backburn.fusion.subclass import SKIPPED_CHILDREN_ATTRIBUTE, get_forward_wrapper, unwrap_forward, wrap_forward
from backburn.nn.attention import _stay_in_use

_DEFAULT_WIDTH = 8


class Outcome(NamedTuple):
    """The patterns that now run fused in a module, or the reason why it was left."""

    patterns: tuple[str, ...] = ()
    reason: str | None = None
    layer_groups: tuple[list[Module], ...] = ()  # the linear layers that run as one block


def convert_modules(model: Module, skipped: Collection[Module], roots: Collection[Module]) -> dict[Module, Outcome]:
    """Convert `model` in place. The `forward` of each of `roots` runs as it is, but its submodules are converted."""
    outcomes: dict[Module, Outcome] = {}
    dry_runs: dict[tuple, DryRun] = {}
    patterns_by_container: dict[Module, frozenset[Pattern]] = {}
    rotary_widths = _find_rotary_widths(model)

    def convert_container(module: Module) -> Outcome:
        skipped_names = tuple(name for name, child in module._modules.items() if child in skipped)
        if skipped_names:
            setattr(module, SKIPPED_CHILDREN_ATTRIBUTE, skipped_names)
        key = get_structure_key(module)
        if key not in dry_runs:
            dry_runs[key] = find_patterns(module, rotary_widths)
        patterns, failure, overwrites_saved_tensor, group_names = dry_runs[key]
        # A stock norm may save only a float32 copy of its input, so the module may have relied on that.
        for child in module.children() if overwrites_saved_tensor else ():
            if get_forward_wrapper(child) is forward_norm:
                unwrap_forward(child)
                outcomes[child] = Outcome(reason="its parent may write in place to its input")
        if not patterns:
            return Outcome(reason=failure or "it has no known pattern")
        wrap_forward(module, forward_container)
        patterns_by_container[module] = patterns
        own_patterns = patterns.difference(*(patterns_by_container.get(child, ()) for child in module.children()))
        layer_groups = tuple([module.get_submodule(name) for name in names] for names in group_names)
        return Outcome(tuple(sorted(own_patterns, key=str.lower)), layer_groups=layer_groups)

    for module in dict.fromkeys(_iterate_children_first(model)):
        if module in skipped or module in roots or get_forward_wrapper(module):
            continue
        is_container = _is_container(module)
        if not is_container and module._modules and type(module) is not torch.nn.MultiheadAttention:
            continue
        if "forward" in vars(module) or any(map(is_lazy, module.parameters())):
            outcomes[module] = Outcome(reason="its forward has been replaced, or its parameters are lazy")
        elif outcome := convert_container(module) if is_container else _convert_leaf(module):
            outcomes[module] = outcome
    return outcomes


def _iterate_children_first(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from _iterate_children_first(child)
    yield module


def _is_container(module: Module) -> bool:
    """Return whether `module` is a part of one layer, and calls a linear layer, a norm or an activation itself."""
    if type(module).forward.__module__.startswith(("torch.", "backburn.", "peft.")) or is_linear_layer(module):
        return False
    children = list(module.children())
    has_layer_stack = any(isinstance(x, torch.nn.ModuleList) and any(y._modules for y in x if y) for x in children)
    if any(isinstance(x, torch.nn.Embedding) for x in children) and not any(map(is_linear_layer, children)):
        return False
    has_leaf = any(is_linear_layer(x) or get_forward_wrapper(x) is forward_norm for x in children)
    has_activation = len(children) > 1 and any(map(_is_activation, children))
    return (has_leaf or has_activation) and not has_layer_stack


def _is_activation(module: Module) -> bool:
    return bool(re.search("GELU|SiLU", type(module).__name__, re.IGNORECASE))


def _convert_leaf(module: Module) -> Outcome | None:
    if type(module) is torch.nn.Dropout:
        module.__class__ = nn.Dropout
        return Outcome(("dropout",)) if module.p > 0 else None
    if type(module) is torch.nn.MultiheadAttention:
        module.__class__ = nn.MultiheadAttention
        module.register_forward_pre_hook(_stay_in_use)
        return Outcome(("attention",))
    vectors = [*module._parameters.values()]
    if type(module).__module__.startswith("backburn.") or any(x is not None and x.dim() > 1 for x in vectors):
        return None
    weight = next((x for x in vectors if x is not None and x.dim() == 1 and x.is_floating_point()), None)
    shape = getattr(module, "normalized_shape", None) if weight is None else weight.shape
    width = shape[-1] if isinstance(shape, tuple) else _DEFAULT_WIDTH
    proof = prove_module(module, width, torch.float32 if weight is None else weight.dtype, torch.device("cpu"))
    if isinstance(proof, ProvenNorm):
        wrap_forward(module, forward_norm)
        return Outcome(("norm",))
    is_named_norm = "norm" in type(module).__name__.lower()
    return Outcome(reason=proof.reason) if is_named_norm and isinstance(proof, Unproven) else None


def _find_rotary_widths(model: Module) -> list[int]:
    frequency_counts = [x.shape[-1] for name, x in model.named_buffers() if name.endswith("inv_freq") and x.dim() > 0]
    head_dims = [size for x in model.modules() if isinstance(size := getattr(x, "head_dim", None), int)]
    return list(dict.fromkeys([*(2 * count for count in frequency_counts), *frequency_counts, *head_dims]))
