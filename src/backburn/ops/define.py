"""Define a row-wise operator: its backend dispatch and its sharding rule.

Each operator is a package of four modules. `args` declares its arguments and outputs, `interface` has the public
functions and the derivative, and `kernels` (Triton) and `reference` (PyTorch) are the backends. Both backends implement
an operator `name` as `run_name(outputs, args)`, which writes the preallocated `outputs`.
"""

import enum
import importlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from torch import Tensor

from backburn.random.seeds import make_shard_seed
from backburn.runtime.backends import make_device_guard, should_use_triton
from backburn.runtime.library import Operator, define_op
from backburn.runtime.sharding import Layout, ShardingRule, ShardingSpec, ShardRangeGetter, make_layout


class Dims(enum.Enum):
    """How the dimensions of a tensor argument relate to those of the operator's main input."""

    INPUT = enum.auto()  # an input of the forward pass with the same dimensions, whose sharding is kept if possible
    ROWS = enum.auto()  # another tensor with the same dimensions, or with all but the last
    COLUMNS = enum.auto()  # a parameter along the last dimension
    NONE = enum.auto()  # the same on every rank


InputTensor = Annotated[Tensor, Dims.INPUT]
OptionalInputTensor = Annotated[Tensor | None, Dims.INPUT]
RowTensor = Annotated[Tensor, Dims.ROWS]
OptionalRowTensor = Annotated[Tensor | None, Dims.ROWS]
OptionalColumnTensor = Annotated[Tensor | None, Dims.COLUMNS]
OptionalSeed = Annotated[Tensor | None, Dims.NONE]


def make_sharding_rule(
    *output_layout_names: str, needs_whole_rows: Callable[[Mapping[str, Any]], bool] = lambda arguments: False
) -> ShardingRule:
    """Return a rule that shards any dimension, except the last one if `needs_whole_rows` holds for the arguments.

    `output_layout_names` names, for each output, the argument whose layout it has.
    """

    def make_spec(arguments: Mapping[str, Any], dims_by_name: Mapping[str, Dims]) -> ShardingSpec:
        # A residual is among these inputs, so its placement determines how a `Partial` x is reduced.
        inputs = [arguments[name] for name, dims in dims_by_name.items() if dims is Dims.INPUT]
        shape = inputs[0].shape
        last_dim = len(shape) - 1
        splittable_dims = range(last_dim if needs_whole_rows(arguments) else last_dim + 1)

        def get_layout(name: str) -> Layout:
            if dims_by_name[name] is Dims.NONE:
                return {}
            if dims_by_name[name] is Dims.COLUMNS:
                return make_layout(arguments[name], {last_dim: 0} if last_dim in splittable_dims else {})
            return make_layout(arguments[name], {dim: dim for dim in splittable_dims})

        def make_dropout_arguments(seed: Tensor, get_shard_range: ShardRangeGetter) -> dict[str, Any]:
            shard_ranges = [get_shard_range(dim, size) for dim, size in enumerate(shape)]
            shard_starts = [start for start, _ in shard_ranges]
            shard_shape = [size for _, size in shard_ranges]
            return {"seed": make_shard_seed(seed, shape, shard_starts, shard_shape)}

        layouts = {name: get_layout(name) for name in dims_by_name}
        output_layouts = [layouts[name] for name in output_layout_names]
        return ShardingSpec(
            inputs, lambda dim, _: dim in splittable_dims, layouts, output_layouts, make_dropout_arguments
        )

    return make_spec


def define_rowwise_op[ArgsT: tuple, OutputsT](
    name: str,
    args_type: type[ArgsT],
    outputs_type: type[OutputsT],
    allocate_outputs: Callable[[ArgsT], OutputsT],
    *,
    reference: Callable[[OutputsT, ArgsT], None],
    kernel_module: str,
    sharding_rule: ShardingRule | None = None,
) -> Operator[ArgsT, OutputsT]:
    """Register the operator `name`.

    Args:
        args_type: Its first field is the main input, and its field `backend` is the forced backend or None.
        reference: The PyTorch backend.
        kernel_module: The module that defines the Triton backend, `run_{name}`. The first call that launches a kernel
            imports it, so that the reference works without Triton.
    """
    function_name = f"run_{name}"

    def run_operator(args: Any) -> OutputsT:
        main_input = args[0]
        run_backend = reference
        if should_use_triton(args.backend, main_input.device, main_input.dtype) and main_input.numel() > 0:
            run_backend = getattr(importlib.import_module(kernel_module), function_name)
        outputs = allocate_outputs(args)
        with make_device_guard(main_input):
            run_backend(outputs, args)
        return outputs

    return define_op(name, args_type, outputs_type, run_operator, allocate_outputs, sharding_rule=sharding_rule)
