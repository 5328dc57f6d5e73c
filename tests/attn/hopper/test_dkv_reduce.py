"""The Hopper backward's sum of dK and dV over the work tiles of a GQA group."""

import pytest
import torch

from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv, randn

pytestmark = pytest.mark.usefixtures("hopper_backend")


@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(64, 40), (72, 128)])
@pytest.mark.parametrize(
    ("batch_size", "seqlen", "num_heads", "num_kv_heads"), [(2, 333, 6, 2), (6, 1300, 6, 2), (5, 1700, 16, 2)]
)
@pytest.mark.parametrize("options", [{"causal": True}, {"causal": True, "q_offset": -200}], ids=str)
def test_parts_are_summed_reproducibly(head_dim, head_dim_v, batch_size, seqlen, num_heads, num_kv_heads, options):
    """A separate kernel sums the first shape's parts. The `q_offset` leaves some work tiles no iterations."""
    shape = {"batch_size": batch_size, "num_heads": num_heads, "num_kv_heads": num_kv_heads}
    qkv = make_qkv(seqlen, head_dim=head_dim, head_dim_v=head_dim_v, **shape)
    d_out = make_output_gradient(*qkv)
    options = {"dropout_p": 0.1, "seed": 1, **options}
    assert_same_bits(assert_attention_close(qkv, d_out, **options), run_attention(qkv, d_out, **options))


@pytest.mark.parametrize("bias_shape", [(1, 6, 1300, 1300), (6, 1, 1, 1300)], ids=str)
def test_parts_with_bias(bias_shape):
    """A broadcast bias reorders the batch-heads, and a bias per key gives each query head a part of its own."""
    qkv = make_qkv(1300, batch_size=6, num_heads=6, num_kv_heads=2, head_dim=128)
    assert_attention_close((*qkv, None, randn(*bias_shape)), causal=True, dropout_p=0.1)


def test_varlen_parts_do_not_overlap():
    """The sequences share the rows of the workspace, and the last tokens belong to no sequence."""
    cu_seqlens = torch.tensor([0, 1, 1, 70, 400, 403, 1700], dtype=torch.int32, device=DEVICE)
    qkv = [x[0] for x in make_qkv(1750, batch_size=1, num_heads=24, num_kv_heads=8, head_dim=128)]
    assert_attention_close(qkv, cu_seqlens=(cu_seqlens, cu_seqlens), causal=True, dropout_p=0.1)
