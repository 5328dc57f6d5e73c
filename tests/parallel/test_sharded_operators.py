"""RoPE, the losses, the MLP, the experts and FP8 layers on DTensors. Each `check_*` function runs on every rank."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import backburn as bb
from tests.parallel.models import get_world_mesh
from tests.parallel.sharded_losses import assert_sharded_loss_close
from tests.runtime.test_dtensor import assert_sharded_matches_global
from tests.utils.distributed import run_checks, run_on_ranks
from tests.utils.references.losses import EVERY_OPTION, make_target
from tests.utils.tolerance import assert_error_within_bound

pytestmark = pytest.mark.xdist_group("ranks")

VOCAB_SIZE = 37


def assert_sharding(function, expected_placement, *inputs):
    """Each of `inputs` is a tensor and the dimension along which it is sharded, or None."""
    inputs = [(x, [Replicate() if dim is None else Shard(dim)]) for x, dim in inputs]
    assert_sharded_matches_global(function, get_world_mesh(), *inputs, expected_placements=[expected_placement])


def check_rotary():
    q, k = torch.randn(3, 5, 6, 8), torch.randn(3, 5, 2, 8)
    weights = [(torch.randn(8), None), (torch.randn(8), None)]
    for table_shape, dim in itertools.product([(3, 5, 3), (5, 4)], range(4)):
        cos, sin = torch.randn(2, *table_shape)

        def rotate(q, k, q_weight, k_weight, cos=cos, sin=sin):
            return bb.apply_rotary(q, k, cos, sin, q_weight=q_weight, k_weight=k_weight, interleaved=True)

        assert_sharding(rotate, Shard(dim) if dim < 3 else Replicate(), (q, dim), (k, dim), *weights)
    assert_sharding(lambda q, k: bb.apply_rotary(q, k, cos, sin), Shard(0), (q[0], 0), (k[0], None))


def check_gated_mlp():
    x, gate, up, down = torch.randn(2, 5, 6), torch.randn(7, 6), torch.randn(7, 6), torch.randn(4, 7)
    mlp = functools.partial(bb.gated_mlp, activation="gelu")
    assert_sharding(mlp, Partial(), (x, 1), (gate, 0), (up, 0), (down, 1))
    assert_sharding(mlp, Shard(1), (x, 1), (gate, None), (up, None), (down, None))
    assert_sharding(mlp, Replicate(), (x, 2), (gate, 1), (up, None), (down, 0))


def check_experts():
    x, weight = torch.randn(11, 6), torch.randn(5, 7, 6)
    offsets = torch.tensor([2, 2, 3, 8, 9])
    for x_dim, weight_dim, placement in (0, None, Shard(0)), (0, 0, Partial()), (None, 1, Shard(1)), (1, 2, Partial()):
        assert_sharding(lambda x, w: bb.grouped_gemm(x, w, offsets), placement, (x, x_dim), (weight, weight_dim))

    indices = torch.randint(6, (11, 2))  # 5 selects no expert
    parameters = torch.randn(5, 8, 6), torch.randn(5, 6, 4), torch.randn(5, 8), torch.randn(5, 6)

    def run_moe(x, expert_weights, gate_up, down, gate_up_bias, down_bias):
        return bb.moe(x, gate_up, down, indices, expert_weights, gate_up_bias=gate_up_bias, down_bias=down_bias)

    for token_dim, weight_dim, placement in (0, None, Shard(0)), (0, 0, Partial()), (None, 1, Replicate()):
        tokens = (x, token_dim), (torch.rand(11, 2), token_dim)
        assert_sharding(run_moe, placement, *tokens, *((parameter, weight_dim) for parameter in parameters))


def check_fp8_linear():
    mesh = get_world_mesh()
    layer = bb.nn.Linear(48, 32)
    x = torch.randn(2, 9, 48)

    def run_both_passes(function, x, layer):
        y = function(x := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), (x, *layer.parameters()))

    exact = run_both_passes(lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias), x, layer)
    unsharded = run_both_passes(layer, x, layer)
    for x_placement, weight_placement, bias_placement, expected_placement in (
        (Shard(1), Replicate(), Replicate(), Shard(1)),
        (Shard(1), Shard(0), Shard(0), Shard(2)),
        (Shard(2), Shard(1), Replicate(), None),  # PyTorch selects the placement of a sum with the bias
    ):
        sharded = copy.deepcopy(layer)
        sharded.weight = torch.nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [weight_placement]))
        sharded.bias = torch.nn.Parameter(distribute_tensor(layer.bias.detach(), mesh, [bias_placement]))
        results = run_both_passes(sharded, distribute_tensor(x, mesh, [x_placement]), sharded)
        assert expected_placement in (None, results[0].placements[0])
        for actual, expected, reference in zip(results, exact, unsharded, strict=True):
            case = f"{weight_placement=}"
            assert_error_within_bound(
                case, actual.full_tensor(), expected.double(), reference, expected, torch.bfloat16
            )


def make_head_inputs(dtype=torch.float32):
    inputs = {"x": torch.randn(3, 7, 16), "weight": torch.randn(VOCAB_SIZE, 16) / 2, "bias": torch.randn(VOCAB_SIZE)}
    return {name: x.to(dtype) for name, x in inputs.items()}


def check_losses():
    meshes = [(get_world_mesh(), ["vocabulary"]), (get_world_mesh(), ["token"])]
    if dist.get_world_size() == 4:
        mesh = init_device_mesh("cpu", (2, 2))
        meshes += [(mesh, ["token", "vocabulary"]), (mesh, ["vocabulary", "vocabulary"])]
    target = make_target((3, 7), VOCAB_SIZE)
    target[-1] = -100  # a rank that splits the tokens has no labels
    inputs = make_head_inputs(torch.bfloat16)
    inputs["x"][-1] = torch.nan
    logits = {"logits": 3 * torch.randn(3, 7, VOCAB_SIZE).bfloat16()}
    for (mesh, split_dims), options in itertools.product(meshes, [{}, EVERY_OPTION | {"reduction": "none"}]):
        assert_sharded_loss_close(mesh, split_dims, inputs, target, **options)
        assert_sharded_loss_close(mesh, split_dims, logits, target, **options)

    assert_close = functools.partial(assert_sharded_loss_close, *meshes[0])
    results = assert_close(inputs, torch.full_like(target, -100))
    assert not any(x.any() for x in results.values())
    assert_close(make_head_inputs(), target.clamp(min=1), ignore_index=1, reduction="sum")
    assert_close(inputs, target, fp8=bb.fp8.RowScaling())
    with mock.patch("backburn.losses.linear.sharding.get_chunk_size", return_value=8):
        assert_close(inputs, target, **EVERY_OPTION)
    with torch.no_grad():
        x, weight, _ = make_head_inputs().values()
        loss = bb.linear_cross_entropy(x, distribute_tensor(weight, get_world_mesh(), [Shard(0)]), target)
        torch.testing.assert_close(loss.to_local(), bb.linear_cross_entropy(x, weight, target))


def check_extreme_logits():
    target = torch.tensor([0, 1, 2, VOCAB_SIZE - 1, 3])
    logits = torch.randn(5, VOCAB_SIZE)
    logits[0, 0] = 11  # the target's probability is about 0.999
    logits[1] -= 100
    logits[2, VOCAB_SIZE // 2 :] = -torch.inf  # a whole shard is masked
    logits[3, 0] = 150  # the target's shard has no probability mass
    for backend in "reference", "portable":
        with bb.backend(backend):
            assert_close = functools.partial(assert_sharded_loss_close, get_world_mesh(), ["vocabulary"])
            results = assert_close({"logits": logits.half()}, target, reduction="none", return_entropy=True)
            assert results["loss"][0] == pytest.approx(-logits[0].half().double().log_softmax(0)[0].item(), rel=1e-4)
            options = EVERY_OPTION | {"logit_scale": -0.7}
            assert_close({"logits": logits.clamp(-9, 9).half()}, target.where(target != 1, -100), **options)


def check_errors():
    mesh = get_world_mesh()
    x, weight, _ = make_head_inputs().values()
    sharded_weight = distribute_tensor(weight, mesh, [Shard(0)])
    target = torch.zeros(3, 7, dtype=torch.int64)
    is_last_rank = dist.get_rank() == mesh.size() - 1
    for arguments, message in (
        ((x, sharded_weight, target + is_last_rank), "target must be equal on all ranks"),
        ((x, sharded_weight, target + VOCAB_SIZE), f"from 0 to {VOCAB_SIZE - 1}"),
        ((x, distribute_tensor(weight[:1], mesh, [Shard(0)]), target), "weight must have a class on each rank"),
        ((x, sharded_weight, target, torch.zeros(VOCAB_SIZE + 1)), "dimension 0 of bias must have the size"),
        ((x, sharded_weight, target[0]), "target has too few dimensions"),
    ):
        with pytest.raises(ValueError, match=message):
            bb.linear_cross_entropy(*arguments)
    with pytest.raises(TypeError, match="x requires a gradient, so it must be a DTensor"):
        bb.linear_cross_entropy(x.requires_grad_(), sharded_weight, target)
    expert_weight = distribute_tensor(torch.randn(4, 2, 2), mesh, [Shard(0)])
    with pytest.raises(ValueError, match="offsets must not decrease"):
        bb.grouped_gemm(torch.randn(5, 2), expert_weight, torch.tensor([1, 2, 4, 3]))
    with pytest.raises(ValueError, match="expert_indices must not be negative"):
        bb.moe(torch.randn(1, 2), expert_weight, torch.randn(4, 2, 1), torch.tensor([[-1]]), torch.ones(1, 1))


CHECKS = (
    check_rotary, check_gated_mlp, check_experts, check_fp8_linear, check_losses, check_extreme_logits, check_errors
)  # fmt: skip


@pytest.mark.parametrize("world_size", [3, *(pytest.param(x, marks=pytest.mark.slow) for x in (2, 4))])
def test_sharded_operators_match_global(world_size):
    run_on_ranks(world_size, run_checks, *CHECKS)


def check_compilation():
    cos, sin = torch.randn(2, 5, 2)
    target = make_target((2, 5), 7)

    def run_layers(x, gate, up, down, head):
        y = bb.gated_mlp(x, gate, up, down)
        q, k = bb.apply_rotary(y[:, :, None], x[:, :, None], cos, sin)
        return bb.linear_cross_entropy((q + k)[:, :, 0], head, target, reduction="none")

    x, gate, up, down, head = torch.randn(2, 5, 4), *torch.randn(2, 7, 4), torch.randn(4, 7), torch.randn(7, 4)
    compiled = torch.compile(run_layers, backend="aot_eager", fullgraph=True)
    assert_sharding(compiled, Shard(1), (x, 1), (gate, None), (up, None), (down, None), (head, None))
    compiled = torch.compile(run_layers, backend="aot_eager")
    assert_sharding(compiled, Replicate(), (x, None), (gate, 0), (up, 0), (down, 1), (head, 0))

    offsets, indices = torch.tensor([1, 3, 5]), torch.randint(3, (5, 2))

    def run_experts(x, weight, down, expert_weights):
        return bb.moe(bb.grouped_gemm(x, weight, offsets), weight, down, indices, expert_weights)

    inputs = (x[0], None), (torch.randn(3, 4, 4), 0), (torch.randn(3, 4, 2), 0), (torch.rand(5, 2), None)
    assert_sharding(torch.compile(run_experts, backend="aot_eager", fullgraph=True), Partial(), *inputs)

    layer = parallelize_module(bb.nn.Linear(4, 6), get_world_mesh(), ColwiseParallel())
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.slow
def test_compiled_sharded_operators_match_global():
    run_on_ranks(2, check_compilation)
