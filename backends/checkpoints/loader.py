"""`load`. It reads a checkpoint twice: once to check all of it, and once to write it.

So it changes everything or nothing, and yet never holds a second copy of the model.
"""

import contextlib
import os
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from isolayer.backends.checkpoints import files, names, transfers
from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.checkpoints.files import Contents, Stored, Unreadable
from isolayer.backends.checkpoints.names import Origin, Rename
from isolayer.backends.checkpoints.transfers import Transfer, Values
from isolayer.backends.runtime import edits
from isolayer.backends.runtime.models import Place, inventory, manifest_of, runtime_of
from isolayer.backends.runtime.storage import editable, row_runs, storage_of
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import as_numpy, join

_Model = TypeVar("_Model")
_OTHER_LAYER = (
    "From a spec's layer on one side and the framework's own on the other, whose layouts may "
    "differ (have rename give a transform, or None)"
)
_SPOOL_BYTES = 2**24  # beyond this, transformed arrays wait in a temporary file


def load(
    model: _Model,
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any],
    strict: bool = True,
    rename: Rename | None = None,
) -> _Model:
    """The model with the values of a safetensors file, or of a dict of arrays by path.

    Use the result: on JAX it is a new model, and elsewhere the same one, written in place.
    `strict=False` lets paths be missing. `rename` is a dict or a function that takes a name in the
    checkpoint to a path, to `(path, transform)`, or to None to skip it. If anything does not fit,
    one `CheckpointError` lists it all, and the model is unchanged.

    >>> model = lower(layers.Dense(2, 1), "numpy")
    >>> model = load(model, {"weight": [[1.0], [2.0]], "b": [0.5]}, rename={"b": "bias"})
    >>> model([1, 1])
    array([3.5])
    """
    manifest_of(model)  # which refuses anything but a model
    if not isinstance(strict, bool | np.bool_):
        raise CheckpointError(
            f"strict is a {type(strict).__name__}. Give True or False, and pass a mapping of "
            "names as rename=."
        )
    loaded = editable(model)
    with contextlib.ExitStack() as stack:
        if isinstance(path_or_dict, Mapping):
            source, contents = "the dict", Contents(path_or_dict, {})
        else:
            path = files.as_path(path_or_dict, "Give a file's name, or a dict of arrays by path.")
            source, contents = str(path), stack.enter_context(files.opened(path))
        spool = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
        summary = f"cannot load {source} into {type(model).__name__}, which is unchanged."
        try:
            plan = _Planner(loaded, spool).plan(contents, strict, rename, summary)
        except OSError as error:
            raise CheckpointError(f"{summary} {files.reason(error)}.") from error
        try:
            with _uninterrupted():
                for transfer in plan:
                    storage_of(transfer.place.module).write(transfer.place, transfer.blocks())
        except OSError as error:
            raise CheckpointError(
                f"{source} was readable, but no longer is: {files.reason(error)}. "
                + ("The model is partly loaded, so load it again." if loaded is model else "")
            ) from error
    return loaded


class _Planner:
    """Finds and checks the values for each array, and changes nothing."""

    def __init__(self, model: object, spool: IO[bytes]) -> None:
        self._spool, self._problems = spool, Problems()
        self._inventory = inventory(model)
        found = self._inventory.places
        self._places = {
            path: place for path, place in found.items() if place.slot.role != "constant"
        }

    def plan(
        self, contents: Contents, strict: bool, rename: Rename | None, summary: str
    ) -> list[Transfer]:
        problems = self._problems
        for path, place in self._places.items():
            if obstacle := _obstacle(place, writing=True):
                problems.add("Cannot be written", f"{path} {obstacle}")
        problems.raise_any(summary)

        origins = names.origins(contents.entries, rename, problems)
        # A misspelt key would leave a square weight untransposed.
        for name, target in rename.items() if isinstance(rename, Mapping) and strict else ():
            if isinstance(target, tuple) and name not in contents.entries:
                problems.add("Has a transform in rename, but is not in the checkpoint", name)
        fields = {path: place for path, place in self._places.items() if place.slot.is_field}
        origins, repeated = self._by_first_path(origins)
        unmatched = self._compare_names(origins, fields, strict, contents.added)
        labels = {path: origins[path].label(path) for path in fields if path in origins}
        given = self._streams(contents.streams, rename)
        for path, label in labels.items():
            values = self._read(contents.entries[origins[path].name], origins[path], label)
            if values is not None and transfers.fits(values, fields[path], label, problems):
                given[path] = values
        for path, origin in repeated:
            if path in given:
                self._compare_values(path, given[path], contents.entries[origin.name], origin)
        kept = {path: place for path, place in fields.items() if path not in given}
        if blanks := [path for path, p in kept.items() if _obstacle(p, writing=False)]:
            for path in blanks:
                problems.add("Given no values, and has none of its own", path)
            problems.raise_any(summary)
        self._set_aside_aliases(given)

        plan = {}
        for path, place in self._places.items():
            if place.slot.mask:  # even a weight that is kept must obey its mask
                mask = given.get(join(path.rpartition(".")[0], place.slot.mask))
                plan[path] = Transfer(place, given.get(path), mask)
            elif path in given:
                plan[path] = Transfer(place, given[path], None)
            if path in given:
                plan[path].check(labels.get(path, path), problems)
        problems.raise_any(summary)
        for message in unmatched:
            warn_of_model(message)
        for path, transfer in plan.items():
            if transfer.values is not None and transfer.place.slot.role == "trainable":
                edits.warn_of_codes(labels[path], transfer.values.dtype.name)
            if transfer.drops_values():
                edits.warn_of_missing_mask(labels[path])
        return list(plan.values())

    def _by_first_path(
        self, origins: Mapping[str, Origin]
    ) -> tuple[dict[str, Origin], list[tuple[str, Origin]]]:
        """A shared layer may come under any of its paths. The second result has the repeats."""
        firsts: dict[str, Origin] = {}
        repeated = []
        for path, origin in origins.items():
            first = self._inventory.first_path(path)
            first = first if first in self._places else path
            if firsts.setdefault(first, origin) is not origin:
                repeated.append((first, origin))
        return firsts, repeated

    def _compare_values(self, path: str, values: Values, entry: Any, origin: Origin) -> None:
        others = self._read(entry, origin, origin.label(path))
        if others is not None and not _are_equal(values, others):
            heading = "Shared in the model, but given different values (rename one to None)"
            self._problems.add(heading, origin.label(path))

    def _compare_names(
        self,
        origins: Mapping[str, Origin],
        fields: Mapping[str, Place],
        strict: bool,
        added: Collection[str] | None,
    ) -> list[str]:
        """Gives warnings for what no spec declares, which a checkpoint or a model may lack."""
        missing = [path for path in fields if path not in origins]
        extra = [path for path in origins if path not in fields]
        kept = [path for path in missing if strict and fields[path].is_added]
        skipped = [path for path in extra if origins[path].name in (added or ())]
        for path in missing if strict else ():
            if not fields[path].is_added:
                self._problems.add("Missing (strict=False keeps the model's own values)", path)
        for path in extra:
            if origins[path].name not in (added or ()):
                heading = "Not in the model (rename it to a path, or to None to skip it)"
                self._problems.add(heading, origins[path].label(path))
        for path, origin in origins.items() if added is not None else ():
            is_as_saved = path in fields and origin == (path, None)
            if is_as_saved and fields[path].is_added != (path in (added or ())):
                self._problems.add(_OTHER_LAYER, path)
        self._problems.hints += names.prefix_hints(extra, missing)
        problems = {
            "not in the checkpoint, so the model keeps its own values": kept,
            "not loaded, since this model lacks what had been added to the saved one": skipped,
        }
        return [f"{', '.join(paths)}: {problem}." for problem, paths in problems.items() if paths]

    def _streams(self, streams: Mapping[str, Any], rename: Rename | None) -> dict[str, Values]:
        given: dict[str, Values] = {}
        for layer, words in streams.items():
            path = names.stream_path(join(layer, STREAM), rename)
            label = f"the stream of {layer or 'the model'}"
            is_three = isinstance(words, list) and len(words) == 3
            if not (is_three and all(type(word) is int and 0 <= word < 2**32 for word in words)):
                line = f"{label} is not three unsigned 32-bit words"
                self._problems.add("Damaged (save it again)", line)
            elif path in self._places and self._places[path].slot.role == "stream":
                position = np.array(words, np.int64)
                if transfers.fits(position, self._places[path], label, self._problems):
                    given[path] = position
        return given

    def _read(self, entry: Any, origin: Origin, label: str) -> Values | None:
        if isinstance(entry, Unreadable):
            heading = "Of a dtype that no field has (convert it, and pass a dict)"
            self._problems.add(heading, f"{label} holds {entry.dtype}")
            return None
        try:
            values = entry if isinstance(entry, Stored) else as_numpy(entry)
        except Exception as error:  # each framework has its own
            self._problems.add("No array of numbers", label, error)
            return None
        if origin.transform is None:
            return values
        own = values[...] if isinstance(values, Stored) else values.copy()
        try:
            transformed = as_numpy(origin.transform(own))
        except Exception as error:
            self._problems.add("Its transform failed, or gave no array", label, error)
            return None
        return Stored.append(transformed, self._spool)

    def _set_aside_aliases(self, given: dict[str, Values]) -> None:
        """A dict may hold the model's own memory, which one write would change for the next."""
        arrays = {
            path: values
            for path, values in given.items()
            if isinstance(values, np.ndarray) and self._places[path].slot.is_field
        }
        if not arrays:
            return
        own = (runtime_of(p.module).to_numpy(p.array) for p in self._places.values())
        starts, ends = np.array([*map(byte_bounds, own)]).T
        for path, array in arrays.items():
            start, end = byte_bounds(array)
            if np.any((starts < end) & (start < ends)):
                given[path] = Stored.append(array, self._spool)


def _obstacle(place: Place, writing: bool) -> str | None:
    return storage_of(place.module).obstacle(place, writing)


def _are_equal(first: Values, second: Values) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first[rows], second[rows], equal_nan=True) for rows in row_runs(first.shape)
    )


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C, which would leave a model half old and half new."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *details: received.append(details))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            previous(*received[0])
