"""The training stacks that the `steps` suites compare: backburn at three precisions, and its baselines."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from backburn.bench.case import BACKBURN, COMPILED, import_optional_module
from backburn.bench.steps.workloads import StepWorkload
from backburn.interop.optimize import optimize_model

if TYPE_CHECKING:  # transformers is optional
    from transformers import PreTrainedModel


class Stack(NamedTuple):
    name: str
    convert_model: Callable[["PreTrainedModel"], object] = lambda model: None
    # Takes the model type, and runs before the model is built. Its effect lasts for the rest of the process.
    patch_classes: Callable[[str], object] = lambda model_type: None
    uses_fp8: bool = False

    @property
    def is_backburn(self) -> bool:
        return self.name.startswith(BACKBURN)

    def build_model(self, workload: StepWorkload, device: str, attn_implementation: str = "sdpa") -> "PreTrainedModel":
        self.patch_classes(workload.config["model_type"])
        model = workload.build_model(device, attn_implementation)
        self.convert_model(model)
        return model


def _apply_liger(model_type: str) -> None:
    getattr(import_optional_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{model_type}")()


def _compute_head_loss(
    head: nn.Module, loss_function: Callable[..., Tensor], logits: Tensor, *arguments: object, **options: object
) -> Tensor:
    """`logits` holds the final hidden states, because `_compile_model` has moved the head here."""
    return loss_function(head(logits), *arguments, **options)


def _compile_model(model: "PreTrainedModel") -> None:
    """Compile each decoder layer, the final norm, and the head with its loss, so that casts fuse with the loss."""
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)
    model.compiled_head = model.lm_head
    model.lm_head = nn.Identity()
    compute_loss = torch.compile(_compute_head_loss, dynamic=False)
    model.loss_function = functools.partial(compute_loss, model.compiled_head, model.loss_function)


def _compile_with_torchao(model: "PreTrainedModel", *, fp8_head: bool) -> None:
    import_optional_module("torchao.float8").convert_to_float8_training(
        model, module_filter_fn=lambda module, name: fp8_head or name != "lm_head"
    )
    _compile_model(model)


BFLOAT16 = Stack(BACKBURN, optimize_model)
FP8 = Stack(f"{BACKBURN} FP8", functools.partial(optimize_model, fp8=True), uses_fp8=True)
ALL_FP8 = Stack(f"{BACKBURN} FP8 with head", functools.partial(optimize_model, fp8=True, fp8_head=True), uses_fp8=True)
STOCK = Stack("stock")
LIGER = Stack("Liger", patch_classes=_apply_liger)
COMPILED_PYTORCH = Stack(COMPILED, _compile_model)
TORCHAO = Stack(f"{COMPILED} torchao", functools.partial(_compile_with_torchao, fp8_head=False), uses_fp8=True)
ALL_TORCHAO = Stack(
    f"{COMPILED} torchao with head", functools.partial(_compile_with_torchao, fp8_head=True), uses_fp8=True
)

STACKS = {stack.name: stack for stack in (STOCK, LIGER, COMPILED_PYTORCH, BFLOAT16, TORCHAO, FP8, ALL_TORCHAO, ALL_FP8)}
