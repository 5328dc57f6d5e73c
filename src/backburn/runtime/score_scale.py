"""The positive factor that the attention and softmax kernels defer until the exponential."""

MIN_SCORE_SCALE = 2.0**-40  # an ALiBi slope or a sink below 1e26 still fits float32 after division by this


def get_score_scale(scale: float) -> float:
    """Return `abs(scale)`, or 1 if that is below `MIN_SCORE_SCALE`."""
    return abs(scale) if abs(scale) >= MIN_SCORE_SCALE else 1.0
