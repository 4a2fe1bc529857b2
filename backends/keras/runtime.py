"""The base class of Keras layers. Importing this lets Keras load a file that holds one."""

import functools
import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from isolayer.backends import lower, wrap
from isolayer.backends.keras import configs
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime import edits
from isolayer.backends.runtime.models import (
    Added,
    Additions,
    Place,
    contained,
    find_additions,
    is_saved,
    keras_weights,
    modules,
    read,
)
from isolayer.backends.runtime.setup import Model, Slot, dtype_name, supplied_spec
from isolayer.backends.wrappers import Wrapper
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Array

_COPIED = "copied."  # before the name of a buffer that only a pickle or a copy holds


class Module(Wrapper, keras.layers.Layer):
    _backend = "keras"
    _overridable = ("output",)
    _numbers_classes = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register(cls)  # all under one name, since `from_config` makes any of them

    def __setattr__(self, name: str, value: object) -> None:
        # On PyTorch a layer is also a module of that, whose `train` sets `training`.
        own: tuple[str, ...] = ("name", "trainable")
        if self.below() == "torch":
            own += ("training",)
        edits.check_assignment(self, name, value, own)
        # Keras saves nothing that stands under one of its own names.
        super().__setattr__("_own_output" if name == "output" else name, value)

    @property
    def output(self) -> Any:
        """The field or child of that name, as in attention; or else Keras's symbolic result."""
        return self._own_output if hasattr(self, "_own_output") else super().output

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Keras refuses Python's numbers and flags beside tensors, so they travel apart."""
        if type(self).call is not Module.call:  # a subclass's has a signature of its own
            return super().__call__(*args, **kwargs)
        if first := next((at for at, x in enumerate(args) if at and _is_plain(x)), 0):
            names = [*_parameters(self._wrapped_class)][len(self._spread(args[0])) + first - 1 :]
            if len(args) - first > len(names):
                raise TypeError(f"{type(self).__name__} was called with too many arguments.")
            args, kwargs = args[:first], dict(zip(names, args[first:], strict=False), **kwargs)
        plain = {k: x for k, x in kwargs.items() if _is_plain(x) and k != "training"}
        if plain:
            kwargs = {k: x for k, x in kwargs.items() if k not in plain} | {"plain_values": plain}
        return super().__call__(*args, **kwargs)

    def call(
        self,
        inputs: Any,
        *args: Any,
        training: bool | None = None,
        plain_values: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> Any:
        """`forward`. Several inputs may also come as a list, as Keras's own models pass them."""
        given, kwargs = [*self._spread(inputs), *args], {**kwargs, **(plain_values or {})}
        return self._functional_call("forward", *given, training=training, **kwargs)

    def _spread(self, inputs: Any) -> Sequence[Any]:
        """A list is several arguments, unless the first is itself a tuple or a list."""
        first = [*_parameters(self._wrapped_class).values()][:1]
        is_one = any(str(each.annotation).startswith(("tuple[", "list[")) for each in first)
        return inputs if isinstance(inputs, list | tuple) and not is_one else [inputs]

    def get_config(self) -> dict[str, Any]:
        is_subclass = not type(self).__module__.startswith("isolayer.")
        if is_subclass or any(x._source != self._source for x in modules(self).values()):
            raise SpecError(
                f"{type(self).__name__}: a Keras file holds only the spec, so it would lose a "
                "subclass or a replaced child. Put the change in the spec, or use save_weights."
            )
        options = {key: getattr(self._manifest, key) for key in ("dtype", "kernels", "random")}
        origin = configs.described(self._source.spec, self._wrapped_class, self._manifest.path)
        if self._manifest.compute and "spec" in origin:  # a built class has it in its code
            options |= {"compute": self._manifest.compute, "format": configs.WITH_COMPUTE}
        frozen = [path for path, each in modules(self).items() if not each.trainable]
        return {**origin, **options, "name": self.name, "frozen": frozen}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        keys = ("dtype", "compute", "kernels", "random")
        options = {key: config[key] for key in keys if key in config}
        source = configs.rebuilt(config, find_backend(cls.below()).runtime.Module)
        is_built = isinstance(source, type)
        layer = wrap(source(**options), "keras") if is_built else lower(source, "keras", **options)
        layer = modules(layer)[config["path"]]
        layer.name = config["name"]
        for path, each in modules(layer).items():  # parents first, as each sets its children
            each.trainable = path not in config["frozen"]
        return layer

    def __reduce__(self) -> Any:
        unpickle, arguments = super().__reduce__()  # a method of a class that cannot be imported
        return getattr(Module, unpickle.__name__), arguments

    def save_own_variables(self, store: Any) -> None:
        """By name, since which streams exist depends on Keras's backend."""
        for name, slot in self._manifest.slots.items():
            if slot.mask:
                store[name] = read(Place(self, name, slot))
            elif slot.role != "constant" and slot.saved:
                store[name] = getattr(self, name)
            elif not slot.saved and _is_copying():
                store[_COPIED + name] = getattr(self, name)

    def load_own_variables(self, store: Any) -> None:
        for name, slot in self._manifest.slots.items():
            if is_saved(slot) or (slot.role == "stream" and name in store.keys()):  # noqa: SIM118
                getattr(self, name).assign(np.asarray(store[name]))
            elif not slot.saved and _COPIED + name in store.keys():  # noqa: SIM118
                getattr(self, name).assign(np.asarray(store[_COPIED + name]))

    @staticmethod
    def below() -> str:
        if (name := keras.backend.backend()) not in ("torch", "jax", "tensorflow"):
            raise SpecError(f"Keras runs on {name}. Set KERAS_BACKEND to torch, jax or tensorflow.")
        return name

    def _start(self, inner: Model) -> None:
        keras.layers.Layer.__init__(self, dtype=inner._manifest.dtype)
        self._source, self.built = configs.Source(supplied_spec()), True

    def _mode(self, training: bool | None) -> bool:
        """A frozen layer that has buffers evaluates, as Keras's own normalisation does."""
        slots = self._manifest.slots
        masks = {slot.mask for slot in slots.values()}
        has_state = any(slots[name].role == "buffer" for name in slots.keys() - masks)
        return bool(training) and (self.trainable or not has_state)

    def _new_variable(self, name: str, slot: Slot, array: Any) -> keras.Variable:
        is_blank = slot.saved and any(start.name == name for start in self._manifest.starts)
        # A copy, unless that would give a blank its memory before `load` replaces it.
        values = array if is_blank else np.array(to_numpy(array))
        return self.add_weight(
            name=name,
            shape=tuple(values.shape),
            dtype=dtype_name(values.dtype),
            initializer=lambda shape, dtype: keras.ops.convert_to_tensor(values, dtype),
            trainable=slot.role == "trainable",
            autocast=False,
            aggregation="mean" if "float" in dtype_name(values.dtype) else "only_first_replica",
        )

    def _read_variable(self, variable: keras.Variable, slot: Slot) -> object:
        return variable.value

    def _write_variable(self, variable: keras.Variable, array: object) -> None:
        variable.assign(array)


def _is_copying() -> bool:
    """Keras pickles and copies any model through a file's bytes, and does not tell its layers."""
    pickling = keras.layers.Layer.__reduce__.__code__
    return any(frame.f_code is pickling for frame, _ in traceback.walk_stack(None))


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | np.bool_)


@functools.cache
def _parameters(generated: type) -> dict[str, inspect.Parameter]:
    """Those of `forward`, after `self`."""
    forward = getattr(generated, "forward", lambda self: None)
    return dict([*inspect.signature(forward).parameters.items()][1:])


_register = keras.saving.register_keras_serializable("isolayer", "Module")
_register(Module)


def additions(module: Module) -> Additions:
    def members(node: object) -> Iterator[tuple[Any, Any]]:
        found = contained(node)
        if node is module:
            own = ((name.removeprefix("_own_"), x) for name, x in vars(node).items())
            found = ((name, x) for name, x in own if not name.startswith("_"))
        elif isinstance(node, keras.layers.Layer):
            found = keras_weights(node)
        for key, x in found:
            is_weight = isinstance(x, keras.Variable)
            yield key, Added(module._manifest, x, x.trainable) if is_weight else x

    return find_additions(module, members)


def to_numpy(array: object) -> Array:
    tensor = array.value if isinstance(array, keras.Variable) else array
    return find_backend(Module.below()).runtime.to_numpy(tensor)


def move(model: Module, device: object) -> Module:
    raise SpecError("Keras cannot move a layer. Make it under `with keras.device(...)`.")
