"""`freeze` and `with_lora`: edits that decide what trains."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TypeAlias, TypeVar

from isolayer.spec.editing import chosen_matrices, edited, layers_of, path_from
from isolayer.spec.edits import ADAPTER, FROZEN, Adapter, Frozen
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.globs import Only, chosen
from isolayer.spec.ir.values import factors_of, join
from isolayer.spec.layer import Layer
from isolayer.spec.path_aliases import follow
from isolayer.spec.structure import path_to, structure_of

_Spec = TypeVar("_Spec", bound=Layer)
# What can be frozen by itself: a weight by its name, or as "" a layer with no weight and no child.
_Unit: TypeAlias = tuple[Layer, str]


def freeze(spec: _Spec, only: Only = None) -> _Spec:
    """A new spec in which trainables are buffers, so they cost no gradient and no optimiser state.

    `only` is a path, a glob such as "*.bias", or a list of them. A layer that is wholly frozen
    stays in evaluation mode: its dropout is off, and its running statistics are fixed.

    >>> model = lower(freeze(layers.MLP([4, 8, 2]), only="layers.0"), "numpy")
    >>> [*state(model, part="trained")]
    ['layers.1.weight', 'layers.1.bias']
    """
    paths = layers_of(spec, "freeze")
    # By every place, so that nothing in a chosen layer goes on training because it is shared.
    places = _places(spec)
    units = {join(paths[x], name): (x, name) for x in paths for name in _own_units(x)}
    names = {key: [path_to(x, at, name) for at in places[x]] for key, (x, name) in units.items()}
    for layer in paths:
        for alias, target in structure_of(layer).path_aliases:
            found = follow(layer, target)
            if (key := join(paths[found.owner], found.member)) in names:
                names[key] += [join(place, alias) for place in places[layer]]
    picked = chosen(only, names, "freeze", "trainable or layer")
    return edited(spec, _freezing(paths, map(units.__getitem__, picked)), {}, set())


def with_lora(spec: _Spec, rank: int, only: Only = None, alpha: float | None = None) -> _Spec:
    """A new spec that is frozen, and trains a change of low rank to each chosen matrix.

    The weight `NAME` reads as `NAME + NAME_a @ NAME_b * (alpha / rank)`. `NAME_b` starts at 0, so
    this starts as the same function. `alpha` is by default the rank. `only` is a path, a glob such
    as "*.query", or a list; by default it is each trainable of two or more axes.

    >>> model = lower(with_lora(layers.Dense(64, 32), rank=4), "numpy")
    >>> {path: array.shape for path, array in state(model, part="trained").items()}
    {'weight_a': (64, 4), 'weight_b': (4, 32)}
    """
    paths, adapter = layers_of(spec, "with_lora"), _adapter(rank, alpha)
    picked = chosen_matrices(spec, paths, only, "with_lora")
    if not picked:
        raise SpecError(
            f"with_lora has no trainable of two or more axes to adapt in {type(spec).__name__}."
        )
    for key, (layer, name) in picked.items():
        if name in structure_of(layer).tuning.scales:
            raise SpecError(
                f"{path_from(spec, key)} already has an adapter. Leave it out with only=, or merge "
                "that adapter with merged_state and start from the original spec."
            )
    units = [(layer, name) for layer in paths for name in _own_units(layer)]
    earlier = {(x, f) for x in paths for n in structure_of(x).tuning.scales for f in factors_of(n)}
    changes = _freezing(paths, (unit for unit in units if unit not in earlier), earlier)
    return edited(spec, changes | {key + ADAPTER: adapter for key in picked}, {}, set())


def _adapter(rank: object, alpha: object) -> Adapter:
    if isinstance(rank, bool) or not isinstance(rank, Integral) or int(rank) < 1:
        raise SpecError(f"with_lora got rank={rank!r}. Give a whole number from 1, such as 8.")
    alpha = rank if alpha is None else alpha
    if isinstance(alpha, bool) or not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise SpecError(f"with_lora got alpha={alpha!r}. Give a number above 0, such as 16.")
    return Adapter(int(rank), float(alpha) / int(rank))


def _own_units(layer: Layer) -> list[str]:
    structure = structure_of(layer)
    arrays, frozen = structure.arrays.items(), structure.tuning.frozen
    names = [name for name, field in arrays if field.role == "trainable" or name in frozen]
    return names if names or structure.children else [""]


def _places(root: Layer) -> dict[Layer, list[str]]:
    places, pending = defaultdict(list), [("", root)]
    for path, layer in pending:  # it grows
        places[layer].append(path)
        children = structure_of(layer).children.items()
        pending += [(path_to(layer, path, name), x) for name, x in children]
    return places


def _freezing(
    paths: Mapping[Layer, str], units: Iterable[_Unit], spared: Iterable[_Unit] = ()
) -> dict[str, object]:
    """The changes that freeze these, and that mark each layer in which nothing else is left."""
    picked = {*units}
    covered = {*picked, *spared}

    def is_frozen(layer: Layer, name: str) -> bool:
        tuning = structure_of(layer).tuning
        return name in tuning.frozen if name else tuning.is_whole

    @functools.cache
    def is_whole(layer: Layer) -> bool:
        structure = structure_of(layer)
        return all(
            (layer, name) in covered or is_frozen(layer, name) for name in _own_units(layer)
        ) and all(
            is_whole(x) or (structure.tuning.is_whole and not has_weights(x))
            for x in structure.children.values()
        )

    @functools.cache
    def has_weights(layer: Layer) -> bool:
        return any(_own_units(layer)) or any(
            map(has_weights, structure_of(layer).children.values())
        )

    @functools.cache
    def is_touched(layer: Layer) -> bool:
        own = any((layer, name) in picked for name in _own_units(layer))
        return own or any(map(is_touched, structure_of(layer).children.values()))

    whole = {layer for layer in paths if is_touched(layer) and is_whole(layer)}
    # One with no weight goes by its parent, and so trains again if that gains a trainable.
    held = {x for layer in whole for x in structure_of(layer).children.values()}
    marked = whole - {layer for layer in held if not has_weights(layer)}
    return {
        join(path, name + FROZEN): Frozen()
        for layer, path in paths.items()
        for name in dict.fromkeys([*_own_units(layer), ""])
        if ((layer, name) in picked if name else layer in marked) and not is_frozen(layer, name)
    }
