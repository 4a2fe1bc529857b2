"""`state` and `save`: a model's fields as NumPy arrays, and as a file."""

import math
import os
from numbers import Real

import numpy as np

from isolayer.backends.checkpoints import files, shards
from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.runtime.models import (
    Place,
    inventory,
    is_saved,
    read,
    runtime_of,
    warn_of_hidden_layers,
)
from isolayer.backends.runtime.parts import Part, part_of
from isolayer.backends.runtime.storage import numpy_dtype, storage_of
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array


def state(model: object, *, part: Part = None) -> dict[str, Array]:
    """Copies of the trainables and buffers by path. A weight is 0 where its mask is false.

    Those of a child that was replaced with one of the framework's own modules are among them.
    A buffer with `saved=False` is not. `part` is "frozen" for only what `freeze` or `with_lora` has
    fixed, or "trained" for the rest.

    >>> arrays = state(lower(layers.Dense(3, 2), "numpy"))
    >>> {path: array.shape for path, array in arrays.items()}
    {'weight': (3, 2), 'bias': (2,)}
    """
    return {path: _read(path, place) for path, place in _saved_fields(model, part).items()}


def _saved_fields(model: object, part: Part) -> dict[str, Place]:
    found = inventory(model)
    warn_of_hidden_layers(found)
    if found.unstorable:
        warn_of_model(
            f"{', '.join(found.unstorable)}: left out, since a checkpoint holds only arrays of "
            "bools, integers and floats of 16 bits or more. Use the framework's own checkpoints."
        )
    return {
        path: place for path, place in part_of(found.places, part).items() if is_saved(place.slot)
    }


def _read(path: str, place: Place) -> Array:
    try:
        return read(place)
    except Exception as error:  # each framework has its own
        if obstacle := storage_of(place.module).obstacle(place, writing=False):
            raise CheckpointError(f"cannot read the state: {path} {obstacle}") from error
        raise


def _size(place: Place) -> int:
    itemsize = 8 if place.slot.dtype == dtypes.INT else numpy_dtype(place.array).itemsize
    return math.prod(place.array.shape) * itemsize


def save(
    model: object,
    path: str | os.PathLike[str],
    *,
    max_shard_size: float | None = None,
    part: Part = None,
) -> None:
    """Writes `state(model)` and the random streams as safetensors, for any backend to load.

    With `max_shard_size`, in bytes, the path is a folder, which gets shards and their index. A save
    that fails or is killed leaves the previous checkpoint whole. `part` is as in `state`.

    >>> import tempfile
    >>> model, other = (lower(layers.Dense(3, 2), "numpy", seed=seed) for seed in (0, 1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.safetensors")
    ...     other = load(other, f"{folder}/model.safetensors")
    >>> np.array_equal(other.weight, model.weight)
    True
    """
    found = part_of(inventory(model).places, part)
    path = files.as_path(path, "Give the name of the file to write.")
    is_size = isinstance(max_shard_size, Real) and not isinstance(max_shard_size, bool)
    if max_shard_size is not None and not (is_size and max_shard_size >= 1):
        raise CheckpointError(
            f"max_shard_size is {max_shard_size!r}. Give a number of bytes, such as 5e9 for 5 GB."
        )
    problems, streams = Problems(), {}
    for name, place in found.items():
        obstacle = storage_of(place.module).obstacle(place, writing=False)
        if place.slot.role == "stream" and not obstacle:
            words = runtime_of(place.module).to_numpy(place.array).astype(np.uint32)
            streams[name.rpartition(".")[0]] = words.tolist()
            if words.shape != (3,):
                obstacle = "is a stack of random streams. Save each model of the stack by itself."
        if obstacle and (is_saved(place.slot) or place.slot.role == "stream"):
            problems.add("Cannot be read", f"{name} {obstacle}")
    problems.raise_any(f"cannot save {path}.")
    record = files.record_of(streams, [name for name in found if found[name].is_added])
    if max_shard_size is None:
        files.write(path, state(model, part=part), record)
        return
    fields = _saved_fields(model, part)
    sizes = {name: _size(place) for name, place in fields.items()}
    shards.write(path, sizes, lambda name: _read(name, fields[name]), record, max_shard_size)
