"""`Port`: a hand-written model, and where it keeps each of the spec's fields."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.spec import Layer, SpecError
from isolayer.spec.fields import ArrayField

Name: TypeAlias = str | tuple[str, Callable[[NDArray[Any]], Any]]


@dataclass(frozen=True)
class Port:
    """`make()` builds the model. If it has a parameter named `spec`, it gets the spec.

    `names` is a dict or a function. It takes a path of the spec to the model's own, or to
    `(path, rearrange)`, where a function such as `np.transpose` gives the model's layout.
    """

    make: Callable[..., Any]
    names: Mapping[str, Name] | Callable[[str], Name] | None = None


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


def build(port: Port, spec: Layer) -> Any:
    takes_spec = "spec" in inspect.signature(port.make).parameters
    return port.make(spec=spec) if takes_spec else port.make()


class Home(NamedTuple):
    """Where a model keeps a field, and in which order."""

    path: str
    shape: tuple[int, ...]  # the spec's
    order: NDArray[Any] | None = (
        None  # for each entry of the model's array, its index in the spec's
    )

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape if self.order is None else self.order.shape

    def there(self, array: NDArray[Any]) -> NDArray[Any]:
        return array if self.order is None else np.asarray(array.ravel()[self.order])

    def back(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.order is None:
            return array
        return array.ravel()[np.argsort(self.order, axis=None)].reshape(self.shape)


def homes(port: Port | None, fields: Mapping[str, ArrayField]) -> dict[str, Home]:
    names = (port and port.names) or {}
    if not callable(names) and (unknown := [path for path in names if path not in fields]):
        raise SpecError(
            f"the port's names has the key {unknown[0]!r}. Its keys are paths of the spec: "
            f"{', '.join(fields)}."
        )
    found = {}
    for path, field in fields.items():
        name = names(path) if callable(names) else names.get(path, path)
        found[path] = (
            Home(name, field.shape) if isinstance(name, str) else _rearranged(path, field, name)
        )
    if len({home.path for home in found.values()}) < len(found):
        raise SpecError("the port's names gives two fields one path. Give each its own array.")
    return found


def _rearranged(path: str, field: ArrayField, name: Any) -> Home:
    if not (isinstance(name, tuple) and len(name) == 2 and callable(name[1])):
        raise SpecError(f"the port names {path} {name!r}. Give a path, or (path, np.transpose).")
    indices = np.arange(math.prod(field.shape))
    try:
        order = np.asarray(name[1](indices.reshape(field.shape)))
    except Exception as error:
        raise SpecError(
            f"the port's function for {path} raised {error!r}. It gets a NumPy array of shape "
            f"{list(field.shape)}, and should rearrange that."
        ) from error
    if order.dtype.kind != "i" or not np.array_equal(np.sort(order, axis=None), indices):
        raise SpecError(
            f"the port's function for {path} changes values. It may only rearrange entries, "
            "as np.transpose and np.reshape do."
        )
    return Home(name[0], field.shape, order)
