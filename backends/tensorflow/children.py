"""Gives a child that has replaced another its mode, and finds its variables."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from isolayer.backends.edits import find
from isolayer.backends.models import walk
from isolayer.backends.tensorflow.additions import is_keras_layer
from isolayer.backends.tensorflow.functions import unconverted

_OUTER_MODE: ContextVar[Any] = ContextVar("training", default=None)


def call_forward(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Generated code passes `training` only where the spec reads it, so this hands it down too."""
    if "training" not in kwargs:
        outer = _OUTER_MODE.get()
        if outer is not None and len(args) < _mode_position(type(module).forward):
            kwargs["training"] = outer
        return module.forward(*args, **kwargs)
    is_outermost = _OUTER_MODE.get() is None
    token = _OUTER_MODE.set(kwargs["training"])
    try:
        if is_outermost and kwargs["training"] is True and _has_keras_child(module):
            return _with_keras_training(lambda: module.forward(*args, **kwargs))
        return module.forward(*args, **kwargs)
    finally:
        _OUTER_MODE.reset(token)


@unconverted
@functools.cache
def _mode_position(forward: Callable[..., Any]) -> int:
    """Counted from `self`. A subclass may take no mode, and then it is 0."""
    names = list(inspect.signature(forward).parameters)
    return names.index("training") if "training" in names else 0


def _other_children(model: Any) -> list[Any]:
    modules = (module for _, module, _ in walk(model))
    children = (find(each, path) for each in modules for path in each._manifest.children)
    return [child for child in children if not isinstance(child, tf.Module)]


@unconverted
def _has_keras_child(model: Any) -> bool:
    return any(map(is_keras_layer, _other_children(model)))


@unconverted
def with_overlooked(model: Any, found: Sequence[Any], trainable: bool | None) -> tuple[Any, ...]:
    """`tf.Module` finds no variable in a Keras layer, or in a child under `tf.function`."""
    variables = {id(x): x for x in found}
    for child in _other_children(model):
        inner = getattr(child, "python_function", child)
        for x in inner.variables if is_keras_layer(inner) or isinstance(inner, tf.Module) else ():
            if trainable in (None, x.trainable):
                variables[id(x)] = x
    return tuple(variables.values())


def _with_keras_training(call: Callable[[], Any]) -> Any:
    """A Keras layer takes its mode from the Keras layer that it is called in."""
    return tf.keras.layers.Lambda(lambda _: call(), autocast=False)(tf.zeros(()), training=True)
