"""Read the source of a module class, to find how it uses its attention mask, `AttentionInterface` and submodules.

Running the model would need inputs, and weights that may be sharded or on the meta device.
"""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import cast

from torch import nn
from transformers import PreTrainedModel

_MASK_FACTORY = re.compile(r"create_\w*(causal|bidirectional)\w*_mask|create_masks_for_generate")
_MASK_PARAMETER = re.compile(r"\w*(attention|attn|causal)_mask|mask")
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
# The attributes of a `ModelMask`, and of a dict that has one for each layer type.
_MASK_ATTRIBUTES = ("shape", "ndim", "get", "items", "keys", "values")


def _cache[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`functools.cache` with the signature of `function`, since mypy does not consider a module class hashable."""
    return cast(Callable[P, T], functools.cache(function))


@_cache
def creates_masks(module_class: type[nn.Module]) -> bool:
    """Return whether the class calls one of transformers' functions that return a `ModelMask`."""
    return any(map(_calls_mask_factory, _get_methods(module_class)))


@_cache
def uses_mask_as_tensor(module_class: type[nn.Module], receives_mask: bool) -> bool:
    """Return whether `forward` may apply a tensor operation to a mask that it creates or, if so specified, receives."""
    for forward in _get_methods(module_class):
        if forward.__name__ != "forward":
            continue
        parameters = inspect.signature(forward).parameters
        mask_names = {name for name in parameters if receives_mask and _MASK_PARAMETER.fullmatch(name)}
        if (mask_names or creates_masks(module_class)) and _MaskTracker(module_class, forward, mask_names).run():
            return True
    return False


@_cache
def find_interface_keywords(module_class: type[nn.Module]) -> frozenset[str] | None:
    """Return the keywords that the class passes to its `AttentionInterface` function, or None if it calls none."""
    calls = []
    for method in _get_methods(module_class):
        if _REGISTRY not in method.__code__.co_names or (tree := parse_function(method)) is None:
            continue
        variables = {
            ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            for node in ast.walk(tree)
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value and _REGISTRY in ast.unparse(node.value)
        }
        calls += [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in variables]
    return frozenset(keyword.arg for call in calls for keyword in call.keywords if keyword.arg) if calls else None


@_cache
def has_sdpa_branch(module_class: type[nn.Module]) -> bool:
    """Return whether a method compares the implementation with "sdpa", and so has a branch for all other names."""
    for method in _get_methods(module_class):
        if "_attn_implementation" in method.__code__.co_names and (tree := parse_function(method)) is not None:
            comparisons = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Compare))
            if any("_attn_implementation" in text and "'sdpa'" in text for text in comparisons):
                return True
    return False


@_cache
def bypasses_child(module_class: type[nn.Module], child_name: str) -> bool:
    """Return whether the class reads the `weight` of a submodule, and never calls that submodule."""
    trees = [parse_function(method) for method in _get_methods(module_class) if child_name in method.__code__.co_names]
    text = "".join(ast.unparse(tree) for tree in trees if tree is not None)
    return f"self.{child_name}.weight" in text and f"self.{child_name}(" not in text


@_cache
def compute_forward_digest(module_class: type[nn.Module]) -> str | None:
    """Return a digest of the statements of `forward` that ignores its docstring, comments and formatting."""
    forward = module_class.forward
    tree = parse_function(forward) if inspect.isfunction(forward) and not hasattr(forward, "__wrapped__") else None
    if tree is None or not isinstance(definition := tree.body[0], ast.FunctionDef):
        return None
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:16]


def _get_methods(module_class: type[nn.Module]) -> list[FunctionType]:
    """Return the methods that run in a forward pass, including overridden ones, which `super()` may call."""
    return [
        function
        for base in module_class.__mro__
        if issubclass(base, nn.Module) and base not in PreTrainedModel.__mro__
        for name, attribute in vars(base).items()
        if name != "__init__" and (function := _unwrap_function(attribute)) is not None
    ]


def _unwrap_function(value: object) -> FunctionType | None:
    function = inspect.unwrap(value) if isinstance(value, (FunctionType, staticmethod)) else None
    return function if isinstance(function, FunctionType) else None


def _calls_mask_factory(function: FunctionType) -> bool:
    return any(map(_MASK_FACTORY.fullmatch, function.__code__.co_names))


@_cache
def parse_function(function: FunctionType | CodeType) -> ast.Module | None:
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None


class _MaskTracker(ast.NodeVisitor):
    """A flow analysis of the variables that may hold a `ModelMask`, in one function and in those that it calls."""

    def __init__(
        self,
        module_class: type[nn.Module],
        function: FunctionType,
        mask_names: set[str],
        callers: tuple[FunctionType, ...] = (),
    ) -> None:
        self.module_class = module_class
        self.function = function
        self.mask_names = mask_names
        self.call_stack = (*callers, function)
        self.eager_flags: set[str] = set()
        self.has_tensor_use = False

    def run(self) -> bool:
        """Return whether the function uses a mask as a tensor, or may do so because its source is unavailable."""
        if (tree := parse_function(self.function)) is None:
            return bool(self.mask_names) or _calls_mask_factory(self.function)
        self.visit(tree)
        return self.has_tensor_use

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        names_before = self.mask_names
        names_after: set[str] = set()
        for branch in [node.orelse] if self._requires_eager(node.test) else [node.body, node.orelse]:
            self.mask_names = set(names_before)
            for statement in branch:
                self.visit(statement)
            names_after |= self.mask_names
        self.mask_names = names_after

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        if self._requires_eager(node.value):
            self.eager_flags.add(ast.unparse(node.targets[0]))
        if self._is_mask(node.value):
            for target in node.targets:
                for element in target.elts if isinstance(target, ast.Tuple) else [target]:
                    self.mask_names.add(ast.unparse(element.value if isinstance(element, ast.Subscript) else element))

    def visit_DictComp(self, node: ast.DictComp) -> None:
        for generator in node.generators:
            match generator:
                case ast.comprehension(ast.Tuple([_, value]), ast.Call(ast.Attribute(masks, "items"))) if self._is_mask(
                    masks
                ):
                    self.mask_names.add(ast.unparse(value))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        match node.func:
            case ast.Attribute(value, "to") if "device" in ast.unparse(node) and "dtype" not in ast.unparse(node):
                return self.visit(value)
        self.generic_visit(node)
        mask_indices = [index for index, argument in enumerate(node.args) if self._is_mask(argument)]
        mask_keywords = {keyword.arg for keyword in node.keywords if keyword.arg and self._is_mask(keyword.value)}
        callee_name = ast.unparse(node.func)
        callee = self._resolve_callee(node.func)
        if callee_name == "isinstance":
            self.has_tensor_use |= bool(mask_indices) and "Tensor" in ast.unparse(node.args[1])
        elif callee_name.startswith(("torch.", "nn.", "F.")) and "checkpoint" not in callee_name:
            self.has_tensor_use |= bool(mask_indices or mask_keywords)
        elif callee is not None and callee not in self.call_stack and callee.__module__ != "transformers.masking_utils":
            parameters = [name for name in inspect.signature(callee).parameters if name != "self"]
            mask_names = mask_keywords | {name for index, name in enumerate(parameters) if index in mask_indices}
            if mask_names or _calls_mask_factory(callee):
                self.has_tensor_use |= _MaskTracker(self.module_class, callee, mask_names, self.call_stack).run()

    def generic_visit(self, node: ast.AST) -> None:
        self.has_tensor_use |= any(map(self._is_mask, _get_tensor_operands(node)))
        super().generic_visit(node)

    def _requires_eager(self, node: ast.expr) -> bool:
        """Return whether the condition `node` is False unless the implementation is "eager"."""
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
            return any(map(self._requires_eager, node.values))
        if isinstance(node, ast.Name):
            return node.id in self.eager_flags
        return isinstance(node, ast.Compare) and ast.unparse(node).endswith("._attn_implementation == 'eager'")

    def _is_mask(self, node: ast.expr | None) -> bool:
        """Return whether `node` may be a mask, a collection of masks, or a function that creates one."""
        match node:
            case ast.Name(name):
                return name in self.mask_names or bool(_MASK_FACTORY.fullmatch(name))
            case ast.Subscript(value) | ast.NamedExpr(value=value) | ast.DictComp(value=value):
                return self._is_mask(value)
            case ast.Call(ast.Attribute(value, "get" | "to")):
                return self._is_mask(value)
            case ast.Call(function):
                callee = self._resolve_callee(function)
                return self._is_mask(function) or (callee is not None and _calls_mask_factory(callee))
            case ast.IfExp(body=body, orelse=orelse):
                return self._is_mask(body) or self._is_mask(orelse)
            case ast.Dict(values=values) | ast.List(values) | ast.Tuple(values):
                return any(map(self._is_mask, values))
        return False

    def _resolve_callee(self, node: ast.expr) -> FunctionType | None:
        """Return the global function or the method that `node` names. A submodule is analyzed by its own class."""
        match node:
            case ast.Name(name):
                return _unwrap_function(self.function.__globals__.get(name))
            case ast.Attribute(ast.Name("self"), name):
                return _unwrap_function(inspect.getattr_static(self.module_class, name, None))
        return None


def _get_tensor_operands(node: ast.AST) -> list[ast.expr]:
    """Return the operands of `node` that a `ModelMask` cannot be."""
    match node:
        case ast.Attribute(value, name) if name not in _MASK_ATTRIBUTES:
            return [value]
        case ast.Subscript(value, ast.Slice() | ast.Tuple()) | ast.UnaryOp(ast.Invert() | ast.USub(), value):
            return [value]
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [left, right]
        case ast.Compare(left, [operator, *_], others) if not isinstance(
            operator, (ast.Is, ast.IsNot, ast.In, ast.NotIn)
        ):
            return [left, *others]
    return []
