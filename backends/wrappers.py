"""The base of Flax NNX modules and Keras layers, which wrap the classes of a framework below them.

A wrapper mirrors the model's tree, with the library's own variables. It keeps no model. Each call
is a functional call, as in `torch.func.functional_call`: it runs the generated class on the
variables' current values, so that the library's transforms see every array.
"""

import dataclasses
import functools
import inspect
import typing
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from isolayer.backends.keras_names import keras_name
from isolayer.backends.registry import all_backends, find_backend
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.models import manifest_of, modules, places
from isolayer.backends.runtime.recipes import from_recipe, recipe_of, set_recipe
from isolayer.backends.runtime.reprs import generated_members
from isolayer.backends.runtime.setup import Manifest, Model, Slot
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.streams import STREAM


class Wrapper:
    """A backend's `Module` derives from this and from the library's own base class."""

    _backend: ClassVar[str]
    _wrapped_class: ClassVar[type]
    _overridable: ClassVar[tuple[str, ...]] = ()  # the library's names that a field may take over
    _numbers_classes: ClassVar[bool] = False  # since its files hold the names of classes
    _manifest: Manifest

    @staticmethod
    @abstractmethod
    def below() -> str:
        """The backend whose models it wraps."""

    @abstractmethod
    def _start(self, inner: Model) -> None:
        """Runs the library's own constructor."""

    @abstractmethod
    def _new_variable(self, name: str, slot: Slot, array: Any) -> Any: ...

    def _holder(self, members: list[Any] | dict[str, Any]) -> Any:
        return members

    @abstractmethod
    def _read_variable(self, variable: Any, slot: Slot) -> Any:
        """The array that the model is to compute with."""

    @abstractmethod
    def _write_variable(self, variable: Any, array: Any) -> None: ...

    @abstractmethod
    def _mode(self, training: bool | None) -> bool:
        """Whether to train, from what a method was given."""

    def _functional_call(
        self, method: str, /, *args: Any, training: bool | None, **kwargs: Any
    ) -> Any:
        framework, made = find_backend(self.below()).functional_call, dict[int, Model]()

        def module_of(wrapper: Wrapper) -> Model:
            if id(wrapper) not in made:
                manifest = dataclasses.replace(wrapper._manifest, backend=self.below())
                members = {STREAM: None} if wrapper._draws_natively else {}
                for name, slot in manifest.slots.items():
                    members[name] = self._read_variable(getattr(wrapper, name), slot)
                for name in _holders(manifest):
                    members[name] = _mapped(module_of, getattr(wrapper, name))
                made[id(wrapper)] = framework.module_with(wrapper._wrapped_class, manifest, members)
            return made[id(wrapper)]

        model = module_of(self)
        before = {path: place.array for path, place in places(model).items()}
        modes = {path: each._mode(training) for path, each in modules(self).items()}
        result = framework.call(model, method, modes, args, kwargs)
        after = places(model)
        for path, place in places(self).items():
            may_change = place.slot.role in ("buffer", "stream") and not place.slot.is_frozen
            if may_change and framework.was_assigned(before[path], after[path].array):
                self._write_variable(place.array, after[path].array)
        return result

    def _adopt(self, inner: Model, made: dict[int, "Wrapper"]) -> None:
        made[id(inner)], manifest = self, manifest_of(inner)
        self._start(inner)
        base = find_backend(self._backend).runtime.Module
        fields = [
            name for name in [*manifest.slots, *_holders(manifest)] if name not in self._overridable
        ]
        for name in [*fields, *_methods(self._wrapped_class)]:
            if name != "forward" and (hasattr(base, name) or name in vars(self)):
                raise SpecError(
                    f"{subject(inner)}: {name!r} cannot be a field or method on "
                    f"{self._backend!r}, whose modules have their own use for that name. Rename it."
                )
        self._manifest = dataclasses.replace(manifest, backend=self._backend)
        self._draws_natively = getattr(inner, STREAM, ...) is None
        for name, slot in manifest.slots.items():
            setattr(self, name, self._new_variable(name, slot, getattr(inner, name)))
        for name in _holders(manifest):
            wrap_child = functools.partial(_wrapped, made=made, backend=self._backend)
            setattr(self, name, _mapped(wrap_child, getattr(inner, name), self._holder))


def _holders(manifest: Manifest) -> list[str]:
    return [*dict.fromkeys(path.partition(".")[0] for path in manifest.children)]


def _mapped(change: Callable[[Any], Any], holder: Any, rebuild: Any = lambda same: same) -> Any:
    if holder is None or hasattr(holder, "_manifest"):
        return holder if holder is None else change(holder)
    if hasattr(holder, "keys"):
        # In an nnx.Dict, a key such as "items" hides the method of that name.
        return rebuild({key: _mapped(change, holder[key], rebuild) for key in holder})
    if not isinstance(holder, Iterable):
        raise SpecError(
            f"a child was replaced with a {type(holder).__name__}, which isolayer did not make. "
            "Put the two side by side in a module of your own."
        )
    return rebuild([_mapped(change, each, rebuild) for each in holder])


def _methods(inner: type) -> dict[str, Any]:
    return {k: each for k, each in generated_members(inner).items() if inspect.isfunction(each)}


def _forwarding(name: str, doc: str | None) -> Callable[..., Any]:
    def method(self: Wrapper, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        return self._functional_call(name, *args, training=training, **kwargs)

    method.__name__, method.__doc__ = name, doc
    return method


@functools.cache
def class_around(backend: str, inner: type, name: str | None) -> type:
    """It has the generated class's statics, methods and constructor, and by default its name."""

    def __init__(self: Wrapper, /, **options: Any) -> None:
        self._adopt(*options.get("_given") or (inner(**options), {}))

    base = find_backend(backend).runtime.Module
    methods = {key: _forwarding(key, each.__doc__) for key, each in _methods(inner).items()}
    # On PyTorch a Keras layer has a `forward` of its own, which leads to `call`.
    members = {
        k: x for k, x in (generated_members(inner) | methods).items() if not hasattr(base, k)
    }
    members |= {"__init__": __init__, "__doc__": inner.__doc__, "_wrapped_class": inner}
    cls = type(name or inner.__name__, (base,), members | {"__module__": base.__module__})
    set_recipe(cls, _from_recipe, backend, recipe_of(inner), name)
    return cls


def _from_recipe(backend: str, inner: Any, name: str | None = None) -> type:
    return class_around(backend, from_recipe(inner), name)


def _wrapped(inner: Model, made: dict[int, Wrapper], backend: str) -> Wrapper:
    if id(inner) not in made:
        is_numbered = find_backend(backend).runtime.Module._numbers_classes
        name = keras_name(inner._manifest.outline) if is_numbered else None
        class_around(backend, inner.__class__, name)(_given=(inner, made))
    return made[id(inner)]


def wrap(model: object, backend: str) -> Any:
    """A Flax NNX module ("nnx") or a Keras layer ("keras") with the values of a model.

    It is for a class that `isolayer build` wrote. From a spec, `lower` gives the same at once.

    >>> from isolayer.backends import wrap
    >>> module = wrap(lower(layers.Dense(3, 2), "jax"), "nnx")
    >>> type(module.weight).__name__
    'Param'
    """
    if not find_backend(backend).is_wrapper:
        wrappers = ", ".join(name for name, each in all_backends().items() if each.is_wrapper)
        raise SpecError(f"{backend!r} wraps nothing. Use one of: {wrappers}.")
    below, own = find_backend(backend).runtime.Module.below(), manifest_of(model).backend
    if own != below:
        raise SpecError(f"{backend!r} wraps a model of {below!r} here, and this one is of {own!r}.")
    if not isinstance(model, find_backend(below).runtime.Module):
        raise SpecError("a standalone file's model cannot be wrapped. Build without --standalone.")
    return _wrapped(typing.cast(Model, model), {}, backend)
