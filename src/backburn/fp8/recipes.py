"""The recipes, which determine how a layer scales its input, its weight and its output gradient.

Pickles refer to the recipe classes by this module's path and by their field names.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import torch
import torch.distributed as dist

from backburn.quantization.formats import E4M3, E5M2, Granularity
from backburn.runtime.validation import normalize_float, normalize_int, validate_bool

# The tensors that a layer casts. A role is also the index of that tensor in the layer's delayed-scaling state.
TENSOR_ROLES = range(3)
INPUT, WEIGHT, GRAD_OUTPUT = TENSOR_ROLES

AmaxAlgorithm = Literal["max", "most_recent"]


def get_fp8_dtype(recipe_granularity: Granularity, tensor_role: int) -> torch.dtype:
    """Return E4M3, except for a gradient with a single scale, which needs the range of E5M2."""
    return E5M2 if recipe_granularity == "tensor" and tensor_role == GRAD_OUTPUT else E4M3


def get_tensor_granularity(recipe_granularity: Granularity, tensor_role: int) -> Granularity:
    """Return `recipe_granularity`, except that block scaling uses square blocks for a weight."""
    return "square" if recipe_granularity == "block" and tensor_role == WEIGHT else recipe_granularity


class ScalePolicy(NamedTuple):
    """How a delayed scale is derived from the amax history."""

    margin: float
    use_most_recent: bool  # otherwise the maximum of the history is used


def normalize_scale_policy(margin: object, amax: object) -> ScalePolicy:
    if not isinstance(amax, str) or amax not in ("max", "most_recent"):
        raise ValueError(f"amax must be 'max' or 'most_recent', got {amax!r}")
    return ScalePolicy(normalize_float("margin", margin, 0, 64), use_most_recent=amax == "most_recent")


@dataclass(frozen=True)
class Recipe:
    """The base class of the recipes."""

    granularity: ClassVar[Granularity]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # a recipe is immutable, and may hold a process group, which cannot be copied


@dataclass(frozen=True)
class CurrentScaling(Recipe):
    """One scale for each tensor, computed from its current amax. This is the default recipe."""

    granularity = "tensor"


@dataclass(frozen=True)
class RowScaling(Recipe):
    """One scale for each row of each GEMM operand."""

    granularity = "row"


@dataclass(frozen=True)
class BlockScaling(Recipe):
    """One scale for each 1 x 128 block of an activation or gradient, and for each 128 x 128 block of a weight."""

    granularity = "block"


@dataclass(frozen=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, computed from earlier steps, which saves a pass over it. Larger elements saturate.

    A layer's scales are updated after each step of the `torch.optim` optimizer that holds its weight. Before the first
    update, in evaluation mode and while its weight is frozen, the layer behaves as with `CurrentScaling`.
    Scales expire if the weight changes without such an update.

    Args:
        margin: Elements up to `2 ** margin` times the amax do not saturate.
        history: The length of the amax history, in steps.
        amax: Whether the scale is computed from the "max" of the history or from the "most_recent" amax.
        reduce_amax: Under `torch.distributed`, reduce each amax over all ranks of `group`.
        group: The ranks that hold the same layers. None means the ranks of the layer's DDP or `fully_shard`, and
            otherwise all ranks, whose weights and gradients must then be equal.
    """

    granularity = "tensor"
    margin: float = 0
    history: int = 1024
    amax: AmaxAlgorithm = "max"
    reduce_amax: bool = True
    group: "dist.ProcessGroup | None" = None

    def __post_init__(self) -> None:
        normalize_scale_policy(self.margin, self.amax)
        validate_bool("reduce_amax", self.reduce_amax)
        if not 1 <= normalize_int("history", self.history, "an int") <= 2**20:
            raise ValueError(f"history must be from 1 to 2**20, got {self.history}")
        if self.group is not None and not self.reduce_amax:
            raise ValueError("group requires reduce_amax=True, got reduce_amax=False")


def normalize_recipe(recipe: object) -> Recipe:
    if recipe is None:
        return CurrentScaling()
    if not isinstance(recipe, (CurrentScaling, RowScaling, BlockScaling, DelayedScaling)):
        raise TypeError(f"recipe must be None or a bb.fp8 recipe instance such as CurrentScaling(), got {recipe!r}")
    return recipe


def resolve_fp8_argument(fp8: object) -> Recipe | None:
    """Return the recipe that the `fp8` argument of a function selects, or None for 16-bit arithmetic."""
    if fp8 is None:
        return None
    if fp8 is True:
        return CurrentScaling()
    if isinstance(fp8, DelayedScaling):
        raise ValueError("fp8 must not be DelayedScaling, because a function holds no state; use a module of bb.nn")
    if not isinstance(fp8, (CurrentScaling, RowScaling, BlockScaling)):
        raise TypeError(f"fp8 must be None, True or a bb.fp8 recipe instance such as CurrentScaling(), got {fp8!r}")
    return fp8
