"""State dicts, pickled modules and pickled masks of storage format version 1 open whole."""

import pytest
import torch

import backburn as bb
from tests.utils.environment import ROOT

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/format_v1"
MODULE_FACTORIES = {
    "delayed_linear": lambda: bb.nn.Linear(16, 32, recipe=bb.fp8.DelayedScaling(history=4)),
    "delayed_mlp": lambda: bb.nn.NormMLP(16, 32, recipe=bb.fp8.DelayedScaling(history=4)),
    "attention": lambda: bb.nn.MultiheadAttention(16, 2, batch_first=True),
}


@pytest.fixture
def stored_tensors():
    return torch.load(FIXTURE_DIRECTORY / "tensors.pt")


@pytest.fixture
def stored_objects():
    return torch.load(FIXTURE_DIRECTORY / "objects.pt", weights_only=False)


def test_pickled_modules_keep_outputs_and_state(stored_tensors, stored_objects):
    x = stored_tensors["x"]
    assert stored_objects["modules"].keys() == stored_tensors["state_dicts"].keys()
    for name, module in stored_objects["modules"].items():
        actual = module(x, x, x, need_weights=False)[0] if name == "attention" else module(x)
        torch.testing.assert_close(actual, stored_tensors["expected"][name], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(module.state_dict(), stored_tensors["state_dicts"][name], atol=0, rtol=0)


def test_pickled_masks_keep_outputs(stored_tensors, stored_objects):
    q = stored_tensors["x"].view(2, 12, 2, 8)
    assert stored_objects["masks"].keys() == stored_tensors["expected"].keys() - stored_objects["modules"].keys()
    for name, mask in stored_objects["masks"].items():
        torch.testing.assert_close(bb.attention(q, q, q, mask=mask), stored_tensors["expected"][name])


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_state_dict_loads_into_new_module(stored_tensors, name):
    module = MODULE_FACTORIES[name]()
    module.load_state_dict(stored_tensors["state_dicts"][name])
    torch.testing.assert_close(module.state_dict(), stored_tensors["state_dicts"][name], atol=0, rtol=0)


def test_pickled_layer_keeps_updating_delayed_scales(stored_tensors, stored_objects):
    layer = stored_objects["modules"]["delayed_linear"].train()
    layer(100 * stored_tensors["x"]).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.0).step()
    assert layer.state_dict()["fp8_scale"][0] < stored_tensors["state_dicts"]["delayed_linear"]["fp8_scale"][0] / 10
