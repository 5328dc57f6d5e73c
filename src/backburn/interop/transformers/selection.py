"""Select backburn's attention in an existing model, for each attention module that it can run."""

import copy
import functools
import inspect
import re
from collections.abc import Collection, Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from backburn.attn.validation import MAX_HEAD_DIM
from backburn.interop.transformers import NAME, source
from backburn.interop.transformers.attention import compute_layer_attention
from backburn.interop.transformers.positions import register_hook
from backburn.interop.transformers.stock_mask import convert_masks

# The others are hints for FlashAttention, but for `output_attentions`, which is checked in each call.
_KNOWN_KEYWORDS = {*inspect.signature(compute_layer_attention).parameters}
_KNOWN_KEYWORDS |= {"max_length_q", "max_length_k", "deterministic", "output_attentions"}
_SUPPORT_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")
_HEAD_DIM_ATTRIBUTE = re.compile(r"\w*head_(dim|size)|key_value_proj_dim")

# A module's ancestors, from the root, and then the module.
type _Path = tuple[nn.Module, ...]


def select_attention(model: nn.Module, skipped: Collection[nn.Module]) -> dict[str, str | None]:
    """Return, for the name of each attention module, None if it now runs backburn's attention, or else the reason."""
    paths = dict(_walk_modules("", (model,)))
    attention_paths = {name: path for name, path in paths.items() if _is_attention(path)}
    blocked_configs = _find_blocked_configs(attention_paths.values(), paths.values())
    report = {
        name: "it matches skip" if path[-1] in skipped else _get_unsupported_reason(path, blocked_configs)
        for name, path in attention_paths.items()
    }

    # An ancestor creates the masks according to its own config, which is not always that of the attention module.
    selected_configs = {
        id(config): config
        for name, path in attention_paths.items()
        if report[name] is None
        for config in _get_configs(path)
        if id(config) not in blocked_configs and config._attn_implementation != NAME
    }
    if not selected_configs:
        return report

    stock_modules = set(skipped)
    for name, path in attention_paths.items():
        if report[name] is not None:
            stock_modules.update(path[-1].modules())
            _register_mask_conversion(path, selected_configs)
    _replace_configs(model, selected_configs, stock_modules)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.config._attn_implementation == NAME:
            register_hook(module, NAME)
    return report


def _walk_modules(name: str, path: _Path) -> Iterator[tuple[str, _Path]]:
    yield name, path
    for child_name, child in path[-1].named_children():
        if child not in path:
            yield from _walk_modules(f"{name}.{child_name}" if name else child_name, (*path, child))


def _get_configs(modules: Collection[nn.Module]) -> list[PreTrainedConfig]:
    return [config for module in modules if isinstance(config := vars(module).get("config"), PreTrainedConfig)]


def _calls_interface(module: nn.Module) -> bool:
    return source.find_interface_keywords(type(module)) is not None


def _is_attention(path: _Path) -> bool:
    """Recognize a module that calls `AttentionInterface`, and by its name one that has its own attention code."""
    module = path[-1]
    if _calls_interface(module):
        return True
    if not _has_attention_name(module) or not _get_configs(path) or any(map(_calls_interface, path)):
        return False
    descendants = list(module.modules())[1:]
    return not any(_has_attention_name(descendant) or _calls_interface(descendant) for descendant in descendants)


def _has_attention_name(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and not isinstance(module, nn.MultiheadAttention)


def _receives_mask(path: _Path) -> bool:
    """Return whether the mask parameters of a module may hold a `ModelMask`, and not the caller's padding mask."""
    *ancestors, module = path
    if isinstance(module, PreTrainedModel) or source.creates_masks(type(module)):
        return False
    return any(source.creates_masks(type(ancestor)) for ancestor in ancestors)


def _get_mask_route(path: _Path) -> _Path:
    """Return the ancestors that an attention module's mask passes through, from the last one that creates masks."""
    creator_indices = [index for index, module in enumerate(path) if source.creates_masks(type(module))]
    return path[max(creator_indices, default=0) : -1]


def _find_blocked_configs(attention_paths: Collection[_Path], paths: Collection[_Path]) -> dict[int, str]:
    """Return the ids of the configs that must not create a `ModelMask`, each with the reason."""
    attention_modules = {path[-1] for path in attention_paths}
    containers = {ancestor for path in attention_paths for ancestor in _get_mask_route(path)}
    blocked_configs: dict[int, str] = {}
    for path in paths:
        module = path[-1]
        if module in attention_modules or not _get_configs(path):
            continue
        if source.uses_mask_as_tensor(type(module), module in containers and _receives_mask(path)):
            reason = f"{type(module).__name__} uses the attention mask as a tensor"
        elif module in containers and source.has_sdpa_branch(type(module)):
            reason = f"{type(module).__name__} has code for specific attention implementations"
        else:
            continue
        # The ancestors and descendants that create masks would pass them to this module, or receive its masks.
        blocked_configs |= {id(config): reason for config in _get_configs([*path, *module.modules()])}
    return blocked_configs


def _get_unsupported_reason(path: _Path, blocked_configs: dict[int, str]) -> str | None:
    module = path[-1]
    keywords = source.find_interface_keywords(type(module))
    config = vars(module).get("config")
    if keywords is None or not isinstance(config, PreTrainedConfig):
        return "it does not use AttentionInterface"
    if config._attn_implementation == NAME:
        return None
    if id(config) in blocked_configs:
        return blocked_configs[id(config)]
    if unknown_keywords := keywords - _KNOWN_KEYWORDS:
        return f"it passes {', '.join(sorted(unknown_keywords))} to its attention function"
    if source.has_sdpa_branch(type(module)):
        return "it has code for specific attention implementations"
    receives_mask = _receives_mask(path) or source.creates_masks(type(module))
    if any(source.uses_mask_as_tensor(type(descendant), receives_mask) for descendant in module.modules()):
        return "it uses the attention mask as a tensor"
    if (head_dim := _find_max_head_dim(module)) > MAX_HEAD_DIM:
        return f"its head dimension of {head_dim} exceeds {MAX_HEAD_DIM}"
    if config.output_attentions:
        return "its config sets output_attentions"
    owners = [ancestor for ancestor in path if isinstance(ancestor, PreTrainedModel)]
    if owners and not any(getattr(owners[-1], flag, False) for flag in _SUPPORT_FLAGS):
        return "its model supports only eager attention"
    return None


def _find_max_head_dim(module: nn.Module) -> int:
    sizes = (size for name, size in vars(module).items() if _HEAD_DIM_ATTRIBUTE.fullmatch(name))
    return max((size for size in sizes if isinstance(size, int)), default=0)


def _register_mask_conversion(path: _Path, selected_configs: Collection[int]) -> None:
    """Make a module that keeps its implementation accept the masks that a converted ancestor creates."""
    module = path[-1]
    mask_configs = _get_configs([ancestor for ancestor in path if source.creates_masks(type(ancestor))])
    is_registered = any(getattr(hook, "func", None) is convert_masks for hook in module._forward_pre_hooks.values())
    if not is_registered and any(id(config) in selected_configs for config in mask_configs):
        implementation = _get_configs(path)[-1]._attn_implementation or "eager"
        if implementation != NAME:
            hook = functools.partial(convert_masks, implementation)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)


def _replace_configs(model: nn.Module, selected_configs: Collection[int], stock_modules: Collection[nn.Module]) -> None:
    """Give the modules copies of their configs, because other models may have been built from the same objects."""
    copies: dict[int, tuple[PreTrainedConfig, PreTrainedConfig]] = {}  # holding the original keeps its id unique

    def copy_config(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in copies:
            new_config = copy.copy(config)
            copies[id(config)] = config, new_config
            for name, value in vars(config).items():
                if isinstance(value, PreTrainedConfig):
                    vars(new_config)[name] = copy_config(value)
            if id(config) in selected_configs:
                new_config._attn_implementation_internal = NAME  # the public property also sets all sub-configs
        return copies[id(config)][1]

    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig) and not (module in stock_modules and id(value) in selected_configs):
                vars(module)[name] = copy_config(value)
