"""`replace` and `with_masks`: new specs from old ones, with the same paths and the same sharing."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from isolayer.spec import init
from isolayer.spec.edits import (
    AddedArray,
    AddedMask,
    Changes,
    Editor,
    is_within,
)
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.globs import Only, chosen, listed
from isolayer.spec.ir.values import MASK_SUFFIX, as_numpy, is_array, join
from isolayer.spec.layer import Layer
from isolayer.spec.path_aliases import follow
from isolayer.spec.structure import (
    declared_tags,
    describe,
    first_attributes,
    first_paths,
    label,
    own_static,
    path_to,
    refuse_shared_defaults,
    structure_of,
    tags_of,
)

_Spec = TypeVar("_Spec", bound=Layer)
_ALL_TRUE = AddedMask(init.ones)


def replace(spec: _Spec, path: str, value: object) -> _Spec:
    """A new spec with another child, static or array at a path.

    A shared layer changes wherever it is used. Each `@child` above the path is derived again, and
    keeps the edits that were made in it.

    >>> spec = replace(layers.MLP([2, 4, 10]), "layers.1", layers.Dense(4, 3))
    >>> lower(replace(spec, "layers.1.bias", [1, 2, 3]), "numpy")([0, 0])
    array([1., 2., 3.])
    """
    if not isinstance(path, str):
        raise SpecError(f'replace got the path {path!r}. Give a string, such as "layers.0.weight".')
    return replace_all(spec, {path: value})


def with_masks(spec: _Spec, only: Only = None) -> _Spec:
    """A new spec in which each trainable of two or more axes has a mask, so that `prune` works.

    The mask of `NAME` is the buffer `NAME_mask`, and starts all true. A weight that has a mask
    keeps it. `only` is a path, a glob such as "*.query", or a list of them.

    >>> model = prune(lower(with_masks(layers.Conv(2, 4, 3)), "numpy"), 0.75)
    >>> model.weight_mask.shape, int(model.weight_mask.sum())
    ((3, 3, 2, 4), 18)
    """
    paths = layers_of(spec, "with_masks")
    changes: dict[str, object] = {}
    for key, (layer, name) in chosen_matrices(spec, paths, only, "with_masks").items():
        tag = tags_of(layer)[name]
        if not (tag and tag.mask):
            changes[key + MASK_SUFFIX] = _ALL_TRUE
        elif not structure_of(layer).arrays[name].mask:  # it is optional, and was left out
            changes[join(paths[layer], tag.mask)] = _as_change(layer, tag.mask, init.ones)
    return edited(spec, changes, {}, set())


def replace_all(spec: _Spec, values: Mapping[str, object]) -> _Spec:
    """`replace` for many paths of `spec` at once, in one pass over the tree."""
    paths = layers_of(spec, "replace")
    uses = _uses(paths)
    changes: dict[str, object] = {}
    asked: dict[str, str] = {}
    swaps: dict[str, object] = {}
    reconfigured: set[str] = set()
    implied: set[str] = set()  # each place of a layer that is replaced
    for path, value in values.items():
        owner, name, held = _find(spec, path)
        places = uses[held] if isinstance(held, Layer) else [join(paths[owner], name)]
        if (other := asked.setdefault(places[0], path)) != path and values[other] is not value:
            raise SpecError(f"{other} and {path} are shared, so give them one value.")
        if isinstance(held, Layer):
            _check_child(path, value)
            implied.update(places)
        change = _as_change(owner, name, value)
        changes |= dict.fromkeys(places, change)
        if not tags_of(owner).get(name):
            swaps |= dict.fromkeys(places, change)
            if name.partition(".")[0] in structure_of(owner).statics:
                reconfigured.add(paths[owner])
    for place in [*changes]:
        if is_within(place.rpartition(".")[0], changes):
            if (path := path_from(spec, place)) in values or place not in implied:
                raise SpecError(f"{path} lies in something that is replaced too. Take two steps.")
            del changes[place]
    return edited(spec, changes, swaps, reconfigured)


def path_from(layer: Layer, attributes: str) -> str:
    """The path of what these attributes lead to."""
    for name, member in structure_of(layer).children.items():
        if attributes.startswith(f"{name}."):
            inner = path_from(member, attributes.removeprefix(f"{name}."))
            return join(path_to(layer, "", name), inner)
    return path_to(layer, "", attributes)


def layers_of(spec: object, function: str) -> dict[Layer, str]:
    """Each with the attributes that first lead to it, by which changes go."""
    if not isinstance(spec, Layer):
        raise SpecError(
            f"{function} takes a spec, not {kind_of(spec)}. Give an instance of a subclass of "
            "Layer, and lower the result."
        )
    refuse_shared_defaults(spec)  # which would no longer show in a copy
    return first_attributes(spec)


def matrices_in(paths: Mapping[Layer, str]) -> dict[str, tuple[Layer, str]]:
    """What classes declare as trainables of two or more axes. They may be frozen now."""
    return {
        join(path, name): (layer, name)
        for layer, path in paths.items()
        for name, field in structure_of(layer).arrays.items()
        if (tag := declared_tags(layer).get(name)) and tag.role == "trainable"
        if len(field.shape) >= 2
    }


def _uses(paths: Mapping[Layer, str]) -> dict[Layer, list[str]]:
    """For each child, its path through each parent that holds it."""
    uses = defaultdict(list)
    for parent, path in paths.items():
        for name, member in structure_of(parent).children.items():
            uses[member].append(join(path, name))
    return uses


def aliases_in(paths: Mapping[Layer, str]) -> dict[str, str]:
    """For each other place of a shared layer or of an array, its first path."""
    aliases = {}
    for layer, path in paths.items():
        structure = structure_of(layer)
        for name, member in structure.children.items():
            if (place := path_to(layer, path, name)) != paths[member]:
                aliases[place] = paths[member]
        for alias, target in structure.path_aliases:
            owner, name, _ = _find(layer, target)
            aliases[join(path, alias)] = path_to(owner, paths[owner], name)
    return aliases


def chosen_matrices(
    spec: Layer, attributes: Mapping[Layer, str], only: Only, function: str
) -> dict[str, tuple[Layer, str]]:
    """Those of `matrices_in` that `only` stands for."""
    paths, matrices = first_paths(spec), matrices_in(attributes)
    names = {key: [path_to(x, paths[x], name)] for key, (x, name) in matrices.items()}
    keys = chosen(only, names, function, "trainable of two or more axes", aliases_in(paths))
    return {key: matrices[key] for key in keys}


def kind_of(value: object) -> str:
    """In words. A model's class has the name of its spec's."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    kind = "a model of " if _is_model(value) else "the spec " if isinstance(value, Layer) else ""
    return kind + type(value).__name__


def _is_model(value: object) -> bool:
    return hasattr(value, "_manifest")


def _find(spec: Layer, path: str) -> tuple[Layer, str, Any]:
    """The last layer on the way, the path from there, and what stands at its end."""
    owner, name, held, walked, options = follow(spec, path)
    if options is not None:
        known = listed(join(walked, key) for key in options)
        fix = known if options else f"Replace {walked or 'it'} as a whole."
        raise SpecError(f"replace found nothing at {path!r} in {type(spec).__name__}. {fix}")
    return owner, name, held


def _check_child(path: str, value: object) -> None:
    fits = value is None or callable(value) or isinstance(value, list | tuple | Mapping)
    if isinstance(value, type) or not fits or _is_model(value):
        raise SpecError(
            f"{path} is a layer, but replace got {kind_of(value)}. Give a spec, such as "
            f"Dense(4, 2), or name one of its fields, as in {path}.NAME."
        )


def _as_change(owner: Layer, name: str, value: object) -> object:
    """A copy, because it may be put there again after the caller has written into theirs."""
    try:
        value = np.array(as_numpy(value)) if is_array(value) else own_static(value, {})
    except (ValueError, TypeError) as error:
        raise SpecError(f"replace got no array of numbers for {name!r}: {error}.") from None
    if name in declared_tags(owner) or not tags_of(owner).get(name):
        return value
    return AddedMask(value) if name.endswith(MASK_SUFFIX) else AddedArray(value)


def edited(spec: _Spec, changes: Changes, swaps: Changes, reconfigured: set[str]) -> _Spec:
    """`swaps` are the changes that may bring layers. `reconfigured` layers get other statics."""
    with entered(None):
        new, tied = Editor().changed(spec, changes), set[str]()
        while ties := _lost_ties(spec, new, swaps, reconfigured):
            if tied.issuperset(ties):
                raise SpecError(f"{' and '.join(ties)} cannot stay shared through this edit.")
            tied.update(ties)
            new = Editor().changed(new, ties)
    return new


def _lost_ties(old: Layer, new: Layer, swaps: Changes, reconfigured: set[str]) -> dict[str, Layer]:
    """The changes that make one layer again of what was one.

    Sharing is lost where a layer was derived anew, and something else still holds the old one.
    """
    heirs: dict[Layer, dict[str, Layer]] = defaultdict(dict)

    def visit(before: Layer, after: Layer, path: str) -> None:
        for name, member in structure_of(after).children.items():
            place = join(path, name)
            was = member if is_within(place, swaps) else structure_of(before).children.get(name)
            if was is not None:
                heirs[was][place] = member
                if (was, member) not in seen:
                    seen.add((was, member))
                    visit(was, member, place)

    seen: set[tuple[Layer, Layer]] = set()
    visit(old, new, "")
    ties: dict[str, Layer] = {}
    for was, places in heirs.items():
        first = next(iter(places))
        # A layer with other statics decides anew what is shared inside it.
        around = [x for x in reconfigured if len(places) > 1 and _is_inside(first, x)]
        places = {
            place: layer
            for place, layer in places.items()
            if place == first or layer is was or not any(_is_inside(place, x) for x in around)
        }
        if len({*places.values()}) > 1:
            heir, *others = (layer for layer in places.values() if layer is not was)
            if any(describe(x) not in (describe(heir), describe(was)) for x in others):
                raise SpecError(
                    f"{label(was, first)} is shared, but this edit makes it differ between "
                    f"{' and '.join(places)}. Replace that layer itself."
                )
            ties |= dict.fromkeys(places, heir)
    return {path: x for path, x in ties.items() if not is_within(path.rpartition(".")[0], ties)}


def _is_inside(path: str, layer: str) -> bool:
    return not layer or path.startswith(f"{layer}.")
