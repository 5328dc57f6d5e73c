import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backburn.fusion.proofs import ProvenActivation, ProvenNorm, Unproven, prove_module
from tests.fusion.helpers import assert_same_function, make_module_pair
from tests.utils.environment import DEVICE

WIDTH = 16


class FormulaNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.bias = nn.Parameter(torch.zeros(WIDTH))
        self.eps = 0.25

    def forward(self, x):
        return self.formula(self, x)


def normalize(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def center(x):
    return x - x.mean(-1, keepdim=True)


NORMS = {
    "llama": lambda m, x: m.weight * normalize(x.float(), m.eps).to(x.dtype),
    "gemma": lambda m, x: (normalize(x.float(), m.eps) * (1.0 + m.weight.float())).type_as(x),
    "division": lambda m, x: x / torch.sqrt(m.eps + (x * x).mean(dim=-1, keepdim=True)) * m.weight,
    "power": lambda m, x: x * torch.pow(x.square().mean(-1, True) + m.eps, -0.5),
    "layer_norm": lambda m, x: m.bias + m.weight * normalize(center(x), m.eps),
    "variance": lambda m, x: center(x) * (x.var(-1, unbiased=False, keepdim=True) + m.eps).rsqrt() * m.weight,
    "own_shape": lambda m, x: F.layer_norm(x, m.weight.shape, m.weight, None, 1e-5),
    "input_width": lambda m, x: F.rms_norm(x, (x.shape[-1],), m.weight, m.eps),
    "functional": lambda m, x: F.layer_norm(x, (WIDTH,), m.weight + 1, m.bias, m.eps),
}
LOOKALIKES = {
    "clamp": lambda m, x: m.weight * normalize(x.clamp(-1e4, 1e4), m.eps),
    "eps_outside": lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + m.eps),
    "other_dim": lambda m, x: m.weight * x * (x.pow(2).mean(0, keepdim=True) + m.eps).rsqrt(),
    "unbiased": lambda m, x: center(x) * (x.var(-1, keepdim=True) + m.eps).rsqrt(),
    "scaled": lambda m, x: 2 * m.weight * normalize(x, m.eps),
    "offset": lambda m, x: (2 + m.weight) * normalize(x, m.eps),
    "detached": lambda m, x: x * (x.detach().pow(2).mean(-1, keepdim=True) + m.eps).rsqrt(),
    "rounded": lambda m, x: normalize(x, m.eps).to(torch.bfloat16).float(),
    "shape_branch": lambda m, x: x if x.shape[0] > 1000 else normalize(x, m.eps),
    "no_grad": lambda m, x: x * torch.no_grad()(lambda: (x.pow(2).mean(-1, keepdim=True) + m.eps).rsqrt())(),
    "side_effect": lambda m, x: setattr(m, "last_input", x) or normalize(x, m.eps),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_spellings_are_replaced(name):
    converted, stock, report = make_module_pair(FormulaNorm(NORMS[name]))
    assert report.replaced == {"norm": [""]}
    x = torch.randn(3, 5, WIDTH, device=DEVICE)
    assert type(converted(x.clone().requires_grad_()).grad_fn).__name__ == "NormBackward"
    assert_same_function(converted, stock, x)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_formulas_are_left_and_reported(name):
    converted, _, report = make_module_pair(FormulaNorm(LOOKALIKES[name]))
    assert type(converted) is FormulaNorm
    assert not report.replaced
    assert [*report.left.values()] == [[""]]


@pytest.mark.parametrize(("attribute", "value"), [("eps", 3.0), ("formula", LOOKALIKES["offset"])])
def test_attributes_may_change_after_conversion(attribute, value):
    converted, stock, _ = make_module_pair(FormulaNorm(NORMS["llama"]))
    x = torch.randn(3, WIDTH, device=DEVICE)
    for module in converted, stock:
        module(x)
        setattr(module, attribute, value)
    assert_same_function(converted, stock, x)


@pytest.mark.parametrize("name", ["llama", "gemma", "functional"])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16])
def test_output_dtype_under_autocast_is_the_stock_one(name, x_dtype):
    converted, stock, _ = make_module_pair(FormulaNorm(NORMS[name]))
    x = torch.randn(3, WIDTH, device=DEVICE, dtype=x_dtype)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert converted(x).dtype == stock(x).dtype


def make_tanh_gelu(cubic_coefficient):
    return lambda m, x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic_coefficient * x**3.0)))


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (nn.SiLU(), "silu"),
        (nn.GELU(), "gelu"),
        (FormulaNorm(lambda m, x: x * torch.sigmoid(x)), "silu"),
        (FormulaNorm(lambda m, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))), "gelu"),
        (FormulaNorm(make_tanh_gelu(0.044715)), "gelu_tanh"),
        (FormulaNorm(make_tanh_gelu(0.0447)), None),
        (FormulaNorm(lambda m, x: x * torch.sigmoid(1.702 * x)), None),
        (nn.SiLU(inplace=True), None),
    ],
)
def test_activations_are_proven_by_formula(module, expected):
    proof = prove_module(module, WIDTH, torch.float32, torch.device("cpu"))
    assert proof == ProvenActivation(expected, torch.float32) if expected else isinstance(proof, Unproven)


@pytest.mark.parametrize(
    "module", [nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH, 0.1), nn.LayerNorm(WIDTH, bias=False)], ids=str
)
def test_pytorch_norms_are_proven(module):
    assert isinstance(prove_module(module, WIDTH, torch.float32, torch.device("cpu")), ProvenNorm)
    converted, stock, _ = make_module_pair(module)
    assert_same_function(converted, stock, 1e-3 * torch.randn(3, WIDTH, device=DEVICE))
