"""The implementations that run a `CheckCase`: backburn's backends, and PyTorch's SDPA backends as baselines."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backburn.attn.interface import attention
from backburn.precision.case import CheckCase, RowBlock
from backburn.precision.reference import RESULT_NAMES, AttentionResults
from backburn.runtime.backends import BackendName, backend

_MAX_DENSE_SCORE_COUNT = 2**26  # a baseline is skipped if its dense mask or its score tensor would be larger


class Implementation(NamedTuple):
    name: str
    forward: Callable[[CheckCase], Tensor]
    is_backburn: bool

    def run_forward_backward(self, case: CheckCase) -> AttentionResults:
        q, k, v = (x.detach().requires_grad_() for x in case.qkv)
        out = self.forward(case._replace(q=q, k=k, v=v))
        gradients = torch.autograd.grad(out, (q, k, v), case.d_out)
        return dict(zip(RESULT_NAMES, (out.detach(), *gradients), strict=True))


def make_backburn_implementation(backend_name: BackendName) -> Implementation:
    def forward(case: CheckCase) -> Tensor:
        with backend(backend_name):
            return attention(*case.qkv, **case.options)

    return Implementation(f"backburn {backend_name}", forward, is_backburn=True)


def _make_sdpa_implementation(name: str, sdpa_backend: SDPBackend) -> Implementation:
    def forward(case: CheckCase) -> Tensor:
        batch_size, num_heads, seqlen_q, seqlen_k = case.score_shape
        # SDPA's `is_causal` aligns the first query with the first key, whereas backburn aligns the last ones.
        needs_dense_mask = bool(case.pattern or case.window or (case.causal and seqlen_q != seqlen_k))
        mask_batch_size, mask_num_heads = case.pattern.mask.shape[:2] if case.pattern else (1, 1)
        if sdpa_backend == SDPBackend.MATH:
            dense_score_count = batch_size * num_heads * seqlen_q * seqlen_k
        elif needs_dense_mask:
            dense_score_count = mask_batch_size * mask_num_heads * seqlen_q * seqlen_k
        else:
            dense_score_count = 0
        if dense_score_count > _MAX_DENSE_SCORE_COUNT:
            raise RuntimeError(f"it would hold {dense_score_count:,} scores at once")

        dense_mask = None
        if needs_dense_mask:
            all_rows = RowBlock(range(mask_batch_size), range(mask_num_heads), range(seqlen_q))
            dense_mask = case.compute_dense_mask(all_rows)
        q, k, v = (x.transpose(1, 2) for x in case.qkv)
        # When the forced backend rejects a call, PyTorch also warns about each disabled backend.
        with sdpa_kernel(sdpa_backend), warnings.catch_warnings(action="ignore"):
            out = F.scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=dense_mask,
                is_causal=case.causal and not needs_dense_mask,
                scale=case.scale,
                enable_gqa=k.shape[1] != num_heads,
            )
        return out.transpose(1, 2)

    return Implementation(name, forward, is_backburn=False)


BASELINES = [
    _make_sdpa_implementation("SDPA cuDNN", SDPBackend.CUDNN_ATTENTION),
    _make_sdpa_implementation("SDPA flash", SDPBackend.FLASH_ATTENTION),
    _make_sdpa_implementation("SDPA efficient", SDPBackend.EFFICIENT_ATTENTION),
    _make_sdpa_implementation("SDPA math", SDPBackend.MATH),
]
