"""Writes the arrays of the reference."""

from isolayer.backends.numpy.runtime import Module
from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.storage import Blocks, replace_floats


def obstacle(place: Place, writing: bool) -> str | None:
    is_stuck = writing and not place.array.flags.writeable
    return "is a read-only array. Give the model a copy of it." if is_stuck else None


def write(place: Place, blocks: Blocks) -> None:
    for rows, block in blocks:
        place.array[rows] = block


def cast(model: Module, dtype: str) -> Module:
    """The reference stays float64, as it does whichever dtype `lower` is given."""
    return replace_floats(model, dtype, lambda place: place.array)
