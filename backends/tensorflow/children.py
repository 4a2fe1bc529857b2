"""Gives a child that has replaced another its mode, and finds its variables."""

import dis
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.additions import captured, contained
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.edits import find
from isolayer.backends.tensorflow.additions import is_keras_layer
from isolayer.backends.tensorflow.functions import unconverted
from isolayer.spec.errors import warn_of_model

# The mode of the call that is running, and the ids of what it is handed down to.
_OUTER: ContextVar[tuple[Any, Collection[int]]] = ContextVar("training", default=(None, ()))


def call_forward(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Generated code passes `training` only where the spec reads it, so this hands it down too.

    Only to children: another model that a subclass calls, such as a teacher, still evaluates.
    """
    outer, heirs = _OUTER.get()
    is_heir = id(module) in heirs
    if "training" not in kwargs:
        if is_heir and len(args) < _mode_position(type(module).forward):
            kwargs["training"] = outer
        return module.forward(*args, **kwargs)
    mode, has_keras_child = kwargs["training"], False
    if not is_heir and mode is not False:
        heirs, has_keras_child = _heirs(module)
    token = _OUTER.set((mode, heirs))
    try:
        if mode is True and has_keras_child:
            return _with_keras_training(lambda: module.forward(*args, **kwargs))
        return module.forward(*args, **kwargs)
    finally:
        _OUTER.reset(token)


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


def _warn_of_lost_modes(layer: Any) -> None:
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


@unconverted
def _heirs(model: Any) -> tuple[Collection[int], bool]:
    """And whether a Keras layer is among them."""
    found = _inside(model, enters_functions=True)
    for node in found.values():
        if isinstance(node, tf.Module) and hasattr(node, "_manifest"):
            _warn_of_lost_modes(node)
    return found, any(map(is_keras_layer, found.values()))


@unconverted
def with_overlooked(model: Any, found: Sequence[Any], trainable: bool | None) -> tuple[Any, ...]:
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
