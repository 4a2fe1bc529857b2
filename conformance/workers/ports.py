"""`Port`: a hand-written model, and where it keeps each of the spec's fields."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from isolayer.spec import Layer, SpecError
from isolayer.spec.fields import ArrayField
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import Array

Name: TypeAlias = str | tuple[str, Callable[..., Array]]
EXAMPLE = "_isolayer_example"  # an attribute of a port that came with one


@dataclass(frozen=True)
class Port:
    """A hand-written model for `check(against=...)`, with its own names for the spec's fields.

    `make()` builds the model. If it has a parameter named `spec`, it gets the spec.

    `names` is a dict or a function. It takes a path of the spec to the model's own, or to
    `(path, rearrange)`, where a function such as `np.transpose` gives the model's layout. A key may
    be a tuple of paths, whose arrays `rearrange` joins into one.

    >>> import numpy as np
    >>> from isolayer.conformance import Port
    >>> def make(spec):
    ...     import torch
    ...     return torch.nn.Linear(spec.n_in, spec.n_out)
    >>> against = {"torch": Port(make, names={"weight": ("weight", np.transpose)})}
    >>> against["torch"].make(layers.Dense(4, 3))
    Linear(in_features=4, out_features=3, bias=True)
    """

    make: Callable[..., object]
    names: Mapping[Any, Name] | Callable[[str], Name] | None = None


def as_port(given: Any) -> Port:
    port = given if isinstance(given, Port) else Port(given)
    is_model = any(hasattr(port.make, name) for name in ("state_dict", "trainable_variables"))
    is_model |= dataclasses.is_dataclass(port.make)  # as Equinox's modules are
    if not callable(port.make) or (is_model and not isinstance(port.make, type)):
        raise SpecError(
            f"against= got a {type(port.make).__name__}. Give a function that builds the model, "
            "as in lambda: MyLayer(4, 8): the checks need several."
        )
    return port


def build(port: Port, spec: Layer) -> object:
    takes_spec = "spec" in inspect.signature(port.make).parameters
    made = port.make(spec=spec) if takes_spec else port.make()
    if type(made) is not tuple:
        return made
    from isolayer.importers.originals import called_as_its_spec  # it needs PyTorch

    module, largest_ints = called_as_its_spec(made)
    setattr(module, EXAMPLE, largest_ints)
    return module


class Location(NamedTuple):
    """The array in which a model keeps a field, perhaps among others."""

    path: str
    shape: tuple[int, ...]
    places: Array | None = None  # for each entry of the field, its flat index there

    def field_in(self, array: Array) -> Array:
        return array if self.places is None else np.asarray(array.ravel()[self.places])


def stored(locations: Mapping[str, Location], fields: Mapping[str, Array]) -> dict[str, Array]:
    """The model's arrays, by its own paths. Fields that share one must all be given."""
    arrays = {}
    for path, values in fields.items():
        if (location := locations[path]).places is None:
            arrays[location.path] = values
        else:
            whole = arrays.get(location.path, np.zeros(location.shape, values.dtype))
            arrays[location.path] = whole = whole.astype(np.result_type(whole, values))
            whole.put(location.places, values)
    return arrays


def locations(port: Port | None, fields: Mapping[str, ArrayField]) -> dict[str, Location]:
    names = port.names if port and port.names else {}
    if not (callable(names) or isinstance(names, Mapping)):
        raise SpecError(f"the port's names is a {type(names).__name__}. Give a dict or a function.")
    pairs = [(path, names(path)) for path in fields] if callable(names) else names.items()
    groups = [(key if isinstance(key, tuple) else (key,), name) for key, name in pairs]
    named = [path for paths, _ in groups for path in paths]
    for path in named:
        if path not in fields:
            raise SpecError(
                f"the port's names has the key {path!r}. Its keys are paths of the spec: "
                f"{', '.join(fields)}."
            )
        if named.count(path) > 1:
            raise SpecError(f"the port's names has {path!r} twice. Keep one.")
    groups += [((path,), path) for path in fields if path not in named]
    found: dict[str, Location] = {}
    for paths, name in groups:
        found |= _locations_in(name, {path: fields[path].shape for path in paths})
    if len({location.path for location in found.values()}) < len(groups):
        raise SpecError(
            "the port's names gives two fields one path. If one array holds both, say how: "
            '{("first", "second"): ("own.path", lambda a, b: np.concatenate([a, b]))}.'
        )
    return {path: found[path] for path in fields}


def _locations_in(name: Name, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Location]:
    if isinstance(name, str) and len(shapes) == 1:
        return {path: Location(name, shape) for path, shape in shapes.items()}
    label = " and ".join(shapes)
    if not (isinstance(name, tuple) and len(name) == 2 and callable(name[1])):
        wanted = "a path, or (path, np.transpose)" if len(shapes) == 1 else "(path, join)"
        raise SpecError(f"the port names {label} {name!r}. Give {wanted}.")
    sizes = [math.prod(shape) for shape in shapes.values()]
    indices = np.arange(sum(sizes))
    parts = np.split(indices, np.cumsum(sizes)[:-1])
    parts = [part.reshape(shape) for part, shape in zip(parts, shapes.values(), strict=True)]
    try:
        order = np.asarray(name[1](*(part.copy() for part in parts)))
    except Exception as error:
        raise SpecError(
            f"the port's function for {label} raised {error!r}. It should rearrange NumPy arrays "
            f"of these shapes: {', '.join(map(show, shapes.values()))}."
        ) from error
    if order.dtype.kind != "i" or not np.array_equal(np.sort(order, axis=None), indices):
        raise SpecError(
            f"the port's function for {label} changes values. It may only rearrange entries, "
            "as np.transpose, np.reshape and np.concatenate do."
        )
    places = np.argsort(order, axis=None)
    return {
        path: Location(name[0], order.shape, np.asarray(places[part]))
        for path, part in zip(shapes, parts, strict=True)
    }
