"""The kernels that only sharded calls reach, on two gloo ranks that share one GPU."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh

import backburn as bb
from tests.parallel.sharded_losses import assert_sharded_loss_close
from tests.utils.distributed import run_checks, run_on_ranks
from tests.utils.environment import DEVICE, get_skip_reason
from tests.utils.references.losses import EVERY_OPTION, make_target

HAS_FP8 = DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)


@functools.cache
def get_gpu_mesh():
    torch.cuda.set_device(0)
    return init_device_mesh("cuda", (dist.get_world_size(),))


def check_losses():
    assert_close = functools.partial(assert_sharded_loss_close, get_gpu_mesh(), ["vocabulary"])
    target = make_target((1000,), 3001)
    x, weight = torch.randn(1000, 256, device="cuda").bfloat16(), torch.randn(3001, 256, device="cuda").bfloat16() / 8
    assert_close({"logits": x @ weight.T}, target, **EVERY_OPTION)
    inputs = {"x": x.masked_fill(target[:, None] == -100, torch.nan), "weight": weight}
    with bb.record_calls() as calls:
        assert_close(inputs, target)
    expected_backend = "portable" if get_skip_reason("hopper") else "hopper"
    assert expected_backend in {call.backend for call in calls}
    for _ in range(3):  # the later calls are replayed
        assert_close(inputs, target, reduction="none", **EVERY_OPTION)
    with mock.patch("backburn.losses.linear.sharding.get_chunk_size", return_value=384):
        assert_close({"x": x[:999], "weight": weight}, target[:999])
    if HAS_FP8:
        assert_close(inputs, target, fp8=True)


def check_fp8_all_gather():
    """The results have the same bits as with a 16-bit all-gather."""
    for recipe, width in (bb.fp8.CurrentScaling(), 273), (bb.fp8.BlockScaling(), 512):
        layers = torch.nn.Sequential(bb.nn.Linear(256, width, recipe=recipe), bb.nn.Linear(width, 256, recipe=recipe))
        x = torch.randn(128, 256, device="cuda")
        results = []
        for gathers_in_fp8 in False, True:
            model = copy.deepcopy(layers).cuda()
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            fully_shard(model, mesh=get_gpu_mesh(), mp_policy=policy, reshard_after_forward=True)
            if gathers_in_fp8:
                assert bb.nn.enable_fp8_all_gather(model) == ["0", "1"]
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                model(x).float().square().mean().backward()
                optimizer.step()
            results.append([parameter.to_local() for parameter in model.parameters()])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_sharded_kernels():
    checks = [check_losses, *([check_fp8_all_gather] if not get_skip_reason("hopper") else [])]
    run_on_ranks(2, run_checks, *checks, shares_gpu=True)


@pytest.mark.parametrize(("granularity", "shape"), [("tensor", (33, 131)), ("square", (256, 384))])
def test_dequantize_kernel_matches_reference(granularity, shape):
    if reason := get_skip_reason("portable") or (DEVICE == "cuda" and not HAS_FP8 and "needs FP8"):
        pytest.skip(reason)
    from backburn.fp8.kernels.dequantize import write_dequantized

    x = torch.randn(shape, device=DEVICE) * torch.rand(shape[1], device=DEVICE).cumsum(0)
    with bb.backend("reference"):
        quantized = bb.fp8.quantize(x, granularity=granularity)
    out = torch.empty_like(x, dtype=torch.float16)
    write_dequantized(out, quantized)
    assert torch.equal(out, quantized.dequantize(torch.float16))
