"""Compare a converted module with a copy that was not converted."""

import copy

import torch

import backburn as bb
from tests.utils.environment import DEVICE
from tests.utils.tiny_models import assert_close


def make_module_pair(module, **options):
    """Return the converted module, a stock copy and the report. Vectors are perturbed, so that no weight is 1."""
    module = module.to(DEVICE)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    stock = copy.deepcopy(module)
    return module, stock, bb.optimize_model(module, **options)


def compute_results(module, x, *args):
    """Return the output, and the gradients of the input and of each parameter."""
    x = x.clone().requires_grad_()
    module.zero_grad()
    y = module(x.clone(), *args)
    y.backward(torch.arange(y.numel(), device=y.device).view_as(y).sin().to(y.dtype))
    return {"y": y.detach(), "dx": x.grad} | {
        name: p.grad for name, p in module.named_parameters() if p.grad is not None
    }


def assert_same_function(converted, stock, x, *args):
    """`record_calls` disables replay, so both ways to run `converted` are compared."""
    actual, expected = (compute_results(module, x, *args) for module in (converted, stock))
    with bb.record_calls():
        unreplayed = compute_results(converted, x, *args)
    torch.testing.assert_close(actual, unreplayed, rtol=0, atol=0, equal_nan=True)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(actual[name], value, name, min_magnitude=0.1)
