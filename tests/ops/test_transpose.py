import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backburn as bb
from tests.utils.environment import DEVICE
from tests.utils.inputs import randn
from tests.utils.references.ops import STRIDED_TENSOR_FACTORIES

pytestmark = pytest.mark.usefixtures("layer_backend")
INTEGER_DTYPE_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def assert_transpose_exact(x):
    y = bb.transpose(x)
    integer_dtype = INTEGER_DTYPE_BY_ITEMSIZE[x.itemsize]
    assert y.is_contiguous()
    assert y.dtype == x.dtype
    assert torch.equal(y.view(integer_dtype), x.view(integer_dtype).mT)


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.uint8, torch.bfloat16, torch.int32, torch.float32], ids=str
)
@pytest.mark.parametrize("shape", [(144, 160), (2, 67, 131)], ids=str)
def test_random_bit_patterns_are_preserved(shape, dtype):
    random_bytes = torch.randint(256, (*shape, dtype.itemsize), device=DEVICE).byte()
    assert_transpose_exact(random_bytes.view(dtype)[..., 0])


def test_bool_input():
    assert_transpose_exact(randn(67, 131) > 0)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), max_size=2), st.integers(0, 70), st.integers(0, 70))
def test_random_shapes(leading_shape, row_count, column_count):
    assert_transpose_exact(randn(*leading_shape, row_count, column_count))


@pytest.mark.parametrize("layout", STRIDED_TENSOR_FACTORIES)
@pytest.mark.parametrize(("row_count", "column_count"), [(5, 7), (9, 12)])  # the kernel runs from 8 x 8 up
def test_strided_inputs_and_gradients(row_count, column_count, layout):
    make_strided = STRIDED_TENSOR_FACTORIES[layout]
    x = make_strided(3, row_count, column_count).requires_grad_()
    dy = make_strided(3, column_count, row_count)
    assert_transpose_exact(x)
    assert torch.equal(torch.autograd.grad(bb.transpose(x), x, dy)[0], dy.mT)
