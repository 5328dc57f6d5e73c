"""Derive an operator's schema from the `NamedTuple` that declares its arguments.

A field's annotation gives its schema type. A tensor's `Annotated` metadata is either `MUTATED` or the description of
its dimensions that the operator's sharding rule reads. A field that is itself a `NamedTuple` is flattened, since the
dispatcher has no nested arguments.
"""

import types
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

MUTATED = "mutated"

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.device: "Device",
}


class Argument(NamedTuple):
    """One argument of the flattened schema."""

    name: str
    schema_type: str
    dims: Any  # the `Annotated` metadata, or None


def _is_named_tuple_type(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, tuple) and hasattr(annotation, "_fields")


def _get_schema_type(annotation: Any) -> str:
    origin = get_origin(annotation)
    if origin is Literal:
        return _SCHEMA_TYPES[type(get_args(annotation)[0])]
    if origin in (typing.Union, types.UnionType):
        (required_type,) = (member for member in get_args(annotation) if member is not types.NoneType)
        return _get_schema_type(required_type) + "?"
    if origin in (list, Sequence):
        return _get_schema_type(get_args(annotation)[0]) + "[]"
    return _SCHEMA_TYPES[annotation]


def get_arguments(args_type: type) -> list[Argument]:
    """Return the flattened arguments that the `NamedTuple` `args_type` declares."""
    arguments = []
    for name, annotation in get_type_hints(args_type, include_extras=True).items():
        if _is_named_tuple_type(annotation):
            arguments += get_arguments(annotation)
            continue
        value_type, metadata = get_args(annotation) if get_origin(annotation) is Annotated else (annotation, None)
        schema_type = _get_schema_type(value_type)
        if metadata == MUTATED:
            arguments.append(Argument(name, schema_type.replace("Tensor", f"Tensor({name}!)"), None))
        else:
            arguments.append(Argument(name, schema_type, metadata))
    return arguments


class _Flattener:
    """Converts between instances of a nested `NamedTuple` and lists of their leaves."""

    def __init__(self, tuple_type: type) -> None:
        self.tuple_type: Any = tuple_type
        annotations = get_type_hints(tuple_type).values()
        self.children = [_Flattener(x) if _is_named_tuple_type(x) else None for x in annotations]

    def flatten(self, values: tuple) -> list:
        leaves: list = []
        for value, child in zip(values, self.children, strict=True):
            if child is None:
                leaves.append(value)
            else:
                leaves.extend(child.flatten(value))
        return leaves

    def unflatten(self, leaves: Iterator) -> Any:
        return self.tuple_type._make([next(leaves) if x is None else x.unflatten(leaves) for x in self.children])


class Schema[ArgsT: tuple, OutputsT]:
    """Converts between an operator's declared types and the flat values that the dispatcher passes.

    `args_type` is a `NamedTuple`. `outputs_type` is `Tensor`, a flat `NamedTuple` of optional tensors, or `NoneType`.
    """

    def __init__(self, args_type: type[ArgsT], outputs_type: type[OutputsT]) -> None:
        self.outputs_type: Any = outputs_type
        self.has_output_tuple = _is_named_tuple_type(outputs_type)
        self.arguments = get_arguments(args_type)
        self.args_flattener = _Flattener(args_type)

    def __str__(self) -> str:
        arguments = ", ".join(f"{argument.schema_type} {argument.name}" for argument in self.arguments)
        if self.has_output_tuple:
            outputs = ", ".join(output.schema_type for output in get_arguments(self.outputs_type))
        else:
            outputs = "Tensor" if self.outputs_type is Tensor else ""
        return f"({arguments}) -> ({outputs})"

    def flatten_args(self, args: ArgsT) -> list:
        return self.args_flattener.flatten(args)

    def unflatten_args(self, values: Sequence) -> ArgsT:
        return self.args_flattener.unflatten(iter(values))

    def flatten_outputs(self, outputs: Any) -> Any:
        return tuple(outputs) if self.has_output_tuple else outputs

    def unflatten_outputs(self, values: Any) -> OutputsT:
        return self.outputs_type(*values) if self.has_output_tuple else values
