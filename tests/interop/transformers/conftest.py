"""Fixtures for tests that run transformers models. Tests in other directories import them from here."""

import pytest
import torch

import backburn as bb
from backburn.interop.transformers import attention as attention_adapter


@pytest.fixture(autouse=True)
def disable_cudnn_tf32(monkeypatch):
    """TF32 convolutions in the vision and audio models would exceed the float32 tolerances."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def attention_calls(monkeypatch):
    """A list of the keyword arguments of each `bb.attention` call that the adapter makes."""
    calls = []

    def spy_attention(*qkv, **options):
        calls.append(options)
        return bb.attention(*qkv, **options)

    monkeypatch.setattr(attention_adapter, "attention", spy_attention)
    return calls
