"""`ops.checkpoint`. `tf.recompute_grad` takes only float tensors, and has no second derivative."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.replays import Replay
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import unconverted
from isolayer.backends.tensorflow.module import everything_in, is_keras_layer
from isolayer.backends.tensorflow.transforms import own_replay, replaying
from isolayer.spec.errors import warn_of_model

_Tensors = Sequence[tf.Tensor]
_Place = tuple[dict[str, Any], str]  # a layer's attributes, and the name of one


@unconverted
def checkpoint(function: Callable[..., Any], owner: Any = None) -> Callable[..., Any]:
    """`owner` holds the layers that the function uses, unless that is itself a layer."""

    @unconverted
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if (
            private.is_saving()
            or private.is_in_forward_mode()
            or not private.may_be_differentiated()
        ):
            return function(*args, **kwargs)
        inside = everything_in(function if owner is None else owner)
        layers = [x for x in inside if hasattr(x, "_manifest")]
        if any(is_keras_layer(x) and x.non_trainable_variables for x in inside):
            warn_of_model(
                f"{subject(layers[0]) if layers else 'a child'} holds a Keras layer with state, "
                "which a second pass would change again. So ops.checkpoint saves no memory there."
            )
            return function(*args, **kwargs)
        return _Call(function, layers, (args, kwargs)).with_second_pass()

    return recomputed


def _is_float(x: Any) -> bool:
    return tf.is_tensor(x) and x.dtype.is_floating


def _here(x: Any) -> Any:
    """A tensor of the current graph, which is all that a branch's gradient may refer to."""
    return tf.identity(x) if tf.is_tensor(x) else x


class _Call:
    """Its operands are the floats among the arguments, and weights that are not variables.

    The gradient of a branch or a loop can read no variable, so there it gets their values.
    """

    def __init__(self, function: Callable[..., Any], layers: list[Any], arguments: Any) -> None:
        self._function, self._arguments = function, tf.nest.map_structure(_here, arguments)
        kinds = (tf.Tensor, tf.Variable) if private.is_in_control_flow() else (tf.Tensor,)
        self._weights, self._buffers = list[_Place](), list[_Place]()
        for layer in layers:
            for name, slot in layer._manifest.slots.items():
                if isinstance(vars(layer).get(name), kinds):
                    group = self._weights if slot.role == "trainable" else self._buffers
                    group.append((vars(layer), name))
        self._context = contextvars.copy_context()  # which has the mode that is handed down
        self._first = Replay(own_replay())
        self._results: Any = None  # their containers

    def _run(self, replay: Replay, operands: _Tensors) -> list[tf.Tensor]:
        floats = iter(operands[len(self._weights) :])
        leaves = [next(floats) if _is_float(x) else x for x in tf.nest.flatten(self._arguments)]
        args, kwargs = tf.nest.pack_sequence_as(self._arguments, leaves)
        with replaying(replay), _holding(self._weights, operands):
            results = self._function(*args, **kwargs)
        self._results = tf.nest.map_structure(lambda y: y is not None, results)
        return [tf.convert_to_tensor(y) for y in tf.nest.flatten(results) if y is not None]

    def with_second_pass(self) -> Any:
        @tf.custom_gradient
        def op(*operands: tf.Tensor) -> Any:
            with private.unrecorded():
                results = self._run(self._first, operands)
                fixed = [
                    (x, name) for x, name in self._buffers if not self._first.knows(id(x[name]))
                ]
                values = [_here(members[name]) for members, name in fixed]

            def pull_back(*cotangents: Any, variables: Sequence[tf.Variable] = ()) -> Any:
                with _holding(fixed, values):
                    found = self._context.copy().run(
                        self._gradients, operands, variables, cotangents
                    )
                own = found[: len(operands)]
                return (own, found[len(operands) :]) if variables else own

            return results, pull_back

        weights = [members[name] for members, name in self._weights]
        floats = filter(_is_float, tf.nest.flatten(self._arguments))
        results = iter(op(*map(_here, weights), *floats))
        return tf.nest.map_structure(lambda y: next(results) if y else None, self._results)

    @unconverted
    def _gradients(
        self, operands: _Tensors, variables: Sequence[tf.Variable], cotangents: Sequence[Any]
    ) -> list[Any]:
        dense = [tf.convert_to_tensor(g) if g is not None else g for g in cotangents]
        again = [*map(tf.identity, _after([*filter(_is_float, dense)], operands))]
        with private.with_tapes(), tf.GradientTape() as tape:
            tape.watch([*again, *variables])
            results = self._run(Replay(None, self._first), again)
            # A copy of each, since a tape takes no tensor as a target twice.
            pairs = zip(results, dense, strict=True)
            used = [(tf.identity(y), g) for y, g in pairs if _is_float(y) and g is not None]
        targets, weights = [y for y, _ in used], [g for _, g in used]
        return tape.gradient(targets, [*again, *variables], weights)


def _after(cotangents: _Tensors, operands: _Tensors) -> _Tensors:
    """The same values, which a graph's optimisers must wait for and cannot tell to be the same.

    Otherwise they would share the second pass with the first, or run it early.
    """
    if tf.executing_eagerly() or not cotangents:
        return operands
    entries = tf.concat([tf.cast(tf.reshape(g, [-1])[:1], tf.float32) for g in cotangents], 0)
    never = tf.reduce_any((entries > 1) & (entries < 0))
    return [x - tf.cast(never, x.dtype) for x in operands]


@contextmanager
def _holding(places: Sequence[_Place], values: _Tensors) -> Iterator[None]:
    kept = [members[name] for members, name in places]
    for (members, name), value in zip(places, values, strict=False):
        members[name] = value
    try:
        yield
    finally:
        for (members, name), value in zip(places, kept, strict=True):
            members[name] = value
