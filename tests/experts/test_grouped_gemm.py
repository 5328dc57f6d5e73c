"""`bb.grouped_gemm` against its formula, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE, run_python
from tests.utils.inputs import randn
from tests.utils.references.experts import assert_operator_close, make_grouped_gemm_inputs, make_output_gradient


def test_empty_groups_have_a_zero_weight_gradient(backend, fp8):
    results = assert_operator_close(make_grouped_gemm_inputs([17, 0, 130, 0]), fp8=fp8)
    assert not results["dweight"][1::2].any()


def test_rows_after_the_last_offset_are_ignored(backend, fp8):
    inputs = make_grouped_gemm_inputs([15, 25], extra_row_count=24)
    dy = make_output_gradient(inputs)
    inputs["x"][40:] = torch.nan
    dy[40:] = torch.nan
    results = assert_operator_close(inputs, dy, fp8=fp8)
    assert not results["y"][40:].any()
    assert not results["dx"][40:].any()


@settings(max_examples=12 if DEVICE == "cuda" else 4)
@given(
    group_sizes=st.lists(st.sampled_from([0, 1, 63, 64, 65, 128, 129, 200]), min_size=1, max_size=4),
    sizes=st.sampled_from([(272, 144), (37, 131)]),
    extra_row_count=st.integers(0, 3),
    is_transposed=st.booleans(),
)
def test_random_groups(kernel_backend, group_sizes, sizes, extra_row_count, is_transposed):
    assert_operator_close(make_grouped_gemm_inputs(group_sizes, *sizes, extra_row_count, is_transposed=is_transposed))


def test_transposed_weight_gets_a_transposed_gradient(backend, fp8):
    results = assert_operator_close(make_grouped_gemm_inputs([5, 9], 37, 131, is_transposed=True), fp8=fp8)
    assert results["dweight"].mT.is_contiguous()


def test_strided_and_expanded_inputs(backend):
    inputs = make_grouped_gemm_inputs([7, 9])
    inputs["x"] = randn(48, 17).T[1:]
    inputs["weight"] = inputs["weight"][:1].expand(2, -1, -1)
    inputs["offsets"] = inputs["offsets"].to(torch.int16).repeat_interleave(2)[::2]
    assert_operator_close(inputs, randn(1, 1).expand(16, 80))


def test_float32(layer_backend):
    assert_operator_close(make_grouped_gemm_inputs([20, 3], dtype=torch.float32))


@pytest.mark.parametrize("frozen_name", ["x", "weight"])
def test_frozen_input(backend, fp8, frozen_name):
    assert_operator_close(make_grouped_gemm_inputs([5, 9]), frozen_names=[frozen_name], fp8=fp8)


@pytest.mark.parametrize(("group_sizes", "sizes"), [([0, 0], (8, 16)), ([2, 3], (0, 16)), ([2, 3], (8, 0))])
def test_empty_tensors(backend, group_sizes, sizes):
    assert_operator_close(make_grouped_gemm_inputs(group_sizes, *sizes))


@pytest.mark.parametrize("fp8", [True], indirect=True)
def test_outliers_of_one_group_do_not_change_the_others(backend, fp8):
    inputs = make_grouped_gemm_inputs([10, 12])
    dy = make_output_gradient(inputs)
    expected = assert_operator_close(inputs, dy, fp8=fp8)
    for tensor in inputs["x"], inputs["weight"], dy:
        tensor[0, 0] *= 30
    actual = assert_operator_close(inputs, dy, fp8=fp8)
    assert torch.equal(actual["y"][10:], expected["y"][10:])
    assert torch.equal(actual["dx"][10:], expected["dx"][10:])
    assert torch.equal(actual["dweight"][1], expected["dweight"][1])


@pytest.mark.parametrize("fp8", [True], indirect=True)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_outlier_outside_the_sampled_rows_does_not_saturate(kernel_backend, fp8, is_transposed):
    inputs = make_grouped_gemm_inputs([10], is_transposed=is_transposed)
    inputs["weight"][0, 1, 1] = 100
    assert_operator_close(inputs, fp8=fp8)


@pytest.mark.parametrize("fp8", [bb.fp8.RowScaling(), bb.fp8.BlockScaling()], indirect=True, ids=["row", "block"])
def test_finer_recipes(backend, fp8):
    inputs = make_grouped_gemm_inputs([130, 0, 9], 144, 160, extra_row_count=2)
    inputs["x"][-6] *= 50
    inputs["weight"][0, :, -1] *= 50
    if backend == "hopper" and fp8.granularity == "block":
        with pytest.raises(ValueError, match="does not support BlockScaling"):
            bb.grouped_gemm(**inputs, fp8=fp8)
    else:
        assert_operator_close(inputs, fp8=fp8)


def test_an_infinity_reaches_only_its_own_group(backend, fp8):
    inputs = make_grouped_gemm_inputs([10, 12])
    inputs["x"][10, 0] = torch.inf
    y = bb.grouped_gemm(**inputs, fp8=fp8)
    assert y[:10].isfinite().all()
    assert not y[10].isfinite().any()


@pytest.mark.large
def test_more_than_2_to_the_31_elements(kernel_backend):
    row_count = 2**21 + 100
    x = torch.zeros(row_count, 1024, dtype=HALF_DTYPE, device=DEVICE)
    x[-90:] = randn(90, 1024)
    weight = (randn(2, 1024, 1024) / 32).requires_grad_()
    y = bb.grouped_gemm(x, weight, torch.tensor([row_count - 90, row_count], device=DEVICE))
    y.backward(x)
    torch.testing.assert_close(y[-90:], x[-90:] @ weight[1].T, atol=0.02, rtol=0.02)
    torch.testing.assert_close(weight.grad[1], x[-90:].T @ x[-90:], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("offsets", [[5, 4], [-1, 4], [4, 9]])
def test_invalid_offsets_raise_on_the_cpu(offsets):
    with pytest.raises(ValueError, match="offsets must not decrease"):
        bb.grouped_gemm(torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor(offsets))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("bb.grouped_gemm(x, weight, torch.tensor([5, 4]).cuda())", "offsets must not decrease"),
        ("bb.moe(x, weight, weight[..., :8], -x[:, :2].long(), x[:, :2])", "expert_indices must not be negative"),
    ],
)
def test_invalid_values_fail_a_device_side_assertion(call, message):
    script = f"""
import os, torch, backburn as bb
os.dup2(1, 2)
x = torch.ones(8, 16).cuda().half()
weight = torch.ones(2, 16, 16).cuda().half()
try:
    {call}
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""
    output = run_python("-c", script)
    assert message in output
    assert "device-side assert" in output


@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"x": torch.ones(2, 4, 4)}, ValueError, r"x must be \[tokens, features\]"),
        ({"weight": torch.ones(4, 4)}, ValueError, r"weight must be \[groups,"),
        ({"weight": torch.ones(2, 4, 5)}, ValueError, r"weight must have shape \(2, 4, 4\)"),
        ({"weight": torch.ones(2, 4, 4).half()}, TypeError, "weight must have the dtype of x"),
        ({"offsets": [4, 8]}, TypeError, "offsets must be an integer tensor"),
        ({"offsets": torch.tensor([0, 4, 8])}, ValueError, r"offsets must have shape \(2,\)"),
        ({"offsets": torch.tensor([4, 8], device="meta")}, ValueError, "offsets must be on cpu"),
        ({"fp8": bb.fp8.DelayedScaling()}, ValueError, "fp8 must not be DelayedScaling"),
        ({"fp8": "e4m3"}, TypeError, "fp8 must be None, True"),
    ],
)
def test_invalid_argument_is_named(overrides, error_type, message):
    arguments = {"x": torch.ones(8, 4), "weight": torch.ones(2, 4, 4), "offsets": torch.tensor([4, 8])}
    with pytest.raises(error_type, match=message):
        bb.grouped_gemm(**arguments | overrides)
