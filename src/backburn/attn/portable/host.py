"""Launch the portable kernels."""

import dataclasses

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionGradients, AttentionTensors
from backburn.attn.common.backward_preprocess import preprocess_backward
from backburn.attn.common.bias import align_bias, allocate_dbias_per_key, compute_bias_gradient
from backburn.attn.common.bias_reduce import BiasReduceParams
from backburn.attn.common.varlen_preprocess import count_row_blocks, make_backward_params, make_forward_params
from backburn.attn.portable.backward import dk_dv_kernel, dq_kernel
from backburn.attn.portable.bias_gradient import bias_gradient_kernel
from backburn.attn.portable.config import MatmulPrecision, PortableConfigs, select_configs
from backburn.attn.portable.forward import forward_kernel
from backburn.attn.portable.loads import make_bias_params
from backburn.runtime.launch import get_device_limits, has_ptx, launch_kernel, make_strided_tensor


def get_matmul_precision(dtype: torch.dtype) -> MatmulPrecision:
    if dtype != torch.float32 or not has_ptx():  # AMD's data-center GPUs have matrix instructions for exact float32
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"  # `allow_tf32` sets this too


def _get_configs(tensors: AttentionTensors, args: AttentionArgs) -> PortableConfigs:
    q = tensors.q
    has_bias = args.bias is not None
    precision = get_matmul_precision(q.dtype)
    shared_memory_bytes = get_device_limits().shared_memory_bytes
    return select_configs(q.shape[3], tensors.v.shape[3], q.dtype, has_bias, precision, shared_memory_bytes)


def _get_grid_size(x: Tensor, args: AttentionArgs, block_size: int) -> int:
    """Return the number of blocks of `block_size` rows in all heads of the [B, S, H, D] tensor `x`."""
    batch_size, seqlen, num_heads, _ = x.shape
    return batch_size * num_heads * count_row_blocks(seqlen, args, block_size)


def forward(tensors: AttentionTensors, lse: Tensor, args: AttentionArgs) -> None:
    q, k, v, out, stats = tensors
    params = make_forward_params(tensors, lse, args)
    config = _get_configs(tensors, args).forward
    bias = None if args.bias is None else make_bias_params(align_bias(args.bias))
    launch_kernel(
        forward_kernel,
        _get_grid_size(q, args, config.block_m),
        config,
        (make_strided_tensor(q), make_strided_tensor(k), make_strided_tensor(v)),
        bias,
        make_strided_tensor(out),
        stats,
        lse,
        params,
    )


def backward(tensors: AttentionTensors, gradients: AttentionGradients, args: AttentionArgs) -> None:
    params = make_backward_params(tensors, gradients, args)
    configs = _get_configs(tensors, args)
    dq_config = dataclasses.replace(configs.dq, has_all_keys=False) if args.is_partial else configs.dq
    # Both kernels load the row statistics without a mask, so the table is padded to the larger block.
    max_block_m = max(dq_config.block_m, configs.dk_dv.block_m)
    needs_row_max = tensors.q.new_zeros(1, dtype=torch.int32)
    row_stats = preprocess_backward(tensors, gradients, args, params, max_block_m, needs_row_max)
    bias = None if args.bias is None else make_bias_params(align_bias(args.bias))
    dbias_per_key = allocate_dbias_per_key(tensors, gradients)
    inputs = tuple(map(make_strided_tensor, (tensors.q, tensors.k, tensors.v, gradients.out)))

    # The dQ kernel must run first, because in float32 it corrects the `DELTA` that the other kernels read.
    launch_kernel(
        dq_kernel,
        _get_grid_size(tensors.q, args, dq_config.block_m),
        dq_config,
        inputs,
        bias,
        make_strided_tensor(gradients.q),
        row_stats,
        params,
    )
    launch_kernel(
        dk_dv_kernel,
        _get_grid_size(tensors.k, args, configs.dk_dv.block_n),
        configs.dk_dv,
        inputs,
        bias,
        make_strided_tensor(gradients.k),
        make_strided_tensor(gradients.v),
        dbias_per_key,
        row_stats,
        params,
    )
    if gradients.bias is None:
        return
    config = configs.bias_gradient

    def launch_bias_gradient(reduce_params: BiasReduceParams) -> None:
        grid_size = reduce_params.work_tile_count
        launch_kernel(bias_gradient_kernel, grid_size, config, inputs, bias, row_stats, reduce_params, params)

    tile_shape = config.block_m, config.block_n
    compute_bias_gradient(tensors, gradients, args, dbias_per_key, tile_shape, launch_bias_gradient)
