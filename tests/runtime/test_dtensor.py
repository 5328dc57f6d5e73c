"""The operators with DTensor, tensor parallelism, DDP and FSDP on several processes, compared with one process.

DTensor is imported inside the functions, so that collecting this file stays fast.
"""

import copy
import sys

import pytest
import torch
import torch.distributed as dist

import backburn as bb
from backburn.interop.flash_attn import flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from tests.utils.distributed import run_on_ranks
from tests.utils.inputs import make_qkv

pytestmark = pytest.mark.xdist_group("ranks")  # so that only one worker starts the fork server


def assert_sharded_matches_global(function, mesh, *inputs, expected_placements=None):
    """Compare the outputs and gradients of `function` on DTensors with those on the global tensors.

    Each of `inputs` is a tensor and its placements. The first output must have `expected_placements`, which default to
    those of the first input. Each rank has its own random seed, and dropout must use the seed of rank 0.
    """
    from torch.distributed.tensor import distribute_tensor

    def run_both_passes(tensors):
        outputs = function(*tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), tensors)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = run_both_passes([x.double().requires_grad_() for x, _ in inputs])
        torch.manual_seed(dist.get_rank())
        dtensors = [distribute_tensor(x.double(), mesh, placements).requires_grad_() for x, placements in inputs]
        actual = run_both_passes(dtensors)
    _, first_input_placements = inputs[0]
    assert list(actual[0].placements) == (expected_placements or first_input_placements)
    torch.testing.assert_close([x.full_tensor() for x in actual], list(expected))


def check_sharded_attention():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))
    replicated = [Replicate(), Replicate()]
    by_batch = [Shard(0), Replicate()]
    by_batch_and_head = [Shard(0), Shard(2)]
    options = {"dropout_p": 0.3, "causal": True, "alibi_slopes": torch.rand(3, 6), "return_lse": True}
    options["mask"] = bb.masks.documents(torch.randint(2, (3, 10)))

    def run_attention(q, k, v, sinks, bias):
        return bb.attention(q, k, v, sinks=sinks, bias=bias, **options)

    for num_kv_heads, expected_placements in ((2, by_batch_and_head), (1, by_batch_and_head), (3, by_batch)):
        q, k, v = make_qkv(10, batch_size=3, num_heads=6, num_kv_heads=num_kv_heads, head_dim=4)
        inputs = [(x, by_batch_and_head) for x in (q, k, v)]
        inputs += [(torch.randn(6), replicated), (torch.randn(1, 6, 10, 10), replicated)]
        assert_sharded_matches_global(run_attention, mesh, *inputs, expected_placements=expected_placements)

    sharded_q = distribute_tensor(q, mesh, by_batch_and_head)
    dense_mask = torch.randn(3, 1, 10, 10) > 0
    out = bb.attention(sharded_q, sharded_q, sharded_q, mask=distribute_tensor(dense_mask, mesh, by_batch))
    torch.testing.assert_close(out.full_tensor(), bb.attention(q, q, q, mask=dense_mask))

    q_offset = torch.tensor([3, -2, 0])
    positions = torch.arange(10)
    prefix_mask = bb.masks.prefix_lm(torch.tensor([2]))
    dense_prefix_mask = (positions <= positions[:, None] + q_offset.view(3, 1, 1, 1)) | (positions < 2)
    for offset in (q_offset, distribute_tensor(q_offset, mesh, by_batch)):
        out = bb.attention(sharded_q, sharded_q, sharded_q, mask=prefix_mask, q_offset=offset)
        torch.testing.assert_close(out.full_tensor(), bb.attention(q, q, q, mask=dense_prefix_mask))

    cu_seqlens = torch.tensor([0, 3, 10])
    varlen_inputs = [(torch.randn(10, 6, 4), [Shard(1), Shard(1)])] * 3
    assert_sharded_matches_global(
        lambda *qkv: bb.varlen_attention(*qkv, cu_seqlens, dropout_p=0.3), mesh, *varlen_inputs
    )

    packed_qkv = torch.randn(3, 10, 3, 6, 4)
    packed_placements = [Shard(0), Shard(3)]
    assert_sharded_matches_global(
        lambda qkv: flash_attn_qkvpacked_func(qkv, 0.3),
        mesh,
        (packed_qkv, packed_placements),
        expected_placements=by_batch_and_head,
    )
    for num_kv_heads in (2, 1):
        inputs = [(q, by_batch_and_head), (packed_qkv[:, :, :2, :num_kv_heads], packed_placements)]
        assert_sharded_matches_global(lambda q, kv: flash_attn_kvpacked_func(q, kv, 0.3), mesh, *inputs)

    with pytest.raises(TypeError, match="does not support DTensor"):
        bb.parallel.context_attention(sharded_q, sharded_q, sharded_q)


def test_sharded_attention_matches_global():
    run_on_ranks(4, check_sharded_attention)


def check_sharded_rowwise_operators():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2))
    replicated = [Replicate(), Replicate()]
    by_batch = [Shard(0), Replicate()]
    by_batch_and_token = [Shard(0), Shard(1)]
    by_batch_and_column = [Shard(0), Shard(2)]
    x = torch.randn(3, 5, 16)
    parameter = torch.randn(16), replicated

    for placements in (by_batch_and_column, by_batch_and_token, [Shard(1), Shard(1)], [Shard(1), Shard(2)], replicated):
        assert_sharded_matches_global(lambda x: bb.dropout(x, 0.4), mesh, (x[..., :15], placements))
    inputs = (x, by_batch_and_token), (x.cos(), replicated), parameter, parameter
    assert_sharded_matches_global(
        lambda *tensors: bb.add_layer_norm(*tensors, dropout_p=0.4, return_stats=True), mesh, *inputs
    )
    assert_sharded_matches_global(bb.rms_norm, mesh, (x, by_batch_and_column), parameter, expected_placements=by_batch)
    assert_sharded_matches_global(bb.gelu, mesh, (x, by_batch_and_column), parameter)
    assert_sharded_matches_global(bb.swiglu, mesh, (x, by_batch_and_column), (x.cos(), by_batch_and_column))
    assert_sharded_matches_global(bb.geglu, mesh, (x, by_batch_and_column), expected_placements=by_batch)
    with torch.inference_mode():
        y = bb.rms_norm(distribute_tensor(x, mesh, by_batch_and_token))
        torch.testing.assert_close(y.full_tensor(), bb.rms_norm(x))
    with pytest.raises(TypeError, match="weight requires a gradient, so it must be a DTensor"):
        bb.rms_norm(distribute_tensor(x, mesh, by_batch_and_token), torch.ones(16, requires_grad=True))


def test_sharded_rowwise_operators_match_global():
    run_on_ranks(4, check_sharded_rowwise_operators)


class TransformerBlock(torch.nn.Module):
    def __init__(self, dropout_p):
        super().__init__()
        self.attention_norm = bb.nn.LayerNorm(16)
        self.mlp_norm = bb.nn.RMSNorm(16)
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = (torch.nn.Linear(16, 16) for _ in range(7))
        self.dropout = bb.nn.Dropout(dropout_p)

    def forward(self, x):
        h = self.attention_norm(x)
        qkv = (projection(h).unflatten(2, (4, 4)) for projection in (self.q, self.k, self.v))
        x = x + self.dropout(self.out(bb.attention(*qkv, causal=True, dropout_p=self.dropout.p).flatten(2)))
        h = self.mlp_norm(x)
        return x + self.down(bb.swiglu(self.gate(h), self.up(h)))


def train_model(model, x):
    """Return the global parameters of `model` after two optimizer steps."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]


def check_data_parallel():
    from torch.distributed.fsdp import fully_shard

    model = TransformerBlock(dropout_p=0.0).double()
    global_batch = torch.randn(4, 6, 16).double()
    local_batch = global_batch.chunk(2)[dist.get_rank()]
    expected = train_model(copy.deepcopy(model), global_batch)
    ddp_model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    torch.testing.assert_close(train_model(ddp_model, local_batch), expected)
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model.attention_norm, mesh=mesh)
    torch.testing.assert_close(train_model(fully_shard(model, mesh=mesh), local_batch), expected)


def test_modules_train_under_ddp_and_fsdp():
    run_on_ranks(2, check_data_parallel)


def check_tensor_parallel():
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    model = TransformerBlock(dropout_p=0.3).double()
    x = torch.randn(2, 6, 16).double()
    mesh = dist.init_device_mesh("cpu", (2,))
    expected = train_model(copy.deepcopy(model), x)
    plan = {"*_norm": SequenceParallel()}
    for name in ("q", "k", "v", "gate", "up"):
        plan[name] = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    for name in ("out", "down"):
        plan[name] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    sharded_x = distribute_tensor(x, mesh, [Shard(1)])
    torch.testing.assert_close(train_model(parallelize_module(model, mesh, plan), sharded_x), expected)


def test_tensor_and_sequence_parallelism_with_dropout():
    run_on_ranks(2, check_tensor_parallel)


def check_compiled_dtensor():
    from torch.distributed.tensor import Shard, distribute_tensor

    def run_model(x):
        return bb.attention(x, x, bb.dropout(bb.rms_norm(x), 0.3, seed=1), dropout_p=0.3, seed=2)

    x = torch.randn(1, 6, 2, 8, requires_grad=True)
    sharded_x = distribute_tensor(x.detach(), dist.init_device_mesh("cpu", (2,)), [Shard(2)]).requires_grad_()
    assert "backburn.runtime.dtensor" not in sys.modules
    actual = torch.compile(run_model, backend="aot_eager", fullgraph=True)(sharded_x).full_tensor()
    expected = run_model(x)
    (actual.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close((actual, sharded_x.grad.full_tensor()), (expected, x.grad))


@pytest.mark.slow
def test_first_dtensor_call_can_be_compiled():
    run_on_ranks(2, check_compiled_dtensor)
