"""Decide for which layers FP8 is faster than 16 bits."""

_MIN_FEATURES = 512
_MIN_PRODUCT_OVER_SUM = 600  # FP8 was measured slower at 512, equal at 576, and faster at 614


def is_fp8_faster(in_features: int, out_features: int) -> bool:
    """Return whether a linear layer trains faster in FP8 than in 16 bits on an H100, given enough tokens.

    For each token, FP8 saves GEMM time in proportion to `in_features * out_features`, and its casts take time in
    proportion to `in_features + out_features`. Projections that share an input count as one layer.
    """
    if min(in_features, out_features) < _MIN_FEATURES:
        return False
    return in_features * out_features >= _MIN_PRODUCT_OVER_SUM * (in_features + out_features)
