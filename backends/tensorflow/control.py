"""Loops, and functions with their own gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from isolayer.backends.tensorflow.functions import shape, unconverted

_Tensors = Sequence[tf.Tensor]


@unconverted
def scan(
    step: Callable[..., _Tensors], carries: _Tensors, sequences: _Tensors, reverse: bool = False
) -> _Tensors:
    count, length = len(carries), shape(sequences[0])[0]
    if tf.executing_eagerly() and length:
        order, turns = -1 if reverse else 1, []
        for rows in list(zip(*map(tf.unstack, sequences), strict=True))[::order]:
            results = step(*carries, *rows)
            carries = results[:count]
            turns.append(results[count:])
        return [*carries, *(tf.stack(rows[::order]) for rows in zip(*turns, strict=True))]
    # One turn on zeros shows the shapes of the rows.
    blanks = [_blank_row(x) for x in sequences]
    examples = step(*carries, *blanks)[count:]
    if not tf.is_tensor(length) and not length:
        return [*carries, *(y[None][:0] for y in examples)]
    return _while_loop(step, carries, sequences, examples, reverse)


def _blank_row(x: tf.Tensor) -> tf.Tensor:
    if x.shape[0] == 0 and x.dtype.is_floating:
        return tf.reduce_sum(x, 0)  # so that the gradient is empty, and not None
    return tf.zeros(shape(x)[1:], x.dtype)


def _while_loop(
    step: Callable[..., _Tensors],
    carries: _Tensors,
    sequences: _Tensors,
    examples: _Tensors,
    reverse: bool,
) -> _Tensors:
    length = shape(sequences[0])[0]
    turns = tf.cast(length, tf.int32)
    inputs = [
        tf.TensorArray(x.dtype, turns, element_shape=x.shape[1:]).unstack(x) for x in sequences
    ]
    # A spare row at the end gives the stack its shape even if the loop never turns.
    outputs = [
        tf.TensorArray(y.dtype, turns + 1, element_shape=y.shape).write(turns, tf.zeros_like(y))
        for y in examples
    ]

    def turn(done: tf.Tensor, carried: _Tensors, written: Sequence[Any]) -> tuple[Any, ...]:
        at = turns - 1 - done if reverse else done
        results = step(*carried, *(rows.read(at) for rows in inputs))
        pairs = zip(results, carried, strict=False)
        rows = zip(written, results[len(carried) :], strict=True)
        return (
            done + 1,
            [tf.ensure_shape(new, old.shape) for new, old in pairs],
            [stack.write(at, row) for stack, row in rows],
        )

    start = tf.constant(0), [tf.convert_to_tensor(x) for x in carries], outputs
    _, last, outputs = tf.while_loop(
        lambda done, *_: done < turns, turn, start, maximum_iterations=turns
    )
    known = sequences[0].shape[:1]
    stacks = zip(outputs, examples, strict=True)
    return [*last, *(tf.ensure_shape(ys.stack()[:-1], known + y.shape) for ys, y in stacks)]


@unconverted
def with_gradient(
    function: Callable[..., tf.Tensor], gradient: Callable[..., _Tensors], *operands: tf.Tensor
) -> tf.Tensor:
    """`gradient(upstream, result, *operands)` gives those of the first operands."""

    @tf.custom_gradient
    def with_rule(*given: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: Any) -> list[Any]:
            # `result` is the one that is returned, so a second derivative follows the rule too.
            gradients = gradient(tf.convert_to_tensor(upstream), result, *given)
            return [*gradients, *[None] * (len(given) - len(gradients))]

        return tf.identity(function(*given)), backward

    result = with_rule(*(tf.identity(x) for x in operands))
    return result
