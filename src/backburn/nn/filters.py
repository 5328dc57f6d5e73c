"""Select modules by shell patterns for their names, or by a predicate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from torch.nn import Module

type ModulePredicate[ModuleT] = Callable[[str, ModuleT], bool]
type ModuleFilter[ModuleT] = str | Iterable[str] | ModulePredicate[ModuleT] | None


def select_modules[ModuleT: Module](
    argument_name: str, module_filter: ModuleFilter[ModuleT], names: Mapping[ModuleT, Sequence[str]], kind: str
) -> set[ModuleT]:
    """Return the modules that `module_filter` matches under any of their `names`. Errors call a module `kind`."""
    if module_filter is None:
        return set()
    if callable(module_filter):
        predicate = module_filter
    else:
        all_names = [name for aliases in names.values() for name in aliases]
        predicate = _make_pattern_predicate(argument_name, module_filter, all_names, kind)
    return {module for module, aliases in names.items() if any(predicate(name, module) for name in aliases)}


def _matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `pattern` matches the module `name` or one of its parent modules."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _make_pattern_predicate(
    argument_name: str, value: str | Iterable[str], names: list[str], kind: str
) -> ModulePredicate[Module]:
    """Return a predicate for the patterns in `value`, each of which must match at least one of `names`."""
    patterns = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument_name} must be name patterns or a function, got {type(pattern).__name__}")
        if not any(_matches_pattern(name, pattern) for name in names):
            examples = [name for name in names if name][:3]
            raise ValueError(f"{argument_name} has {pattern!r}, which matches no {kind}; the first ones are {examples}")
    return lambda name, _: any(_matches_pattern(name, pattern) for pattern in patterns)
