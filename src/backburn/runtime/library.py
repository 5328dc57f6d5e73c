"""Register operators in `torch.ops.backburn`.

This uses `torch.library.Library` directly, because `torch.library.custom_op` adds about 30 microseconds of CPU overhead
to each pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from backburn.runtime.recording import enable_recording
from backburn.runtime.replay.cache import enable_replay
from backburn.runtime.replay.inlining import is_inlining
from backburn.runtime.replay.tracer import INLINED_OPERATORS
from backburn.runtime.schema import Schema
from backburn.runtime.sharding import ShardingRule

_library = torch.library.Library("backburn", "FRAGMENT")


class Operator[ArgsT: tuple, OutputsT]:
    """A registered operator. Calling it with its `NamedTuple` of arguments is equivalent to dispatching it."""

    def __init__(self, name: str, schema: Schema[ArgsT, OutputsT], tags: Sequence[torch.Tag]) -> None:
        _library.define(f"{name}{schema}", tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.name = name
        self.schema = schema
        self.overload = getattr(torch.ops.backburn, name).default
        self.inline_implementation: Callable[[ArgsT], OutputsT] | None = None

    def __call__(self, args: ArgsT) -> OutputsT:
        if is_inlining() and self.inline_implementation is not None:
            return self.inline_implementation(args)
        return self.schema.unflatten_outputs(self.overload(*self.schema.flatten_args(args)))

    def flatten_function(self, function: Callable[[ArgsT], OutputsT]) -> Callable[..., Any]:
        """Adapt `function` to the flat values that the dispatcher passes and expects."""
        return lambda *values: self.schema.flatten_outputs(function(self.schema.unflatten_args(values)))

    def register_kernel(self, dispatch_key: str, flat_function: Callable[..., Any]) -> None:
        _library.impl(self.name, flat_function, dispatch_key)


SHARDING_RULES: dict[Operator, ShardingRule] = {}


def define_op[ArgsT: tuple, OutputsT](
    name: str,
    args_type: type[ArgsT],
    outputs_type: type[OutputsT],
    implementation: Callable[[ArgsT], OutputsT],
    allocate_outputs: Callable[[ArgsT], OutputsT],
    *,
    sharding_rule: ShardingRule | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Operator[ArgsT, OutputsT]:
    """Register an operator that is opaque to the compiler.

    Args:
        args_type: The `NamedTuple` that declares the arguments. See `runtime.schema`.
        outputs_type: `Tensor`, a `NamedTuple` of optional tensors, or `NoneType`.
        implementation: Computes the outputs. It is replayed, unless it mutates an argument.
        allocate_outputs: Returns uninitialized outputs. It is the fake implementation.
        sharding_rule: Describes how the operator runs on DTensors. It requires dimensions for every tensor argument.
    """
    schema = Schema(args_type, outputs_type)
    for argument in schema.arguments:
        if sharding_rule is not None and argument.schema_type.startswith("Tensor") and argument.dims is None:
            raise TypeError(f"{name} has a sharding rule, so {argument.name} must declare its dimensions")
    op = Operator(name, schema, (torch.Tag.flexible_layout, *tags))
    implementation = enable_recording(name, implementation)
    flat_implementation = INLINED_OPERATORS[op.overload] = op.flatten_function(implementation)
    # A replay would not increment the version counters of mutated arguments.
    is_mutable = any("!" in argument.schema_type for argument in schema.arguments)
    op.inline_implementation = None if is_mutable else implementation
    op.register_kernel(
        "CompositeExplicitAutograd", flat_implementation if is_mutable else enable_replay(flat_implementation)
    )
    torch.library.register_fake(op.overload, op.flatten_function(allocate_outputs), lib=_library)
    if sharding_rule is not None:
        SHARDING_RULES[op] = sharding_rule
    return op


def define_composite_op[ArgsT: tuple, OutputsT](
    name: str, args_type: type[ArgsT], outputs_type: type[OutputsT], implementation: Callable[[ArgsT], OutputsT]
) -> Operator[ArgsT, OutputsT]:
    """Register an operator that calls other operators. The compiler traces those without reading its Python."""
    op = Operator(name, Schema(args_type, outputs_type), ())
    op.register_kernel("CompositeImplicitAutograd", op.flatten_function(implementation))
    return op
