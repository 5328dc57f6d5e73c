"""`grouped_gemm` and `moe` on DTensors. Nothing here synchronizes with the device.

A rank that holds some of the experts receives all tokens, and computes the partial sum over its own experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backburn.runtime.sharded_call import ShardedCall
from backburn.runtime.validation import INTEGER_DTYPES, validate_shape, validate_tensor


def apply_sharded_grouped_gemm(
    apply_local: Callable[..., Tensor], x: Tensor, weight: Tensor, offsets: Tensor, *options: Any
) -> Tensor:
    """`apply_local` takes the other arguments, with plain tensors."""
    validate_tensor("offsets", offsets, INTEGER_DTYPES, "an integer tensor")
    call = ShardedCall(
        {
            "weight": (weight, {"group": 0, "output": 1, "input": 2}),
            "x": (x, {"row": 0, "input": 1}),
            "offsets": (offsets, {}),
        }
    )
    validate_shape("offsets", offsets, weight.shape[:1])
    local_weight, local_x, offsets = call.get_local_inputs().values()
    bounds = torch.nn.functional.pad(offsets.long(), (1, 0))
    _validate_bounds(bounds, x.shape[0])
    first_row, row_count = call.get_shard_range("x", "row")
    first_group, group_count = call.get_shard_range("weight", "group")
    bounds = (bounds[first_group : first_group + group_count + 1] - first_row).clamp(0, row_count)
    if first_group == 0 or row_count == 0:
        y = apply_local(local_x, local_weight, bounds[1:], *options)
    else:  # the first group must start at row 0, so the rows of earlier groups are rotated past the last offset
        rows = torch.arange(row_count, device=bounds.device)
        rotated_x = local_x.index_select(0, (rows + bounds[0]) % row_count)
        y = apply_local(rotated_x, local_weight, bounds[1:] - bounds[0], *options)
        y = y.index_select(0, (rows - bounds[0]) % row_count)
    return call.wrap_output(y, {"row": 0, "output": 1})


def _validate_bounds(bounds: Tensor, row_count: int) -> None:
    """Each rank validates all offsets, since its own operator receives only clamped ones."""
    is_valid = (bounds[1:] >= bounds[:-1]).all() & (bounds[-1] <= row_count)
    message = "offsets must not decrease, and must stay from 0 to the row count of x"
    if not bounds.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(is_valid, message)
    elif not is_valid:
        raise ValueError(f"{message}, {row_count}, got {bounds[1:].tolist()}")


def apply_sharded_moe(
    apply_local: Callable[..., Any],
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    *options: Any,
) -> Tensor:
    """`apply_local` takes the other arguments, with plain tensors, and returns `MoeOutputs`."""
    validate_tensor("expert_indices", expert_indices, INTEGER_DTYPES, "an integer tensor")
    parameters: dict[str, Any] = {"gate_up_weight": gate_up_weight, "down_weight": down_weight}
    parameters |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    tokens = {"x": x, "expert_indices": expert_indices, "expert_weights": expert_weights}
    call = ShardedCall(
        {name: (x, {"token" if name in tokens else "expert": 0}) for name, x in (parameters | tokens).items()}
    )
    gate_up_weight, down_weight, *biases, x, indices, expert_weights = call.get_local_inputs().values()
    if call.get_mesh_dims("expert"):
        first_expert, expert_count = call.get_shard_range("gate_up_weight", "expert")
        indices = indices.long()
        # A negative index stays negative, so that the operator rejects it.
        indices = torch.where((indices >= 0) & (indices < first_expert), expert_count, indices - first_expert)
    outputs = apply_local(x, gate_up_weight, down_weight, indices, expert_weights, *biases, *options)
    return call.wrap_output(outputs.y, {"token": 0})
