"""Keep the result of a symbolic proof on its module, since `torch.compile` cannot trace the proof itself."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from backburn.fusion.subclass import is_call_observed

_ATTRIBUTE = "_backburn_proof"

# It returns a result of plain values, and the dotted paths of the attributes on which that depends.
type Prover[ResultT] = Callable[[Any], tuple[ResultT, Iterable[str]]]


def get_proof[ResultT](module: nn.Module, prove: Prover[ResultT]) -> ResultT:
    """Return the result of `prove(module)`. The compiler reads the last eager result, and guards on its attributes."""
    if not torch.compiler.is_compiling():
        return _update_proof(module, prove)
    stored_proof = getattr(module, _ATTRIBUTE, None)
    if stored_proof is not None:
        result, attributes = stored_proof
        if all(_describe_path(module, path) == description for path, description in attributes):
            return result
    return torch.compiler.disable(_update_proof)(module, prove)


def _update_proof[ResultT](module: nn.Module, prove: Prover[ResultT]) -> ResultT:
    result, paths = prove(module)
    vars(module)[_ATTRIBUTE] = result, tuple((path, _describe_path(module, path)) for path in paths)
    return result


def _describe_path(module: nn.Module, path: str) -> object:
    value: object = module
    for name in path.split("."):
        value = getattr(value, name, None)
    if isinstance(value, nn.Module):
        return type(value).__name__, is_call_observed(value)
    return value if isinstance(value, (int, float, str)) else value is None
