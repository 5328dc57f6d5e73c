"""The prediction of the FP8 gradient's scales. Only the Hopper backend uses it, but its kernels run everywhere."""

import pytest
import torch

pytest.importorskip("triton")

from backburn.experts.kernels.gradient_scales import InputAmaxes, correct_bounds, predict_bounds
from tests.utils.environment import DEVICE

E5M2_MAX = torch.finfo(torch.float8_e5m2).max


@pytest.mark.parametrize(
    ("input_amaxes", "amax", "expected_bound", "needs_retry"),
    [
        pytest.param((2.0, 3.0, 25.0), 1.0, 120.0, False, id="prediction holds"),
        pytest.param((2.0, 3.0, 25.0), 121.0, 121.0, True, id="prediction too low"),
        pytest.param((2.0, 3.0, 25.0), 0.01, 0.01, True, id="prediction too high"),
        pytest.param((2.0, 3.0, 25.0), torch.inf, torch.nan, True, id="gradient overflows"),
        pytest.param((torch.nan, 3.0, 25.0), 1.0, torch.nan, False, id="NaN in dy"),
        pytest.param((0.0, torch.nan, 0.0), 0.0, E5M2_MAX, False, id="empty expert with NaN weights"),
        pytest.param((0.0, torch.inf, 0.0), 0.0, E5M2_MAX, False, id="empty expert with infinite weights"),
    ],
)
def test_corrected_scale(kernel_backend, input_amaxes, amax, expected_bound, needs_retry):
    scales = predict_bounds(InputAmaxes(*(torch.tensor([x], device=DEVICE) for x in input_amaxes)), hidden_size=16)
    scales.amaxes.fill_(amax)
    correct_bounds(scales)
    assert scales.needs_retry.item() == needs_retry
    assert scales.scale_inv.item() * E5M2_MAX == pytest.approx(expected_bound, nan_ok=True)
