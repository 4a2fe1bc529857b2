"""Finds the writes in a method that would mean something else in NumPy.

A write here changes one tensor alone. In NumPy it would also change the views of that array, and
`x += y` whatever else holds `x`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from isolayer.spec.errors import Line, current_line

if TYPE_CHECKING:
    from isolayer.spec.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
_UNREAD = (
    "nothing reads what this line writes. Tensors have no views, and `x += y` only rebinds `x`: "
    "a write reaches neither the tensor that a view came from, nor a list that holds it, nor the "
    "caller. Write to the tensor that you go on to use, or return the result."
)
_STALE = (
    "this write does not reach the tensor that {} reads, as it would in NumPy, where the two share "
    "memory. Take the view after the write, or take ops.copy of it to keep the old values."
)


class _Region(NamedTuple):
    """Some entries of a tensor."""

    whole: object
    key: tuple[object, ...]

    def is_disjoint_from(self, other: _Region | None) -> bool:
        if other is None or other.whole is not self.whole:
            return False
        pairs = [*zip(self.key, other.key, strict=False)]
        if self.key[:1] == other.key[:1] == (...,):  # then they count axes from the end
            pairs = [*zip(self.key[::-1], other.key[::-1], strict=False)]
        for own, theirs in pairs:
            if any(entry is None or entry is ... for entry in (own, theirs)):
                return False
            first, second = _span(own), _span(theirs)
            if first and second and (first.stop <= second.start or second.stop <= first.start):
                return True
        return False


def _span(entry: object) -> slice | None:
    """The positions that an index may take, if it counts from the start by fixed numbers."""
    if isinstance(entry, int):
        return slice(entry, entry + 1) if entry >= 0 else None
    if not isinstance(entry, slice) or entry.step is not None:
        return None
    ends = entry.start, entry.stop
    if not all(end is None or (isinstance(end, int) and end >= 0) for end in ends):
        return None
    return slice(entry.start or 0, float("inf") if entry.stop is None else entry.stop)


@dataclass(eq=False)
class History:
    """The writes to one tensor. Its views share the list."""

    writes: list[tuple[Line, _Region | None]] = field(default_factory=list)
    seen: int = 0  # how many of them its values have
    region: _Region | None = None  # if it is only a part
    unread: frozenset[Line] = frozenset()


@dataclass
class WriteLog:
    """Which lines of one method write, and whether each write is read, over all its traces."""

    is_read: dict[Line, bool] = field(default_factory=dict)
    # By the line of a write, that of a read which missed it.
    stale: dict[Line, Line | None] = field(default_factory=dict)

    def mistakes(self) -> Iterator[tuple[Line, str]]:
        for line, is_read in self.is_read.items():
            if not is_read:
                yield line, _UNREAD
            elif line in self.stale:
                yield line, _STALE.format(self.stale[line])


def _history(tensor: Tensor) -> History:
    tensor.history = tensor.history or History()
    return tensor.history


def _as_tuple(key: object) -> tuple[object, ...]:
    return key if isinstance(key, tuple) else (key,)


def is_basic(key: object) -> bool:
    """Whether NumPy gives a view for it. An array or a list of indices gives a copy."""
    return not any(hasattr(entry, "__len__") for entry in _as_tuple(key))


def note_read(tensor: Tensor) -> None:
    history, log = tensor.history, tensor.run.writes
    if history is None:
        return
    log.is_read.update(dict.fromkeys(history.unread, True))
    for line, region in history.writes[history.seen :]:
        if not (region and region.is_disjoint_from(history.region)):
            log.stale.setdefault(line, current_line())
    history.unread, history.seen = frozenset(), len(history.writes)


def note_view(view: Tensor, base: Tensor, region: _Region | None = None) -> Tensor:
    shared = _history(base)
    view.history = History(shared.writes, shared.seen, shared.region or region)
    return view


def note_part(part: Tensor, base: Tensor, key: object) -> None:
    note_view(part, base, _Region(_history(base), _as_tuple(key)))


def rebound(tensor: Tensor, line: Line, compute: Callable[[], Tensor]) -> Tensor:
    """The result of `x += y`. That it reads `x` does not show that anyone needs `x`."""
    history = _history(tensor)
    earlier, history.unread = history.unread, frozenset()
    result = compute().handle()
    history.unread, result.history = earlier, History(unread=earlier | {line})
    tensor.run.writes.is_read.setdefault(line, False)
    return result


def overwritten(tensor: Tensor, key: object, line: Line, compute: Callable[[], Tensor]) -> Tensor:
    """What `x[key] = y` makes of `x`."""
    result, history = rebound(tensor, line, compute), _history(tensor)
    region = history.region or (_Region(history, _as_tuple(key)) if is_basic(key) else None)
    history.writes.append((line, region))
    history.seen, history.unread = len(history.writes), _history(result).unread
    result.history = history
    return result


def gives_views(function: _Function) -> _Function:
    """Marks an op for which NumPy gives a view of its first argument, or several that lie apart."""

    @functools.wraps(function)
    def op(x: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(x, *args, **kwargs)
        if not hasattr(x, "history"):
            return result
        if not isinstance(result, tuple):
            return note_view(result.handle(), x)
        pieces = enumerate(result)
        return tuple(note_view(y.handle(), x, _Region(result, (at,))) for at, y in pieces)

    return cast(_Function, op)
