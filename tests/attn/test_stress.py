"""A long run of random calls, concurrent with matmuls on another stream."""

import gc
import random

import pytest
import torch

from tests.utils.attention_checks import assert_attention_close, assert_same_bits, run_attention
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_output_gradient, make_qkv, randn
from tests.utils.mask_patterns import PATTERNS

STEP_COUNT = 2000
ACCURACY_CHECK_INTERVAL = 10


def make_random_call(rng):
    """Return the tensors, the options and the dense form of any mask. Other tests compile the same kernel variants."""
    head_dim = rng.choice([40, 64, 96, 128, 256])
    seqlen_k = rng.randint(1, 1500)
    batch_size = rng.randint(1, 4)
    variant = rng.choice(["basic", "basic", "documents", "varlen", "bias"])
    num_kv_heads = rng.randint(1, 3)
    seqlen_q = rng.randint(1, 1500) if variant == "basic" else seqlen_k
    num_heads = num_kv_heads * rng.randint(1, 3)
    tensors = make_qkv(
        seqlen_q, seqlen_k, batch_size=batch_size, num_heads=num_heads, num_kv_heads=num_kv_heads, head_dim=head_dim
    )
    options = {"causal": rng.random() < 0.5, "dropout_p": rng.uniform(0.01, 0.5), "seed": rng.getrandbits(64)}
    dense_mask = None
    if rng.random() < 0.3:
        options["window"] = rng.randint(0, seqlen_k), rng.randint(0, seqlen_k)
    if variant == "documents":
        options["mask"], dense_mask = PATTERNS["documents"](batch_size, 1, seqlen_k, seqlen_k)
    if variant == "varlen":
        boundaries = sorted([0, *(rng.randint(0, seqlen_k) for _ in range(5))])
        cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device=DEVICE)
        tensors = [x[0] for x in tensors]
        options["cu_seqlens"] = cu_seqlens, cu_seqlens
    if variant == "bias" and head_dim <= 128:
        tensors = *tensors, None, randn(1, num_heads, seqlen_k, seqlen_k)
    return tensors, options, dense_mask


def check_random_call(rng, checks_accuracy):
    """Run one random call twice, and require the same bits."""
    tensors, options, dense_mask = make_random_call(rng)
    q, k, v, *_ = tensors
    d_out = make_output_gradient(q, k, v)
    if checks_accuracy:
        expected = assert_attention_close(tensors, d_out, dense_mask=dense_mask, **options)
    else:
        expected = run_attention(tensors, d_out, **options)
    assert_same_bits(expected, run_attention(tensors, d_out, **options))


@pytest.mark.gpu
def test_random_calls_are_deterministic_and_do_not_leak(hopper_backend):
    """Neither the allocated memory nor the number of compiled kernels may grow in the second half of the run."""
    from backburn.runtime.launch import _compile_kernel

    gc.collect()  # otherwise the garbage of earlier tests could be freed between the two measurements
    rng = random.Random(0)
    matrix = randn(4096, 4096)
    other_stream = torch.cuda.Stream()
    other_stream.wait_stream(torch.cuda.current_stream())
    measurements = []
    for step in range(1, STEP_COUNT + 1):
        with torch.cuda.stream(other_stream):
            for _ in range(4):
                matrix @ matrix
        check_random_call(rng, checks_accuracy=step % ACCURACY_CHECK_INTERVAL == 0)
        if step % (STEP_COUNT // 2) == 0:
            torch.cuda.synchronize()
            measurements.append((torch.cuda.memory_allocated(), _compile_kernel.cache_info().currsize))
    midpoint_usage, final_usage = measurements
    assert final_usage == midpoint_usage
