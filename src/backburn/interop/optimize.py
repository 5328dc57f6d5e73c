"""`optimize_model`, which converts a whole model."""

from collections.abc import Collection, Mapping
from typing import Literal

from torch.nn import Linear, Module
from torch.nn.parameter import is_lazy

from backburn.fp8.recipes import DelayedScaling, Recipe, resolve_fp8_argument
from backburn.interop.fp8_policy import Fp8Policy, convert_linear_layers
from backburn.interop.report import OptimizationReport, ReportBuilder
from backburn.nn.convert import validate_model
from backburn.nn.exclusions import find_output_embeddings
from backburn.nn.filters import ModuleFilter, select_modules
from backburn.nn.fp8_base import Fp8LinearBase
from backburn.runtime.validation import validate_bool

# The arguments and the report's fields, as plain values, since they are pickled with the model.
_STATE_ATTRIBUTE = "_backburn_optimization"


def optimize_model(
    model: Module,
    *,
    fp8: Recipe | Literal[True] | None = None,
    fp8_head: bool = False,
    fused_loss: bool = True,
    skip: ModuleFilter[Module] = None,
) -> OptimizationReport:
    """Make `model` run on backburn's kernels, in place, and return a report of what was replaced and what was left.

    The model's function is unchanged but for rounding and dropout's random bits. Its parameters, state dict, ties and
    hooks stay. Calling this again with the same arguments changes nothing.

    Args:
        fp8: None for 16-bit GEMMs, a recipe of `bb.fp8`, or True for the default recipe where it is faster.
        fp8_head: Also run the output projection in FP8.
        fused_loss: In training mode, a transformers model that gets `labels` returns its loss and `logits=None`.
        skip: Modules to leave unconverted, with their submodules. Either shell patterns for their names, such as
            "*.vision_tower", or a predicate that takes a module's name and the module.
    """
    validate_model(model)
    recipe = fp8 if isinstance(fp8, DelayedScaling) else resolve_fp8_argument(fp8)
    validate_bool("fp8_head", fp8_head)
    validate_bool("fused_loss", fused_loss)
    if fp8_head and recipe is None:
        raise ValueError("fp8_head=True requires fp8, got fp8=None")
    names: dict[Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    skipped = {x for module in select_modules("skip", skip, names, "module") for x in module.modules()}

    arguments = {"fp8": fp8, "fp8_head": fp8_head, "fused_loss": fused_loss}
    for module in names:
        _validate_repeated_call(module, arguments, skipped)
    if _STATE_ATTRIBUTE in vars(model):
        return OptimizationReport(*vars(model)[_STATE_ATTRIBUTE][2])

    from backburn.fusion.convert import convert_modules  # deferred, since it imports SymPy

    builder = ReportBuilder({module: aliases[0] for module, aliases in names.items()})
    skipped_children = {child for module in skipped for child in module.children()}
    for module in names:
        if module in skipped and module not in skipped_children:
            builder.add(module, reason="it matches skip")
    policy = None if recipe is None else Fp8Policy(recipe, requires_speedup=fp8 is True, includes_head=fp8_head)
    heads = set(find_output_embeddings(model, [module for module in names if isinstance(module, Linear)]))
    # A head must be called, since the fused loss intercepts that call.
    roots = {module for module in names if _is_pretrained_model(module) or not heads.isdisjoint(module.children())}
    fp8_modules: set[Module] = set()
    if any(map(_is_pretrained_model, names)):
        from backburn.interop.transformers.convert import convert_pretrained_models

        experts, fp8_modules = convert_pretrained_models(model, skipped, policy, fused_loss, builder)
        roots |= experts

    outcomes = convert_modules(model, skipped, roots)
    for module, outcome in outcomes.items():
        builder.add(module, *outcome.patterns, reason=outcome.reason)
    if policy is not None:
        layer_groups = [group for outcome in outcomes.values() for group in outcome.layer_groups]
        convert_linear_layers(model, policy, skipped | fp8_modules, heads, layer_groups, builder)

    fp8_modules |= {module for module in names if isinstance(module, Fp8LinearBase)}
    report = OptimizationReport(builder.replaced, builder.left, _compute_parameter_fraction(model, fp8_modules))
    setattr(model, _STATE_ATTRIBUTE, (arguments, tuple(x for x in names if x in skipped), tuple(report)))
    return report


def _validate_repeated_call(module: Module, arguments: Mapping[str, object], skipped: set[Module]) -> None:
    if _STATE_ATTRIBUTE not in vars(module):
        return
    old_arguments, old_skipped, _ = vars(module)[_STATE_ATTRIBUTE]
    for name, value in arguments.items():
        if value != old_arguments[name]:
            raise ValueError(f"model was already optimized with {name}={old_arguments[name]!r}, got {name}={value!r}")
    submodules = set(module.modules())
    if skipped & submodules != {x for old in old_skipped for x in old.modules()} & submodules:
        raise ValueError("model was already optimized with a skip that matches other modules")


def _is_pretrained_model(module: Module) -> bool:
    """Compare the class by name, because transformers is optional and slow to import."""
    return any(
        (x.__module__, x.__name__) == ("transformers.modeling_utils", "PreTrainedModel") for x in type(module).__mro__
    )


def _compute_parameter_fraction(model: Module, modules: Collection[Module]) -> float:
    """A tied parameter counts once."""
    selected = {x for module in modules for x in module.parameters()}
    return sum(x.numel() for x in selected) / max(1, sum(x.numel() for x in model.parameters() if not is_lazy(x)))
