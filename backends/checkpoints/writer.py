"""`state` and `save`: a model's fields as NumPy arrays, and as a file."""

import os
from typing import Any

import numpy as np

from isolayer.backends.checkpoints import files
from isolayer.backends.checkpoints.errors import Problems
from isolayer.backends.runtime.models import inventory, read, runtime_of, warn_of_hidden_layers
from isolayer.backends.runtime.storage import storage_of
from isolayer.spec.errors import warn_of_model
from isolayer.spec.ir.values import NumpyArray


def state(model: Any) -> dict[str, NumpyArray]:
    """Copies of the trainables and buffers by path. A weight is 0 where its mask is false.

    Those of a child that was replaced with one of the framework's own modules are among them.
    """
    found = inventory(model)
    warn_of_hidden_layers(found)
    if found.unstorable:
        warn_of_model(
            f"{', '.join(found.unstorable)}: left out, since a checkpoint holds only arrays of "
            "bools, integers and floats of 16 bits or more. Use the framework's own checkpoints."
        )
    return {path: read(place) for path, place in found.places.items() if place.slot.is_field}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes `state(model)` and the random streams as safetensors, for any backend to load.

    A save that fails or is killed leaves the previous file whole.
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
