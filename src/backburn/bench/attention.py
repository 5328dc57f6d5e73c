"""The attention suites: forward plus backward passes, and mask construction."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from backburn.attn.interface import attention, varlen_attention
from backburn.bench import patterns
from backburn.bench.attention_config import (
    FLASH_ATTENTION_2,
    FLEX_ATTENTION,
    MEMORY_EFFICIENT_REPEATED_KV,
    SDPA_BASELINES,
    VARLEN_FLASH_ATTENTION_2,
    AttentionConfig,
    AttentionInputs,
    count_flops,
    make_inputs,
    set_deterministic_mode,
)
from backburn.bench.baselines import make_baselines
from backburn.bench.case import (
    BACKBURN,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
)
from backburn.bench.patterns import MaskPattern
from backburn.masks import Mask, from_function
from backburn.runtime.backends import backend

_RESULT_NAMES = ("out", "dq", "dk", "dv", "dbias")
_MIN_TOLERANCE = 2**-19  # applies to float32, where the rounding errors of the accumulation exceed one epsilon
_GRID_TOKEN_COUNT = 16384
_GRID_HIDDEN_SIZE = 2048
_FAMILY_TOKEN_COUNT = 32768


@contextlib.contextmanager
def _apply_config(config: AttentionConfig) -> Iterator[None]:
    """Set the deterministic mode and the forced backend that `config` requests."""
    backend_context = backend(config.backend) if config.backend else contextlib.nullcontext()
    with set_deterministic_mode(config.deterministic), backend_context:
        yield


def _make_forward_backward(
    config: AttentionConfig, inputs: AttentionInputs, seed: int | None = None
) -> Callable[[], tuple[Tensor, ...]]:
    """Return a function that runs backburn and returns the results in the order of `_RESULT_NAMES`."""
    q, k, v, d_out, bias, pattern = inputs
    attend: Callable[..., Tensor] = attention
    if pattern and config.varlen:
        assert pattern.cu_seqlens is not None
        q, k, v = (x[0].detach().requires_grad_() for x in (q, k, v))
        d_out = d_out[0]
        attend = functools.partial(varlen_attention, cu_seqlens_q=pattern.cu_seqlens)
    elif pattern and pattern.build_mask:
        attend = functools.partial(attention, mask=pattern.build_mask())
    causal = pattern.causal if pattern else config.causal
    window = pattern.window if pattern else None
    leaves = (q, k, v) if bias is None else (q, k, v, bias)

    def run_forward_backward() -> tuple[Tensor, ...]:
        out = attend(q, k, v, causal=causal, window=window, bias=bias, dropout_p=config.dropout_p, seed=seed)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return run_forward_backward


def _build_baseline_mask(pattern: MaskPattern, batch_size: int, seqlen: int) -> Mask:
    """Return the mask that the baselines apply, which is `pattern.mask_mod`."""
    return from_function(pattern.mask_mod, batch_size, None, seqlen, seqlen, "cuda")


def _verify_attention(config: AttentionConfig, inputs: AttentionInputs, baseline_mask: Mask | None) -> None:
    """Compare backburn's results with the reference backend in a higher precision, on a slice of the inputs.

    The slice is the first KV head and its query heads. It has one batch element, unless there is a bias or a mask.
    """
    reference_dtype = torch.float64 if config.dtype == torch.float32 else torch.float32
    tolerance = max(torch.finfo(config.dtype).eps, _MIN_TOLERANCE)
    batch_size = config.batch_size if config.bias_shape or config.pattern_name else 1
    # Every head contributes to the gradient of a bias that is broadcast over the heads, so the slice keeps them all.
    is_bias_shared_by_heads = inputs.bias is not None and inputs.bias.shape[1] == 1
    head_divisor = 1 if is_bias_shared_by_heads else config.num_kv_heads or config.num_heads

    def slice_heads(x: Tensor) -> Tensor:
        return x[:batch_size, :, : x.shape[2] // head_divisor].detach().to(reference_dtype)

    def slice_bias(x: Tensor) -> Tensor:
        return x[:, :1].detach().to(reference_dtype)

    pattern = inputs.pattern
    # A varlen case keeps its pattern, because its dropout mask is indexed by the position within each sequence.
    if pattern and baseline_mask is not None and not config.varlen:
        pattern = MaskPattern(pattern.mask_mod, build_mask=lambda: baseline_mask)
    q, k, v = (slice_heads(x).requires_grad_() for x in inputs.qkv)
    bias = None if inputs.bias is None else slice_bias(inputs.bias).requires_grad_()
    reference_inputs = AttentionInputs(q, k, v, slice_heads(inputs.d_out), bias, pattern)

    with _apply_config(config):
        actual_results = _make_forward_backward(config, inputs, seed=1)()
    with backend("reference"):
        expected_results = _make_forward_backward(config, reference_inputs, seed=1)()
    for name, actual, expected in zip(_RESULT_NAMES, actual_results, expected_results, strict=False):
        batched = actual[None] if config.varlen else actual
        actual_slice = slice_bias(batched) if name == "dbias" else slice_heads(batched)
        assert_relative_error(f"{config}: {name}", actual_slice, expected, tolerance)
        if not actual.isfinite().all():
            raise AssertionError(f"{config}: {name} is wrong: it contains inf or NaN")


def _prepare_attention(config: AttentionConfig) -> Workload:
    inputs = make_inputs(config)
    baseline_mask = None
    if inputs.pattern:
        baseline_mask = _build_baseline_mask(inputs.pattern, config.batch_size, config.seqlen_q)
        density = baseline_mask.density
    elif config.causal:
        density = (1 + 1 / config.seqlen_q) / 2
    else:
        density = 1
    implementations = {
        BACKBURN: Implementation(_make_forward_backward(config, inputs), functools.partial(_apply_config, config)),
        **make_baselines(config, inputs),
    }
    verify = functools.partial(_verify_attention, config, inputs, baseline_mask)
    return Workload(implementations, verify, count_flops(config, density))


def _prepare_mask_construction(pattern_name: str, batch_size: int, seqlen: int) -> Workload:
    pattern = patterns.PATTERN_FACTORIES[pattern_name](batch_size, seqlen)
    build_mask = pattern.build_mask
    assert build_mask is not None
    build_block_mask = functools.partial(
        compile_with_empty_cache(create_block_mask), pattern.mask_mod, batch_size, None, seqlen, seqlen, "cuda"
    )

    def verify_mask() -> None:
        actual = build_mask().to_dense()
        if pattern.causal:
            actual = actual.tril()
        expected = _build_baseline_mask(pattern, batch_size, seqlen).to_dense()
        if not torch.equal(actual.expand_as(expected), expected):
            raise AssertionError(f"the {pattern_name} mask differs from its mask_mod at seqlen={seqlen}")

    implementations = {BACKBURN: Implementation(build_mask), "create_block_mask": Implementation(build_block_mask)}
    return Workload(implementations, verify_mask)


def _make_grid_configs(dropout_p: float, seqlens: Sequence[int] = (512, 2048, 8192)) -> list[AttentionConfig]:
    """Return every combination of head dimension, sequence length and causal mask, at a fixed total size."""
    return [
        AttentionConfig(
            batch_size=_GRID_TOKEN_COUNT // seqlen,
            seqlen_q=seqlen,
            num_heads=_GRID_HIDDEN_SIZE // head_dim,
            head_dim=head_dim,
            causal=causal,
            dropout_p=dropout_p,
        )
        for head_dim, seqlen, causal in itertools.product((64, 128), seqlens, (False, True))
    ]


def _make_family_configs(pattern_names: Iterable[str], seqlens: Sequence[int]) -> list[AttentionConfig]:
    return [
        AttentionConfig(
            batch_size=_FAMILY_TOKEN_COUNT // seqlen,
            seqlen_q=seqlen,
            num_heads=16,
            head_dim=128,
            dropout_p=0.0,
            pattern_name=pattern_name,
            baselines=(FLEX_ATTENTION,),
        )
        for seqlen, pattern_name in itertools.product(seqlens, pattern_names)
    ]


def _make_packed_config(
    num_heads: int, head_dim: int, pattern_name: str, num_kv_heads: int | None = None
) -> AttentionConfig:
    return AttentionConfig(
        batch_size=1,
        seqlen_q=_GRID_TOKEN_COUNT,
        num_heads=num_heads,
        head_dim=head_dim,
        dropout_p=0.0,
        num_kv_heads=num_kv_heads,
        pattern_name=pattern_name,
        varlen=True,
        baselines=(VARLEN_FLASH_ATTENTION_2,),
    )


_FLEX_AND_SDPA = (FLEX_ATTENTION, *SDPA_BASELINES)
_FLEX_AND_VARLEN = (FLEX_ATTENTION, VARLEN_FLASH_ATTENTION_2)
_FLEX_AND_REPEATED_KV = (FLEX_ATTENTION, MEMORY_EFFICIENT_REPEATED_KV)
_WALL_CLOCK_SUITES = ("bias-wall-clock", "host")
# This case is short enough for its CPU overhead to matter, so it is measured in two timing modes.
_SHORT_BIAS_CONFIG = AttentionConfig(20, 768, 12, 64, bias_shape=(1, 12, 768, 768))

# The positional arguments are `batch_size`, `seqlen_q`, `num_heads` and `head_dim`.
_CONFIGS_BY_SUITE = {
    "grid-dropout": _make_grid_configs(dropout_p=0.1),
    "grid": _make_grid_configs(dropout_p=0.0),
    "no-dropout": [
        AttentionConfig(4, 4096, 24, 128, dropout_p=0.0),
        AttentionConfig(1, 16384, 12, 128, dropout_p=0.0),
        AttentionConfig(1, 32768, 12, 128, dropout_p=0.0),
        AttentionConfig(2, 6144, 32, 128, causal=True, dropout_p=0.0, num_kv_heads=8),
        AttentionConfig(1, 32768, 32, 128, causal=True, dropout_p=0.0, num_kv_heads=8),
        AttentionConfig(16, 1500, 20, 64, dropout_p=0.0),
        AttentionConfig(4, 4096, 24, 64, dropout_p=0.0),
        AttentionConfig(4, 4096, 32, 64, causal=True, dropout_p=0.0, num_kv_heads=8),
        AttentionConfig(64, 384, 16, 128, causal=True, dropout_p=0.0, num_kv_heads=8),
        _make_packed_config(32, 128, "short_causal_documents", num_kv_heads=8),
        _make_packed_config(32, 64, "short_causal_documents", num_kv_heads=8),
    ],
    "deterministic": [
        AttentionConfig(2, 8192, 16, 128, causal=True, deterministic=True),
        AttentionConfig(8, 2048, 32, 64, deterministic=True),
    ],
    "grouped": [
        AttentionConfig(2, 8192, 32, 128, causal=True, num_kv_heads=8),
        AttentionConfig(16, 1024, 32, 64, causal=True, num_kv_heads=4),
    ],
    "wide": [
        *(
            AttentionConfig(2, 8192, num_heads, head_dim, causal=True, dropout_p=dropout_p, head_dim_v=head_dim_v)
            for num_heads, head_dim, head_dim_v in ((8, 256, None), (16, 192, 128), (12, 192, None))
            for dropout_p in (0.1, 0.0)
        ),
        AttentionConfig(8, 2001, 8, 256, num_kv_heads=4),
        AttentionConfig(1, 16384, 8, 256, pattern_name="causal_documents", baselines=(VARLEN_FLASH_ATTENTION_2,)),
    ],
    "widest": [
        AttentionConfig(1, 4096, 8, 512, causal=True, dropout_p=0.0, baselines=_FLEX_AND_SDPA),
        AttentionConfig(2, 4096, 8, 512, causal=True, dropout_p=0.0, num_kv_heads=2, baselines=_FLEX_AND_REPEATED_KV),
    ],
    "vision": [
        AttentionConfig(24, 729, 16, 72, dropout_p=0.0),
        AttentionConfig(4, 4096, 16, 72, dropout_p=0.0),
        AttentionConfig(256, 64, 16, 80, dropout_p=0.0),
        _make_packed_config(16, 80, "vision_windows"),
    ],
    "untuned": [
        AttentionConfig(2, 8191, 16, 128, causal=True),
        AttentionConfig(8, 2049, 32, 64),
        AttentionConfig(16, 1000, 16, 128, causal=True, dropout_p=0.0),
        AttentionConfig(28, 577, 16, 64, dropout_p=0.0),
        AttentionConfig(256, 64, 16, 64),
        AttentionConfig(128, 128, 16, 64),
        AttentionConfig(4, 3000, 32, 32, causal=True),
        AttentionConfig(4, 3000, 16, 80, causal=True),
        AttentionConfig(4, 3000, 16, 96, causal=True, dropout_p=0.0),
        AttentionConfig(1, 4096, 12, 64, causal=True, dtype=torch.float16),
        AttentionConfig(1, 4096, 32, 128, causal=True, num_kv_heads=1),
        AttentionConfig(16, 4096, 8, 64, seqlen_k=77),
        AttentionConfig(8, 128, 16, 128, seqlen_k=16384),
        AttentionConfig(1, 64, 16, 128, dropout_p=0.0, seqlen_k=65536),
        AttentionConfig(1, 131072, 2, 128, causal=True),
    ],
    "documents": [
        AttentionConfig(1, 16384, 16, 128, dropout_p=dropout_p, pattern_name=name, varlen=varlen, baselines=baselines)
        for name, varlen, baselines in (
            ("causal_documents", False, _FLEX_AND_VARLEN),
            ("causal_documents", True, _FLEX_AND_VARLEN),
            ("shared_prompt", False, _FLEX_AND_SDPA),
        )
        for dropout_p in (0.0, 0.1)
    ],
    "families": _make_family_configs(patterns.FAMILIES, seqlens=(8192, 32768)),
    "padded": [
        AttentionConfig(2**16 // seqlen, seqlen, 12, 64, pattern_name="padding") for seqlen in (128, 256, 384, 512)
    ],
    "bias": [
        AttentionConfig(16, 1024, 16, 64, dropout_p=0.0, bias_shape=(1, 16, 1024, 1024), baselines=_FLEX_AND_SDPA),
        AttentionConfig(16, 1024, 16, 64, bias_shape=(1, 16, 1024, 1024), baselines=_FLEX_AND_SDPA),
        AttentionConfig(16, 1003, 16, 64, bias_shape=(1, 16, 1003, 1003)),
        AttentionConfig(4, 2048, 16, 128, bias_shape=(4, 16, 2048, 2048)),
        AttentionConfig(8, 2048, 16, 128, bias_shape=(8, 1, 1, 2048)),
        _SHORT_BIAS_CONFIG,
    ],
    "bias-wall-clock": [_SHORT_BIAS_CONFIG],
    "float32": [
        AttentionConfig(8, 2048, 32, 64, dropout_p=0.0, dtype=torch.float32),
        AttentionConfig(4, 2048, 16, 128, causal=True, dtype=torch.float32),
    ],
    "portable": [
        dataclasses.replace(config, backend="portable", baselines=(FLASH_ATTENTION_2,))
        for config in (*_make_grid_configs(dropout_p=0.1), *_make_grid_configs(dropout_p=0.0, seqlens=[2048]))
    ],
    "host": [AttentionConfig(1, 128, 4, 64)],
}

CASES = [
    *(
        Case(
            suite,
            str(config),
            functools.partial(_prepare_attention, config),
            timing_mode="wall_clock" if suite in _WALL_CLOCK_SUITES else "gpu",
        )
        for suite, configs in _CONFIGS_BY_SUITE.items()
        for config in configs
    ),
    *(
        Case(
            "building",
            f"4x8192 {pattern_name}",
            functools.partial(_prepare_mask_construction, pattern_name, batch_size=4, seqlen=8192),
            timing_mode="wall_clock",
        )
        for pattern_name in patterns.FAMILIES_WITH_MASK
    ),
]
