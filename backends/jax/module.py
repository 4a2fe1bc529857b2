"""The base class of generated JAX models."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
from numpy.typing import NDArray

from isolayer.backends import building
from isolayer.backends.arguments import refuse
from isolayer.backends.jax.arguments import from_numpy
from isolayer.backends.loading import PicklesByRecipe
from isolayer.backends.models import member, modules, places, reach, walk
from isolayer.spec.errors import SpecError
from isolayer.spec.shapes import show


class Setup(building.Setup):
    backend = "jax"

    def convert(self, array: NDArray[Any], dtype: str) -> jax.Array:
        return from_numpy(array, dtype, f"a field of {self.manifest.path or 'the model'}")

    def convert_position(self, position: NDArray[Any]) -> jax.Array:
        return jax.numpy.asarray(position.astype("uint32"))


class Module(PicklesByRecipe):
    """A pytree whose leaves are its trainables, buffers and constants."""

    training = False
    _is_scratch = False  # true for the copy that `apply` lets a method assign to

    def __init__(self, setup: Setup) -> None:
        self._manifest = setup.adopt(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        unflatten = functools.partial(_unflatten, cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, unflatten, _flatten)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates `forward`."""
        if "training" in kwargs:
            refuse(self, "a call only evaluates. Use `y, model = model.apply(x, training=True)`.")
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def apply(
        self, *args: Any, training: bool = False, method: str = "forward", **kwargs: Any
    ) -> tuple[Any, Self]:
        """Runs a method, and gives its result and the model with its buffers' new values."""
        if not callable(getattr(self, method, None)):
            refuse(self, f"there is no method {method!r}. Name forward, or one marked @shaped.")
        model = _copy(self)
        members = modules(model).values()
        for module in members:
            module.training, module._is_scratch = training, True
        result = getattr(model, method)(*args, **kwargs)
        for module in members:
            del module.training, module._is_scratch
        return result, model

    def params(self) -> dict[str, jax.Array]:
        """The trainables by path: what `jax.grad` and an optimiser should see."""
        return {path: p.array for path, p in places(self).items() if p.slot.role == "trainable"}

    def bind(self, params: Mapping[str, Any]) -> Self:
        """A model with these trainables, which may be only some of them."""
        model = _copy(self)
        found = places(model)
        for path, array in params.items():
            place = found.get(path)
            if place is None or place.slot.role != "trainable":
                refuse(self, f"{path!r} is not a trainable. Use the paths of model.params().")
            # Leading axes are free, for a stack of models under vmap.
            new, old = array.shape, place.array.shape
            if (
                new[len(new) - min(len(new), len(old)) :]
                != old[len(old) - min(len(new), len(old)) :]
            ):
                refuse(self, f"{path} has shape {show(old)}, not {show(new)}. Check the array.")
            setattr(place.module, place.name, array)
        return model


def _copy(model: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, model)


def _flatten(module: Module) -> tuple[Iterable[Any], Any]:
    aliases: tuple[tuple[str, str], ...] = ()
    if module._manifest.shares_layers:
        aliases = tuple((path, first) for path, _, first in walk(module) if path != first)
        for path, _ in aliases:
            module = _replaced(module, path.split("."), None)
    members = dict(vars(module))
    manifest = members.pop("_manifest")
    return members.values(), (manifest, tuple(members), aliases)


def _flatten_with_keys(module: Module) -> tuple[Iterable[Any], Any]:
    members, structure = _flatten(module)
    return list(zip(map(jax.tree_util.GetAttrKey, structure[1]), members, strict=True)), structure


def _unflatten(cls: type[Module], structure: Any, members: Iterable[Any]) -> Module:
    manifest, names, aliases = structure
    module = object.__new__(cls)
    vars(module).update(zip(names, members, strict=True), _manifest=manifest)
    for path, first in aliases:
        try:
            parent, _, key = path.rpartition(".")
            _put(reach(module, parent) if parent else module, key, reach(module, first))
        except (AttributeError, TypeError, ValueError, LookupError):
            continue  # JAX also builds trees with placeholders where the children were
    return module


def _replaced(holder: Any, keys: list[str], value: Any) -> Any:
    """A shallow copy along a path, with `value` at its end."""
    key, *rest = keys
    changed = copy.copy(holder)
    _put(changed, key, _replaced(member(holder, key), rest, value) if rest else value)
    return changed


def _put(holder: Any, key: str, value: Any) -> None:
    if isinstance(holder, Module):
        setattr(holder, key, value)
    else:
        holder[key if isinstance(holder, dict) else int(key)] = value


def stateful(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a method that assigns buffers pure: only `apply` hands back their new values."""

    @functools.wraps(method)
    def pure(self: Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_scratch:
            return method(self, *args, **kwargs)
        return self.apply(*args, method=method.__name__, **kwargs)[0]

    return pure


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def frozen(buffer: jax.Array, name: str) -> jax.Array:
    """Reads a float buffer. A zero gradient would not protect it: weight decay still acts."""
    return buffer


@frozen.defjvp
def _refuse_gradient(name: str, primals: Any, tangents: Any) -> Any:
    raise SpecError(
        f"{name!r} is a buffer, but is being differentiated, so an optimiser would change it. "
        "Differentiate the trainables: jax.grad(lambda p: loss(model.bind(p)))(model.params())."
    )


def move(model: Module, device: Any) -> Module:
    return jax.device_put(model, device)
