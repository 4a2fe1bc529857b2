"""`load`. It reads a checkpoint twice: once to check all of it, and once to write it.

So it changes everything or nothing, and yet never holds a second copy of the model.
"""

import contextlib
import os
import signal
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from isolayer.backends.checkpoints import blanks, files, names, sources, transfers
from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.checkpoints.files import Contents, Stored, Transposed, Unreadable
from isolayer.backends.checkpoints.names import Origin, Rename
from isolayer.backends.checkpoints.transfers import Transfer, Values
from isolayer.backends.runtime import edits
from isolayer.backends.runtime.models import (
    Place,
    inventory,
    is_blank,
    is_saved,
    manifest_of,
    mask_path,
    runtime_of,
)
from isolayer.backends.runtime.parts import Part, part_of
from isolayer.backends.runtime.storage import editable, row_runs, storage_of
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.streams import STREAM
from isolayer.spec.ir.values import as_numpy, join

_Model = TypeVar("_Model")
_Given: TypeAlias = dict[str, Values | Transposed]
_OTHER_LAYER = (
    "From a spec's layer on one side and the framework's own on the other, whose layouts may "
    "differ (have rename give a transform, or None)"
)
_SPOOL_BYTES = 2**24  # beyond this, transformed arrays wait in a temporary file


def load(
    model: _Model | Callable[[], _Model],
    path_or_dict: str | os.PathLike[str] | Mapping[str, Any],
    strict: bool = True,
    rename: Rename | None = None,
    *,
    part: Part = None,
) -> _Model:
    """The model with the values of a checkpoint, or of a dict of arrays by path.

    A checkpoint is a safetensors file, an index of shards, or a folder with one of those. Use the
    result: on JAX it is a new model, and elsewhere the same one, written in place. In place of a
    model, give a function or a built class that makes one, and no initial values are drawn.

    `strict=False` lets paths be missing. `rename` is a dict or a function that takes a name in the
    checkpoint to a path, to `(path, transform)`, or to None to skip it. If anything does not fit,
    one `CheckpointError` lists it all, and the model is unchanged. With `part`, only the "frozen"
    or the "trained" arrays must be there.

    >>> arrays = {"weight": [[1.0], [2.0]], "b": [0.5]}
    >>> model = load(lambda: lower(layers.Dense(2, 1), "numpy"), arrays, rename={"b": "bias"})
    >>> model([1, 1])
    array([3.5])
    """
    if not blanks.is_maker(model):
        manifest_of(model)  # which refuses anything but a model
    if not isinstance(strict, bool | np.bool_):
        raise CheckpointError(
            f"strict is a {type(strict).__name__}. Give True or False, and pass a mapping of "
            "names as rename=."
        )
    with contextlib.ExitStack() as stack:
        if isinstance(path_or_dict, Mapping):
            source, contents = "the dict", Contents(path_or_dict, {})
        else:
            path = files.as_path(path_or_dict, "Give a file, a folder, or a dict of arrays.")
            source, contents = str(path), stack.enter_context(sources.opened(path))
        spool = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
        origins = names.origins(contents.entries, rename, problems := Problems())
        given = None if strict and part is None else origins
        made, is_new = blanks.made_by(model, given) if blanks.is_maker(model) else (model, False)
        loaded: Any = editable(made)
        is_callers = loaded is made and not is_new
        del made  # so that each blank is freed as its values arrive
        summary = f"cannot load {source} into {type(loaded).__name__}, which is unchanged."
        if is_new:
            summary = f"cannot make {type(loaded).__name__} from {source}."
        try:
            planner = _Planner(loaded, spool, part, problems)
            plan = planner.plan(contents, origins, strict, rename, summary)
        except OSError as error:
            raise CheckpointError(f"{summary} {files.reason(error)}.") from error
        try:
            with contextlib.nullcontext() if is_new else _uninterrupted():
                for transfer in plan:
                    storage_of(transfer.place.module).write(transfer.place, transfer.blocks())
        except OSError as error:
            raise CheckpointError(
                f"{source} was readable, but no longer is: {files.reason(error)}. "
                + ("The model is partly loaded, so load it again." if is_callers else "")
            ) from error
    blanks.mark_filled(inventory(loaded).places.values())
    return loaded


class _Planner:
    """Finds and checks the values for each array, and changes nothing but a blank."""

    def __init__(self, model: object, spool: IO[bytes], part: Part, problems: Problems) -> None:
        self._spool, self._problems = spool, problems
        self._inventory = inventory(model)
        self._required = part_of(self._inventory.places, part)
        self._places = {
            path: place
            for path, place in self._inventory.places.items()
            if is_saved(place.slot) or place.slot.role == "stream"
        }

    def plan(
        self,
        contents: Contents,
        origins: Mapping[str, Origin],
        strict: bool,
        rename: Rename | None,
        summary: str,
    ) -> list[Transfer]:
        problems, obstacles = self._problems, Problems()
        for path, place in self._places.items():
            if obstacle := _obstacle(place, writing=True):
                obstacles.add("Cannot be written", f"{path} {obstacle}")
        obstacles.raise_any(summary)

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
            values = self._field(path, [origins[path], *repeated[path]], contents.entries, label)
            if values is not None:
                given[path] = values
        self._keep({path: place for path, place in fields.items() if path not in given}, summary)
        self._set_aside_aliases(given)

        plan = {}
        for path, place in self._places.items():
            if place.slot.mask:  # even a weight that is kept must obey its mask
                mask = given.get(mask_path(path, place))
                assert not isinstance(mask, Transposed)
                plan[path] = Transfer(place, given.get(path), mask)
            elif path in given:
                plan[path] = Transfer(place, given[path], None)
            if path in given:
                plan[path].check(labels.get(path, path), problems)
        problems.raise_any(summary)
        for message in unmatched:
            warn_of_model(message)
        for path, transfer in plan.items():
            if transfer.values is not None and transfer.place.slot.is_weight:
                edits.warn_of_codes(labels[path], transfer.values.dtype.name)
            if transfer.drops_values():
                edits.warn_of_missing_mask(labels[path])
        return list(plan.values())

    def _keep(self, kept: Mapping[str, Place], summary: str) -> None:
        """Sees that the fields which get no values have their own."""
        if empty := [path for path, place in kept.items() if _obstacle(place, writing=False)]:
            for path in empty:
                self._problems.add("Given no values, and has none of its own", path)
            self._problems.raise_any(summary)
        for path, place in kept.items():
            if is_blank(place):
                self._problems.raise_any(summary)  # drawing would be wasted
                blanks.draw(path, place, self._problems)

    def _by_first_path(
        self, origins: Mapping[str, Origin]
    ) -> tuple[dict[str, Origin], dict[str, list[Origin]]]:
        """A shared layer may come under any of its paths. The second result has the repeats."""
        firsts: dict[str, Origin] = {}
        repeated = defaultdict(list)
        for path, origin in origins.items():
            first = self._inventory.first_path(path)
            first = first if first in self._places else path
            if firsts.setdefault(first, origin) is not origin:
                repeated[first].append(origin)
        return firsts, repeated

    def _field(
        self, path: str, origins: list[Origin], entries: Mapping[Any, Any], label: str
    ) -> Values | Transposed | None:
        """The values of one field, on which all of its origins must agree."""
        place = self._places[path]
        by_columns = all(_goes_by_columns(entries[each.name], each, place) for each in origins)
        first, *others = [each._replace(transform=None) if by_columns else each for each in origins]
        if (values := self._read(entries[first.name], first, label)) is None:
            return None
        given = Transposed(values) if by_columns and isinstance(values, Stored) else values
        if not transfers.fits(given, place, label, self._problems):
            return None
        for origin in others:
            repeat = self._read(entries[origin.name], origin, origin.label(path))
            if repeat is not None and not _are_equal(values, repeat):
                heading = "Shared in the model, but given different values (rename one to None)"
                self._problems.add(heading, origin.label(path))
        return given

    def _compare_names(
        self,
        origins: Mapping[str, Origin],
        fields: Mapping[str, Place],
        strict: bool,
        added: Collection[str] | None,
    ) -> list[str]:
        """Gives warnings for what no spec declares, which a checkpoint or a model may lack."""
        missing = [path for path in fields if path not in origins and path in self._required]
        extra = [path for path in origins if path not in fields]
        kept = [path for path in missing if strict and fields[path].is_added]
        skipped = [path for path in extra if origins[path].name in (added or ())]
        for path in missing if strict else ():
            if not fields[path].is_added:
                self._problems.add("Missing (strict=False keeps the model's own values)", path)
        for path in extra:
            place = self._inventory.places.get(self._inventory.first_path(path))
            if place and place.slot.is_field:
                heading = "Declared with saved=False (rename it to None to skip it)"
                self._problems.add(heading, origins[path].label(path))
            elif origins[path].name not in (added or ()):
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

    def _streams(self, streams: Mapping[str, Any], rename: Rename | None) -> _Given:
        given: _Given = {}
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

    def _set_aside_aliases(self, given: _Given) -> None:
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


def _goes_by_columns(entry: object, origin: Origin, place: Place) -> bool:
    """Most published matrices are transposed, which needs no whole copy and no temporary file."""
    is_matrix = isinstance(entry, Stored) and len(entry.shape) == 2
    is_plain = not place.slot.mask and place.slot.dtype != dtypes.BOOL  # a mask is read by rows
    return is_matrix and is_plain and origin.transform is np.transpose


def _obstacle(place: Place, writing: bool) -> str | None:
    return storage_of(place.module).obstacle(place, writing)


def _are_equal(first: Values, second: Values) -> bool:
    pairs = ((first[rows], second[rows]) for rows in row_runs(first.shape))
    # Allowing for NaN takes several times as long.
    return first.shape == second.shape and all(
        np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True) for a, b in pairs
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
