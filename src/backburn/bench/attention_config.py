"""The configuration of one attention case, and its input tensors."""

import contextlib
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
import torch.utils.deterministic
from torch import Tensor

from backburn.bench.case import format_shape
from backburn.bench.patterns import PATTERN_FACTORIES, MaskPattern
from backburn.runtime.backends import BackendName

# The names of attention's baselines. The first three are backends of `scaled_dot_product_attention`.
CUDNN = "cuDNN"
FLASH_ATTENTION_2 = "FlashAttention 2"
MEMORY_EFFICIENT = "memory-efficient"
MEMORY_EFFICIENT_REPEATED_KV = "memory-efficient with repeated KV"
FLASH_ATTENTION_4 = "FlashAttention 4"
FLEX_ATTENTION = "FlexAttention"
VARLEN_FLASH_ATTENTION_2 = "varlen FlashAttention 2"
SDPA_BASELINES = (CUDNN, FLASH_ATTENTION_2, MEMORY_EFFICIENT)


@dataclass(frozen=True)
class AttentionConfig:
    """The sizes and options of a case. `seqlen_k`, `num_kv_heads` and `head_dim_v` default to the sizes of Q."""

    batch_size: int
    seqlen_q: int
    num_heads: int
    head_dim: int
    _: KW_ONLY
    causal: bool = False
    dropout_p: float = 0.1
    seqlen_k: int | None = None
    num_kv_heads: int | None = None
    head_dim_v: int | None = None
    dtype: torch.dtype = torch.bfloat16
    deterministic: bool = False
    backend: BackendName | None = None  # forced, if set
    pattern_name: str | None = None  # a key of `PATTERN_FACTORIES`
    varlen: bool = False  # whether backburn gets the pattern's `cu_seqlens` instead of its mask
    bias_shape: tuple[int, int, int, int] | None = None  # the shape of a trainable bias
    baselines: tuple[str, ...] = SDPA_BASELINES  # `make_baselines` adds FlashAttention 4 where it applies

    def __str__(self) -> str:
        """Return the name of the case, by which users select it and result files identify it."""
        seqlens = f"{self.seqlen_q}:{self.seqlen_k}" if self.seqlen_k else self.seqlen_q
        head_counts = f"{self.num_heads}:{self.num_kv_heads}" if self.num_kv_heads else self.num_heads
        head_dims = f"{self.head_dim}/{self.head_dim_v}" if self.head_dim_v else self.head_dim
        words = [f"{self.batch_size}x{seqlens}x{head_counts}x{head_dims}"]
        if self.causal:
            words.append("causal")
        if self.varlen:
            words.append("packed")
        if self.pattern_name:
            words.append(self.pattern_name)
        if self.bias_shape:
            words.append(f"bias={format_shape(self.bias_shape)}")
        words.append(f"p={self.dropout_p:g}")
        if self.dtype != torch.bfloat16:
            words.append(str(self.dtype).removeprefix("torch."))
        return " ".join(words)


class AttentionInputs(NamedTuple):
    """`q`, `k`, `v` and `d_out` have the layout `[batch_size, seqlen, num_heads, head_dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    bias: Tensor | None = None
    pattern: MaskPattern | None = None

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q, self.k, self.v


def make_inputs(config: AttentionConfig) -> AttentionInputs:
    """Return random normal inputs on the GPU. All except `d_out` require a gradient."""

    def make_tensor(*shape: int, requires_grad: bool = True) -> Tensor:
        return torch.randn(shape, dtype=config.dtype, device="cuda", requires_grad=requires_grad)

    pattern = None
    if config.pattern_name:
        pattern = PATTERN_FACTORIES[config.pattern_name](config.batch_size, config.seqlen_q)
    seqlen_k = config.seqlen_k or config.seqlen_q
    num_kv_heads = config.num_kv_heads or config.num_heads
    head_dim_v = config.head_dim_v or config.head_dim
    return AttentionInputs(
        d_out=make_tensor(config.batch_size, config.seqlen_q, config.num_heads, head_dim_v, requires_grad=False),
        q=make_tensor(config.batch_size, config.seqlen_q, config.num_heads, config.head_dim),
        k=make_tensor(config.batch_size, seqlen_k, num_kv_heads, config.head_dim),
        v=make_tensor(config.batch_size, seqlen_k, num_kv_heads, head_dim_v),
        bias=make_tensor(*config.bias_shape) if config.bias_shape else None,
        pattern=pattern,
    )


def count_flops(config: AttentionConfig, density: float) -> float:
    """Return the FLOPs of a forward and a backward pass in which the fraction `density` of the scores is unmasked."""
    seqlen_k = config.seqlen_k or config.seqlen_q
    score_count = density * config.batch_size * config.num_heads * config.seqlen_q * seqlen_k
    # The forward's two matmuls take `2 * (head_dim + head_dim_v)` per score, and the backward's five 2.5 times that.
    return 7 * (config.head_dim + (config.head_dim_v or config.head_dim)) * score_count


@contextlib.contextmanager
def set_deterministic_mode(enabled: bool) -> Iterator[None]:
    """Set PyTorch's deterministic mode without its NaN fill of new tensors, which would only slow the baselines."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    # The module defines this property on its class, where the type checker does not find it.
    was_filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(enabled)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_enabled)
        torch.utils.deterministic.fill_uninitialized_memory = was_filling  # type: ignore[attr-defined]
