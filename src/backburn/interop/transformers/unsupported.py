"""Keywords that would change a layer's result, and that the adapter does not implement."""

from collections.abc import Mapping

# For each keyword, an implementation that supports it, and the reason why this one does not.
_UNSUPPORTED_KEYWORDS = {
    "output_attentions": ("eager", "the attention probabilities are never materialized"),
    "block_indices": ("sdpa", "it selects blocks of keys for a sparse kernel"),
    "block_table": ("sdpa", "it describes a paged KV cache"),
    "sinks": ("eager", "only per-head sinks are supported, not per-token sinks"),
}


def validate_keywords(keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if name in _UNSUPPORTED_KEYWORDS and value is not None and value is not False:
            alternative, reason = _UNSUPPORTED_KEYWORDS[name]
            raise ValueError(f'{name} needs attn_implementation="{alternative}", not "backburn": {reason}')
