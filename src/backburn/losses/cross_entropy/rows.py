"""Cross-entropy on the rows of a matrix, for `cross_entropy` and for each chunk of `linear_cross_entropy`.

`logits` is `[rows, vocabulary size]` and `target` is an int64 `[rows]`, both with any strides. The values in an ignored
row of `logits` affect nothing, and every output is 0 for that row. The device of the tensors must be current.
"""

from torch import Tensor

from backburn.losses.cross_entropy import reference
from backburn.losses.cross_entropy.args import STAT_COUNT, RowLosses
from backburn.losses.options import LossOptions, validate_target_range
from backburn.runtime.backends import BackendName, should_use_triton
from backburn.runtime.tensor_utils import get_accumulation_dtype

__all__ = [
    "STAT_COUNT",
    "RowLosses",
    "compute_logit_gradients",
    "compute_row_losses",
    "get_loss_gradient",
    "reduce_row_losses",
]


def _should_launch_kernels(backend: BackendName | None, x: Tensor) -> bool:
    """The callers import the kernels only if this holds, so that the reference works without Triton."""
    return should_use_triton(backend, x.device, x.dtype) and len(x) > 0


def compute_row_losses(
    outputs: RowLosses, logits: Tensor, target: Tensor, options: LossOptions, backend: BackendName | None
) -> None:
    """Fill `outputs`. An out-of-range target raises on the CPU, and fails a device-side assertion on a GPU."""
    launches_kernels = _should_launch_kernels(backend, logits)
    if target.is_cpu or not launches_kernels:
        validate_target_range(target, logits.shape[1], options.ignore_index)
    if launches_kernels:
        from backburn.losses.cross_entropy.kernels import forward

        forward.compute_row_losses(outputs, logits, target, options)
    else:
        reference.compute_row_losses(outputs, logits, target, options)


def compute_logit_gradients(
    d_logits: Tensor,
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    d_loss: Tensor,
    d_entropy: Tensor | None,
    options: LossOptions,
    backend: BackendName | None,
) -> None:
    """Fill `d_logits`, which has a column stride of 1 and may be `logits` itself.

    `d_loss` and `d_entropy` are `[rows]` with any stride. `d_entropy` requires `stats` from a call with an entropy.
    """
    if options.class_count is not None:  # -1 matches no column, so a surrogate target gets the usual gradient
        target = target.masked_fill(stats[:, 1].isneginf(), -1)
    if _should_launch_kernels(backend, logits):
        from backburn.losses.cross_entropy.kernels import backward

        backward.compute_logit_gradients(d_logits, logits, target, stats, d_loss, d_entropy, options)
    else:
        reference.compute_logit_gradients(d_logits, logits, target, stats, d_loss, d_entropy, options)


def reduce_row_losses(
    loss: Tensor,
    divisor: Tensor | None,
    row_losses: Tensor,
    target: Tensor,
    ignore_index: int,
    backend: BackendName | None,
) -> None:
    """Store the sum of the contiguous `row_losses` in `loss`, or with a `divisor` their mean.

    `divisor` receives the number of rows that are not ignored, or 1 if there are none.
    """
    if _should_launch_kernels(backend, row_losses):
        from backburn.losses.cross_entropy.kernels import reduction

        reduction.reduce_row_losses(loss, divisor, row_losses, target, ignore_index)
    else:
        reference.reduce_row_losses(loss, divisor, row_losses, target, ignore_index)


def get_loss_gradient(d_loss: Tensor | None, divisor: Tensor | None, x: Tensor) -> Tensor:
    """Return the gradient of each row's loss, which is a scalar if it is the same for all rows of the input `x`."""
    if d_loss is None:
        return x.new_zeros((), dtype=get_accumulation_dtype(x))
    return d_loss if divisor is None else d_loss / divisor
