"""On Hopper, linear cross-entropy uses cuBLAS for the sizes at which that is faster, unless a backend is forced."""

import pytest
import torch

from backburn.losses.linear import dispatch
from backburn.losses.linear.args import LinearLossArgs

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("token_count", "vocabulary_size", "forced_backend", "expects_cublas"),
    [
        (128, 1000, None, False),
        (129, 1000, None, True),
        (767, 1000, None, True),
        (768, 1000, None, False),
        (300, 1001, None, False),
        (300, 1000, "hopper", False),
    ],
)
def test_head_depends_on_sizes(monkeypatch, token_count, vocabulary_size, forced_backend, expects_cublas):
    monkeypatch.setattr(dispatch, "select_gemm_backend", lambda *_: "hopper")
    fields = dict.fromkeys(LinearLossArgs._fields) | {"backend": forced_backend}
    args = LinearLossArgs(**fields | {"x": torch.empty(token_count, 64), "weight": torch.empty(vocabulary_size, 64)})
    assert dispatch._uses_hopper_gemm(args) != expects_cublas
