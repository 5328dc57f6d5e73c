"""Run a norm on its backend without the dispatcher, for operators that contain one and allocate its outputs."""

from backburn.ops.norm import reference
from backburn.ops.norm.args import NormArgs, NormBackwardArgs, NormGradients, NormOutputs
from backburn.runtime.backends import should_use_triton


def write_norm(outputs: NormOutputs, args: NormArgs) -> None:
    """`outputs.y` may have another dtype than `args.x`."""
    if should_use_triton(args.backend, args.x.device, args.x.dtype) and args.x.numel():
        from backburn.ops.norm import kernels  # deferred, so that the reference works without Triton

        kernels.run_norm(outputs, args)
    else:
        reference.run_norm(outputs, args)


def write_norm_gradients(gradients: NormGradients, args: NormBackwardArgs) -> None:
    """The parameters' gradients may be None."""
    if should_use_triton(args.backend, args.h.device, args.h.dtype) and args.h.numel():
        from backburn.ops.norm import backward_kernels

        backward_kernels.run_norm_backward(gradients, args)
    else:
        reference.run_norm_backward(gradients, args)
