"""Writes and casts the variables of NNX models, in place, as JAX's own storage does its leaves."""

from types import SimpleNamespace
from typing import Any

from isolayer.backends.jax import storage
from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import Model
from isolayer.backends.runtime.storage import Blocks, replace_floats


def _unboxed(place: Place) -> Place:
    members = {place.name: place.array.get_value(), "_manifest": place.module._manifest}
    return place._replace(module=SimpleNamespace(**members))


def obstacle(place: Place, writing: bool) -> str | None:
    return storage.obstacle(_unboxed(place), writing)


def write(place: Place, blocks: Blocks) -> None:
    storage.write(unboxed := _unboxed(place), blocks)
    place.array.set_value(unboxed.array)


def cast(model: Model, dtype: str) -> Any:
    def converted(place: Place) -> Any:
        place.array.set_value(storage.converted(_unboxed(place), dtype))
        return place.array

    storage.require_dtype(dtype)
    return replace_floats(model, dtype, converted)
