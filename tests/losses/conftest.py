import pytest

from backburn.losses.linear import chunking


@pytest.fixture
def set_chunk_size(monkeypatch):
    """Return a function that sets the maximum number of tokens in a chunk of `linear_cross_entropy`."""

    def set_size(chunk_size):
        monkeypatch.setattr(chunking, "MIN_CHUNK_SIZE", chunk_size)
        monkeypatch.setattr(chunking, "CHUNK_BYTES", 0)
        monkeypatch.setattr(chunking, "BFLOAT16_SAVED_BYTES", 0)
        monkeypatch.setattr(chunking, "FROZEN_CHUNK_DIVISOR", 1)

    return set_size


@pytest.fixture
def short_input_gradient_launches(hopper_backend, monkeypatch):
    """Compute dX in launches of two row blocks."""
    monkeypatch.setattr("backburn.losses.linear.hopper.input_gradient.select_rows_per_launch", lambda *_: 256)
