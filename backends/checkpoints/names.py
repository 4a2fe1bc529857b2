"""Takes each name in a checkpoint to a path of the model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.spec.ir.values import Array

Transform: TypeAlias = Callable[[Array], Any]
Target: TypeAlias = str | tuple[str, Transform] | None
Rename: TypeAlias = Mapping[str, Target] | Callable[[str], Target]

_BAD_RENAME = "Not renamed (rename gives a path, a pair of a path and a function, or None)"
_SAMPLE = 50


class Origin(NamedTuple):
    name: str
    transform: Transform | None

    def label(self, path: str) -> str:
        return path if self.name == path else f"{path} (from {self.name})"


def origins(names: Iterable[Any], rename: Rename | None, problems: Problems) -> dict[str, Origin]:
    """Where the values for each path come from."""
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise CheckpointError(f"rename is a {type(rename).__name__}. Give a dict or a function.")
    found: dict[str, Origin] = {}
    for name in names:
        target: Any
        try:
            target = rename(name) if callable(rename) else (rename or {}).get(name, name)
        except Exception as error:
            problems.add(_BAD_RENAME, str(name), error)
            continue
        if target is None:
            continue
        is_pair = isinstance(target, tuple) and len(target) == 2 and callable(target[1])
        path, transform = target if is_pair else (target, None)
        if not isinstance(path, str):
            problems.add(_BAD_RENAME, f"{name} became {target!r}")
        elif path in found:
            heading = "Given twice (rename one of the two to None)"
            problems.add(heading, f"{path}, by both {found[path].name} and {name}")
        else:
            found[path] = Origin(name, transform)
    return found


def stream_path(name: str, rename: Rename | None) -> str:
    """Where a random stream goes. It stays unless `rename`, written for arrays, gives a path."""
    try:
        target = rename(name) if callable(rename) else (rename or {}).get(name)
    except Exception:
        return name
    path = target[0] if isinstance(target, tuple) and target else target
    return path if isinstance(path, str) else name


def prefix_hints(extra: list[str], missing: Collection[str]) -> list[str]:
    """The change of prefix that would match up the most names, if it matches many."""
    starts = defaultdict(list)
    for path in missing:
        for start, rest in _splits(path):
            starts[rest].append(start)
    sample = extra[:_SAMPLE]
    votes = Counter(
        (old, new) for name in sample for old, rest in _splits(name) for new in starts[rest]
    )
    if not votes or 2 * max(votes.values()) <= min(len(sample), len(missing)):
        return []
    old, new = min(votes, key=lambda pair: (-votes[pair], len("".join(pair))))
    code = f"name.removeprefix({old!r})" if old else "name"
    if new:
        code = f"{new!r} + {code}"
    return [f"The names differ by a prefix. Try rename=lambda name: {code}"]


def _splits(name: str) -> Iterator[tuple[str, str]]:
    yield "", name
    for index, character in enumerate(name, 1):
        if character == ".":
            yield name[:index], name[index:]
