"""The kernels avoid a construct that Triton compiles incorrectly without an error."""

import ast
from pathlib import Path

import backburn as bb


def find_annotated_calls(path):
    functions = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.FunctionDef)]
    for function in functions:
        if not any("jit" in ast.unparse(decorator) for decorator in function.decorator_list):
            continue
        for statement in ast.walk(function):
            if isinstance(statement, ast.AnnAssign) and "constexpr" not in ast.unparse(statement.annotation):
                yield from (f"{path}:{node.lineno}" for node in ast.walk(statement) if isinstance(node, ast.Call))


def test_no_annotated_assignment_calls_a_function():
    """Triton evaluates its value twice, unless it is a constexpr. A second set of mbarriers then aliases a buffer."""
    assert not [location for path in Path(bb.__file__).parent.rglob("*.py") for location in find_annotated_calls(path)]
