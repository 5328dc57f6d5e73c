"""Convert flash-attn's scalar arguments to those of `attention`."""

import numbers

from torch import Tensor

from backburn.attn.args import AttentionOptions
from backburn.interop.scalars import unwrap_scalar
from backburn.runtime.validation import normalize_int


def convert_options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: object,
    window_size: object,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: object,
) -> AttentionOptions:
    """Convert flash-attn's arguments to the keyword arguments of `attention`."""
    window = _convert_window_size(window_size)
    softcap = unwrap_scalar(softcap)
    return {
        "dropout_p": unwrap_scalar(dropout_p),
        "scale": unwrap_scalar(softmax_scale),
        "causal": normalize_flag("causal", causal),
        "window": window,
        "softcap": None if isinstance(softcap, numbers.Real) and softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
        "deterministic": normalize_flag("deterministic", deterministic),
    }


def _convert_window_size(window_size: object) -> tuple[int | None, int | None]:
    """Convert a pair, tensor or NumPy array in which a negative value means unbounded."""
    bounds = window_size.tolist() if hasattr(window_size, "tolist") else window_size
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = [normalize_int("window_size", unwrap_scalar(bound), "two ints") for bound in bounds]
    return None if left < 0 else left, None if right < 0 else right


def normalize_flag(name: str, value: object) -> bool:
    """Accept a number, a tensor or None, but not a string or a container, as flash-attn's C++ bindings do."""
    if not hasattr(value, "__bool__"):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
