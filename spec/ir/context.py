"""Which run, if any, is executing a layer's method in this thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from isolayer.spec.errors import SpecError

if TYPE_CHECKING:
    from isolayer.spec.tracing.run import Run

_RUN: ContextVar[Run | None] = ContextVar("isolayer_run", default=None)


def running() -> Run | None:
    return _RUN.get()


def active_run(user: str) -> Run:
    run = _RUN.get()
    if run is None:
        raise SpecError(
            f"{user} works only inside a model. A spec only describes a layer: "
            'make a model with isolayer.backends.lower(spec, "numpy"), or another backend, '
            "and call that."
        )
    return run


@contextmanager
def entered(run: Run | None) -> Iterator[None]:
    token = _RUN.set(run)
    try:
        yield
    finally:
        _RUN.reset(token)
