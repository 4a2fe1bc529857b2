"""`save`."""

import os
from typing import Any

import numpy as np

from isolayer.backends.checkpoints import files
from isolayer.backends.checkpoints.errors import Problems
from isolayer.backends.runtime.models import inventory, runtime_of, state, storage_of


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
