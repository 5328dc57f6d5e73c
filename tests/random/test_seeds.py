"""The conversion of a `seed` argument to a tensor."""

import pytest
import torch

from backburn.random.seeds import resolve_seed
from tests.utils.environment import DEVICE


@pytest.fixture
def device():
    return torch.empty(0, device=DEVICE).device


@pytest.mark.parametrize(("seed", "expected"), [(0, 0), (-(2**63), -(2**63)), (2**64 - 1, -1), (torch.tensor([7]), 7)])
def test_seed_becomes_int64_scalar(device, seed, expected):
    torch.testing.assert_close(resolve_seed(seed, 0.5, device), torch.tensor(expected, device=device))


@pytest.mark.parametrize("seed", [None, 3])
def test_no_seed_is_drawn_without_dropout(device, seed):
    expected = resolve_seed(None, 0.5, device)
    torch.manual_seed(0)
    assert resolve_seed(seed, 0.0, device) is None
    assert resolve_seed(None, 0.5, device) == expected


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize(
    ("seed", "error_type", "message"),
    [
        (1.0, TypeError, "seed must be an int or an int64 tensor, got float"),
        (2**64, ValueError, "seed must fit in 64 bits"),
        (torch.tensor(1, dtype=torch.int32), TypeError, "got a torch.int32 tensor"),
        (torch.tensor([1, 2]), ValueError, r"seed must have one element, got shape \(2,\)"),
    ],
)
def test_invalid_seed_is_rejected(device, dropout_p, seed, error_type, message):
    with pytest.raises(error_type, match=message):
        resolve_seed(seed, dropout_p, device)


def test_compiled_draws_match_eager(device):
    """The compiler must not merge two draws that have the same arguments."""

    def draw_two_seeds(x):
        return x + torch.stack([resolve_seed(None, 0.5, x.device), resolve_seed(None, 0.5, x.device)])

    torch._dynamo.reset()
    compiled = torch.compile(draw_two_seeds, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    zeros = torch.zeros(2, dtype=torch.int64, device=device)
    compiled(zeros)
    torch.manual_seed(1)
    actual = compiled(zeros)
    torch.manual_seed(1)
    assert torch.equal(actual, draw_two_seeds(zeros))
    assert actual[0] != actual[1]
