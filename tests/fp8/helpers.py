"""The recipes, batches and training loop that the tests of FP8 modules share."""

import pytest
import torch
from torch import nn

import backburn as bb
from tests.utils.environment import DEVICE, HALF_DTYPE

RECIPES = {
    "current": bb.fp8.CurrentScaling(),
    "row": bb.fp8.RowScaling(),
    "block": bb.fp8.BlockScaling(),
    "delayed": bb.fp8.DelayedScaling(history=4),
}
DELAYED = RECIPES["delayed"]
FACTORY_KWARGS = {"device": DEVICE, "dtype": HALF_DTYPE}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


def make_model(recipe):
    """Return a `NormMLP`, a `NormLinear` and a `Linear` in sequence, with the same weights on every call."""
    torch.manual_seed(0)
    return nn.Sequential(
        bb.nn.NormMLP(128, 128, recipe=recipe, **FACTORY_KWARGS),
        bb.nn.NormLinear(128, 128, bias=True, norm="layer", recipe=recipe, **FACTORY_KWARGS),
        bb.nn.Linear(128, 128, recipe=recipe, **FACTORY_KWARGS),
    )


def make_linear(recipe):
    return make_model(recipe)[-1]


def make_batch(step, token_count=32):
    """Return an input and an output gradient, stacked. Their magnitude varies with `step`."""
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(2, token_count, 128, generator=generator) * (1 + step % 3)).to(**FACTORY_KWARGS)


def run_passes(module, x, dy, forward=None):
    """Return the output and all gradients by name. `forward`, if set, is called instead of `module`."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = (module if forward is None else forward)(x)
    y.backward(dy)
    gradients = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}
    return {"y": y.detach(), "dx": x.grad} | gradients


def train(module, steps, forward=None):
    """Return the results of the last step, and the state dict after it."""
    optimizer = torch.optim.SGD(module.parameters(), 1e-3)
    for step in steps:
        results = run_passes(module, *make_batch(step), forward)
        optimizer.step()
    return results | {f"state {name}": x.clone() for name, x in module.state_dict().items()}
