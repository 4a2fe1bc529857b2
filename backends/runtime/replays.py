"""What lets the second pass of a checkpoint see the buffers and draws that its first pass saw."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from isolayer.spec.errors import SpecError


class Replay:
    """One pass through a checkpoint. A read is known by its source, and the writes before it."""

    def __init__(self, outer: Self | None, first: Self | None = None) -> None:
        self.outer: Self | None = outer
        self._is_repeat = first is not None
        self._reads: dict[tuple[Hashable, int], Any] = first._reads if first else {}
        self._writes: Counter[Hashable] = Counter()
        self.graph: Any = None  # that it is traced into, where a framework has those

    @property
    def is_repeat(self) -> bool:
        return self._is_repeat or bool(self.outer and self.outer.is_repeat)

    def read(self, source: Hashable, now: Callable[[], Any]) -> Any:
        key = source, self._writes[source]
        if key not in self._reads:
            if self._is_repeat:
                raise SpecError(
                    "ops.checkpoint: its second pass draws or reads what its first did not. "
                    "Leave the model as it is until the backward pass has run."
                )
            self._reads[key] = self.outer.read(source, now) if self.outer else now()
        return self._reads[key]

    def knows(self, source: Hashable) -> bool:
        """Whether this pass has read it or written to it."""
        return (source, 0) in self._reads or self._writes[source] > 0

    def note_write(self, source: Hashable) -> None:
        self._writes[source] += 1
        if self.outer:
            self.outer.note_write(source)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _REPLAY.set(self)
        try:
            yield
        finally:
            _REPLAY.reset(token)


_REPLAY: ContextVar[Replay | None] = ContextVar("replay", default=None)


def current_replay() -> Replay | None:
    return _REPLAY.get()


def skips_write(replay: Replay | None, source: Hashable) -> bool:
    """Call it once for each write. A second pass makes none."""
    if replay:
        replay.note_write(source)
    return bool(replay and replay.is_repeat)
