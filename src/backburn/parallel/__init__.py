"""Context parallelism (ring attention) on `torch.distributed`."""

from backburn.parallel.context import context_attention, shard, unshard

__all__ = ["context_attention", "shard", "unshard"]
