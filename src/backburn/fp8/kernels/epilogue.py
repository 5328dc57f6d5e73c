"""The Hopper GEMM's epilogue for FP8 operands with per-tensor scales."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from backburn.matmul.hopper.epilogue import EpilogueContext, StoreArguments, store_epilogue
from backburn.matmul.hopper.host import Epilogue, GemmProblem, launch_gemm
from backburn.quantization.formats import Quantized


class OperandScales(NamedTuple):
    """The inverse scales of the two operands."""

    a: gl.tensor
    b: gl.tensor


@gluon.jit
def load_result_scale(scales: OperandScales) -> gl.tensor:
    return gl.load(scales.a) * gl.load(scales.b)


@gluon.jit
def scaled_store_epilogue(
    accumulator: gl.tensor, context: EpilogueContext, arguments: gl.tuple, constant: gl.constexpr
) -> None:
    scales, store_arguments = arguments
    store_epilogue(accumulator * load_result_scale(scales), context, store_arguments, False)


def store_scaled_gemm(
    out: Tensor, a: Quantized, b: Quantized, bias: Tensor | None, residual: Tensor | None, promotes_accumulation: bool
) -> None:
    """Write `a @ b.T + bias + residual` to the matrix `out`, whose rows must be aligned."""
    row_count, column_count = out.shape
    problem = GemmProblem([(a.data[:row_count], b.data[:column_count])], promotes_accumulation=promotes_accumulation)
    arguments = (
        OperandScales(a.scale_inv, b.scale_inv),
        StoreArguments(None, None if bias is None else bias.contiguous()),
    )
    launch_gemm(problem, Epilogue(scaled_store_epilogue, [out], () if residual is None else (residual,), arguments))
