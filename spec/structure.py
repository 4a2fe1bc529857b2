"""What a layer consists of: arrays, children and statics, and the path of each layer in a tree."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import operator
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from isolayer.spec import init
from isolayer.spec.capacity import DEEPEST_NESTING, too_deep
from isolayer.spec.errors import Line, SpecError, located
from isolayer.spec.fields import EDITS, ArrayField, Tag, checked_initial, child, tag_of
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.patterns import Statics, field_shape
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import Pairs, factors_of, is_array, join, renamed
from isolayer.spec.methods import Method
from isolayer.spec.path_names import checked_names

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer

STRUCTURE = "_isolayer_structure"


@dataclass(frozen=True)
class Tuning:
    """What `freeze` and `with_lora` have done to one layer."""

    frozen: frozenset[str] = frozenset()  # the buffers that are declared as trainables
    scales: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by adapted weight
    is_whole: bool = False  # everything in it was frozen, though it may have gained trainables


@dataclass(frozen=True)
class Structure:
    """Members go by their attributes. `path_to` gives their paths."""

    arrays: dict[str, ArrayField]  # masks come before the weights that they mask
    absent: tuple[str, ...]  # optional arrays that are None
    statics: dict[str, Any]
    holders: dict[str, Any]  # attributes that hold a layer, or a container with layers in it
    children: dict[str, Layer]  # as "layers.0"
    origin: Line | None
    without_gradient: tuple[str, ...]
    depth: int  # 1 for a layer with no children
    tuning: Tuning = Tuning()
    path_names: Pairs = ()
    path_aliases: Pairs = ()


def structure_of(layer: Layer) -> Structure:
    return vars(layer)[STRUCTURE]


def path_to(layer: Layer, path: str, member: str) -> str:
    """The path of an array or a child of the layer that stands at `path`."""
    return join(path, renamed(structure_of(layer).path_names, member))


def first_paths(root: Layer) -> dict[Layer, str]:
    """Each layer of a tree, parents first, with the first path that leads to it."""
    return _first_ways(root, path_to)


def first_attributes(root: Layer) -> dict[Layer, str]:
    """The same by attributes, as code and edits reach a layer, whatever `path_names` says."""
    return _first_ways(root, lambda layer, way, member: join(way, member))


def _first_ways(root: Layer, step: Callable[[Layer, str, str], str]) -> dict[Layer, str]:
    paths: dict[Layer, str] = {}

    def visit(layer: Layer, path: str) -> None:
        if layer not in paths:
            paths[layer] = path
            for name, member in structure_of(layer).children.items():
                visit(member, step(layer, path, name))

    visit(root, "")
    return paths


def array_fields(root: Layer) -> dict[str, ArrayField]:
    """Every array of a tree by path, with each `mask` as a path too."""
    fields = {}
    for layer, path in first_paths(root).items():
        for name, field in structure_of(layer).arrays.items():
            if field.mask:
                field = dataclasses.replace(field, mask=path_to(layer, path, field.mask))
            fields[path_to(layer, path, name)] = field
    return fields


def has_trainables(root: Layer) -> bool:
    return any(field.role == "trainable" for field in array_fields(root).values())


def evaluating_layers(root: Layer) -> set[Layer]:
    """Those that never train: each that is wholly frozen, and each that only those hold."""
    layers = first_paths(root)
    whole = {x for x in layers if structure_of(x).tuning.is_whole and not has_trainables(x)}
    others, pending = set(), [root] if whole else [*layers]
    while pending:
        if (layer := pending.pop()) not in whole and layer not in others:
            others.add(layer)
            pending += structure_of(layer).children.values()
    return {*layers} - others


def refuse_shared_defaults(root: Layer) -> None:
    """A field's default is one object, so two layers that rely on it would share its weights."""
    owners: dict[Layer, Layer] = {}
    for layer, path in first_paths(root).items():
        structure = structure_of(layer)
        for field in dataclasses.fields(type(layer)):  # type: ignore[arg-type]
            for name, default in _leaves(field.default, field.name):
                if default is not structure.children.get(name, layer):
                    continue
                if owners.setdefault(default, layer) is not layer and array_fields(default):
                    problem = (
                        f"the default of {field.name!r} is one object, so every layer that takes "
                        "it would share its weights. Derive it with @child, or pass each its own."
                    )
                    raise located(label(layer, path), problem, ("made at", structure.origin))


def methods_of(layer: Layer) -> dict[str, Method]:
    members = _class_members(type(layer))
    return {name: member for name, member in members.items() if isinstance(member, Method)}


def statics_of(layer: Layer) -> Statics:
    """Looks up the names that a shape string may use."""

    def lookup(name: str) -> Any:
        is_field = name in vars(layer)
        member = vars(layer)[name] if is_field else inspect.getattr_static(layer, name, None)
        if name == "training" or isinstance(member, Method) or inspect.isfunction(member):
            return None
        if is_field or member is None:
            return member
        with entered(None):
            return getattr(layer, name)

    return lookup


def label(layer: Layer, path: str) -> str:
    return f"{type(layer).__name__} at {path}" if path else type(layer).__name__


def describe(layer: Layer, *, children: bool = False) -> str:
    """The layer's constructor call, without its arrays and with no memory addresses."""
    structure = vars(layer).get(STRUCTURE)
    shown = {**structure.statics, **(structure.holders if children else {})} if structure else {}
    arguments = (f"{name}={_stable_repr(value)}" for name, value in shown.items())
    return f"{type(layer).__name__}({', '.join(arguments)})"


def _stable_repr(value: object) -> str:
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_stable_repr, value)))}}}"
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return type(value).__name__ if " at 0x" in text else text


def _class_members(cls: type) -> dict[str, object]:
    return {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}


@functools.lru_cache(256)
def _declarations(cls: type) -> tuple[Mapping[str, Tag | None], tuple[str, ...]]:
    """The tag of each of a class's fields, and the names of its `@child` methods."""
    tags = {field.name: tag_of(field) for field in dataclasses.fields(cls)}
    members = _class_members(cls).items()
    return tags, tuple(name for name, member in members if isinstance(member, child))


def declared_tags(layer: Layer) -> Mapping[str, Tag | None]:
    return _declarations(type(layer))[0]


def tags_of(layer: Layer) -> Mapping[str, Tag | None]:
    """The tag of each field, with those that an edit has added. A static's is None."""
    declared = declared_tags(layer)
    return vars(layer)[EDITS].tags(layer, declared) if EDITS in vars(layer) else declared


def derived_names(layer: Layer) -> tuple[str, ...]:
    return _declarations(type(layer))[1]


def _untagged(name: str) -> SpecError:
    return SpecError(
        f"the field {name!r} holds an array but is not tagged as one. Declare it with "
        'trainable("shape") if the optimiser should change it, or with buffer("shape") if not.'
    )


def refuse_class_arrays(cls: type) -> None:
    for name, member in vars(cls).items():
        if not name.startswith("__") and any(is_array(item) for _, item in _leaves(member, name)):
            raise _untagged(name)
    for name, annotation in inspect.get_annotations(cls).items():
        member = vars(cls).get(name)
        is_tagged = isinstance(member, dataclasses.Field) and tag_of(member)
        annotated = (
            annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
        )
        if annotated in ("Trainable", "Buffer") and not is_tagged:
            raise _untagged(name)


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | Mapping) and path.count(".") > 2 * DEEPEST_NESTING:
        raise SpecError(
            f"the field {path.partition('.')[0]!r} holds a list or dict that contains itself, or "
            "is nested too deep. Flatten it."
        )
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}.{index}")
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    else:
        yield path, value


def _own_copy(value: Any, name: str) -> Any:
    """Copies containers of layers, so that later edits by the caller cannot reach the spec."""
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) or not key or "." in key:
                raise SpecError(
                    f"the field {name!r} has the key {key!r}. "
                    "Keys become parts of dotted paths, so use strings without dots."
                )
        return {key: _own_copy(item, name) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_own_copy(item, name) for item in value)
    return value


def own_static(value: Any, copies: dict[int, Any]) -> Any:
    """Copies containers and plain records, such as a configuration that the caller goes on to edit.

    Any other object stays itself: it may be a function, a layer or a lock.
    """
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        items = [own_static(item, copies) for item in value]
        is_same = all(map(operator.is_, items, value))
        return value if is_same else getattr(value, "_make", tuple)(items)
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | Namespace)
    if callable(value) or not (is_record or isinstance(value, list | dict | set)):
        return value
    own = copies[id(value)] = copy.copy(value)
    if isinstance(own, list):
        own[:] = [own_static(item, copies) for item in own]
    members = own if isinstance(own, dict) else getattr(own, "__dict__", {})
    for key, item in members.items():
        if (copied := own_static(item, copies)) is not item:
            members[key] = copied
    return own


def inspect_layer(layer: Layer, base: type[Layer], origin: Line | None) -> Structure:
    """Sorts a new layer's attributes into arrays, children and statics, checking each."""
    if not dataclasses.is_dataclass(layer):
        raise SpecError("it is only a base class. Declare a subclass with fields and `forward`.")
    for name in derived_names(layer):
        getattr(layer, name)  # the first read makes the child, and stores it on the layer
    tuning = Tuning()
    if EDITS in vars(layer):
        vars(layer)[EDITS].complete(layer)
        tuning = vars(layer)[EDITS].tuning(layer)
    tags, statics, holders, children = tags_of(layer), {}, {}, {}
    for name, value in list(vars(layer).items()):
        if tags.get(name):
            continue
        leaves = dict(_leaves(value, name))
        if any(map(is_array, leaves.values())):
            raise _untagged(name)
        if layers := {path: leaf for path, leaf in leaves.items() if isinstance(leaf, base)}:
            holders[name] = vars(layer)[name] = _own_copy(value, name)
            children.update(layers)
        elif name in tags:
            statics[name] = vars(layer)[name] = own_static(value, {})
    arrays = _arrays(layer, {name: tag for name, tag in tags.items() if tag})
    absent = tuple(name for name, tag in tags.items() if tag and name not in arrays)
    names = checked_names(layer, declared_tags(layer), tags, [*derived_names(layer), *holders])
    excused = _without_gradient(layer, [*tags, *holders, *children], names)
    excused += tuple(x for name in excused if name in tuning.scales for x in factors_of(name))
    return Structure(
        arrays, absent, statics, holders, children, origin, excused, _depth(children), tuning, names
    )


def _depth(children: Mapping[str, Layer]) -> int:
    for path, member in children.items():
        if STRUCTURE not in vars(member):  # it is still being made, so it is this one or above it
            raise SpecError(f"it contains itself, through {path!r}. Give that a layer of its own.")
    depth = 1 + max((structure_of(member).depth for member in children.values()), default=0)
    if depth > DEEPEST_NESTING:
        raise too_deep()
    return depth


def _without_gradient(layer: Layer, known: list[str], path_names: Pairs) -> tuple[str, ...]:
    """It may list a member by its attribute or by its path."""
    given = layer.without_gradient
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if names and path_names:
        members = {renamed(path_names, name): name for name in known}
        names = tuple(members.get(name, name) if isinstance(name, str) else name for name in names)
    for name in names:
        if name not in known:
            raise SpecError(
                f"without_gradient lists {name!r}, which is neither a field nor a child. "
                f"Choose among: {', '.join(dict.fromkeys(known))}."
            )
    return names


def _arrays(layer: Layer, tags: dict[str, Tag]) -> dict[str, ArrayField]:
    masks = {tag.mask for tag in tags.values()}
    arrays: dict[str, ArrayField] = {}
    for name in sorted(tags, key=lambda name: name not in masks):
        try:
            _check_mask_tag(tags[name], tags)
            if vars(layer)[name] is not None:
                arrays[name] = _array(layer, name, tags[name], arrays)
        except SpecError as error:
            raise SpecError(f"field {name!r}: {error}") from None
    return arrays


def _check_mask_tag(tag: Tag, tags: dict[str, Tag]) -> None:
    if tag.mask is None:
        return
    mask = tags.get(tag.mask) if isinstance(tag.mask, str) else None
    if mask is None or mask.role != "buffer" or dtypes.parse(mask.dtype) != dtypes.BOOL:
        name = tag.mask if isinstance(tag.mask, str) else "mask"
        raise SpecError(
            f"its mask {name!r} is not a bool buffer of this layer. "
            f'Declare `{name}: Buffer = buffer("{tag.shape}", dtype=bool)` and pass mask="{name}".'
        )
    if not mask.saved:
        raise SpecError(
            f"its mask {tag.mask!r} has saved=False, but a checkpoint needs it. Remove that."
        )


def _array(layer: Layer, name: str, tag: Tag, earlier: dict[str, ArrayField]) -> ArrayField:
    shape, dtype = field_shape(tag.shape, statics_of(layer)), dtypes.parse(tag.dtype)
    if tag.role == "trainable" and not dtypes.is_float(dtype):
        raise SpecError(f"dtype {dtype} has no gradient. Make it a float, or tag it buffer.")
    mask = earlier.get(tag.mask or "")
    if mask and mask.shape != shape:
        raise SpecError(
            f"it has shape {show(shape)}, but its mask {mask.name!r} has {show(mask.shape)}. "
            "Give both the same shape."
        )
    given = vars(layer)[name]
    initial = checked_initial(_with_statics(given, layer), shape, dtype)
    if isinstance(initial, Initializer):
        initial = initial.with_zero_row(_checked_row(given.zero_row, layer, shape))
    return ArrayField(name, tag.role, shape, dtype, initial, mask.name if mask else None, tag.saved)


def _checked_row(row: Any, layer: Layer, shape: tuple[int, ...]) -> int | None:
    if isinstance(row, str) and hasattr(layer, row):
        row = getattr(layer, row)
    if row is None:
        return None
    if not (shape and isinstance(row, Integral) and -shape[0] <= int(row) < shape[0]):
        raise SpecError(
            f"it has shape {show(shape)}, and so no row {row!r} to start at zero. "
            "Give an index of its first axis, or name a static field that holds one."
        )
    return int(row)


def _with_statics(initial: object, layer: Layer) -> object:
    """An initialiser with a number in place of each argument that is a name."""
    if not (isinstance(initial, Initializer) and initial.arguments):
        return initial
    lookup = statics_of(layer)
    numbers = [lookup(x) if isinstance(x, str) else x for x in initial.arguments]
    for name, number in zip(initial.arguments, numbers, strict=True):
        if number is None or isinstance(number, str):
            raise SpecError(
                f"{initial} names {name!r}. Name a static field or property that is a number."
            )
    return getattr(init, initial.name)(*numbers)


def constructor_arguments(layer: Any) -> dict[str, Any]:
    """A layer from an old pickle lacks the fields that its class has gained since."""
    fields = (field for field in dataclasses.fields(layer) if field.init)
    return {field.name: vars(layer).get(field.name, field.default) for field in fields}
