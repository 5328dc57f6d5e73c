"""The all-gather extension of FSDP2 that sends a weight in FP8.

Each rank casts its shard with the scales that the layer would compute from the whole weight, and the gathered weight is
converted back to its own dtype. The layer's cast then gives the same FP8 values as without the extension. So the
parameters, the optimizer and the state dict stay plain, and so does the weight that the fused operators read.

FSDP2 looks for the extension's methods on a parameter's local tensor. This module holds all private names of FSDP2.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from backburn.fp8.casts import quantize
from backburn.quantization.formats import (
    E4M3,
    FP8_MAX,
    HIGH_PRECISION_DTYPES,
    MAX_SCALE,
    SCALE_BLOCK_SIZE,
    Granularity,
    Quantized,
)
from backburn.runtime.backends import get_forced_backend, make_device_guard, should_use_triton


def iterate_parameter_groups(model: torch.nn.Module) -> Iterator[Sequence[Any]]:
    """Yield the instances of `FSDPParam` that FSDP2 gathers together."""
    for state in dict.fromkeys(x._get_fsdp_state() for x in model.modules() if isinstance(x, FSDPModule)):
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from (group.fsdp_params for group in groups if group is not None)


def get_weight_owner(parameter: FSDPParam) -> torch.nn.Module | None:
    """Return the module whose `weight` is `parameter`, unless another module shares it."""
    info = parameter._module_info
    return info.module if info.param_name == "weight" and not info.shared_modules else None


def get_unsupported_reason(parameter: Any, granularity: Granularity) -> str | None:
    if isinstance(parameter, Fp8Parameter):
        return None
    if parameter.all_gather_outputs:
        return "it has been gathered already; call this before the first forward pass"
    if hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather"):
        return "it has another all-gather extension"
    if parameter.offload_to_cpu or parameter.post_forward_mesh_info not in (None, parameter.mesh_info):
        return "FSDP2 has CPU offloading or an integer reshard_after_forward"
    if parameter.fsdp_placement.dim != 0 or getattr(parameter.mesh_info, "shard_mesh_size", 1) == 1:
        return "FSDP2 does not shard it by rows"
    if parameter.sharded_param.dtype not in HIGH_PRECISION_DTYPES:
        return f"it is {parameter.sharded_param.dtype}"
    row_count, column_count = parameter._orig_size
    row_multiple = SCALE_BLOCK_SIZE * parameter.mesh_info.shard_mesh_size
    if granularity == "square" and (row_count % row_multiple or column_count % SCALE_BLOCK_SIZE):
        return f"its shards do not consist of whole {SCALE_BLOCK_SIZE} x {SCALE_BLOCK_SIZE} blocks"
    return None


class TensorScales:
    """The scales of the per-tensor weights of one parameter group, which take one all-reduce before each all-gather.

    The weights in each list of `siblings` share a scale.
    """

    def __init__(self, siblings: Sequence[Sequence[Any]]) -> None:
        self.siblings = siblings
        self.unused_scales: dict[Fp8Parameter, Tensor] = {}

    def pop_scale(self, parameter: "Fp8Parameter") -> Tensor:
        if parameter not in self.unused_scales:
            amaxes = torch.stack([_compute_amax(parameters) for parameters in self.siblings])
            dist.all_reduce(amaxes, dist.ReduceOp.MAX, parameter.shard_mesh.get_group())
            scales = (torch.full_like(amaxes, FP8_MAX[E4M3]) / amaxes).clamp(max=MAX_SCALE)
            scales = scales.where((amaxes > 0) & amaxes.isfinite(), 1.0)
            self.unused_scales = {x: scale for group, scale in zip(self.siblings, scales, strict=True) for x in group}
        return self.unused_scales.pop(parameter)


def _compute_amax(parameters: Sequence["Fp8Parameter"]) -> Tensor:
    amaxes = torch._foreach_norm([x._sharded_param_data.detach() for x in parameters], torch.inf)
    return torch.stack(amaxes).max().to(parameters[0].gathered_dtype).float()


class Fp8Parameter(FSDPParam):
    """`tensor_scales` is None for block scaling, whose scales are local and are gathered with the data."""

    tensor_scales: TensorScales | None
    gathered_weight: Tensor

    @classmethod
    def convert_parameter(cls, parameter: Any, tensor_scales: TensorScales | None) -> None:
        parameter.__class__ = cls
        parameter.tensor_scales = tensor_scales
        parameter._init_extensions()

    @property
    def gathered_dtype(self) -> torch.dtype:
        return self.param_dtype or self.orig_dtype

    @property
    def _sharded_local_tensor(self) -> Tensor:
        """Return an alias, since `to_empty` and loading replace the tensor itself, and a checkpoint would pickle it."""
        alias: Any = super()._sharded_local_tensor.detach()
        alias.fsdp_pre_all_gather = self.cast_shard
        alias.fsdp_post_all_gather = self.restore_weight
        return alias

    def cast_shard(self, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[tuple, Tensor | None]:
        """Return the tensors to gather, and the inverse scale if it is not one of them. gloo has no FP8 dtype."""
        shard = self._sharded_param_data.detach().view(self.padded_sharded_param_size).to(self.gathered_dtype)
        if self.tensor_scales is None:
            quantized = quantize(shard, granularity="square")
            return (quantized.data.view(torch.uint8), quantized.scale_inv.contiguous()), None
        quantized = quantize(shard, scale=self.tensor_scales.pop_scale(self))
        return (quantized.data.view(torch.uint8),), quantized.scale_inv

    def restore_weight(
        self, gathered: tuple[Tensor, ...], scale_inv: Tensor | None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor]] | None:
        """After the first call, `out` shares the storage of `gathered_weight`, which FSDP2 frees and reallocates."""
        data = gathered[0].view(E4M3)
        quantized = Quantized(data, gathered[1], "square") if scale_inv is None else Quantized(data, scale_inv)
        if scale_inv is not None and scale_inv.is_cuda:  # it was allocated on FSDP2's stream
            scale_inv.record_stream(torch.cuda.current_stream(scale_inv.device))
        if out is None:
            self.gathered_weight = torch.empty_like(data, dtype=dtype)
        weight = self.gathered_weight.data  # this keeps the version counter, since autograd has saved the weight
        if should_use_triton(get_forced_backend(), weight.device, dtype):
            from backburn.fp8.kernels.dequantize import write_dequantized

            with make_device_guard(weight):
                write_dequantized(weight, quantized)
        else:
            weight.copy_(quantized.dequantize(dtype))
        return (self.gathered_weight, (self.gathered_weight,)) if out is None else None
