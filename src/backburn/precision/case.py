"""The attention call that is checked: its tensors, its options and its mask."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backburn import masks
from backburn.attn.args import AttentionOptions, Window

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # takes broadcastable `(b, h, q_idx, kv_idx)`


class MaskPattern(NamedTuple):
    """A `mask` for the backends, and an independent definition of it, `mask_mod`, for the float64 reference."""

    name: str
    mask: masks.Mask
    mask_mod: MaskMod


class ScoreShape(NamedTuple):
    batch_size: int
    num_heads: int
    seqlen_q: int
    seqlen_k: int


class RowBlock(NamedTuple):
    """A block of rows of the score tensor. Each row spans all keys."""

    batch_range: range
    head_range: range
    q_range: range


class CheckCase(NamedTuple):
    """The tensors have the layout `[batch_size, seqlen, num_heads, head_dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    pattern: MaskPattern | None = None
    causal: bool = False
    window: Window | None = None
    scale: float | None = None
    dropout_p: float = 0.0
    seed: int = 0

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v

    @property
    def score_shape(self) -> ScoreShape:
        batch_size, seqlen_q, num_heads, _ = self.q.shape
        return ScoreShape(batch_size, num_heads, seqlen_q, seqlen_k=self.k.shape[1])

    @property
    def options(self) -> AttentionOptions:
        """The keyword arguments for `bb.attention`."""
        return {
            "mask": self.pattern.mask if self.pattern else None,
            "causal": self.causal,
            "window": self.window,
            "scale": self.scale,
            "dropout_p": self.dropout_p,
            "seed": self.seed,
        }

    def compute_dense_mask(self, block: RowBlock) -> Tensor:
        """Return a 4-D bool tensor that broadcasts to the scores of `block`, and is True where a score is unmasked."""

        def make_indices(index_range: range) -> Tensor:
            return torch.arange(index_range.start, index_range.stop, device=self.q.device)

        _, _, seqlen_q, seqlen_k = self.score_shape
        b = make_indices(block.batch_range).view(-1, 1, 1, 1)
        h = make_indices(block.head_range).view(-1, 1, 1)
        q_idx = make_indices(block.q_range).view(-1, 1)
        kv_idx = make_indices(range(seqlen_k))

        unbounded = seqlen_q + seqlen_k
        window_left, window_right = (unbounded if bound is None else bound for bound in self.window or (None, None))
        if self.causal:
            window_right = 0
        # The last query is aligned with the last key.
        key_distances = (kv_idx - (q_idx + seqlen_k - seqlen_q))[None, None]
        is_in_window = (key_distances >= -window_left) & (key_distances <= window_right)
        return is_in_window if self.pattern is None else is_in_window & self.pattern.mask_mod(b, h, q_idx, kv_idx)
