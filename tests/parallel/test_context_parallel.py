"""Ring attention on several processes, compared with attention on one process."""

import contextlib
import functools
import io
import re
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backburn as bb
from backburn.parallel import context_attention, shard, unshard
from tests.utils.distributed import run_on_ranks
from tests.utils.environment import ROOT, mark_slow
from tests.utils.inputs import make_qkv
from tests.utils.references.attention import assert_within_tolerance, compute_results

pytestmark = pytest.mark.xdist_group("ranks")  # so that only one worker starts the fork server


def assert_ring_close(seqlen, dtype=torch.bfloat16, has_sinks=False, group=None, **options):
    qkv = make_qkv(seqlen, num_heads=4, num_kv_heads=2, head_dim=16, head_dim_v=24, dtype=dtype)
    replicated_inputs = [torch.randn(4, dtype=dtype)] if has_sinks else []
    d_out = torch.randn(2, seqlen, 4, 24, dtype=dtype)
    d_lse = torch.randn(2, 4, seqlen, dtype=dtype)

    def run_ring(q, k, v, sinks=None):
        return context_attention(q, k, v, group, sinks=sinks, return_lse=True, **options)

    local_inputs = [*(shard(x, group) for x in qkv), *replicated_inputs]
    actual = compute_results(run_ring, local_inputs, shard(d_out, group), shard(d_lse, group, dim=2))
    for name, result in actual.items():
        if name == "dsinks":
            dist.all_reduce(result, group=group)
        else:
            actual[name] = unshard(result, group, dim=2 if name == "lse" else 1)
    if dist.get_rank(group) == 0:
        dense_mask = {"mask": options["mask"].to_dense(seqlen)} if "mask" in options else {}
        assert_within_tolerance(actual, (*qkv, *replicated_inputs), d_out, d_lse, **options | dense_mask)


def check_ring_accuracy():
    world_size = dist.get_world_size()
    seqlen = 26 * world_size
    dropout = {"dropout_p": 0.2, "seed": 3}
    documents = bb.masks.documents(torch.stack([torch.arange(seqlen) // size for size in (17, 26)]))
    assert_ring_close(seqlen)
    assert_ring_close(seqlen, torch.float32, causal=True)
    assert_ring_close(seqlen, torch.float16, causal=True, **dropout)
    assert_ring_close(seqlen, has_sinks=True, softcap=3.0, alibi_slopes=torch.rand(4), scale=-0.3, **dropout)
    assert_ring_close(seqlen, has_sinks=True, window=(9, 2))
    assert_ring_close(seqlen, torch.float32, causal=True, mask=documents, **dropout)
    assert_ring_close(2 * world_size, causal=True)
    assert_ring_close(0, causal=True)
    subgroup = dist.new_group([0, world_size - 1])
    if dist.get_rank(subgroup) >= 0:
        assert_ring_close(64, group=subgroup, causal=True, **dropout)
    else:
        with pytest.raises(ValueError, match="group must include the process"):
            unshard(torch.ones(1, 2), subgroup)


@pytest.mark.parametrize("world_size", [mark_slow(2), 3, mark_slow(4)])
def test_ring_matches_single_process(world_size):
    run_on_ranks(world_size, check_ring_accuracy)


def measure_sent_sizes(**options):
    """Return the size of each batch that this rank sends in the forward and in the backward pass.

    The unit is the size of the rank's keys and values.
    """
    q, k, v = (x.requires_grad_() for x in make_qkv(8))
    start_transfers = dist.batch_isend_irecv

    @contextlib.contextmanager
    def record_sent_sizes():
        sent_sizes = []

        def spy_transfers(p2p_ops):
            sent_bytes = sum(p2p_op.tensor.nbytes for p2p_op in p2p_ops if p2p_op.op is dist.isend)
            sent_sizes.append(sent_bytes / (k.nbytes + v.nbytes))
            return start_transfers(p2p_ops)

        with mock.patch.object(dist, "batch_isend_irecv", spy_transfers):
            yield sent_sizes

    with record_sent_sizes() as forward_sizes:
        out = context_attention(q, k, v, **options)
    with record_sent_sizes() as backward_sizes:
        out.sum().backward()
    return {"forward": forward_sizes, "backward": backward_sizes}


def check_communication_volume():
    assert measure_sent_sizes() == {"forward": [1, 1, 1], "backward": [1, 1, 2, 1, 1]}
    assert max(measure_sent_sizes(causal=True, dropout_p=0.1)["backward"]) <= 2
    assert max(measure_sent_sizes(dropout_p=0.1)["backward"]) == 3
    assert sum(measure_sent_sizes(window=(4, 0))["forward"]) <= 1
    one_document_per_chunk = bb.masks.documents(torch.arange(32)[None] // 4)
    assert measure_sent_sizes(mask=one_document_per_chunk) == {"forward": [], "backward": []}


def test_only_unmasked_chunks_are_sent():
    run_on_ranks(4, check_communication_volume)


@pytest.mark.gpu
def test_single_rank_over_nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        qkv = make_qkv(400, head_dim=40)
        d_out = torch.randn_like(qkv[0])
        mask = bb.masks.documents(torch.arange(400, device="cuda")[None] // 150)
        options = {"causal": True, "dropout_p": 0.2, "seed": torch.tensor(3, device="cuda")}
        run_ring = functools.partial(context_attention, mask=mask, return_lse=True, **options)
        assert_within_tolerance(compute_results(run_ring, qkv, d_out), qkv, d_out, mask=mask.to_dense(), **options)
        assert torch.equal(unshard(shard(d_out)), d_out)
    finally:
        dist.destroy_process_group()


def check_seed_broadcast_and_unshard_gradient():
    qkv = [x.requires_grad_() for x in make_qkv(24, dtype=torch.float64)]
    d_out = torch.randn(2, 24, 2, 64).double()
    torch.manual_seed(0)
    expected_out = bb.attention(*qkv, dropout_p=0.5)
    torch.manual_seed(dist.get_rank())
    out = unshard(checkpoint(context_attention, *map(shard, qkv), dropout_p=0.5, use_reentrant=False))
    torch.testing.assert_close(out, expected_out)

    offset_out = context_attention(*(shard(x[1:, :, 1:]) for x in qkv), dropout_p=0.5, seed=4, offsets=(1, 1))
    torch.testing.assert_close(offset_out, shard(bb.attention(*qkv, dropout_p=0.5, seed=4)[1:, :, 1:]))

    gradients = torch.autograd.grad(out, qkv, d_out)
    expected_gradients = torch.autograd.grad(expected_out, qkv, d_out)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        torch.testing.assert_close(shard(actual), shard(expected) * dist.get_world_size())


def test_ranks_use_the_seed_of_rank_zero_and_unshard_sums_gradients():
    run_on_ranks(3, check_seed_broadcast_and_unshard_gradient)


def check_selective_checkpointing():
    qkv = [shard(x).requires_grad_() for x in make_qkv(8, batch_size=1, num_heads=1, head_dim=16, dtype=torch.float32)]
    save_attention = functools.partial(create_selective_checkpoint_contexts, [torch.ops.backburn.attention.default])
    expected_out = context_attention(*qkv)
    actual_out = checkpoint(context_attention, *qkv, use_reentrant=False, context_fn=save_attention)
    expected = torch.autograd.grad(expected_out.sum(), qkv)
    actual = torch.autograd.grad(actual_out.sum(), qkv)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_selective_checkpointing_can_save_each_step():
    run_on_ranks(2, check_selective_checkpointing)


def check_compiled_caller():
    def run_model(q, k, v):
        return unshard(context_attention(q * 2, k, v, causal=True)).sin()

    traced_targets = set()

    def record_graph(graph_module, example_inputs):
        traced_targets.update(str(node.target) for node in graph_module.graph.nodes)
        return graph_module

    qkv = [shard(x) for x in make_qkv(8, dtype=torch.float32)]
    compiled = torch.compile(run_model, backend=record_graph)
    outputs = [compiled(*qkv) for _ in range(2)]
    assert all(torch.equal(out, run_model(*qkv)) for out in outputs)
    assert "sin" in traced_targets
    assert not any("backburn" in target or "c10d" in target for target in traced_targets)


def test_ring_runs_eagerly_inside_a_compiled_function():
    run_on_ranks(2, check_compiled_caller)


def check_mismatched_calls():
    is_mismatched = dist.get_rank() == 1
    qkv = make_qkv(8, dtype=torch.float32)
    q, k, v = qkv
    positions = torch.arange(24).expand(2, -1)
    expected = context_attention(*qkv)

    def select_value(common_value, mismatched_value):
        return mismatched_value if is_mismatched else common_value

    def run_on_unsupported_backend():
        """This call raises while transfers are in flight."""
        with bb.backend("hopper"):
            context_attention(*(2 * x for x in qkv))

    seqlen = select_value(8, 6)
    calls_by_message = {
        r"q: rank 0 has torch.float32 \(2, 8, 2, 64\) on cpu, and rank 1 has torch.float32 \(2, 6,": lambda: (
            context_attention(*(x[:, :seqlen] for x in qkv))
        ),
        "causal: rank 0 has False, and rank 1 has True": lambda: context_attention(*qkv, causal=is_mismatched),
        "seed: rank 0 has 0, and rank 1 has 1": lambda: context_attention(*qkv, dropout_p=0.1, seed=select_value(0, 1)),
        "mask: rank 0": lambda: context_attention(*qkv, mask=bb.masks.documents(positions // select_value(5, 6))),
        "context_attention's requires_grad": lambda: context_attention(q.clone().requires_grad_(is_mismatched), k, v),
        "dropout_p must be from 0 to 1": lambda: context_attention(*qkv, dropout_p=select_value(0, 2)),
        "function: rank 0": lambda: unshard(q) if is_mismatched else context_attention(*qkv),
        "unshard's x": lambda: unshard(q[:, :seqlen]),
        "unshard's requires_grad": lambda: unshard(q.clone().requires_grad_(is_mismatched)),
        "backend 'hopper' does not support": run_on_unsupported_backend,
        "pad the sequence to a multiple of 6": lambda: context_attention(*(x[:, :7] for x in qkv)),
        "got 8: pad it to 12": lambda: shard(q),
        r"broadcastable to \[2, 2, 24, 24\]": lambda: context_attention(
            *qkv, mask=bb.masks.documents(positions[:, :8])
        ),
    }
    for message, call in calls_by_message.items():
        with pytest.raises(ValueError, match=message):
            call()

    out_of_memory = mock.patch(
        "backburn.parallel.validation._get_mask_summary", side_effect=torch.OutOfMemoryError("out of memory")
    )
    with select_value(contextlib.nullcontext(), out_of_memory):  # noqa: SIM117
        with pytest.raises(select_value(ValueError, RuntimeError), match="out of memory"):
            context_attention(*qkv, mask=bb.masks.documents(positions))
    for function, inputs in ((shard, [q]), (context_attention, qkv)):
        with pytest.raises(TypeError, match=r"group must be a ProcessGroup.*got DeviceMesh"):
            function(*inputs, dist.init_device_mesh("cpu", (3,)))
    assert torch.equal(context_attention(*qkv), expected)  # no error has left a transfer or a collective pending


def test_mismatched_calls_raise_on_every_rank():
    run_on_ranks(3, check_mismatched_calls)


def run_example():
    train_model = runpy.run_path(ROOT / "examples/context_parallel.py")["train_model"]
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        train_model(step_count=12, seqlen=48, device=torch.device("cpu"))
    return [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", stdout.getvalue())]


@pytest.mark.slow
def test_example_losses_are_independent_of_world_size():
    single_rank_losses = run_on_ranks(1, run_example)[0]
    two_rank_losses = run_on_ranks(2, run_example)[0]
    assert two_rank_losses[-1] < 0.8 * two_rank_losses[0]
    assert two_rank_losses == pytest.approx(single_rank_losses, abs=1e-3)
