"""Compile a list of statements into a straight-line Python function. Its tensor variables are `t0`, `t1` and so on."""

import functools
import re
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

_CACHED_SOURCE_COUNT = 1024
_TENSOR_VARIABLE_PATTERN = re.compile(r"\bt\d+\b")


class Statement(NamedTuple):
    targets: tuple[str, ...]
    expression: str
    is_pure: bool = False  # a pure statement is dropped if nothing uses its targets


class FunctionBuilder:
    """Every value in a statement is a named constant, so functions that differ only in sizes share one compilation."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.constants: dict[str, Any] = {}

    def add_constant(self, value: object) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def build_function(self, parameters: Sequence[str], result: str) -> Callable:
        exec(_compile_function(tuple(parameters), tuple(self.statements), result), self.constants)
        function = self.constants.pop("replay")
        # The interpreter specializes a code object for one dict of globals, so each function needs its own copy.
        function.__code__ = function.__code__.replace()
        return function


@functools.lru_cache(_CACHED_SOURCE_COUNT)
def _compile_function(parameters: tuple[str, ...], statements: tuple[Statement, ...], result: str) -> CodeType:
    reversed_lines = [f"return {result}"]
    live_variables = {*_TENSOR_VARIABLE_PATTERN.findall(result)}
    for targets, expression, is_pure in reversed(statements):
        if is_pure and live_variables.isdisjoint(targets):
            continue
        line = f"{', '.join(targets)} = {expression}" if targets else expression
        dead_variables = {*_TENSOR_VARIABLE_PATTERN.findall(line)} - live_variables
        if dead_variables:  # free each tensor after its last use, so that peak memory does not grow
            reversed_lines.append(f"del {', '.join(sorted(dead_variables))}")
        reversed_lines.append(line)
        live_variables |= dead_variables
    source = "\n    ".join([f"def replay({', '.join(parameters)}):", *reversed(reversed_lines)])
    return compile(source, "<replay>", "exec")
