"""Edge cases of the portable backend's tile scheduler and main loops."""

import pytest

import backburn as bb
from tests.utils.attention_checks import assert_attention_close
from tests.utils.environment import get_skip_reason
from tests.utils.inputs import make_qkv


@pytest.fixture(autouse=True)
def portable_backend():
    if reason := get_skip_reason("portable"):
        pytest.skip(reason)
    with bb.backend("portable"):
        yield


def test_head_count_not_divisible_by_l2_swizzle_size():
    assert_attention_close(make_qkv(70, batch_size=1, num_heads=5, head_dim=16), causal=True)


def test_fully_masked_query_block():
    assert_attention_close(make_qkv(80, 10, batch_size=1, num_heads=1), causal=True, q_offset=-70, dropout_p=0.1)
