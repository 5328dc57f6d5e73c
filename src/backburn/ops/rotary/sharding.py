"""`apply_rotary` on DTensors, which stay sharded by batch entry, token and head."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from backburn.runtime.sharded_call import DimMap, ShardedCall
from backburn.runtime.validation import validate_float_tensor


def apply_sharded_rotary(
    apply_local: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    """`apply_local` takes the other arguments, with plain tensors."""
    for name, x, min_dims in ("q", q, 3), ("cos", cos, 2):
        validate_float_tensor(name, x, min_dims)
    operand_dims: DimMap = {"batch": 0, "token": 1, "head": 2} if q.dim() == 4 else {"token": 0, "head": 1}
    has_table_batch = q.dim() == 4 and cos.dim() == 3 and cos.shape[0] != 1
    table_dims: DimMap = {"batch": 0, "token": -2} if has_table_batch else {"token": -2}
    inputs = {"q": (q, operand_dims), "k": (k, operand_dims), "cos": (cos, table_dims), "sin": (sin, table_dims)}
    call = ShardedCall(inputs | {"q_weight": (q_weight, {}), "k_weight": (k_weight, {})}, independent_dims=["head"])
    *operands, q_weight, k_weight = call.get_local_inputs().values()
    y_q, y_k = apply_local(*operands, interleaved, q_weight, k_weight, *options)
    return call.wrap_output_like(y_q, "q"), call.wrap_output_like(y_k, "k")
