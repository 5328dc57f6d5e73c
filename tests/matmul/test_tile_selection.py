"""The Hopper GEMM selects its narrow tile only where the wide tile leaves many SMs idle."""

import pytest

pytest.importorskip("triton")

from backburn.matmul.hopper import host
from backburn.runtime.launch import DeviceLimits


@pytest.mark.parametrize(
    ("m", "n", "expected_block_n", "expected_utilization"),
    [
        (1024, 2048, 128, 128 / 132),
        (2048, 2048, 256, 128 / 132),
        (1024, 3072, 256, 96 / 132),  # twice as many tiles would take a second wave
        (132 * 128, 100, 128, 100 / 128),
        (16384, 8448, 256, 1),
    ],
)
def test_utilization_is_that_of_the_selected_tile(monkeypatch, m, n, expected_block_n, expected_utilization):
    monkeypatch.setattr(host, "get_device_limits", lambda: DeviceLimits(sm_count=132, shared_memory_bytes=0))
    assert host.select_block_n(m, n) == expected_block_n
    assert host.get_sm_utilization(m, n) == pytest.approx(expected_utilization)
