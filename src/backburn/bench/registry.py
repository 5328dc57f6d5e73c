"""The list of all benchmark cases. To benchmark a new operator, add its module's `CASES` here."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from backburn.bench import adapters, attention, decoding, fp8, layers, losses, mlp, models, moe, ring, rotary
from backburn.bench.case import Case
from backburn.bench.runner import IsolatedCase
from backburn.bench.steps import suites as steps

CASES: list[Case | IsolatedCase] = [
    *steps.CASES,
    *attention.CASES,
    *adapters.CASES,
    *decoding.CASES,
    *layers.CASES,
    *fp8.CASES,
    *models.CASES,
    *ring.CASES,
    *losses.CASES,
    *mlp.CASES,
    *moe.CASES,
    *rotary.CASES,
]


def _is_match(case: Case | IsolatedCase, pattern: str) -> bool:
    return fnmatchcase(case.suite, pattern) or fnmatchcase(case.full_name, pattern)


def select_cases(patterns: Sequence[str]) -> list[Case | IsolatedCase]:
    """Return the cases whose suite or `suite/name` matches one of the glob `patterns`, or all if there are none."""
    for pattern in patterns:
        if not any(_is_match(case, pattern) for case in CASES):
            suites = ", ".join(dict.fromkeys(case.suite for case in CASES))
            raise ValueError(f"no case matches {pattern!r}; the suites are {suites}")
    return [case for case in CASES if not patterns or any(_is_match(case, pattern) for pattern in patterns)]
