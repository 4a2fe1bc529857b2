"""A layer's entry in a `.keras` file: its spec as JSON. Reading one runs no code from the file."""

import base64
import dataclasses
import enum
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from isolayer.spec import Layer, SpecError, ops
from isolayer.spec.edits import Adapter, AddedArray, AddedMask, Edits, Frozen
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir.values import as_numpy, is_array, is_literal
from isolayer.spec.structure import constructor_arguments, structure_of

FORMAT_VERSION = 1
WITH_COMPUTE = 2  # the format of a layer that has it, which an older reader would drop in silence


@dataclasses.dataclass(frozen=True)
class Source:
    """Keeps Keras from tracking the inside of a spec."""

    spec: Layer | None


def described(root: Layer | None, generated: type, path: str) -> dict[str, Any]:
    """By its spec; or by its class, if that stands in a file that `isolayer build` wrote."""
    if root is None:
        if path or "_recipe" in vars(generated):
            raise SpecError('Keras could not load this layer again. Use lower(spec, "keras").')
        return {"format": FORMAT_VERSION, "built": _name(generated), "path": ""}
    # A child needs the whole spec: Keras files weights under class names, which are numbered in it.
    return {"format": FORMAT_VERSION, "spec": _encoded(root, []), "path": path}


def rebuilt(config: Mapping[str, Any], generated_base: type) -> Any:
    """The spec, or the built class."""
    if config["format"] > WITH_COMPUTE:
        raise SpecError("this Keras file has a newer format of isolayer's. Upgrade isolayer.")
    if "built" in config:
        return _known_class(config["built"], generated_base)
    return _decoded(config["spec"], [])


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _descendants(base: Any) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from _descendants(cls)


def _known_class(name: str, base: type) -> Any:
    """The newest of that name, or else the only one that has moved to another module."""
    if name.startswith("isolayer.layers."):
        importlib.import_module("isolayer.layers")
    classes, own = [*_descendants(base)], name.partition(":")[2]
    namesakes = {_name(cls): cls for cls in classes if cls.__qualname__ == own}
    if name not in namesakes and len(namesakes) != 1:
        raise SpecError(f"the Keras file needs the class {name}. Import or define it, then load.")
    return namesakes.get(name) or namesakes.popitem()[1]


def _arguments(layer: Layer) -> dict[str, Any]:
    """What makes the same layer again."""
    given = constructor_arguments(layer)
    again = vars(type(layer)(**given))
    for name, value in given.items():
        if is_literal(value) and repr(again[name]) != repr(value):
            raise SpecError(
                f"{type(layer).__name__}: __post_init__ changes {name!r}, and would change it "
                "again as Keras loads the layer. Derive the new value in a property."
            )
    arrays = structure_of(layer).arrays  # a file can hold a function's values, but not its code
    return {k: arrays[k].initial if k in arrays and callable(x) else x for k, x in given.items()}


def _encoded(value: Any, layers: list[Layer]) -> Any:
    """Anything but a JSON scalar becomes [kind, ...]. `layers` numbers those that are complete."""
    if isinstance(value, enum.Enum):
        return ["enum", _name(type(value)), _encoded(value.value, layers)]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Layer):
        if value in layers:
            return ["shared", layers.index(value)]
        fields = [[name, _encoded(each, layers)] for name, each in _arguments(value).items()]
        layers.append(value)
        return ["layer", _name(type(value)), fields]
    if isinstance(value, Edits):
        return ["edits", _encoded(value.changes, layers)]
    if isinstance(value, AddedArray):
        kind = "mask" if isinstance(value, AddedMask) else "factor"
        return [kind, _encoded(value.initial, layers)]
    if isinstance(value, Frozen):
        return ["frozen"]
    if isinstance(value, Adapter):
        return ["adapter", value.rank, value.scale]
    if isinstance(value, Initializer):
        row = [] if value.zero_row is None else [value.zero_row]
        return ["init", value.name, [*value.arguments], *row]
    if is_array(value):
        array = as_numpy(value)
        return [
            "array",
            array.dtype.name,
            [*array.shape],
            base64.b64encode(array.tobytes()).decode(),
        ]
    if type(value) in (list, tuple):
        return [type(value).__name__, [_encoded(each, layers) for each in value]]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ["named tuple", _name(type(value)), [_encoded(each, layers) for each in value]]
    if isinstance(value, Mapping):
        return ["dict", [[_encoded(x, layers) for x in pair] for pair in value.items()]]
    if (name := getattr(value, "__name__", "")) in ops.__all__ and getattr(ops, name) is value:
        return ["op", name]
    return ["keras", keras.saving.serialize_keras_object(value)]


def _decoded(entry: Any, layers: list[Layer]) -> Any:
    match entry:
        case ["shared", index]:
            return layers[index]
        case ["layer", name, fields]:
            values = {key: _decoded(each, layers) for key, each in fields}
            layers.append(_known_class(name, Layer)(**values))
            return layers[-1]
        case ["edits", changes]:
            return Edits(_decoded(changes, layers))
        case ["mask", initial]:
            return AddedMask(_decoded(initial, layers))
        case ["factor", initial]:
            return AddedArray(_decoded(initial, layers))
        case ["frozen"]:
            return Frozen()
        case ["adapter", rank, scale]:
            return Adapter(rank, scale)
        case ["init", name, arguments, *row]:
            return Initializer(name, tuple(arguments), *row)
        case ["array", dtype, shape, data]:
            return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_decoded(each, layers) for each in items)
        case ["named tuple", name, items]:
            return _known_class(name, tuple)._make(_decoded(each, layers) for each in items)
        case ["enum", name, value]:
            return _known_class(name, enum.Enum)(_decoded(value, layers))
        case ["dict", pairs]:
            return {_decoded(key, layers): _decoded(each, layers) for key, each in pairs}
        case ["op", name] if name in ops.__all__:
            return getattr(ops, name)
        case ["keras", config]:
            return keras.saving.deserialize_keras_object(config)
    return entry
