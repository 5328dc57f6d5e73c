"""The steps of the gated MLP on the Hopper GEMM, with the activation and its gradient in the epilogues.

`mlp.unfused` has the same functions.
"""

from torch import Tensor

from backburn.matmul.hopper.gated_epilogues import gated_backward_epilogue, gated_forward_epilogue
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.matmul.layout import allocate_aligned
from backburn.mlp.args import MlpParams, Preactivation


def _allocate_hidden(params: MlpParams, tokens: Tensor) -> Tensor:
    return allocate_aligned(len(tokens), len(params.gate_weight), tokens.dtype, tokens.device)


def compute_hidden(params: MlpParams, x: Tensor, preactivation: Preactivation | None) -> Tensor:
    hidden = _allocate_hidden(params, x)
    outputs = [output for output in (hidden, *(preactivation or ())) if output is not None]
    problem = GemmProblem([(x, params.gate_weight)], paired_b=params.up_weight)
    launch_gemm(problem, Epilogue(gated_forward_epilogue, outputs, constant=params.activation))
    return hidden


def compute_preactivation_gradients(
    gradients: Preactivation, params: MlpParams, dy: Tensor, preactivation: Preactivation, needs_hidden: bool
) -> Tensor | None:
    hidden = _allocate_hidden(params, dy) if needs_hidden else None
    outputs = [output for output in (*gradients, hidden) if output is not None]
    inputs = [half for half in preactivation if half is not None]
    epilogue = Epilogue(gated_backward_epilogue, outputs, inputs, constant=params.activation)
    launch_gemm(GemmProblem([(dy, params.down_weight.T)]), epilogue)
    return hidden
