"""The cast operators: `backburn::fp8_cast` allocates its outputs, and `backburn::fp8_cast_into` writes the caller's."""

from collections.abc import Sequence
from types import NoneType
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from backburn.fp8 import reference
from backburn.fp8.cast_args import CastConfig, CastInputs, CastOutputs, PendingCast, allocate_outputs
from backburn.quantization.formats import validate_fp8_support
from backburn.runtime.backends import BackendName, make_device_guard, should_use_triton
from backburn.runtime.library import define_op
from backburn.runtime.schema import MUTATED

_MutatedTensor = Annotated[Tensor | None, MUTATED]


class CastArgs(NamedTuple):
    inputs: CastInputs
    config: CastConfig
    # The cast updates this maximum in place, but the schema does not declare the write, which would keep the compiler
    # from moving or recomputing the cast. That is safe: no graph reads a layer's running amax, and repeating a call
    # does not change it.
    running_amax: Tensor | None
    backend: BackendName | None


class MutatedCastOutputs(NamedTuple):
    """The fields of `CastOutputs`, declared as arguments that the operator writes."""

    data: _MutatedTensor
    scale_inv: _MutatedTensor
    data_t: _MutatedTensor
    scale_inv_t: _MutatedTensor
    column_sum: _MutatedTensor
    amax: _MutatedTensor
    mean: _MutatedTensor
    rstd: _MutatedTensor
    h: _MutatedTensor


class CastIntoArgs(NamedTuple):
    outputs: MutatedCastOutputs
    inputs: CastInputs
    config: CastConfig
    running_amax: _MutatedTensor
    backend: BackendName | None


def write_casts(casts: Sequence[PendingCast], backend: BackendName | None) -> None:
    """Run independent `casts` on one device without the dispatcher. One without FP8 data only updates its `amax`."""
    x = casts[0].inputs.x
    validate_fp8_support(x.device)
    uses_triton = should_use_triton(backend, x.device, torch.float32)
    kernel_casts = []
    with make_device_guard(x):
        for cast in casts:
            if uses_triton and cast.inputs.x.numel():
                kernel_casts.append(cast)
            else:
                reference.cast(*cast)
        if kernel_casts:
            from backburn.fp8.kernels import host

            host.run_casts(kernel_casts)


def _write_outputs(outputs: CastOutputs, args: CastArgs | CastIntoArgs) -> None:
    write_casts([PendingCast(outputs, args.inputs, args.config, args.running_amax)], args.backend)


def _allocate_outputs(args: CastArgs) -> CastOutputs:
    return allocate_outputs(args.inputs, args.config)


def _run_cast(args: CastArgs) -> CastOutputs:
    outputs = _allocate_outputs(args)
    _write_outputs(outputs, args)
    return outputs


def _run_cast_into(args: CastIntoArgs) -> None:
    outputs = CastOutputs(*args.outputs)
    _write_outputs(outputs, args)
    caller_tensors = outputs.data, outputs.data_t, args.running_amax
    torch.autograd.graph.increment_version(x for x in caller_tensors if x is not None)


cast_op = define_op("fp8_cast", CastArgs, CastOutputs, _run_cast, _allocate_outputs)
cast_into_op = define_op("fp8_cast_into", CastIntoArgs, NoneType, _run_cast_into, lambda args: None)
