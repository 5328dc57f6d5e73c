"""Conditions on sizes that may be symbolic."""

import torch


def is_statically_true(condition: bool | torch.SymBool) -> bool:
    """Return whether `condition` holds for every value of its symbolic sizes. This adds no guard to a traced graph."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)
