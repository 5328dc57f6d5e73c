"""Deferred evaluation on modules that are not from transformers, including ones that it must not change."""

import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from backburn.fusion.evaluator import DeferralError
from tests.fusion.helpers import assert_same_function, make_module_pair
from tests.utils.environment import DEVICE

WIDTH = 16
HEAD_DIM = 8


class Block(nn.Module):
    """Runs `program(self, x)`, in which `a`, `b` and `c` are linear layers."""

    def __init__(self, program):
        super().__init__()
        self.program = program
        self.norm = nn.RMSNorm(WIDTH, eps=1e-3)
        self.head_norm = nn.RMSNorm(HEAD_DIM, eps=1e-3)
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.program(self, x)


def make_input(*shape):
    return torch.randn(*(shape or (2, 6)), WIDTH, device=DEVICE)


def run_mlp(m, x):
    h = m.norm(x)
    return x + m.c(F.silu(m.a(h)) * m.b(h))


def run_rotary(m, x, turn, rotated_count=HEAD_DIM, has_head_axis_first=True):
    """The tables differ in every channel, so that they cannot pass for tables with one angle for each pair."""
    angles = torch.arange(x.shape[1] * rotated_count, device=x.device).view(x.shape[1], rotated_count)
    angles = angles if has_head_axis_first else angles[:, None]
    cos, sin = angles.cos().to(x.dtype), (2 * angles).sin().to(x.dtype)

    def rotate(y):
        y = y.view(*x.shape[:2], -1, HEAD_DIM)
        y = m.head_norm(y.transpose(1, 2) if has_head_axis_first else y)
        rotated = y[..., :rotated_count]
        return torch.cat([rotated * cos + turn(rotated) * sin, y[..., rotated_count:]], dim=-1)

    q, k = rotate(m.a(x)), rotate(m.b(x))
    return q - 2 * k


def rotate_halves(m, x, is_rotation):
    angles = torch.arange(x.shape[1] * HEAD_DIM // 2, device=x.device).view(x.shape[1], 1, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = m.a(x).split(WIDTH, -1)[0].view(*x.shape[:2], -1, HEAD_DIM).chunk(2, -1)
    crossed = first * sin if is_rotation else second * sin
    return torch.cat((first * cos - second * sin, crossed + second * cos), -1)


def turn_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


def turn_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.mark.parametrize(
    ("program", "patterns"),
    [
        (run_mlp, {"MLP", "input norm"}),
        (lambda m, x: m.norm(m.a(x) + x), {"residual add"}),
        (lambda m, x: m.a(x) * F.gelu(m.b(x), approximate="tanh"), {"activation", "projections"}),
        (lambda m, x: run_rotary(m, x, turn_halves), {"RoPE", "QK-norm", "projections"}),
        (lambda m, x: run_rotary(m, x, turn_pairs, 4, False), {"RoPE", "QK-norm", "projections"}),
        (lambda m, x: rotate_halves(m, x, True), {"RoPE"}),
        (lambda m, x: rotate_halves(m, x, False), set()),
        # These two rotate the other way, and do not rotate.
        (lambda m, x: run_rotary(m, x, lambda y: torch.cat((y[..., 4:], -y[..., :4]), -1)), {"projections"}),
        (lambda m, x: run_rotary(m, x, lambda y: torch.cat((-y[..., :4], y[..., 4:]), -1)), {"projections"}),
    ],
)
def test_patterns_are_matched_exactly(program, patterns):
    converted, stock, report = make_module_pair(Block(program))
    assert {pattern for pattern, names in report.replaced.items() if "" in names} == patterns
    assert_same_function(converted, stock, make_input())


_OPERATIONS = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: m.b(x),
    lambda m, x, y: m.c(x),
    lambda m, x, y: m.norm(x),
    lambda m, x, y: x + y,
    lambda m, x, y: F.silu(x) * y,
    lambda m, x, y: F.gelu(x),
    lambda m, x, y: x.tanh(),
    lambda m, x, y: x + run_mlp(m, y),
    lambda m, x, y: run_mlp(m, x),
    lambda m, x, y: turn_halves(x),
    lambda m, x, y: x.transpose(0, 1).reshape(x.shape),
    lambda m, x, y: run_rotary(m, x, turn_halves, 4).transpose(1, 2).flatten(2),
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(_OPERATIONS), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=7))
def test_random_programs_match(steps):
    def program(m, x):
        values = [x, m.norm(x), run_mlp(m, x)]
        for operation, first_distance, second_distance in steps:
            values.append(operation(m, values[-first_distance], values[-second_distance]))
        return values[-1] + values[-2]

    converted, stock, report = make_module_pair(Block(program).double())
    assert report.replaced.keys() - {"norm", "dropout"} or len(steps) > 1
    assert_same_function(converted, stock, make_input().double())


def overwrite_pending_input(m, x):
    y = run_mlp(m, x)
    x.mul_(2)
    return x + y


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def overwrite_pending_weight(m, x):
    y = run_mlp(m, x)
    m.a.weight.detach().mul_(2)
    return y


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (overwrite_pending_input, "writes in place"),
        (overwrite_pending_weight, "parameters"),
        (lambda m, x: ReverseGradient.apply(run_mlp(m, x)), "grad mode"),
    ],
)
def test_code_that_cannot_be_deferred_is_left_or_raises(program, reason):
    converted, _, report = make_module_pair(Block(program))
    assert type(converted) is Block
    assert any(reason in text for text in report.left)

    converted, _, _ = make_module_pair(Block(run_mlp))
    converted.program = program
    with pytest.raises(DeferralError, match=reason):
        converted(make_input())


def test_in_place_write_to_a_result_reaches_later_consumers():
    def program(m, x):
        y = m.a(m.norm(x))
        y.clamp_(-0.1, 0.1)
        y += x
        return m.c(F.silu(y) * m.b(x))

    converted, stock, _ = make_module_pair(Block(program))
    assert type(converted) is not Block
    assert_same_function(converted, stock, make_input())


def test_autocast_applies_as_at_the_call():
    def program(m, x):
        y = m.a(m.norm(x))
        with torch.autocast(DEVICE, enabled=False):
            m.dtypes = y.clone().dtype, m.b(x).dtype
        return y

    converted, _, _ = make_module_pair(Block(program))
    with torch.autocast(DEVICE, torch.bfloat16):
        converted(make_input())
    assert converted.dtypes == (torch.bfloat16, torch.float32)


def test_stored_tensor_is_computed_before_the_weights_change():
    def program(m, x):
        m.stored = m.a(x)
        return run_mlp(m, x)

    converted, stock, _ = make_module_pair(Block(program))
    x = make_input()
    converted(x)
    converted.a.weight.data.zero_()
    assert type(converted.stored) is torch.Tensor
    torch.testing.assert_close(converted.stored.detach(), stock.a(x).detach())


def test_fused_dropout_drops_the_same_elements_for_every_consumer():
    def program(m, x):
        dropped = m.dropout(m.a(x))
        return m.norm(dropped + x), dropped

    converted, stock, report = make_module_pair(Block(program))
    assert "" in report.replaced["dropout"]
    x = make_input(4, 16)
    y, dropped = converted(x)
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    torch.testing.assert_close(y, stock.norm(dropped + x))


@pytest.mark.parametrize("shape", [(0, 6), (1,), (2, 1, 3)])
def test_any_leading_shape_works(shape):
    converted, stock, _ = make_module_pair(Block(run_mlp))
    x = make_input(*shape)
    torch.testing.assert_close(converted(x), stock(x))


def test_activations_are_freed_without_garbage_collection():
    converted, _, _ = make_module_pair(Block(run_mlp))
    converted(make_input())
    gc.disable()
    try:
        x = make_input()
        references = weakref.ref(x), weakref.ref(converted(x))
        del x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_container_that_another_library_subclasses_stays_converted():
    converted, stock, _ = make_module_pair(Block(run_mlp))
    converted.__class__ = type("ShardedBlock", (type(converted),), {})
    assert_same_function(converted, stock, make_input())


def test_submodules_keep_their_identity_and_class():
    def program(m, x):
        assert m.a is m.alias
        assert isinstance(m.a, nn.Linear)
        return run_mlp(m, x)

    block = Block(program)
    block.alias = block.a
    converted, stock, report = make_module_pair(block)
    assert "MLP" in report.replaced
    assert_same_function(converted, stock, make_input())


def test_dry_run_leaves_no_tensor_in_the_module():
    block = Block(lambda m, x: m.collector.losses.append(x.mean()) or run_mlp(m, x))
    block.collector = types.SimpleNamespace(losses=[])
    _, _, report = make_module_pair(block)
    assert "MLP" in report.replaced
    assert block.collector.losses == []


def test_norm_whose_input_is_overwritten_is_left():
    converted, _, report = make_module_pair(Block(lambda m, x: x.add_(m.a(m.norm(x)))))
    assert type(converted.norm) is nn.RMSNorm
    assert report.left["its parent may write in place to its input"] == ["norm", "head_norm"]


def test_function_transforms_get_the_stock_forward():
    converted, stock, _ = make_module_pair(Block(run_mlp))
    x = make_input()
    actual, expected = (torch.func.grad(lambda x, m=m: m(x).square().sum())(x) for m in (converted, stock))
    torch.testing.assert_close(actual, expected)
