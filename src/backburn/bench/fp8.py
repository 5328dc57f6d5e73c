"""The FP8 suites: a cast against compiled PyTorch, an MLP against torchao, and each recipe against bfloat16."""

import copy
import functools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backburn.bench.case import (
    BACKBURN,
    COMPILED,
    EAGER,
    FACTORY_KWARGS,
    Case,
    Implementation,
    Workload,
    assert_relative_error,
    compile_with_empty_cache,
    format_shape,
    import_optional_module,
)
from backburn.fp8 import BlockScaling, CurrentScaling, DelayedScaling, Recipe, RowScaling, quantize
from backburn.nn import Linear, NormMLP

TOKEN_COUNT = 8192
RECIPES: dict[str, Recipe] = {
    "current": CurrentScaling(),
    "delayed": DelayedScaling(),
    "row": RowScaling(),
    "block": BlockScaling(),
}
_FP8_DTYPE = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8_DTYPE).max
_TOLERANCE = 0.15  # for a chain of four GEMMs whose operands have two or three mantissa bits


def _prepare_cast(row_count: int, column_count: int) -> Workload:
    x = torch.randn(row_count, column_count, **FACTORY_KWARGS)
    scale = torch.tensor(64.0).cuda()
    amax = torch.zeros(()).cuda()

    def cast_with_backburn() -> tuple[Tensor, ...]:
        quantized = quantize(x, scale=scale, transpose=True, amax=amax)
        assert quantized.data_t is not None
        return quantized.data, quantized.data_t, amax

    def cast_with_pytorch() -> tuple[Tensor, ...]:
        data = (x.float() * scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8_DTYPE)
        return data, data.T.contiguous(), x.abs().max().float()

    def verify_results() -> None:
        names = ("data", "data_t", "amax")
        for name, actual, expected in zip(names, cast_with_backburn(), cast_with_pytorch(), strict=True):
            if not torch.equal(actual.float(), expected.float()):
                raise AssertionError(f"{name} of the FP8 cast differs from PyTorch's result")

    implementations = {
        BACKBURN: Implementation(cast_with_backburn),
        EAGER: Implementation(cast_with_pytorch),
        COMPILED: Implementation(compile_with_empty_cache(cast_with_pytorch)),
    }
    return Workload(implementations, verify_results)


class _BaselineMLP(nn.Module):
    """The equivalent of `NormMLP`, built from `torch.nn` modules."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size, eps=1e-6, **FACTORY_KWARGS)
        self.up = nn.Linear(hidden_size, 2 * intermediate_size, bias=False, **FACTORY_KWARGS)
        self.down = nn.Linear(intermediate_size, hidden_size, bias=False, **FACTORY_KWARGS)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def _prepare_modules(
    fp8_module: nn.Module, bfloat16_module: nn.Module, shape: tuple[int, int], *, with_torchao: bool = False
) -> Workload:
    """Return the forward and backward passes of two equivalent modules whose input and output have `shape`."""
    fp8_module.load_state_dict(bfloat16_module.state_dict())
    x = torch.randn(shape, requires_grad=True, **FACTORY_KWARGS)
    dy = torch.randn(shape, **FACTORY_KWARGS)

    def run_forward_backward(module: nn.Module) -> tuple[Tensor, ...]:
        y = module(x)
        return y, *torch.autograd.grad(y, [x, *module.parameters()], dy)

    # This runs on first use, so that the runner skips the baseline if torchao is not installed.
    @functools.cache
    def get_torchao_module() -> nn.Module:
        torchao_float8 = import_optional_module("torchao.float8")
        module = torchao_float8.convert_to_float8_training(copy.deepcopy(bfloat16_module))
        return cast(nn.Module, compile_with_empty_cache(module))

    def verify_results() -> None:
        run_forward_backward(fp8_module)
        # No parameter has a `.grad`, so the optimizer step only updates the scales of `DelayedScaling`.
        torch.optim.SGD(fp8_module.parameters()).step()
        names = ["y", "dx", *(f"the gradient of {name}" for name, _ in fp8_module.named_parameters())]
        actual_results = run_forward_backward(fp8_module)
        expected_results = run_forward_backward(bfloat16_module)
        for name, actual, expected in zip(names, actual_results, expected_results, strict=True):
            assert_relative_error(name, actual, expected, _TOLERANCE)

    implementations = {
        BACKBURN: Implementation(lambda: run_forward_backward(fp8_module)),
        EAGER: Implementation(lambda: run_forward_backward(bfloat16_module)),
    }
    if with_torchao:
        implementations["compiled torchao"] = Implementation(lambda: run_forward_backward(get_torchao_module()))
    return Workload(implementations, verify_results)


def _prepare_mlp(
    recipe: Recipe, token_count: int, hidden_size: int, intermediate_size: int, *, with_torchao: bool = False
) -> Workload:
    fp8_module = NormMLP(hidden_size, intermediate_size, recipe=recipe, **FACTORY_KWARGS)
    bfloat16_module = _BaselineMLP(hidden_size, intermediate_size)
    return _prepare_modules(fp8_module, bfloat16_module, (token_count, hidden_size), with_torchao=with_torchao)


def _prepare_linear(recipe: Recipe, token_count: int, width: int) -> Workload:
    fp8_module = Linear(width, width, bias=False, recipe=recipe, **FACTORY_KWARGS)
    bfloat16_module = nn.Linear(width, width, bias=False, **FACTORY_KWARGS)
    return _prepare_modules(fp8_module, bfloat16_module, (token_count, width))


# An MLP size is `(token_count, hidden_size, intermediate_size)`.
_LLAMA_8B_MLP_SIZE = (TOKEN_COUNT, 4096, 14336)
_MLP_SIZES = ((TOKEN_COUNT, 1024, 3584), (TOKEN_COUNT, 2048, 7168), _LLAMA_8B_MLP_SIZE, (8001, 5120, 13824))
_TORCHAO_MLPS = (("current", _LLAMA_8B_MLP_SIZE), ("delayed", _LLAMA_8B_MLP_SIZE), ("current", (6144, 5120, 13824)))
_LINEAR_WIDTHS = (512, 1024, 2048, 4096, 8192, 16384)

CASES = [
    *(
        Case("fp8", f"cast {format_shape(shape)}", functools.partial(_prepare_cast, *shape), timing_mode="gpu_only")
        for shape in ((16384, 4096), (16001, 5000))
    ),
    *(
        Case(
            "fp8",
            f"mlp {recipe_name} {format_shape(size)}",
            functools.partial(_prepare_mlp, RECIPES[recipe_name], *size, with_torchao=True),
        )
        for recipe_name, size in _TORCHAO_MLPS
    ),
    *(
        Case("fp8-mlp", f"{recipe_name} {format_shape(size)}", functools.partial(_prepare_mlp, recipe, *size))
        for recipe_name, recipe in RECIPES.items()
        for size in _MLP_SIZES
    ),
    *(
        Case("fp8-linear", f"{recipe_name} {width}", functools.partial(_prepare_linear, recipe, TOKEN_COUNT, width))
        for recipe_name, recipe in RECIPES.items()
        for width in _LINEAR_WIDTHS
    ),
    Case(
        "fp8-host",
        "linear 16x128",
        functools.partial(_prepare_linear, RECIPES["current"], token_count=16, width=128),
        timing_mode="wall_clock",
    ),
    Case(
        "fp8-host",
        "mlp 16x128x128",
        functools.partial(_prepare_mlp, RECIPES["current"], token_count=16, hidden_size=128, intermediate_size=128),
        timing_mode="wall_clock",
    ),
]
