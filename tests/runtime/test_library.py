"""An operator's schema and sharding follow from its declared arguments."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import pytest
import torch
from torch import Tensor

from backburn.runtime.autograd import DifferentiableFunction
from backburn.runtime.library import define_op
from backburn.runtime.schema import MUTATED, Schema
from tests.utils.environment import mark_slow, run_python


class NestedArgs(NamedTuple):
    amax: Annotated[Tensor | None, MUTATED]
    shape: Sequence[int] | None


class ExampleArgs(NamedTuple):
    x: Tensor
    nested: NestedArgs
    mode: Literal["sum", "mean"]


class ExampleOutputs(NamedTuple):
    y: Tensor
    mask: Tensor | None


def test_schema_follows_declared_arguments():
    schema = Schema(ExampleArgs, ExampleOutputs)
    assert str(schema) == "(Tensor x, Tensor(amax!)? amax, SymInt[]? shape, str mode) -> (Tensor, Tensor?)"
    args = ExampleArgs("x", NestedArgs(None, [2, 3]), "sum")
    assert schema.flatten_args(args) == ["x", None, [2, 3], "sum"]
    assert schema.unflatten_args(schema.flatten_args(args)) == args


def test_sharded_operator_requires_dimensions_of_every_tensor():
    with pytest.raises(TypeError, match="x must declare its dimensions"):
        define_op("undeclared_dims", ExampleArgs, Tensor, lambda args: args.x, lambda args: args.x, sharding_rule=print)


def test_gradient_for_unknown_argument_raises_in_first_backward():
    function = DifferentiableFunction(
        "Double",
        Schema(ExampleArgs, Tensor),
        lambda args: 2 * args.x,
        lambda args, y: args,
        lambda saved, dy: {"z": dy},
    )
    y = function(ExampleArgs(torch.ones((), requires_grad=True), NestedArgs(None, None), "sum"))
    with pytest.raises(AssertionError, match="returned for z"):
        y.backward()


PRINT_REPLAY_STATE = """
import torch
{setup}
import backburn as bb
from backburn.runtime.replay import cache

cache.is_replay_supported = lambda x: True
x = torch.randn(2, 8, requires_grad=True)
for _ in range(2 * cache.WARMUP_CALL_COUNT):
    y = bb.softmax(x)
    torch.testing.assert_close(torch.autograd.grad(y[0, 0], x), torch.autograd.grad(x.softmax(1)[0, 0], x))
print(y.grad_fn.call.backward_replay is not None)
"""


@pytest.mark.parametrize(
    ("setup", "disable_replay", "expected_output"),
    [
        mark_slow("", "0", "True"),
        mark_slow("", "1", "False"),
        ("del torch._C._dynamo.guards.TensorGuards", "0", "False"),
    ],
    ids=["default", "disabled", "missing private name"],
)
def test_replay_is_optional(setup, disable_replay, expected_output):
    output = run_python("-c", PRINT_REPLAY_STATE.format(setup=setup), BACKBURN_DISABLE_REPLAY=disable_replay)
    assert output.strip() == expected_output
