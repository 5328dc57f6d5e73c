"""The linear layers that `to_fp8` excludes by default, because FP8 costs them accuracy or gains no speed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch.nn import Embedding, Linear, Module

MIN_FEATURE_COUNT = 128


def find_default_exclusions(model: Module, layer_names: Mapping[Linear, Sequence[str]]) -> dict[Linear, str]:
    """Return the reason for each excluded layer. `layer_names` has every name of each linear layer of `model`."""
    adapters = _find_submodules(model, _is_adapter)
    routers = _find_submodules(model, _is_router)
    output_embeddings = set(find_output_embeddings(model, [layer for layer in layer_names if layer not in adapters]))
    reasons = {}
    for layer, names in layer_names.items():
        # PEFT moves an adapted layer to the attribute `base_layer` of its wrapper.
        attribute_names = {name.removesuffix(".base_layer").rpartition(".")[2] for name in names}
        if layer in output_embeddings or "lm_head" in attribute_names:
            reasons[layer] = "it is the output embedding"
        elif layer in routers:
            reasons[layer] = "it is a router"
        elif min(layer.in_features, layer.out_features) < MIN_FEATURE_COUNT:
            reasons[layer] = f"it has fewer than {MIN_FEATURE_COUNT} input or output features"
    return reasons | {layer: "it is part of an adapter" for layer in layer_names if layer in adapters}


def _find_submodules(model: Module, predicate: Callable[[Module, str, Module], bool]) -> set[Module]:
    """Return each child for which `predicate(parent, child_name, child)` is true, with its descendants."""
    return {
        descendant
        for parent in model.modules()
        for child_name, child in parent.named_children()
        if predicate(parent, child_name, child)
        for descendant in child.modules()
    }


def _is_adapter(parent: Module, child_name: str, child: Module) -> bool:
    # Every PEFT wrapper has this attribute. For `modules_to_save`, this excludes the frozen original as well as the
    # trainable copy, so that enabling the adapter does not change the precision.
    if hasattr(parent, "adapter_layer_names"):
        return child_name != "base_layer"
    return child_name.startswith("lora_") or child_name in ("adapter", "adapters", "prompt_encoder")


def _is_router(parent: Module, child_name: str, child: Module) -> bool:
    if "router" in child_name.split("_") or type(child).__name__.endswith("Router"):
        return True
    # A gated MLP may also have a `gate`, but has no attribute such as `experts` or `num_experts`.
    return child_name == "gate" and any("experts" in attribute_name for attribute_name in dir(parent))


def find_output_embeddings(model: Module, layers: Sequence[Linear]) -> Iterator[Module]:
    """Yield the modules that `model` declares as output embeddings, and those of `layers` that match an embedding."""
    for module in model.modules():
        # A transformers model may return None, or delegate to a submodule that does not implement the method.
        with contextlib.suppress(AttributeError, NotImplementedError):
            yield from module.get_output_embeddings().modules()  # type: ignore[operator]
    for embedding in model.modules():
        if not isinstance(embedding, Embedding):
            continue
        tied_ids = {id(parameter) for parameter in embedding.parameters()}
        yield from (layer for layer in layers if not tied_ids.isdisjoint(map(id, layer.parameters())))
        # A square embedding is no evidence: its `num_embeddings` is also the hidden size.
        if layers and layers[-1].out_features == embedding.num_embeddings != embedding.embedding_dim:
            yield layers[-1]
