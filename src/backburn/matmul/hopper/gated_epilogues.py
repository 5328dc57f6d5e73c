"""The epilogues that apply a dense MLP's gated activation and its gradient."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.config import SUBTILE_WIDTH
from backburn.matmul.hopper.epilogue import EpilogueContext, load_input_subtiles, split_subtiles, store_subtile
from backburn.primitives.activation import evaluate_activation


@gluon.jit
def gated_forward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: gl.tuple, activation: gl.constexpr
) -> None:
    """Store `activation(gate) * up`, then the gate and `up` if there are three outputs."""
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    for index in gl.static_range(len(subtiles) // 2):
        gate = subtiles[index]
        up = subtiles[len(subtiles) // 2 + index]  # the left half of the accumulator is the gate
        value, _ = evaluate_activation(gate, activation, context.outputs[0].dtype)
        store_subtile(context, value * up, 0, index)
        if len(context.outputs) == 3:
            store_subtile(context, gate, 1, index)
            store_subtile(context, up, 2, index)


@gluon.jit
def gated_backward_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: gl.tuple, activation: gl.constexpr
) -> None:
    """Store the gradients of the inputs, the gate and `up`, then the hidden state if there are three outputs."""
    subtiles = split_subtiles(accumulator, SUBTILE_WIDTH)
    for index in gl.static_range(len(subtiles)):
        gate, up = load_input_subtiles(context, index, 2)
        value, derivative = evaluate_activation(gate, activation, context.outputs[0].dtype)
        store_subtile(context, subtiles[index] * up * derivative, 0, index)
        store_subtile(context, subtiles[index] * value, 1, index)
        if len(context.outputs) == 3:
            store_subtile(context, value * up, 2, index)
