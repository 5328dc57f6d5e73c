"""One call of a context-parallel model: this rank's shard of its tensors, and the ring attention of its layers."""

from contextvars import ContextVar
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from backburn.masks import Mask
from backburn.parallel.consistency import Group, validate_across_ranks
from backburn.parallel.context import context_attention, shard, unshard


class ContextShard:
    """It reaches the layers in their `ModelMask`, so a checkpointed layer also has it in the backward pass.

    Attributes:
        seqlen: The length of the whole sequence, without padding.
        mask: The padding and the documents of the whole padded sequence.
    """

    def __init__(self, group: Group, seqlen: int) -> None:
        self.group = group
        self.seqlen = seqlen
        self.mask: Mask | None = None
        # A converted module runs as a view of itself, which shares only its `__dict__`.
        self._attention_dict_ids: set[int] = set()

    def has_run_attention(self, module: nn.Module) -> bool:
        return id(vars(module)) in self._attention_dict_ids

    def pad_sequence(self, x: Tensor, value: int = 0) -> Tensor:
        """Pad the end of dimension 1, which causal attention hides from every real token."""
        padding = -self.seqlen % (2 * dist.get_world_size(self.group))
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, padding), value=value)

    def split_sequence(self, x: Tensor, padding_value: int = 0) -> Tensor:
        return shard(self.pad_sequence(x, padding_value), self.group)

    def gather_sequence(self, x: Tensor) -> Tensor:
        return unshard(x, self.group)[:, : self.seqlen].contiguous()

    def compute_attention(
        self,
        module: nn.Module,
        qkv: list[Tensor],
        window: tuple[int | None, int | None],
        has_other_terms: bool,
        **options: Any,
    ) -> Tensor:
        """Only `window` can apply, because the model derived any other mask term or bias from the shard."""
        if has_other_terms or window[1] != 0:
            with validate_across_ranks("context_attention", self.group):  # another rank may be in that call
                raise ValueError(
                    "context parallelism supports only causal and sliding-window attention, but "
                    f"{type(module).__name__} has another mask, a position bias or a selection of keys"
                )
        self._attention_dict_ids.add(id(vars(module)))
        q, k, v = qkv
        return context_attention(q, k, v, self.group, window=window, mask=self.mask, **options)


# Set while the `forward` of a context-parallel model runs.
active_shard: ContextVar[ContextShard | None] = ContextVar("active_shard", default=None)
