import pytest

from tests.utils.environment import get_skip_reason


@pytest.fixture(autouse=True)
def short_splits(monkeypatch):
    """Make the interpreter, which reports one SM, tile and split the short sequences that it has time for."""
    if not get_skip_reason("portable"):
        from backburn.attn.decode import config, host

        monkeypatch.setattr(config, "MIN_KEYS_PER_SPLIT", 64)
        limits = host.get_device_limits()
        if limits.sm_count == 1:
            monkeypatch.setattr(
                host, "get_device_limits", lambda: limits._replace(sm_count=8, shared_memory_bytes=2**16)
            )
