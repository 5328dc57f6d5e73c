"""The arguments of a model's `forward` that mark packed documents, which many models do not pass to their layers."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from backburn.interop.transformers import documents
from backburn.interop.transformers.architecture import inspect_architecture

MODEL_INPUTS_KEYWORD = "model_inputs"


class DocumentMarkers(NamedTuple):
    """The arguments that can mark packed documents. All but `position_ids` are explicit: they have no other purpose."""

    position_ids: Tensor | None = None
    cu_seq_lens_q: Tensor | None = None
    cu_seq_lens_k: Tensor | None = None
    seq_idx: Tensor | None = None

    @property
    def has_offsets(self) -> bool:
        return self.cu_seq_lens_q is not None or self.cu_seq_lens_k is not None

    @property
    def has_offsets_and_seq_idx(self) -> bool:
        return self.has_offsets and self.seq_idx is not None

    @property
    def is_explicit(self) -> bool:
        return self.has_offsets or self.seq_idx is not None


class ModelInputs:
    """One call's markers and `attention_mask`. It is not a tuple or a dataclass, which FSDP and accelerate rebuild."""

    def __init__(self, model: PreTrainedModel, arguments: Mapping[str, object]) -> None:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        self.markers = DocumentMarkers(
            documents.normalize_positions(tensors.get("position_ids")),
            tensors.get("cu_seq_lens_q"),
            tensors.get("cu_seq_lens_k"),
            tensors.get("seq_idx"),
        )
        self.attention_mask = arguments.get("attention_mask")
        tokens = tensors.get("input_ids", tensors.get("inputs_embeds"))
        self.seqlen = tokens.shape[1] if tokens is not None and tokens.dim() > 1 else None
        self.token_mixing, self.padding_position = inspect_architecture(model)
        self._text_config_types = type(model.config), type(getattr(model.config, "text_config", model.config))

    def resolve_markers(self, module: nn.Module, layer_markers: DocumentMarkers) -> DocumentMarkers:
        """Return the markers for the self-attention layer `module`, which received `layer_markers`."""
        if type(getattr(module, "config", None)) not in self._text_config_types:
            # A vision or audio encoder receives the text's keywords, which do not describe its tokens.
            if self.markers.is_explicit:
                return DocumentMarkers()
            return layer_markers._replace(position_ids=None)
        if self.markers.is_explicit:
            return self.markers
        return layer_markers._replace(position_ids=self.markers.position_ids)


def find_caller_inputs(config: PreTrainedConfig | None) -> ModelInputs | None:
    """Return the inputs of the innermost model on the call stack, if it has `config` and takes `position_ids`.

    The forward pre-hook in `positions` does not cover every call. PEFT calls `forward` directly, an assignment to
    `config._attn_implementation` registers no hook, and some models do not pass keywords to their layers.
    """
    if torch.compiler.is_compiling() or (frame := find_caller_frame()) is None:
        return None
    model = frame.f_locals["self"]
    parameter_names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    if model.config is not config or "position_ids" not in parameter_names:
        return None
    arguments = {**frame.f_locals, **frame.f_locals.get("kwargs", {})}
    return arguments.get(MODEL_INPUTS_KEYWORD) or ModelInputs(model, arguments)


def find_caller_frame() -> FrameType | None:
    """Return the frame of the innermost model's `forward` on the call stack."""
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            return frame
    return None
