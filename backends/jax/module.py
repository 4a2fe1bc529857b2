"""The base class of generated JAX models."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from isolayer.backends.jax.arrays import from_numpy
from isolayer.backends.jax.releases import mend_padding, warn_of_known_fault
from isolayer.backends.runtime import edits, reprs
from isolayer.backends.runtime.arguments import refuse, subject
from isolayer.backends.runtime.models import (
    Added,
    Additions,
    inventory_by,
    member,
    modules,
    reach,
    walk,
    warn_of_hidden_layers,
)
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.recipes import named_tuple as plain_named_tuple
from isolayer.backends.runtime.setup import BaseSetup, Model, names_in, path_in, untouched_zeros
from isolayer.spec.errors import SpecError, warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import show
from isolayer.spec.ir.values import Array, join

_set = object.__setattr__  # with no check of the assignment


class Setup(BaseSetup):
    backend = "jax"

    def convert(self, array: Array, dtype: str) -> jax.Array:
        return from_numpy(array, dtype, f"a field of {self.manifest.path or 'the model'}")

    def blank(self, shape: tuple[int, ...], dtype: str) -> jax.Array:
        held = self.convert(np.zeros(0, bool), dtype).dtype
        return jax.device_put(untouched_zeros(shape, held))

    def convert_position(self, position: Array) -> jax.Array:
        return jnp.asarray(position.astype("uint32"))


class Module(PicklesByRecipe):
    """A pytree whose leaves are its trainables, buffers and constants."""

    # The manifest has a slot of its own, so that `vars` holds just the children of the pytree.
    __slots__ = ("_manifest",)

    training = False
    _is_scratch = False  # true for the copy that `apply` lets a method assign to

    def __init__(self, setup: Setup, **statics: object) -> None:
        self._manifest = setup.adopt(self, statics.items())
        if not self._manifest.path:
            warn_of_known_fault()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        mend_padding()
        unflatten = functools.partial(_unflatten, cls)
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, unflatten, _flatten)

    def __setattr__(self, name: str, value: Any) -> None:
        edits.check_assignment(self, name, value)
        if self._is_scratch and name in self._manifest.slots:
            kept = vars(self)[name].dtype  # the trainables may have been bound in another float
            if kept.itemsize == 2 and self._manifest.slots[name].dtype == dtypes.WIDE:
                warn_of_model(
                    f"{subject(self)}: the running statistic {name!r} has been made {kept.name}, "
                    "in which small updates round to nothing. Convert the model with "
                    "isolayer.backends.cast, which keeps it in float32."
                )
            value = value if value.dtype == kept else value.astype(kept)
        _set(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates `forward`."""
        if "training" in kwargs:
            refuse(self, "a call only evaluates. Use `y, model = model.apply(x, training=True)`.")
        return self.forward(*args, **kwargs)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return reprs.tree(self)

    def apply(
        self, *args: Any, training: bool = False, method: str = "forward", **kwargs: Any
    ) -> tuple[Any, Self]:
        """Runs a method, and gives its result and the model with its buffers' new values."""
        if not callable(getattr(self, method, None)):
            refuse(self, f"there is no method {method!r}. Name forward, or one marked @shaped.")
        members: list[Module] = []
        model = copied(self, members)
        for module in members:
            vars(module).update(training=training, _is_scratch=True)
        result = getattr(model, method)(*args, **kwargs)
        for module in members:
            del module.training, module._is_scratch
        return result, model

    def params(self) -> dict[str, jax.Array]:
        """The trainables by path: what `jax.grad` and an optimiser should see."""
        found = walk(self)
        own = [(path, module) for path, module, first in found if path == first]
        if len(found) <= sum([len(module._manifest.children) for _, module in own]):
            # A child has been replaced with a pytree of the user's own.
            held = inventory_by(additions_to_children, self)
            warn_of_hidden_layers(held)
            places = held.places.items()
            return {path: place.array for path, place in places if place.slot.role == "trainable"}
        return {
            (f"{path}." if path else "") + path_in(module._manifest, name): getattr(module, name)
            for path, module in own
            for name, slot in module._manifest.slots.items()
            if slot.role == "trainable"
        }

    def bind(self, params: Mapping[str, Any]) -> Self:
        """A model with these trainables, which may be only some of them."""
        model = copied(self)
        owners = modules(model)
        places: Mapping[str, Any] = {}
        for path, array in params.items():
            owner, _, name = str(path).rpartition(".")
            module = owners.get(owner)
            is_plain = module is not None and not names_in(module._manifest)
            slot = owners[owner]._manifest.slots.get(name) if is_plain else None
            if slot is None:
                places = places or inventory_by(additions_to_children, model).places
                module, name, slot = places.get(path, (None, name, None))
            if slot is None or slot.role != "trainable":
                refuse(self, f"{path!r} is not a trainable. Use the paths of model.params().")
            new, old = array.shape, getattr(module, name).shape
            # Leading axes are free, for a stack of models under vmap.
            if new != old and any(a != b for a, b in zip(new[::-1], old[::-1], strict=False)):
                refuse(self, f"{path} has shape {show(old)}, not {show(new)}. Check the array.")
            if isinstance(module, Module):
                vars(module)[name] = array
            else:
                setattr(module, name, array)
        return model


def copied(model: Model, members: list[Module] | None = None) -> Any:
    """New modules around the same arrays. `members` collects them."""
    copies: dict[int, Module] = {}
    model = _copied(model, copies)
    if members is not None:
        members += copies.values()
    return model


def _copied(holder: Any, copies: dict[int, Module]) -> Any:
    if isinstance(holder, Module):
        if (module := copies.get(id(holder))) is None:
            module = copies[id(holder)] = _shallow_copy(holder)
            members, slots = module.__dict__, module._manifest.slots
            for name, value in members.items():
                if name not in slots:
                    members[name] = _copied(value, copies)
        return module
    if type(holder) is list:
        return [_copied(item, copies) for item in holder]
    if type(holder) is dict:
        return {key: _copied(item, copies) for key, item in holder.items()}
    # A pytree of the user's own may hold modules too.
    leaves, structure = jax.tree.flatten(holder, lambda node: isinstance(node, Module))
    leaves = [_copied(x, copies) if isinstance(x, Module) else x for x in leaves]
    return jax.tree.unflatten(structure, leaves)


def _shallow_copy(holder: Any) -> Any:
    if not isinstance(holder, Module):
        return holder.copy()
    module = object.__new__(type(holder))
    _set(module, "_manifest", holder._manifest)
    _set(module, "__dict__", holder.__dict__.copy())
    return module


# The next three run for each module on every call of a jitted function. The structure is a plain
# tuple, which Python compares by the identity of its parts before it calls any `__eq__`.
def _flatten(module: Module) -> tuple[Iterable[Any], Any]:
    manifest = module._manifest
    aliases: tuple[tuple[str, str], ...] = ()
    if manifest.shares_layers:
        found = walk(module, by_attribute=True)
        aliases = tuple([(path, first) for path, _, first in found if path != first])
        for path, _ in aliases:
            module = _replaced(module, path.split("."), None)
    members = module.__dict__
    return members.values(), (manifest, tuple(members), aliases)


def _flatten_with_keys(module: Module) -> tuple[Iterable[Any], Any]:
    members, structure = _flatten(module)
    return list(zip(map(jax.tree_util.GetAttrKey, structure[1]), members, strict=True)), structure


def _unflatten(cls: type[Module], structure: Any, members: Iterable[Any]) -> Module:
    module = object.__new__(cls)
    manifest, names, aliases = structure
    _set(module, "_manifest", manifest)
    _set(module, "__dict__", dict(zip(names, members)))  # noqa: B905 (a keyword doubles its cost)
    for path, first in aliases:
        try:
            parent, _, key = path.rpartition(".")
            _put(reach(module, parent) if parent else module, key, reach(module, first))
        except (AttributeError, TypeError, ValueError, LookupError):
            continue  # JAX also builds trees with placeholders where the children were
    return module


def _replaced(holder: Any, keys: list[str], value: object) -> Any:
    """A shallow copy along a path, with `value` at its end."""
    key, *rest = keys
    changed = _shallow_copy(holder)
    _put(changed, key, _replaced(member(holder, key), rest, value) if rest else value)
    return changed


def _put(holder: Any, key: str, value: object) -> None:
    if isinstance(holder, Module):
        _set(holder, key, value)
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
def _refuse_gradient(name: str, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> Any:
    raise SpecError(
        f"{name!r} is a buffer, but is being differentiated, so an optimiser would change it. "
        "Differentiate the trainables: jax.grad(lambda p: loss(model.bind(p)))(model.params())."
    )


def move(model: Module, device: object) -> Module:
    return jax.device_put(model, device)


def trainable_filter(tree: Any) -> Any:
    def flags(node: object) -> Any:
        if not isinstance(node, Module):
            return isinstance(node, jax.Array | np.ndarray) and jnp.issubdtype(
                node.dtype, jnp.inexact
            )
        members, structure = jax.tree.flatten_with_path(node, lambda each: each is not node)
        slots = (node._manifest.slots.get(key.name) for (key,), _ in members)
        pairs = zip(slots, members, strict=True)
        found = [
            slot.role == "trainable" if slot else trainable_filter(x) for slot, (_, x) in pairs
        ]
        return jax.tree.unflatten(structure, found)

    return jax.tree.map(flags, tree, is_leaf=lambda node: isinstance(node, Module))


def _is_module(node: object) -> bool:
    return hasattr(node, "_manifest")


class _Leaf(Added):
    """A pytree may be immutable, so assigning `array` gives its module a new one."""

    def __init__(
        self, module: Model, name: str, index: int, array: object, is_trainable: bool
    ) -> None:
        vars(self).update(_manifest=module._manifest, array=array, is_trainable=is_trainable)
        vars(self).update(_at=(module, name, index))

    def __setattr__(self, attribute: str, array: object) -> None:
        module, name, index = vars(self)["_at"]
        leaves, structure = jax.tree.flatten(vars(module)[name], _is_module)
        leaves[index] = vars(self)[attribute] = array
        vars(module)[name] = jax.tree.unflatten(structure, leaves)


def additions(module: Any) -> Additions:
    """The floats of a child are trainable, and those of any other attribute are not."""
    manifest = module._manifest
    for name, held in list(vars(module).items()):
        if name in manifest.slots:
            continue
        for index, (keys, leaf) in enumerate(jax.tree.flatten_with_path(held, _is_module)[0]):
            if _is_module(leaf):
                yield _path(name, keys), leaf
            elif isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
                path = _path(name, keys)
                yield path, _Leaf(module, name, index, leaf, _is_in_child(module, path))


def additions_to_children(module: Model) -> Additions:
    return ((path, item) for path, item in additions(module) if _is_in_child(module, path))


def _is_in_child(module: Model, path: str) -> bool:
    return any(f"{path}.".startswith(f"{child}.") for child in module._manifest.children)


def _path(name: str, keys: Any) -> str:
    return join(name, jax.tree_util.keystr(keys, simple=True, separator="."))


@functools.cache
def named_tuple(name: str, *fields: str) -> Any:
    """A standalone file has a class of its own, which `jax.export` must know by another name."""
    cls, serialized = plain_named_tuple(name, *fields), f"isolayer.{name}({', '.join(fields)})"
    for suffix in ["", *(f" {n}" for n in range(2, 100))]:
        with contextlib.suppress(ValueError):  # the name is taken
            jax.export.register_namedtuple_serialization(cls, serialized_name=serialized + suffix)
            break
    return cls
