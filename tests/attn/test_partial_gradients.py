"""The kernel that sums partial gradients."""

import pytest
import torch

pytest.importorskip("triton")

from backburn.attn.common.partial_gradients import allocate_partial_gradient, sum_partial_gradients
from tests.utils.environment import DEVICE, HALF_DTYPE


@pytest.mark.parametrize("part_count", [1, 2, 5])
def test_parts_are_summed_in_float32_into_strided_gradients(part_count):
    """The gradients are views of one packed tensor, whose last 8 columns must not change."""
    packed = torch.ones(2, 19, 2, 40 + 16 + 8, dtype=HALF_DTYPE, device=DEVICE)
    *gradients, padding = packed.split([40, 16, 8], dim=3)
    partials = [allocate_partial_gradient(gradient, part_count).normal_() for gradient in gradients]
    expected = [sum(partial.float().unflatten(2, (2, part_count)).unbind(3)) for partial in partials]
    sum_partial_gradients(partials, gradients)
    for gradient, expected_gradient in zip(gradients, expected, strict=True):
        assert torch.equal(gradient, expected_gradient.to(HALF_DTYPE))
    assert (padding == 1).all()
