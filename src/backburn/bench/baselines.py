"""One forward and backward pass through each attention baseline. Masks are built before timing, as backburn's are."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from backburn.bench.attention_config import (
    CUDNN,
    FLASH_ATTENTION_2,
    FLASH_ATTENTION_4,
    FLEX_ATTENTION,
    MEMORY_EFFICIENT,
    MEMORY_EFFICIENT_REPEATED_KV,
    VARLEN_FLASH_ATTENTION_2,
    AttentionConfig,
    AttentionInputs,
    set_deterministic_mode,
)
from backburn.bench.case import Implementation, compile_with_empty_cache, import_optional_module
from backburn.bench.patterns import PATTERN_FACTORIES


def _make_forward_backward(
    forward: Callable[..., Tensor], inputs: AttentionInputs, convert_layout: Callable[[Tensor], Tensor]
) -> Callable[[], object]:
    """Return a function that differentiates `forward(q, k, v[, bias])`, on views in the baseline's layout."""
    leaves = [convert_layout(x).detach().requires_grad_() for x in inputs.qkv]
    if inputs.bias is not None:
        leaves.append(inputs.bias)
    d_out = convert_layout(inputs.d_out)
    return lambda: torch.autograd.grad(forward(*leaves), leaves, d_out)


def _view_heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _view_varlen(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def _make_additive_mask(config: AttentionConfig, inputs: AttentionInputs) -> Tensor | None:
    """Return the dense mask in the inputs' dtype, since SDPA would convert a bool mask on every call."""
    pattern = inputs.pattern
    if pattern is None:
        return None
    if pattern.key_padding_mask is not None:
        is_unmasked = pattern.key_padding_mask[:, None, None]
    else:
        is_unmasked = create_mask(pattern.mask_mod, config.batch_size, 1, config.seqlen_q, config.seqlen_q, "cuda")
    return torch.where(is_unmasked, 0.0, -torch.inf).to(config.dtype)


def _make_sdpa(
    config: AttentionConfig, inputs: AttentionInputs, sdpa_backend: SDPBackend, repeats_kv: bool = False
) -> Implementation:
    """`repeats_kv` copies each KV head for its query heads, as a model must if the backend does not support GQA."""
    additive_mask = _make_additive_mask(config, inputs)

    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if repeats_kv:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return F.scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=additive_mask if bias is None else bias,
            dropout_p=config.dropout_p,
            is_causal=config.causal,
            enable_gqa=k.shape[1] != q.shape[1],
        )

    @contextlib.contextmanager
    def force_backend() -> Iterator[None]:
        with set_deterministic_mode(config.deterministic), sdpa_kernel(sdpa_backend):
            yield

    return Implementation(_make_forward_backward(forward, inputs, _view_heads_first), force_backend)


def _make_flex_attention(config: AttentionConfig, inputs: AttentionInputs) -> Implementation:
    def reject_dropout() -> None:
        raise RuntimeError("FlexAttention does not support dropout")

    if config.dropout_p:
        return Implementation(reject_dropout)

    block_mask = None
    seqlen = config.seqlen_q
    pattern = PATTERN_FACTORIES["causal"](config.batch_size, seqlen) if config.causal else inputs.pattern
    if pattern:
        block_mask = create_block_mask(pattern.mask_mod, config.batch_size, None, seqlen, seqlen, "cuda")

    def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        def add_bias(score: Tensor, *indices: Tensor) -> Tensor:
            assert bias is not None
            bias_indices = tuple(index if size > 1 else 0 for index, size in zip(indices, bias.shape, strict=True))
            return score + bias[bias_indices]

        score_mod = None if bias is None else add_bias
        enable_gqa = config.num_kv_heads is not None
        return cast(Tensor, flex_attention(q, k, v, score_mod=score_mod, block_mask=block_mask, enable_gqa=enable_gqa))

    return Implementation(_make_forward_backward(compile_with_empty_cache(forward), inputs, _view_heads_first))


def _make_varlen_flash_attention_2(config: AttentionConfig, inputs: AttentionInputs) -> Implementation:
    assert inputs.pattern is not None
    causal = inputs.pattern.causal
    cu_seqlens = inputs.pattern.cu_seqlens
    assert cu_seqlens is not None
    max_seqlen = int(cu_seqlens.diff().max())

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # PyTorch's public `varlen_attn` calls this operator, but does not expose `dropout_p`.
        out, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, config.dropout_p, causal, return_debug_mask=False
        )
        return out

    return Implementation(_make_forward_backward(forward, inputs, _view_varlen))


def _should_time_flash_attention_4(config: AttentionConfig, inputs: AttentionInputs) -> bool:
    """Return whether its arguments can express the case. It has no dropout, no float32 and no gradient for a bias."""
    pattern = inputs.pattern
    needs_mask_object = pattern is not None and pattern.build_mask is not None and pattern.cu_seqlens is None
    is_16_bit = config.dtype.itemsize == 2
    # A forced backend stands for other GPUs, so the kernels that FlashAttention 4 has for this GPU are no baseline.
    return is_16_bit and not (config.dropout_p or config.bias_shape or needs_mask_object or config.backend)


def _make_flash_attention_4(config: AttentionConfig, inputs: AttentionInputs) -> Implementation:
    pattern = inputs.pattern
    options: dict[str, object] = {"causal": (pattern or config).causal, "deterministic": config.deterministic}
    if pattern and pattern.window:
        options["window_size"] = pattern.window
    if config.seqlen_k:
        options["num_splits"] = 0  # enables its split-KV heuristic
    cu_seqlens = pattern.cu_seqlens if pattern else None
    if cu_seqlens is not None:
        max_seqlen = int(cu_seqlens.diff().max())
        options.update(
            cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen
        )

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The import is part of the run, so that the runner skips this baseline if the package is missing.
        module = import_optional_module("flash_attn.cute")
        attend = module.flash_attn_func if cu_seqlens is None else module.flash_attn_varlen_func
        out, _lse = attend(q, k, v, **options)
        return out

    return Implementation(
        _make_forward_backward(forward, inputs, (lambda x: x) if cu_seqlens is None else _view_varlen)
    )


_FACTORIES: dict[str, Callable[[AttentionConfig, AttentionInputs], Implementation]] = {
    CUDNN: functools.partial(_make_sdpa, sdpa_backend=SDPBackend.CUDNN_ATTENTION),
    FLASH_ATTENTION_2: functools.partial(_make_sdpa, sdpa_backend=SDPBackend.FLASH_ATTENTION),
    MEMORY_EFFICIENT: functools.partial(_make_sdpa, sdpa_backend=SDPBackend.EFFICIENT_ATTENTION),
    MEMORY_EFFICIENT_REPEATED_KV: functools.partial(
        _make_sdpa, sdpa_backend=SDPBackend.EFFICIENT_ATTENTION, repeats_kv=True
    ),
    FLEX_ATTENTION: _make_flex_attention,
    VARLEN_FLASH_ATTENTION_2: _make_varlen_flash_attention_2,
}


def make_baselines(config: AttentionConfig, inputs: AttentionInputs) -> dict[str, Implementation]:
    """Return the implementations of `config.baselines` by name, and FlashAttention 4 if it computes the same case."""
    baselines = {name: _FACTORIES[name](config, inputs) for name in config.baselines}
    if _should_time_flash_attention_4(config, inputs):
        baselines[FLASH_ATTENTION_4] = _make_flash_attention_4(config, inputs)
    return baselines
