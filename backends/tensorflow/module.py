"""The base class of generated TensorFlow modules."""

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime import edits, reprs
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.edits import find
from isolayer.backends.runtime.models import (
    Added,
    Additions,
    Place,
    captured,
    contained,
    find_additions,
    inventory,
    keras_weights,
)
from isolayer.backends.runtime.recipes import PicklesByRecipe
from isolayer.backends.runtime.setup import BaseSetup, Manifest, Model, rounded, untouched_zeros
from isolayer.backends.tensorflow.arrays import adopted, unconverted
from isolayer.spec.errors import SpecError, warn_of_model
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array


def buffer(values: tf.Tensor, name: str) -> tf.Variable:
    """Under a strategy, what the replicas assign is combined, so that their copies stay equal."""
    kinds = tf.VariableAggregation
    aggregation = kinds.MEAN if values.dtype.is_floating else kinds.ONLY_FIRST_REPLICA
    return tf.Variable(values, trainable=False, name=name, aggregation=aggregation)


def like(variable: tf.Variable, values: tf.Tensor, name: str) -> tf.Variable:
    return tf.Variable(values, name=name) if variable.trainable else buffer(values, name)


class Setup(BaseSetup):
    backend = "tensorflow"
    has_generator = True

    def adopt(self, module: tf.Module, statics: Iterable[tuple[str, object]] = ()) -> Manifest:
        if len(self._lineage) > 1 and not reads_mode(module.__class__):
            parent = self._lineage[-2]
            parent.modeless += (parent.children[-1],)
        return super().adopt(module, statics)

    def convert(self, array: Array, dtype: str) -> tf.Tensor:
        with tf.init_scope():  # a constant must outlive a tf.function that makes the model
            return tf.constant(rounded(array, dtype))

    def blank(self, shape: tuple[int, ...], dtype: str) -> tf.Tensor:
        zeros = untouched_zeros(shape, dtypes.as_numpy_dtype(dtype))
        with tf.init_scope():
            return tf.constant(zeros) if zeros.nbytes < 2**16 else adopted(zeros)

    def convert_position(self, position: Array) -> tf.Variable:
        return buffer(super().convert_position(position), "stream")


class Module(PicklesByRecipe, tf.Module):
    def __init__(self, setup: Setup, **statics: object) -> None:
        name = type(self).__name__
        super().__init__(name=None if name.isascii() and name[0] != "_" else "module")
        self._manifest = setup.adopt(self, statics.items())
        self.__dict__.update(statics)  # which is quicker to read

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Module in cls.__bases__ and "forward" in vars(cls):
            cls.forward = _with_mode_for_children(cls.forward)

    def __setattr__(self, name: str, value: object) -> None:
        edits.check_assignment(self, name, value)
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward`. Pass `training=True` to train."""
        return call_forward(self, args, kwargs)

    @property
    def variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().variables, None)

    @property
    def trainable_variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().trainable_variables, True)

    @property
    def non_trainable_variables(self) -> tuple[tf.Variable, ...]:
        return with_overlooked(self, super().non_trainable_variables, False)

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        """A SavedModel keeps the buffers that are not saved, since its functions use them."""
        children = super()._trackable_children(save_type, **kwargs)
        if save_type != "checkpoint":
            return children
        slots = self._manifest.slots
        return {name: x for name, x in children.items() if name not in slots or slots[name].saved}

    def __repr__(self) -> str:
        return reprs.tree(self)


def move(model: Module, device: object) -> Module:
    """A variable cannot change its device, so this makes new ones: move before compiling."""
    device = getattr(device, "name", device)
    with tf.device(device):
        # TensorFlow would quietly use another device in place of one that is missing.
        wanted, actual = (tf.DeviceSpec.from_string(d) for d in (device, tf.identity(0.0).device))
        if actual.make_merged_spec(wanted) != actual:
            names = ", ".join(known.name for known in tf.config.list_logical_devices())
            raise SpecError(f"TensorFlow has no device {device!r}. Use one of: {names}.")
        moved = [(place, _copy(place)) for place in inventory(model).places.values()]
    for place, array in moved:
        setattr(place.module, place.name, array)
    return model


def _copy(place: Place) -> Any:
    array, copy = place.array, tf.identity(place.array)
    if place.is_added:
        return array if array.device == copy.device else left_as_it_is(place, "moved")
    return like(array, copy, place.name) if isinstance(array, tf.Variable) else copy


def left_as_it_is(place: Place, change: str) -> tf.Variable:
    warn_of_model(
        f"the variable {place.array.name} is not {change}, since no spec declares it and "
        "TensorFlow cannot change one in place. Make its layer anew."
    )
    return place.array


# The mode of the call that is running, and the ids of what it is handed down to.
_OUTER: ContextVar[tuple[Any, Collection[int]]] = ContextVar("training", default=(None, ()))


def call_forward(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Generated code passes `training` only where the spec reads it, so this hands it down too.

    Only to children: another model that a subclass calls, such as a teacher, still evaluates.
    """
    if "training" in kwargs:
        return _in_mode(module, kwargs["training"], lambda: module.forward(*args, **kwargs))
    outer, descendants = _OUTER.get()
    if id(module) in descendants and len(args) < _mode_position(type(module).forward):
        kwargs["training"] = outer
    return module.forward(*args, **kwargs)


def _in_mode(module: Model, mode: object, call: Callable[[], Any]) -> Any:
    descendants, has_keras_child = _OUTER.get()[1], False
    if id(module) not in descendants and mode is not False:
        descendants, has_keras_child = _descendants(module)
    token = _OUTER.set((mode, descendants))
    try:
        return _with_keras_training(call) if mode is True and has_keras_child else call()
    finally:
        _OUTER.reset(token)


def _with_mode_for_children(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `model.forward(x, training=True)` hand its mode down, as a call of the model does."""
    position = _mode_position(forward)  # `tf.function` passes it by position

    @functools.wraps(forward)
    def method(self: Model, *args: Any, **kwargs: Any) -> Any:
        mode = args[position - 1] if 0 < position <= len(args) else kwargs.get("training")
        if mode is not True or id(self) in _OUTER.get()[1]:
            return forward(self, *args, **kwargs)
        return _in_mode(self, True, lambda: forward(self, *args, **kwargs))

    return method


@unconverted
@functools.cache
def _mode_position(forward: Callable[..., Any]) -> int:
    """Counted from `self`. A subclass may take no mode, and then it is 0."""
    names = list(inspect.signature(forward).parameters)
    return names.index("training") if "training" in names else 0


@functools.cache
def reads_mode(generated: type) -> bool:
    methods = filter(inspect.isfunction, vars(generated).values())
    steps = (step for method in methods for step in dis.get_instructions(inspect.unwrap(method)))
    return any("training" in step.argrepr for step in steps)


def _warn_of_lost_modes(layer: Model) -> None:
    for path in layer._manifest.modeless:
        child = find(layer, path)
        is_users = isinstance(child, tf.Module) and callable(child)
        is_users &= not hasattr(child, "_manifest") and not is_keras_layer(child)
        if is_users and "training" in inspect.signature(child.__call__).parameters:
            warn_of_model(
                f"{subject(layer)}: its {type(child).__name__} at {path} gets no training=, since "
                "the spec's layer there reads no mode. Make it a Keras layer, which gets one."
            )


def _inside(model: Any, enters_functions: bool) -> dict[int, Any]:
    """By id, whatever stands in a child's place at any depth, and what a wrapper there holds."""
    found, waiting = {}, [model]
    for node in waiting:  # it grows
        if id(node) in found:
            continue
        found[id(node)] = node
        if hasattr(type(node), "python_function"):
            waiting.append(node.python_function)
        elif hasattr(node, "_manifest"):
            waiting += [find(node, path) for path in node._manifest.children]
        elif isinstance(node, tf.Module) or is_keras_layer(node):
            skipped = "_self_" if isinstance(node, tf.Module) else "_"
            waiting += [x for name, x in vars(node).items() if not name.startswith(skipped)]
        else:
            waiting += [x for _, x in contained(node)]
            # Not the functions that a function uses, which would lead through whole libraries.
            held = captured(node) if enters_functions else ()
            waiting += [x for x in held if not inspect.isfunction(x)]
    return found


def everything_in(model: Any) -> list[Any]:
    return [*_inside(model, enters_functions=True).values()]


@unconverted
def _descendants(model: Model) -> tuple[Collection[int], bool]:
    """The ids of all that gets the model's mode, and whether a Keras layer is among them."""
    found = _inside(model, enters_functions=True)
    for node in found.values():
        if isinstance(node, tf.Module) and hasattr(node, "_manifest"):
            _warn_of_lost_modes(node)
    return found, any(map(is_keras_layer, found.values()))


@unconverted
def with_overlooked(model: Model, found: Sequence[Any], trainable: bool | None) -> tuple[Any, ...]:
    """`tf.Module` finds no variable in a Keras layer, or in a child under `tf.function`."""
    variables = {id(x): x for x in found}
    for node in _inside(model, enters_functions=False).values():
        inner = getattr(node, "python_function", node)
        is_traced = inner is not node and isinstance(inner, tf.Module)
        for x in inner.variables if is_traced or is_keras_layer(node) else ():
            if trainable in (None, x.trainable):
                variables[id(x)] = x
    return tuple(variables.values())


def _with_keras_training(call: Callable[[], Any]) -> Any:
    """A Keras layer takes its mode from the Keras layer that it is called in."""
    return tf.keras.layers.Lambda(lambda _: call(), autocast=False)(tf.zeros(()), training=True)


def is_keras_layer(node: object) -> bool:
    """Without importing Keras. Its layers are no `tf.Module`, so TensorFlow overlooks them."""
    return hasattr(type(node), "compute_output_spec")


def additions(module: Model) -> Additions:
    def members(node: Any) -> Iterator[tuple[Any, Any]]:
        found = contained(node)
        if is_keras_layer(node):
            found = ((name, getattr(x, "value", x)) for name, x in keras_weights(node))
        elif isinstance(node, tf.Module):
            found = ((name, x) for name, x in vars(node).items() if not name.startswith("_self_"))
        for key, x in found:
            yield key, Added(module._manifest, x, x.trainable) if isinstance(x, tf.Variable) else x

    return find_additions(module, members)
