"""Writes the variables of Keras layers."""

from typing import Any

from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import Model
from isolayer.backends.runtime.storage import Blocks, gathered
from isolayer.spec.errors import SpecError


def obstacle(place: Place, writing: bool) -> str | None:
    return None


def write(place: Place, blocks: Blocks) -> None:
    place.array.assign(gathered(blocks, place.array))


def cast(model: Model, dtype: str) -> Any:
    raise SpecError(
        f'Keras cannot cast a layer. Make one with dtype="{dtype}", and load(new, state(old)).'
    )
