"""Draws and buffers under `tf.recompute_grad`, which calls a function again for its gradient.

The second pass gets what the first one read, in the same order, and assigns nothing.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.spec.errors import SpecError

# For each call, by the id of the object that stands for it: that object, and what was read.
_READS: dict[int, tuple[Any, list[tf.Tensor]]] = {}
_UNREAD: weakref.WeakKeyDictionary[Any, Iterator[tf.Tensor]] = (
    weakref.WeakKeyDictionary()
)  # by tape

_IS_TRACED = (
    "tf.recompute_grad cannot repeat a layer that draws random numbers or assigns a buffer inside "
    "a tf.function, tf.cond or tf.while_loop, so the gradient would be that of another call. "
    "Give tf.recompute_grad the model itself, and put tf.function around the whole step."
)


def _passes() -> list[private.Pass]:
    """Those that this code runs in, and can keep tensors for."""
    passes = private.recomputed_passes()
    if any(each.tape is not None and each.is_outside_trace for each in passes):
        raise SpecError(_IS_TRACED)
    return [each for each in passes if not each.is_outside_trace]


def _guard_trace() -> None:
    """A traced function runs none of this code at its later calls."""
    if not tf.executing_eagerly():
        private.before_each_call(_refuse_to_repeat)


def _refuse_to_repeat() -> None:
    if any(each.tape is not None for each in private.recomputed_passes()):
        raise SpecError(_IS_TRACED)


def _reads_of(call: Any) -> list[tf.Tensor]:
    if id(call) not in _READS:
        # The object takes no weak reference. Once its tape is gone, only this table holds it.
        for key, entry in list(_READS.items()):
            if sys.getrefcount(entry[0]) <= 2:
                _READS.pop(key, None)
        _READS[id(call)] = call, []
    return _READS[id(call)][1]


def _repeatable(read: Callable[[], tf.Tensor], passes: list[private.Pass]) -> tf.Tensor:
    if passes and (outermost := passes[-1]).tape is not None:
        value = next(_UNREAD.setdefault(outermost.tape, iter(_reads_of(outermost.call))), None)
        if value is None:
            raise SpecError(
                "the function of tf.recompute_grad draws or reads more in its second pass than "
                "in its first. Call the same layers in both, in the same mode."
            )
    else:
        value = read()
    for each in passes:
        if each.tape is None:
            _reads_of(each.call).append(value)
    return value


def repeatable_seed() -> tf.Tensor | None:
    """For a stateless draw, where a second pass will need the same one."""
    _guard_trace()
    passes = _passes()
    if not passes:
        return None
    return _repeatable(lambda: tf.random.uniform([2], 0, tf.int32.max, tf.int32), passes)


@private.left_unconverted
def snapshot(buffer: tf.Variable) -> tf.Tensor:
    passes = [each for each in private.recomputed_passes() if not each.is_outside_trace]
    return _repeatable(buffer.read_value, passes)


@private.left_unconverted
def assign(buffer: tf.Variable, value: tf.Tensor) -> None:
    _guard_trace()
    if all(each.tape is None for each in _passes()):
        buffer.assign(value)
