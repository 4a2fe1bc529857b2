"""`vary=`: the same spec with other values in its static fields."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from isolayer.spec import Layer, SpecError
from isolayer.spec.editing import replace_all
from isolayer.spec.ir.values import join
from isolayer.spec.structure import first_paths, path_to, structure_of


def variations(spec: Layer, vary: Mapping[str, Sequence[object]]) -> list[tuple[Layer, str]]:
    """Each combination, with words for it. A bad one is refused before any is checked."""
    if not (vary and isinstance(spec, Layer)):
        return [(spec, "")]
    known = static_paths(spec)
    for path in vary:
        if path not in known:
            raise SpecError(f"{path!r} cannot vary. The static fields are: {', '.join(known)}.")
    found = []
    for values in itertools.product(*vary.values()):
        changes = dict(zip(vary, values, strict=True))
        shown = "".join(f", {path}={value!r}" for path, value in changes.items())
        try:
            found.append((replace_all(spec, changes), shown))
        except SpecError as error:
            raise SpecError(f"with {shown.removeprefix(', ')}: {error}") from None
    return found


def static_paths(spec: Layer) -> list[str]:
    """The static fields that can vary. Not a derived child's: its parent would make it anew."""
    paths = first_paths(spec)
    given = dict.fromkeys(_given(spec))
    return [
        join(paths[layer], path_to(layer, "", name) or name)
        for layer in given
        for name in structure_of(layer).statics
    ]


def _holders(layer: Any) -> dict[str, object]:
    fields = {field.name for field in dataclasses.fields(layer) if field.init}
    return {name: held for name, held in structure_of(layer).holders.items() if name in fields}


def _given(layer: Layer) -> Iterator[Layer]:
    yield layer
    for path, member in structure_of(layer).children.items():
        if path.partition(".")[0] in _holders(layer):
            yield from _given(member)
