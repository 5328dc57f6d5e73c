"""Launch the decoding kernels."""

from typing import NamedTuple

from torch import Tensor
from triton.runtime import KernelInterface

from backburn.attn.args import MAX_DECODE_QUERY_COUNT, AttentionArgs, AttentionTensors, KvCacheLayout
from backburn.attn.common.params import KernelParams, make_kernel_params
from backburn.attn.decode.append import AppendConfig, append_kernel
from backburn.attn.decode.cache import BatchTable, make_batch_table, make_cache_params
from backburn.attn.decode.config import (
    LARGE_GRID_CTAS_PER_SM,
    DecodeConfig,
    select_config,
    select_split_budget,
    select_split_count,
)
from backburn.attn.decode.kernel import decode_kernel
from backburn.attn.decode.partials import (
    Outputs,
    combine_splits_kernel,
    count_partial_elements,
    select_combine_config,
)
from backburn.attn.decode.scheduler import Schedule, make_cache_schedule, make_uniform_schedule
from backburn.attn.portable.host import get_matmul_precision
from backburn.runtime.launch import (
    Int64,
    KernelConfig,
    StridedTensor,
    get_device_limits,
    launch_kernel,
    make_strided_tensor,
)
from backburn.runtime.tensor_utils import cdiv


class Launch(NamedTuple):
    kernel: KernelInterface
    grid_size: int
    config: KernelConfig
    arguments: tuple


class DecodePlan(NamedTuple):
    """The parts of a call's launches that do not depend on the addresses of `q`, `k`, `v` and `out`."""

    grid_size: int
    config: DecodeConfig
    strides: tuple[tuple[int, ...], ...]  # of `q`, `k`, `v` and `out`
    block_table: BatchTable
    key_mask: BatchTable
    bias: tuple | None
    stats: Tensor
    lse: Tensor
    partials: StridedTensor
    schedule: Schedule
    params: KernelParams

    def make_launches(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> list[Launch]:
        grid_size, config, strides, block_table, key_mask, bias, stats, lse, partials, schedule, params = self
        inputs = StridedTensor(q, strides[0]), StridedTensor(k, strides[1]), StridedTensor(v, strides[2])
        outputs = Outputs(StridedTensor(out, strides[3]), stats, lse, partials)
        arguments = inputs, block_table, key_mask, bias, outputs, schedule, params
        launches = [Launch(decode_kernel, grid_size, config, arguments)]
        if partials.pointer is not stats:
            combine_config = select_combine_config(config.head_dim_v)
            launches.append(Launch(combine_splits_kernel, lse.numel(), combine_config, (outputs, schedule, params)))
        return launches


def _make_bias_argument(bias: Tensor) -> tuple:
    """Return the bias and its strides, which are 0 where it is broadcast and cause no specialization."""
    return bias, *(Int64(stride if size > 1 else 0) for size, stride in zip(bias.shape, bias.stride(), strict=True))


def _make_schedule(
    tensors: AttentionTensors, args: AttentionArgs, layout: KvCacheLayout | None, ctas_per_split: int
) -> Schedule:
    batch_size, seqlen_q, _, _ = tensors.q.shape
    sm_count = get_device_limits().sm_count
    capacity = tensors.k.shape[1] if layout is None else layout.get_capacity(tensors.k)
    max_key_count = min(capacity, args.window_left + seqlen_q + args.window_right)
    if layout is None:
        return make_uniform_schedule(
            batch_size, max_key_count, select_split_count(batch_size * ctas_per_split, sm_count)
        )
    split_budget = select_split_budget(ctas_per_split, sm_count)
    if seqlen_q > MAX_DECODE_QUERY_COUNT and batch_size * ctas_per_split >= sm_count:
        split_budget = 0  # the GPU is full, and the partial results of so many queries would be large
    cache = make_cache_params(tensors.k, layout)
    return make_cache_schedule(cache, max_key_count, split_budget, layout.max_split_count)


def make_plan(
    tensors: AttentionTensors,
    lse: Tensor,
    args: AttentionArgs,
    layout: KvCacheLayout | None = None,
    key_mask: Tensor | None = None,
) -> DecodePlan:
    """Plan a call of `forward`. With `layout`, this launches the kernel that validates it and schedules the splits."""
    q, k, v, out, stats = tensors
    params = make_kernel_params(tensors, args)
    block_table = None if layout is None else layout.block_table
    row_count = params.seqlen_q * params.gqa_group_size
    sm_count, shared_memory_bytes = get_device_limits()
    config = select_config(
        row_count,
        head_dims=(q.shape[3], v.shape[3]),
        dtype=q.dtype,
        precision=get_matmul_precision(q.dtype),
        page_size=None if block_table is None else k.shape[1],
        has_bias=args.bias is not None,
        has_block_mask=args.block_metadata is not None,
        has_large_grid=q.shape[0] * k.shape[2] >= LARGE_GRID_CTAS_PER_SM * sm_count,
        shared_memory_bytes=shared_memory_bytes,
    )
    ctas_per_split = k.shape[2] * cdiv(row_count, config.block_m)
    schedule = _make_schedule(tensors, args, layout, ctas_per_split)
    # Without splits, no partial result is stored. A placeholder of the same dtype avoids a second compilation.
    partials = stats.new_empty(count_partial_elements(out, schedule)) if schedule.slot_count > q.shape[0] else stats
    return DecodePlan(
        grid_size=schedule.slot_count * ctas_per_split,
        config=config,
        strides=(q.stride(), k.stride(), v.stride(), out.stride()),
        block_table=make_batch_table(block_table),
        key_mask=make_batch_table(key_mask),
        bias=None if args.bias is None else _make_bias_argument(args.bias),
        stats=stats,
        lse=lse,
        partials=StridedTensor(partials, ()),
        schedule=schedule,
        params=params,
    )


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs, layout: KvCacheLayout | None = None) -> None:
    """Fill `tensors.out`, `tensors.stats` and `lse`. With `layout`, `tensors.k` and `tensors.v` are a KV cache."""
    for kernel, grid_size, config, arguments in make_plan(tensors, lse, args, layout).make_launches(*tensors[:4]):
        launch_kernel(kernel, grid_size, config, *arguments)


def append(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, layout: KvCacheLayout, new_seqlens: Tensor) -> None:
    """Write `k` and `v`, which are not empty, after the keys of `layout`, and fill `new_seqlens`."""
    batch_size, token_count, num_heads, head_dim = k.shape
    launch_kernel(
        append_kernel,
        batch_size * token_count,
        AppendConfig(head_dim, v.shape[3]),
        (make_strided_tensor(k), make_strided_tensor(k_cache)),
        (make_strided_tensor(v), make_strided_tensor(v_cache)),
        make_cache_params(k_cache, layout),
        new_seqlens,
        token_count,
        num_heads,
    )
