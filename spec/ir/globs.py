"""`only=`: which arrays a path, a glob or a list of them stands for."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from isolayer.spec.errors import SpecError

Only: TypeAlias = str | Iterable[str] | None
_MOST_LISTED = 12


def chosen(only: Only, names: Mapping[str, Iterable[str]], function: str, what: str) -> list[str]:
    """The keys of `names` that have a path which matches, or which lies in a layer that does.

    `*` stands for any text, dots included.
    """
    if only is None:
        return [*names]
    patterns = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise SpecError(
            f'{function} takes paths for only=, as in only="layers.0" or "*.query", or a list.'
        )
    below: dict[str, set[str]] = defaultdict(set)
    for key, paths in names.items():
        for path in paths:
            parts = path.split(".")
            for end in range(len(parts) + 1):
                below[".".join(parts[:end])].add(key)
    found: set[str] = set()
    for pattern in patterns:
        if pattern in below:
            places = [pattern]
        else:
            places = [*filter(re.compile(fnmatch.translate(pattern)).match, below)]
        if not places:
            raise SpecError(f"{function} found no {what} at {pattern!r}. {listed(names)}")
        found.update(*(below[place] for place in places))
    return [key for key in names if key in found]


def listed(paths: Iterable[str]) -> str:
    known = [*paths]
    more = f" and {len(known) - _MOST_LISTED} more" if len(known) > _MOST_LISTED else ""
    return f"There are: {', '.join(known[:_MOST_LISTED])}{more}." if known else "There is none."
