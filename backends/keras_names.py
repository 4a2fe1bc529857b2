"""The names under which Keras files a model's weights: `Dense1`, `Dense2`, `Conv`.

Keras takes them from the classes of the layers in a list. Released files hold them, so they stay
the same however the generated classes are named.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from isolayer.backends.runtime.setup import Outline


def keras_name(layer: Outline | None) -> str | None:
    """None for a whole model, and for a layer of a released pickle: each has its class's name."""
    if layer is None or layer.parent is None:
        return None
    root = layer
    while root.parent:
        root = root.parent
    return _names_below(root)[layer]


@functools.lru_cache(1)
def _names_below(root: Outline) -> dict[Outline, str]:
    """Equal layers have one name."""
    distinct: dict[tuple[str, Hashable], int] = {}
    positions: dict[Outline, int] = {}

    def position_of(layer: Outline | None) -> int | None:
        if layer is None:
            return None
        kind = layer.cls, layer.arguments, tuple(map(position_of, layer.children))
        positions[layer] = distinct.setdefault((layer.spec, kind), len(distinct))
        return positions[layer]

    for child in root.children:
        position_of(child)
    specs = [spec for spec, _ in distinct]
    names = numbered(specs, [root.cls])
    # A file of several models numbers their layers together, and some classes share a number.
    numbers = root.keras_numbers.split(",")
    if root.keras_numbers and len(numbers) == len(specs):
        names = [spec + number for spec, number in zip(specs, numbers, strict=True)]
    return {layer: names[position] for layer, position in positions.items()}


def numbered(specs: Sequence[str], taken: Iterable[str]) -> list[str]:
    """A name for each distinct layer, children first, from the name of its spec's class."""
    counts, used, names = Counter(specs), set(taken), []
    for spec in specs:
        stem = f"{spec}_" if spec[-1].isdigit() else spec
        bare = [spec] if counts[spec] == 1 else []
        options = itertools.chain(bare, (f"{stem}{n}" for n in itertools.count(1)))
        names.append(next(name for name in options if name not in used))
        used.add(names[-1])
    return names
