"""Convert the linear layers of a model to FP8, and cache their FP8 weights across micro-batches."""

import contextlib
from collections.abc import Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from backburn.fp8.ddp import STATE_NAMES
from backburn.fp8.recipes import DelayedScaling, Recipe, normalize_recipe
from backburn.nn.conversion_report import Conversion, build_report  # pickles refer to `Conversion` in this module
from backburn.nn.exclusions import find_default_exclusions
from backburn.nn.filters import ModuleFilter, select_modules
from backburn.nn.fp8_base import Fp8LinearBase
from backburn.nn.linear import Linear
from backburn.nn.tensor_parallel import has_tp_plan_forward, set_layer_class
from backburn.quantization.formats import HIGH_PRECISION_DTYPES

type LayerFilter = ModuleFilter[torch.nn.Linear]


def to_fp8(
    model: torch.nn.Module, recipe: Recipe | None = None, skip: LayerFilter = None, include: LayerFilter = None
) -> Conversion:
    """Convert each `torch.nn.Linear` and transformers `Conv1D` to FP8, in place.

    Parameters, ties, hooks and optimizers are kept. By default the output embedding, adapters, routers and layers with
    fewer than 128 input or output features are excluded.

    Args:
        recipe: None means `CurrentScaling()`.
        skip: Layers to leave unconverted. Either shell patterns for the names of layers or of their parent modules,
            such as "lm_head" or "*.router", or a predicate that takes a layer's name and the layer.
        include: Layers to convert despite the default exclusions, in the same forms. `skip` takes precedence.
    """
    validate_model(model)
    recipe = normalize_recipe(recipe)
    names = _find_linear_layers(model)
    skipped_layers = select_modules("skip", skip, names, "linear layer")
    included_layers = select_modules("include", include, names, "linear layer")
    exclusions = find_default_exclusions(model, names)
    converted: list[str] = []
    skipped: dict[str, str] = {}
    for layer, (name, *_) in names.items():
        if layer in skipped_layers:
            skipped[name] = "skipped"
        elif reason := _get_unsupported_reason(layer):
            skipped[name] = reason
        elif layer in exclusions and layer not in included_layers:
            skipped[name] = exclusions[layer]
            if isinstance(recipe, DelayedScaling):
                _accept_scale_state(layer)
        else:
            _convert_layer(layer, recipe)
            converted.append(name)
    return build_report(model, converted, skipped)


def validate_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _is_transformers_conv1d(module_class: type) -> bool:
    """Compare the class by name, because transformers is optional and slow to import."""
    return (module_class.__module__, module_class.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _find_linear_layers(model: torch.nn.Module) -> dict[torch.nn.Linear, list[str]]:
    """Return all names of each layer. A `Conv1D` gets `in_features` and `out_features`, which filters may read."""
    names: dict = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if any(map(_is_transformers_conv1d, type(module).__mro__)):
            module.in_features = module.nx
            module.out_features = module.nf
        elif not isinstance(module, torch.nn.Linear):
            continue
        names.setdefault(module, []).append(name)
    return names


def _get_unsupported_reason(layer: torch.nn.Linear) -> str | None:
    if isinstance(layer, Fp8LinearBase):
        return f"it is FP8 already, with {layer.recipe}"
    if type(layer) is not torch.nn.Linear and not _is_transformers_conv1d(type(layer)):
        return f"it is a {type(layer).__name__}, which may compute something else or not be called"
    if "forward" in vars(layer) and not has_tp_plan_forward(layer):
        return "its forward has been replaced"
    return None if layer.weight.dtype in HIGH_PRECISION_DTYPES else f"its weight is {layer.weight.dtype}"


def _convert_layer(layer: torch.nn.Module, recipe: Recipe) -> None:
    if _is_transformers_conv1d(type(layer)):
        from backburn.nn.conv1d import Conv1D

        set_layer_class(layer, Conv1D)
    else:
        set_layer_class(layer, Linear)
    assert isinstance(layer, Fp8LinearBase)
    layer._init_fp8_state(recipe)


def _accept_scale_state(layer: torch.nn.Module) -> None:
    """Let an excluded layer strictly load a state dict in which it was converted with `DelayedScaling`."""
    hooks = (getattr(wrapper, "hook", None) for wrapper in layer._load_state_dict_pre_hooks.values())
    if _discard_scale_state not in hooks:
        layer.register_load_state_dict_pre_hook(_discard_scale_state)


def _discard_scale_state(layer: torch.nn.Module, state_dict: dict[str, torch.Tensor], prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook. Pickled models refer to it by its module and name."""
    for name in STATE_NAMES:
        if not hasattr(layer, name):  # a later `to_fp8` call may have converted the layer
            state_dict.pop(prefix + name, None)


@contextlib.contextmanager
def cached_fp8_weights(model: torch.nn.Module) -> Iterator[None]:
    """Cast each weight once, on entry, for all micro-batches of a step. The cache takes two bytes per weight element.

    An optimizer step or `load_state_dict` within the block updates the cache. No other write to a weight does.
    """
    validate_model(model)
    layers = [layer for layer in model.modules() if isinstance(layer, Fp8LinearBase)]
    if any(hasattr(layer.weight, "placements") for layer in layers):
        raise ValueError("model must not have sharded weights, which are gathered only while their layer runs")
    # A computed weight, such as a pruned one, is not known until its layer runs.
    layers = [layer for layer in layers if "weight" in layer._parameters]
    previous_caches = [layer._cached_weight for layer in layers]

    def update_caches(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameter_ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for layer in layers:
            if id(layer.weight) in parameter_ids:
                layer._cache_weight()
            elif layer.weight.requires_grad:  # the optimizer may hold a master copy, which is written back later
                layer._cached_weight = ()

    try:
        for layer in layers:
            layer._cache_weight()
        with register_optimizer_step_post_hook(torch.compiler.disable(update_caches)):
            yield
    finally:
        for layer, cached in zip(layers, previous_caches, strict=True):
            layer._cached_weight = cached
