"""Repeat the launches of one decoding call for inputs at other addresses."""

import torch
from torch import Tensor

from backburn.attn.args import AttentionArgs, AttentionTensors, ForwardOutputs
from backburn.attn.decode.host import make_plan
from backburn.runtime import torch_private
from backburn.runtime.backends import make_device_guard
from backburn.runtime.launch import bind_kernel


class RepeatedForward:
    """A forward that returns only its output. All calls share their workspaces, so they must be on one stream.

    `key_mask` is a `[B, Sk]` that is zero for the keys to which no query attends.
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, outputs: ForwardOutputs, args: AttentionArgs, key_mask: Tensor | None
    ) -> None:
        out, lse, stats = outputs
        self.out_template = out
        self.plan = make_plan(AttentionTensors(q, k, v, out, stats), lse, args, key_mask=key_mask)
        launches = self.plan.make_launches(q, k, v, out)
        self.bound_kernels = [bind_kernel(*launch) for launch in launches]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if q.is_cuda and q.get_device() != torch_private.get_current_cuda_device():
            with make_device_guard(q):
                return self(q, k, v, sinks)
        plan = self.plan
        if sinks is not None:
            plan = plan._replace(params=plan.params._replace(sinks=sinks.float().contiguous()))
        out = torch.empty_like(self.out_template)
        for run_kernel, launch in zip(self.bound_kernels, plan.make_launches(q, k, v, out), strict=True):
            run_kernel(*launch.arguments, launch.config)
        return out
