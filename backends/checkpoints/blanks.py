"""Makes a model for `load` to fill, whose saved fields take no memory until they are written."""

import functools
import inspect
import itertools
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from typing import Any, TypeGuard

import numpy as np

from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.checkpoints.transfers import Transfer
from isolayer.backends.runtime.models import Place, is_blank, manifest_of, runtime_of, start_of
from isolayer.backends.runtime.setup import BLANK_REQUEST, Outline, rounded
from isolayer.backends.runtime.storage import row_runs, storage_of
from isolayer.spec.ir.dtypes import NAMED_FLOATS
from isolayer.spec.ir.values import Array

_REQUEST: ContextVar[list[Outline]] = ContextVar(BLANK_REQUEST)


class _Request(list[Outline]):
    """The first model adds its root. Standalone files read this too, so it stays a list."""

    def __init__(self, given: Container[str] | None) -> None:
        self.given = given


def is_maker(given: object) -> TypeGuard[Callable[[], Any]]:
    """A model is callable too, as are a spec and a framework's own module."""
    return isinstance(given, type | functools.partial) or inspect.isroutine(given)


def made_by(make: Callable[[], Any], given: Container[str] | None) -> tuple[Any, bool]:
    """The model, and whether it is blank. The function may have had one ready.

    `given` has the paths that will get values, or is None if all must.
    """
    roots = _Request(given)
    token = _REQUEST.set(roots)
    try:
        model = make()
    finally:
        _REQUEST.reset(token)
    manifest = manifest_of(model)
    if roots and manifest.outline is not roots[0]:
        raise CheckpointError(
            "the function given to load must return the first model that it makes, since that "
            "one has no values yet. Make any other model outside it."
        )
    return model, bool(roots)


def draw(path: str, place: Place, problems: Problems) -> None:
    """Gives a field that the checkpoint lacks the values that it would have been made with."""
    initial, held = _initial(place), runtime_of(place.module).to_numpy(place.array)
    is_held = getattr(start_of(place), "is_held", False)  # a standalone file may be older
    if not _is_rounded(held, initial) if is_held else np.any(held):
        problems.add("Changed while the model was blank (change it after the load)", path)
        return
    mask = _initial(place._replace(name=place.slot.mask)) if place.slot.mask else None
    transfer = Transfer(place, initial, mask)
    transfer.check(f"the initial value of {path}", problems)
    storage_of(place.module).write(place, transfer.blocks())


def _is_rounded(held: Array, initial: Any) -> bool:
    """Whether only casts lie between the two. The function may have made several."""
    if held.shape != initial.shape:
        return False
    if held.dtype.kind in "biu":
        return np.array_equal(held, initial)

    def is_by(route: Iterable[str]) -> bool:
        for rows in row_runs(held.shape):
            cast = functools.reduce(rounded, route, initial[rows]).astype(held.dtype)
            if not np.array_equal(cast, held[rows], equal_nan=True):
                return False
        return True

    routes = (itertools.permutations(NAMED_FLOATS, count) for count in range(3))
    with np.errstate(over="ignore"):
        return any(map(is_by, itertools.chain(*routes)))


def _initial(place: Place) -> Array | None:
    start = start_of(place)
    return None if start is None else start.values()


def mark_filled(places: Iterable[Place]) -> None:
    for place in filter(is_blank, places):
        manifest = place.module._manifest
        manifest.starts = tuple(x for x in manifest.starts if x.name != place.name)
