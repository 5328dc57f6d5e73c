"""The gated MLP and a linear layer on DTensors. Each rank runs the fused operator on its shards."""

from collections.abc import Callable

from torch import Tensor

from backburn.runtime.sharded_call import ShardedCall, get_token_dims
from backburn.runtime.sharding import has_dtensor


def apply_sharded_mlp(
    apply_local: Callable[..., Tensor], x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor
) -> Tensor:
    """The output is a partial sum if the weights are sharded along the intermediate size."""
    token_dims = get_token_dims(x)
    call = ShardedCall(
        {
            "gate_weight": (gate_weight, {"intermediate": 0}),
            "up_weight": (up_weight, {"intermediate": 0}),
            "down_weight": (down_weight, {"intermediate": 1}),
            "x": (x, token_dims),
        }
    )
    return call.wrap_output(apply_local(**call.get_local_inputs()), token_dims)


def apply_sharded_linear(apply_local: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)`. `apply_local` computes that from plain tensors."""
    if not has_dtensor(x):  # it would count as replicated, although the ranks of FSDP2 have different inputs
        raise TypeError(f"input must be a DTensor, since the weight is one, got {type(x).__name__}")
    token_dims = get_token_dims(x)
    call = ShardedCall(
        {
            "weight": (weight, {"output": 0, "input": 1}),
            "input": (x, token_dims | {"input": -1}),
            "bias": (bias, {"output": 0}),
        }
    )
    is_partial = "input" in call.plan.split_dims
    local_bias = None if is_partial else call.get_local_input("bias")
    y = apply_local(call.get_local_input("input"), call.get_local_input("weight"), local_bias)
    y = call.wrap_output(y, token_dims | {"output": -1})
    return y + bias.to(y.dtype) if is_partial and bias is not None else y
