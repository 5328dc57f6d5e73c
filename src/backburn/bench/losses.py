"""The losses' suites: forward plus backward, against compiled PyTorch and Liger.

The suite "loss-gemms" times linear cross-entropy beside its three GEMMs alone. They compute no loss and are no peer, so
they have a suite of their own, in which a speedup is the fraction of the bare GEMMs' speed that the loss reaches.
The suite "loss-fp8" times `fp8=True` beside the same peers in bfloat16, because they have no FP8 loss.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backburn.bench.case import (
    BACKBURN,
    COMPILED,
    FACTORY_KWARGS,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
    format_shape,
    import_optional_module,
)
from backburn.losses.cross_entropy.interface import cross_entropy
from backburn.losses.linear.interface import linear_cross_entropy
from backburn.quantization.formats import E4M3

BARE_GEMMS = "three GEMMs, no loss"
_IGNORE_INDEX = -100
_LIGER_MODULE = "liger_kernel.transformers.functional"
# With fewer tokens, the GPU can finish the previous implementation's kernels before the CPU has launched the next.
_MIN_SUSTAINED_TOKEN_COUNT = 1024
_REFERENCE_CHUNK_ELEMENTS = 2**28  # of the float32 logits

# A loss takes the logits, or `x` and the weight, followed by the target and the keyword `reduction`.
LossFunction = Callable[..., Tensor]


class LossProblem(NamedTuple):
    token_count: int
    hidden_size: int | None  # None for `cross_entropy`
    vocabulary_size: int
    ignored_fraction: float = 0.0
    reduction: Literal["mean", "none"] = "mean"
    uses_fp8: bool = False  # in backburn; the peers stay in bfloat16

    @property
    def name(self) -> str:
        if self.hidden_size is None:
            name = f"cross_entropy {format_shape((self.token_count, self.vocabulary_size))}"
        else:
            name = f"linear_cross_entropy {format_shape((self.token_count, self.hidden_size, self.vocabulary_size))}"
        if self.uses_fp8:
            name += ", FP8"
        if self.ignored_fraction:
            name += f", {self.ignored_fraction:.0%} ignored"
        return f"{name}, per token" if self.reduction == "none" else name


class LossInputs(NamedTuple):
    operands: list[Tensor]  # the logits, or `x` and the weight
    target: Tensor
    d_loss: Tensor  # a random weight for each token if the reduction is "none"


def _make_inputs(problem: LossProblem) -> LossInputs:
    token_count, hidden_size, vocabulary_size, ignored_fraction, reduction, _ = problem
    if hidden_size is None:
        operands = [torch.randn(token_count, vocabulary_size, **FACTORY_KWARGS)]
    else:
        weight = torch.randn(vocabulary_size, hidden_size, **FACTORY_KWARGS) * hidden_size**-0.5
        operands = [torch.randn(token_count, hidden_size, **FACTORY_KWARGS), weight]
    device = operands[0].device
    target = torch.randint(vocabulary_size, (token_count,), device=device)
    target[torch.randperm(token_count, device=device)[: round(ignored_fraction * token_count)]] = _IGNORE_INDEX
    d_loss = torch.randn(token_count, device=device) if reduction == "none" else torch.ones((), device=device)
    return LossInputs([operand.requires_grad_() for operand in operands], target, d_loss)


def _compute_torch_loss(*tensors: Tensor, reduction: str) -> Tensor:
    *operands, target = tensors
    logits = operands[0] if len(operands) == 1 else F.linear(*operands)
    return F.cross_entropy(logits.float(), target, reduction=reduction)


def _compute_liger_loss(*tensors: Tensor, reduction: str) -> Tensor:
    """Liger is imported during the call, so that the runner skips it if it is missing."""
    liger = import_optional_module(_LIGER_MODULE)
    if len(tensors) == 2:
        return liger.liger_cross_entropy(*tensors, reduction=reduction)
    return liger.liger_fused_linear_cross_entropy(*tensors, reduction=reduction)


def _run_both_passes(function: LossFunction, inputs: LossInputs, reduction: str) -> tuple[Tensor, ...]:
    """Return the loss and the gradient of each operand."""
    loss = function(*inputs.operands, inputs.target, reduction=reduction)
    return loss, *torch.autograd.grad(loss, inputs.operands, inputs.d_loss.to(loss.dtype))


def _verify_loss(function: LossFunction, inputs: LossInputs, problem: LossProblem) -> None:
    """Compare the results of `function` with PyTorch in float32, which runs in chunks of tokens to bound its memory."""
    loss, dx, *weight_gradients = _run_both_passes(function, inputs, problem.reduction)
    x, *weights = inputs.operands
    weights = [weight.detach().float().requires_grad_() for weight in weights]
    divisor = (inputs.target != _IGNORE_INDEX).sum() if problem.reduction == "mean" else 1
    d_losses = (inputs.d_loss / divisor).expand(problem.token_count)
    tolerance = torch.finfo(E4M3 if problem.uses_fp8 else x.dtype).eps
    chunk_size = _REFERENCE_CHUNK_ELEMENTS // problem.vocabulary_size
    chunk_losses = []
    for start in range(0, problem.token_count, chunk_size):
        rows = slice(start, start + chunk_size)
        x_chunk = x[rows].detach().float().requires_grad_()
        losses = _compute_torch_loss(x_chunk, *weights, inputs.target[rows], reduction="none")
        losses.backward(d_losses[rows])
        chunk_losses.append(losses.detach())
        assert x_chunk.grad is not None
        assert_relative_error(f"the input gradient from token {start}", dx[rows], x_chunk.grad, tolerance)
    token_losses = torch.cat(chunk_losses)
    expected_loss = token_losses if problem.reduction == "none" else token_losses.sum() / divisor
    assert_relative_error("the loss", loss.detach(), expected_loss, tolerance / 4)
    for d_weight, weight in zip(weight_gradients, weights, strict=True):
        assert weight.grad is not None
        assert_relative_error("the weight gradient", d_weight, weight.grad, tolerance)


@torch.no_grad()
def _run_bare_gemms(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _prepare_loss(problem: LossProblem, *, compares_with_gemms: bool) -> Workload:
    inputs = _make_inputs(problem)

    def make_implementation(function: LossFunction, inputs: LossInputs) -> Implementation:
        return Implementation(functools.partial(_run_both_passes, function, inputs, problem.reduction))

    function: LossFunction = cross_entropy if problem.hidden_size is None else linear_cross_entropy
    if problem.uses_fp8:
        function = functools.partial(function, fp8=True)
    implementations = {BACKBURN: make_implementation(function, inputs)}
    if compares_with_gemms:
        implementations[BARE_GEMMS] = Implementation(functools.partial(_run_bare_gemms, *inputs.operands))
    else:
        implementations[COMPILED] = make_implementation(compile_with_empty_cache(_compute_torch_loss), inputs)
        # Liger may overwrite the logits with their gradient.
        operand_copies = [operand.detach().clone().requires_grad_() for operand in inputs.operands]
        implementations["Liger"] = make_implementation(_compute_liger_loss, inputs._replace(operands=operand_copies))
    # Only the tokens that are not ignored count, so skipping the others cannot exceed the GPU's peak.
    valid_count = int((inputs.target != _IGNORE_INDEX).sum())
    flop_count = 6 * valid_count * (problem.hidden_size or 0) * problem.vocabulary_size
    return Workload(implementations, functools.partial(_verify_loss, function, inputs, problem), flop_count)


def _make_case(suite: str, problem: LossProblem) -> Case:
    prepare = functools.partial(_prepare_loss, problem, compares_with_gemms=suite == "loss-gemms")
    is_short = problem.hidden_size is None or problem.token_count < _MIN_SUSTAINED_TOKEN_COUNT
    return Case(suite, problem.name, prepare, "gpu_only" if is_short else "gpu")


_TUNED_PROBLEMS = [
    LossProblem(16384, 2048, 128256),
    LossProblem(12288, 1024, 151936),
    LossProblem(8192, 4096, 151936),
    LossProblem(16384, 2048, 128256, reduction="none"),
]
_FP8_PROBLEMS = [
    *_TUNED_PROBLEMS,
    LossProblem(12288, 4096, 151936),
    LossProblem(16384, 2048, 128256, ignored_fraction=0.6),
    LossProblem(8191, 768, 50257),
]
_UNTUNED_PROBLEMS = [
    LossProblem(1, 4096, 32000),
    LossProblem(300, 2304, 262144),
    LossProblem(4096, 4096, 32000),
    LossProblem(8191, 768, 50257),
    LossProblem(16384, 1152, 262144),
    LossProblem(131072, 1024, 32000),
    LossProblem(16384, None, 50257),
    LossProblem(64, None, 262144),
]

CASES = [
    *(_make_case("loss", problem) for problem in _TUNED_PROBLEMS),
    _make_case("loss", LossProblem(16384, 2048, 128256, ignored_fraction=0.6)),
    *(_make_case("loss-fp8", problem._replace(uses_fp8=True)) for problem in _FP8_PROBLEMS),
    *(_make_case("loss-gemms", problem) for problem in _TUNED_PROBLEMS),
    *(_make_case("loss-untuned", problem) for problem in _UNTUNED_PROBLEMS),
]
