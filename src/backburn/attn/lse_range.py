"""The range in which one log-sum-exp per row is precise enough to merge outputs and to recompute probabilities."""

import torch
from torch import Tensor


def _get_lse_limit(lse: Tensor) -> float:
    """Return the magnitude at which adjacent values are 1 apart, so that `lse` has lost the softmax denominator."""
    return 1 / torch.finfo(lse.dtype).eps


def mask_low_lse(lse: Tensor) -> Tensor:
    """Mark the rows below the range as fully masked. A bias of `finfo.min` on every key produces such a row."""
    return lse.masked_fill(lse <= -_get_lse_limit(lse), -torch.inf)


def validate_lse_limit(lse: Tensor) -> None:
    """Reject finite values above the range. On a GPU and in a traced graph, this is a device-side assertion."""
    limit = _get_lse_limit(lse)
    message = (
        f"lse must be below {limit:.0f}, above which one {lse.dtype} value cannot hold a row's softmax denominator: "
        "reduce the scores or the bias, or use bb.attention or bb.parallel.context_attention"
    )
    lse = lse.to_local() if hasattr(lse, "to_local") else lse
    is_in_range = ((lse >= limit) & lse.isfinite()).any().logical_not()
    if torch.compiler.is_compiling() or not lse.is_cpu or type(is_in_range) is not Tensor:
        torch._assert_async(is_in_range, message)
    elif not is_in_range:
        raise ValueError(message)
