"""Casts that share their kernel launches."""

import pytest
import torch

import backburn as bb
from backburn.fp8.cast_args import CastConfig, CastInputs, PendingCast, allocate_outputs
from backburn.fp8.cast_op import write_casts
from tests.conftest import force_backend
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn
from tests.utils.references.fp8 import E4M3, E5M2, has_same_bits, quantize_reference


@pytest.fixture
def launched_kernels(monkeypatch):
    """Force the Triton kernels, and return a list that receives the name of each kernel that a cast launches."""
    host = pytest.importorskip("backburn.fp8.kernels.host")
    launch_kernel = host.launch_kernel
    names = []

    def record_launch(kernel, *arguments):
        names.append(kernel.fn.__name__)
        launch_kernel(kernel, *arguments)

    monkeypatch.setattr(host, "launch_kernel", record_launch)
    for _ in force_backend("portable"):
        yield names


@pytest.mark.parametrize(("granularity", "launch_count"), [("tensor", 2), ("row", 6)])
def test_each_cast_has_its_own_scale(launched_kernels, granularity, launch_count):
    """The matrices differ in magnitude, dtype, vector size and outputs, and one is small enough for a single pass."""
    problems = [
        (randn(200, 136) * 100, CastConfig(E5M2, granularity, needs_transposed=True)),
        (randn(0, 8), CastConfig(E4M3, granularity)),
        (randn(5, 33, dtype=torch.float32), CastConfig(E4M3, granularity)),
        (randn(130, 200) / 100, CastConfig(E4M3, granularity, needs_rowwise=False, needs_transposed=True)),
    ]
    casts = [
        PendingCast(allocate_outputs(CastInputs(x), config), CastInputs(x), config, None) for x, config in problems
    ]
    write_casts(casts, "portable")
    assert len(launched_kernels) == launch_count
    for (x, config), (outputs, *_) in zip(problems, casts, strict=True):
        results = (outputs.data, outputs.scale_inv, x), (outputs.data_t, outputs.scale_inv_t, x.T)
        for data, scale_inv, matrix in results:
            if data is not None and x.numel():
                expected_data, expected_scale_inv = quantize_reference(matrix, config.dtype, granularity)
                assert has_same_bits(data, expected_data)
                assert torch.equal(scale_inv.expand_as(matrix), expected_scale_inv)


def test_linear_layer_has_one_amax_and_one_cast_launch_in_each_pass(launched_kernels):
    layer = bb.nn.Linear(256, 144, bias=False, device=DEVICE, dtype=HALF_DTYPE)
    layer(randn(160, 256).requires_grad_()).backward(randn(160, 144))
    assert launched_kernels == ["amax_kernel", "cast_kernel"] * 2
