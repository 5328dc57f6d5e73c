"""Keep transformers' search for packed documents from synchronizing with the GPU.

It reads back whether `position_ids` restart, even if the model has just created them. The CPU then cannot run ahead of
the GPU, which costs a small model a tenth of its step. Models with another attention implementation are unaffected.
"""

import ast
import functools
import re
from types import CodeType, FrameType

import torch
from torch import Tensor
from transformers import masking_utils

from backburn.interop.transformers.model_inputs import find_caller_frame
from backburn.interop.transformers.source import parse_function

_DEFAULT_POSITIONS_PATTERN = re.compile(
    r"if position_ids is None:\s+"
    r"past_seen_tokens = .*\s+"
    r"position_ids = torch\.arange\(inputs_embeds\.shape\[1\], device=inputs_embeds\.device\) \+ past_seen_tokens\s+"
    r"position_ids = position_ids\.unsqueeze\(0\)"
)


def install_packing_detection(implementation: str) -> None:
    find_document_ids = masking_utils.find_packed_sequence_indices

    @functools.wraps(find_document_ids)
    def find_without_synchronization(position_ids: Tensor) -> Tensor | None:
        frame = None if torch.compiler.is_compiling() else find_caller_frame()
        if frame is None or frame.f_locals["self"].config._attn_implementation != implementation:
            return find_document_ids(position_ids)
        if not _has_default_positions(frame.f_code):
            return find_document_ids(position_ids)
        if _is_unmodified_default(position_ids, frame):
            return None
        return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)

    masking_utils.find_packed_sequence_indices = find_without_synchronization


def _is_unmodified_default(position_ids: Tensor, frame: FrameType) -> bool:
    """Return whether `position_ids` are the consecutive positions that `frame` created, or an expanded view of them."""
    return (
        frame.f_globals.get("__name__", "").startswith("transformers.")  # other code may modify them in place
        and not torch._C._are_functorch_transforms_active()  # the tensors of a transform have no storage
        and "past_seen_tokens" in frame.f_locals
        and position_ids.untyped_storage() is frame.f_locals["position_ids"].untyped_storage()
    )


@functools.cache
def _has_default_positions(code: CodeType) -> bool:
    """Return whether a `forward` assigns `past_seen_tokens` and `position_ids` only to number its tokens in order."""
    if (tree := parse_function(code)) is None:
        return False
    stored_names = [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    store_counts = stored_names.count("past_seen_tokens"), stored_names.count("position_ids")
    branches = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.If))
    is_local = "past_seen_tokens" not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return is_local and store_counts == (1, 2) and any(map(_DEFAULT_POSITIONS_PATTERN.fullmatch, branches))
