"""`state` and `save`: a model's fields as NumPy arrays, and as a file."""

import os

import numpy as np

from isolayer.backends.checkpoints import files
from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.runtime.models import (
    Place,
    inventory,
    read,
    runtime_of,
    warn_of_hidden_layers,
)
from isolayer.backends.runtime.storage import storage_of
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir.values import Array


def state(model: object) -> dict[str, Array]:
    """Copies of the trainables and buffers by path. A weight is 0 where its mask is false.

    Those of a child that was replaced with one of the framework's own modules are among them.

    >>> arrays = state(lower(layers.Dense(3, 2), "numpy"))
    >>> {path: array.shape for path, array in arrays.items()}
    {'weight': (3, 2), 'bias': (2,)}
    """
    found = inventory(model)
    warn_of_hidden_layers(found)
    if found.unstorable:
        warn_of_model(
            f"{', '.join(found.unstorable)}: left out, since a checkpoint holds only arrays of "
            "bools, integers and floats of 16 bits or more. Use the framework's own checkpoints."
        )
    return {path: _read(path, place) for path, place in found.places.items() if place.slot.is_field}


def _read(path: str, place: Place) -> Array:
    try:
        return read(place)
    except Exception as error:  # each framework has its own
        if obstacle := storage_of(place.module).obstacle(place, writing=False):
            raise CheckpointError(f"cannot read the state: {path} {obstacle}") from error
        raise


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Writes `state(model)` and the random streams as safetensors, for any backend to load.

    A save that fails or is killed leaves the previous file whole.

    >>> import tempfile
    >>> model, other = (lower(layers.Dense(3, 2), "numpy", seed=seed) for seed in (0, 1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(model, f"{folder}/model.safetensors")
    ...     other = load(other, f"{folder}/model.safetensors")
    >>> np.array_equal(other.weight, model.weight)
    True
    """
    found = inventory(model).places
    path = files.as_path(path, "Give the name of the file to write.")
    problems, streams = Problems(), {}
    for name, place in found.items():
        obstacle = storage_of(place.module).obstacle(place, writing=False)
        if place.slot.role == "stream" and not obstacle:
            words = runtime_of(place.module).to_numpy(place.array).astype(np.uint32)
            streams[name.rpartition(".")[0]] = words.tolist()
            if words.shape != (3,):
                obstacle = "is a stack of random streams. Save each model of the stack by itself."
        if obstacle and place.slot.role != "constant":
            problems.add("Cannot be read", f"{name} {obstacle}")
    problems.raise_any(f"cannot save {path}.")
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in state(model).items()}
    files.write(path, arrays, streams, [name for name in found if found[name].is_added])
