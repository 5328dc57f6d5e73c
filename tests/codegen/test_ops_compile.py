"""Compile the row-wise and FP8 kernels without a GPU, since the interpreter accepts code that the compiler rejects."""

import pytest

from tests.utils.environment import mark_slow, run_python

pytest.importorskip("triton")

ROWWISE_KERNELS = {
    "activation_kernel",
    "activation_backward_kernel",
    "dropout_kernel",
    "norm_kernel",
    "norm_backward_kernel",
    "few_rows_backward_kernel",
    "row_reduce_kernel",
    "reduce_partials_kernel",
    "softmax_kernel",
    "softmax_backward_kernel",
    "transpose_kernel",
}
FP8_KERNELS = {"amax_kernel", "cast_kernel", "update_scales_kernel", "update_layer_scales_kernel"}


@pytest.mark.parametrize("target", ["sm_90", mark_slow("gfx942")])
def test_every_kernel_compiles(target):
    expected = ROWWISE_KERNELS | FP8_KERNELS if target == "sm_90" else ROWWISE_KERNELS
    assert set(run_python("-m", "tests.utils.scripts.compile_ops", target).split()) == expected
