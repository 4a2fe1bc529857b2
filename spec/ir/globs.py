"""`only=`: which arrays a path, a glob or a list of them stands for."""

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from isolayer.spec.errors import SpecError

Only: TypeAlias = str | Iterable[str] | None
_MOST_LISTED = 12


def chosen(
    only: Only,
    paths: Mapping[str, Sequence[str]],
    function: str,
    what: str,
    aliases: Mapping[str, str] | None = None,
) -> list[str]:
    """The keys of `paths` with a path that matches, or that lies in a layer which does.

    `*` stands for any text, dots included. `aliases` has the first path of each other place of a
    shared layer. Those places count only for a pattern that would otherwise match nothing.
    """
    if only is None:
        return [*paths]
    patterns = [only] if isinstance(only, str) or not isinstance(only, Iterable) else list(only)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise SpecError(
            f'{function} takes paths for only=, as in only="layers.0" or "*.query", or a list.'
        )
    by_first = _keys_below(paths, lambda path: [path])
    by_any = functools.cache(lambda: _keys_below(paths, _spellings(aliases or {})))
    found: set[str] = set()
    for pattern in patterns:
        keys = _matching(pattern, by_first) or _matching(pattern, by_any())
        if not keys:
            known = listed(each[0] for each in paths.values())
            raise SpecError(f"{function} found no {what} at {pattern!r}. {known}")
        found |= keys
    return [key for key in paths if key in found]


def listed(paths: Iterable[str]) -> str:
    known = [*paths]
    more = f" and {len(known) - _MOST_LISTED} more" if len(known) > _MOST_LISTED else ""
    return f"There are: {', '.join(known[:_MOST_LISTED])}{more}." if known else "There is none."


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def _keys_below(
    paths: Mapping[str, Sequence[str]], spellings: Callable[[str], Iterable[str]]
) -> dict[str, set[str]]:
    below = defaultdict(set)
    for key, own in paths.items():
        for path in (spelling for each in own for spelling in spellings(each)):
            for prefix in _prefixes(path):
                below[prefix].add(key)
    return dict(below)


def _matching(pattern: str, below: Mapping[str, set[str]]) -> set[str]:
    if pattern in below:
        return below[pattern]
    places = filter(re.compile(fnmatch.translate(pattern)).match, below)
    return {key for place in places for key in below[place]}


def _spellings(aliases: Mapping[str, str]) -> Callable[[str], list[str]]:
    others = defaultdict(list)
    for alias, first in aliases.items():
        others[first].append(alias)

    def spellings(path: str, used: tuple[str, ...] = ()) -> list[str]:
        """`used` ends the search in a model whose modules refer to each other."""
        found = [path]
        for first in _prefixes(path)[1:]:
            for alias in () if first in used else others.get(first, ()):
                found += spellings(alias + path.removeprefix(first), (*used, first))
        return found

    return spellings
