"""`enable_fp8_all_gather`, which selects the weights that FSDP2 can gather in FP8 without changing the result."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module

from backburn.fp8.recipes import BlockScaling, CurrentScaling
from backburn.nn.convert import validate_model
from backburn.nn.fp8_base import Fp8LinearBase
from backburn.quantization.formats import Granularity

_SCALE_GROUP_ATTRIBUTE = "_backburn_scale_group"  # pickled modules have it
# Row scaling casts a weight again by columns, and delayed scaling must record the amax before any saturation.
_WEIGHT_GRANULARITIES: dict[type, Granularity] = {CurrentScaling: "tensor", BlockScaling: "square"}


def mark_shared_scale(layers: Sequence[Module], group_name: str) -> None:
    """Record that the weights of `layers` are cast as one matrix."""
    for layer in layers:
        setattr(layer, _SCALE_GROUP_ATTRIBUTE, group_name)


def enable_fp8_all_gather(model: Module) -> list[str]:
    """Make FSDP2 gather the weights of FP8 linear layers in FP8, which halves that traffic. Return the layers' names.

    Call this on every rank, after `fully_shard` and before the first forward pass. It applies to layers with
    `CurrentScaling`, and to those with `BlockScaling` whose shards consist of whole blocks. If there is no such layer,
    it raises `ValueError` with the reason.
    """
    validate_model(model)
    from backburn.nn import fsdp_extension  # deferred, since FSDP2 is slow to import

    names = {module: name for name, module in model.named_modules()}
    converted_names = []
    reason = "model has no FP8 linear layer under fully_shard"
    for parameters in fsdp_extension.iterate_parameter_groups(model):
        siblings: dict[object, list[Any]] = {}
        for parameter in parameters:
            layer = fsdp_extension.get_weight_owner(parameter)
            if not isinstance(layer, Fp8LinearBase) or layer not in names:
                continue
            granularity = _WEIGHT_GRANULARITIES.get(type(layer.recipe))
            if granularity is None:
                reason = f"{names[layer]} has {type(layer.recipe).__name__}, which needs the exact weight"
            elif layer_reason := fsdp_extension.get_unsupported_reason(parameter, granularity):
                reason = f"the weight of {names[layer]} is unsupported, since {layer_reason}"
            else:
                converted_names.append(names[layer])
                if granularity == "tensor":
                    siblings.setdefault(_get_scale_group(layer, names[layer]), []).append(parameter)
                else:
                    fsdp_extension.Fp8Parameter.convert_parameter(parameter, tensor_scales=None)
        tensor_scales = fsdp_extension.TensorScales([*siblings.values()])
        for parameter in (x for group in siblings.values() for x in group):
            fsdp_extension.Fp8Parameter.convert_parameter(parameter, tensor_scales)
    if not converted_names:
        raise ValueError(f"no weight can be gathered in FP8: {reason}")
    return converted_names


def _get_scale_group(layer: Module, name: str) -> object:
    """PEFT calls an adapted layer on its own, so that layer has its own scale."""
    return layer if name.endswith(".base_layer") else getattr(layer, _SCALE_GROUP_ATTRIBUTE, layer)
