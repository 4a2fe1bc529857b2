"""Writes the variables of Keras layers."""

from types import SimpleNamespace
from typing import Any

import keras

from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import Model
from isolayer.backends.runtime.storage import Blocks
from isolayer.spec.errors import SpecError


def obstacle(place: Place, writing: bool) -> str | None:
    return None


def write(place: Place, blocks: Blocks) -> None:
    """As the framework below writes its own arrays, which takes less memory than `assign`."""
    before = place.array.value
    held = SimpleNamespace(array=before)
    find_backend(keras.backend.backend()).storage.write(Place(held, "array", place.slot), blocks)
    if held.array is not before:
        place.array.assign(held.array)


def cast(model: Model, dtype: str) -> Any:
    raise SpecError(
        f'Keras cannot cast a layer. Make one with dtype="{dtype}", and load(new, state(old)).'
    )
