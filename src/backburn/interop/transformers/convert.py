"""The steps of `optimize_model` that use the registries and conventions of transformers."""

from collections.abc import Collection

from torch.nn import Module

from backburn.interop.fp8_policy import SLOWER_IN_FP8, Fp8Policy
from backburn.interop.report import ReportBuilder
from backburn.interop.transformers.experts_selection import convert_experts, enable_fp8
from backburn.interop.transformers.loss import fuse_loss
from backburn.interop.transformers.selection import select_attention


def convert_pretrained_models(
    model: Module, skipped: Collection[Module], policy: Fp8Policy | None, fused_loss: bool, builder: ReportBuilder
) -> tuple[set[Module], set[Module]]:
    """Convert attention, the loss and the experts. Return the experts modules, and the modules that now run in FP8."""
    fp8_modules = set()
    builder.add_outcomes("attention", select_attention(model, skipped))
    if fused_loss:
        head_recipe = policy.stateless_recipe if policy and policy.includes_head else None
        reasons = fuse_loss(model, skipped, head_recipe)
        builder.add_outcomes("FP8 loss" if head_recipe else "loss", reasons)
        fp8_modules |= {model.get_submodule(name) for name, reason in reasons.items() if head_recipe and not reason}
    experts = convert_experts(model, skipped)
    for module, reason in experts.items():
        if policy and reason is None:
            if enable_fp8(module, policy.stateless_recipe, policy.requires_speedup):
                fp8_modules.add(module)
            else:
                builder.add(module, reason=SLOWER_IN_FP8)
        builder.add_outcomes("FP8 experts" if module in fp8_modules else "experts", {builder.names[module]: reason})
    return set(experts), fp8_modules
