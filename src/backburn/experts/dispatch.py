"""Select the implementation of `grouped_gemm` and `moe`, and allocate the gradients of their weights."""

from types import ModuleType

from torch import Tensor

from backburn.experts import reference
from backburn.experts.args import GroupedGemmArgs, MoeArgs
from backburn.experts.backends import select_experts_backend


def select_implementation(args: GroupedGemmArgs | MoeArgs, *operands: Tensor) -> ModuleType:
    """Return `reference` or `kernels.passes`, which have the same functions. Empty operands need no kernel."""
    backend = select_experts_backend(args.backend, args.x.device, args.x.dtype, args.fp8_granularity)
    if backend == "reference" or any(operand.numel() == 0 for operand in (args.x, *operands)):
        return reference
    from backburn.experts.kernels import passes

    return passes


def allocate_weight_gradient(weight: Tensor, is_transposed: bool) -> Tensor:
    return weight.new_empty(weight.mT.shape).mT if is_transposed else weight.new_empty(weight.shape)
