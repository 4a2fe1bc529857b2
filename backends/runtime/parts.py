"""`part=`: the arrays of a model that are frozen, or those that training may change."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from isolayer.backends.runtime.models import Place
from isolayer.backends.runtime.setup import one_of

Part: TypeAlias = Literal["trained", "frozen"] | None


def part_of(places: Mapping[str, Place], part: Part) -> dict[str, Place]:
    if part is None:
        return dict(places)
    is_frozen = one_of("part", part, ("trained", "frozen")) == "frozen"
    return {path: place for path, place in places.items() if place.slot.is_frozen == is_frozen}
