"""A forward pre-hook that passes a model's `ModelInputs` to its layers, as one more keyword.

Some models, such as ModernBERT, pass `position_ids` to neither of transformers' registries, and transformers has no
callback for the selection of an implementation. So the methods that select one are wrapped, to register the hook.
"""

import functools
import inspect
from collections.abc import Callable

from transformers import PreTrainedConfig, PreTrainedModel

from backburn.interop.transformers.architecture import inspect_architecture
from backburn.interop.transformers.model_inputs import MODEL_INPUTS_KEYWORD, ModelInputs
from backburn.interop.transformers.packing import (
    HYBRID_MESSAGE,
    INSEPARABLE_MESSAGE,
    OWN_ATTENTION_MESSAGE,
    validate_unpacked,
)
from backburn.interop.transformers.unsupported import validate_keywords

type _HookResult = tuple[tuple[object, ...], dict[str, object]] | None


def register_hooks_after(method_name: str, implementation: str) -> None:
    """Make a method of `PreTrainedModel` register the hook on each submodel that uses `implementation`."""
    method = getattr(PreTrainedModel, method_name)

    @functools.wraps(method)
    def call_and_register_hooks(self: PreTrainedModel, *args: object, **kwargs: object) -> None:
        method(self, *args, **kwargs)
        for module in self.modules():
            if isinstance(module, PreTrainedModel) and _uses_implementation(module.config, implementation):
                register_hook(module, implementation)

    setattr(PreTrainedModel, method_name, call_and_register_hooks)


def _uses_implementation(config: PreTrainedConfig, implementation: str) -> bool:
    sub_configs = [getattr(config, name, None) for name in config.sub_configs]
    return config._attn_implementation == implementation or any(
        _uses_implementation(sub_config, implementation) for sub_config in sub_configs if sub_config is not None
    )


def register_hook(model: PreTrainedModel, implementation: str) -> None:
    if any(getattr(hook, "func", None) is _add_model_inputs for hook in model._forward_pre_hooks.values()):
        return
    if hook := _make_hook(model, implementation):
        model.register_forward_pre_hook(hook, with_kwargs=True)


def _make_hook(model: PreTrainedModel, implementation: str) -> Callable[..., _HookResult] | None:
    signature = inspect.getfullargspec(inspect.unwrap(type(model).forward))
    if not {"input_ids", "position_ids"} & set(signature.args):
        return None
    inspect_architecture(model)  # this caches the result, because torch.compile cannot compute it
    # transformers infers this from the model's source file, which is unreliable for user subclasses and submodels.
    has_own_attention = (
        type(model).__module__.startswith("transformers.")
        and not model.config.sub_configs
        and not model._can_set_attn_implementation()
    )
    if not (signature.varkw or has_own_attention):
        return None
    return functools.partial(_add_model_inputs, implementation, tuple(signature.args[1:]), has_own_attention)


def _repeat_positions(
    position_ids_index: int, model: PreTrainedModel, args: tuple[object, ...], kwargs: dict[str, object]
) -> _HookResult:
    """Run the current hook.

    Models pickled in storage format version 1 refer to `backburn.interop.transformers.positions._repeat_positions`, so
    that path and these parameters must not change.
    """
    hook = _make_hook(model, "backburn")
    return hook and hook(model, args, kwargs)


def _add_model_inputs(
    implementation: str,
    parameter_names: tuple[str, ...],
    has_own_attention: bool,
    model: PreTrainedModel,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> _HookResult:
    """Add `ModelInputs` to `kwargs`. Pickled models refer to this hook, so its path and parameters must not change."""
    is_non_text_submodel = MODEL_INPUTS_KEYWORD in kwargs and "input_ids" not in parameter_names
    if is_non_text_submodel or not _uses_implementation(model.config, implementation):
        return None
    arguments = {**dict(zip(parameter_names, args, strict=False)), **kwargs}
    inputs = ModelInputs(model, arguments)
    if has_own_attention:
        validate_unpacked(inputs, OWN_ATTENTION_MESSAGE)
        return None
    if inputs.token_mixing == "inseparable":
        validate_unpacked(inputs, INSEPARABLE_MESSAGE)
    elif inputs.token_mixing == "hybrid" and not inputs.markers.has_offsets_and_seq_idx:
        validate_unpacked(inputs, HYBRID_MESSAGE)
    if not model.config.sub_configs:  # GPT-2 does not pass this keyword to its layers
        validate_keywords({"output_attentions": arguments.get("output_attentions")})
    # A multimodal model passes `position_ids` only to its text model, which has its own hook.
    applies_positions = "position_ids" in (*parameter_names, *kwargs) and not hasattr(model.config, "text_config")
    if applies_positions or inputs.markers.is_explicit or MODEL_INPUTS_KEYWORD in kwargs:
        return args, {**kwargs, MODEL_INPUTS_KEYWORD: inputs}
    return None
