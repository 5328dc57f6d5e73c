"""Decide which linear layers `optimize_model` runs in FP8."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.nn import Linear, Module

from backburn.fp8.heuristics import is_fp8_faster
from backburn.fp8.recipes import CurrentScaling, DelayedScaling, Recipe
from backburn.interop.report import ReportBuilder
from backburn.nn.convert import to_fp8
from backburn.nn.fp8_all_gather import mark_shared_scale

SLOWER_IN_FP8 = "not in FP8, since it is faster in 16 bits at its width"


class Fp8Policy(NamedTuple):
    recipe: Recipe
    requires_speedup: bool  # whether a layer that FP8 would slow down stays in 16 bits
    includes_head: bool

    @property
    def stateless_recipe(self) -> Recipe:
        """The recipe of the fused loss and the experts, which are functions and so hold no delayed scales."""
        return CurrentScaling() if isinstance(self.recipe, DelayedScaling) else self.recipe


def convert_linear_layers(
    model: Module,
    policy: Fp8Policy,
    ignored: Collection[Module],
    heads: Collection[Module],
    layer_groups: Sequence[Sequence[Any]],
    builder: ReportBuilder,
) -> None:
    """Convert the layers that are not `ignored`. Those of a group run as one block, so they get one precision."""
    groups_by_layer = {layer: group for group in layer_groups for layer in group}
    slower_layers = set()

    def is_excluded(name: str, layer: Linear) -> bool:
        group = groups_by_layer.get(layer, [layer])
        # The layers that share the block's input are one GEMM.
        in_features = group[0].in_features
        out_features = sum(x.out_features for x in group if x.in_features == in_features)
        if policy.requires_speedup and not is_fp8_faster(in_features, out_features):
            slower_layers.add(layer)
        return layer in ignored or layer in slower_layers

    conversion = to_fp8(model, policy.recipe, is_excluded, lambda _, layer: policy.includes_head and layer in heads)
    for group in layer_groups:
        mark_shared_scale([x for x in group if x.in_features == group[0].in_features], builder.names[group[0]])
    for name in conversion.converted:
        builder.add(name, "FP8")
    for name, reason in conversion.skipped.items():
        if (layer := model.get_submodule(name)) not in ignored:
            builder.add(name, reason=SLOWER_IN_FP8 if layer in slower_layers else f"not in FP8, since {reason}")
