"""Loops, and functions with their own gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.custom_gradients import with_rule
from isolayer.backends.tensorflow.functions import shape, unconverted
from isolayer.spec.errors import SpecError

_Tensors = Sequence[tf.Tensor]


@unconverted
def scan(
    step: Callable[..., _Tensors], carries: _Tensors, sequences: _Tensors, reverse: bool = False
) -> _Tensors:
    count, length = len(carries), shape(sequences[0])[0]
    if tf.executing_eagerly() and length:
        return _unrolled(step, carries, sequences, reverse)
    carries, sequences = ([*map(tf.convert_to_tensor, group)] for group in (carries, sequences))
    # One turn on zeros shows the shapes of the rows.
    blanks = [_blank_row(x) for x in sequences]
    trial = step(*carries, *blanks)
    examples = trial[count:]
    if not tf.is_tensor(length) and not length:
        return [*carries, *(y[None][:0] for y in examples)]
    if private.has_tangents([*carries, *sequences, *trial]):
        if tf.is_tensor(length):
            raise SpecError(
                "forward mode cannot follow a scan whose length is unknown while tracing. Give "
                "that axis a size in the input_signature, or use tf.GradientTape."
            )
        return _unrolled(step, carries, sequences, reverse)
    loop = _compiled_loop if private.is_compiling() else _while_loop
    return loop(step, carries, sequences, examples, reverse)


def _unrolled(
    step: Callable[..., _Tensors], carries: _Tensors, sequences: _Tensors, reverse: bool
) -> _Tensors:
    count, order, turns = len(carries), -1 if reverse else 1, []
    for rows in list(zip(*map(tf.unstack, sequences), strict=True))[::order]:
        results = step(*carries, *rows)
        carries = results[:count]
        turns.append(results[count:])
    return [*carries, *(tf.stack(rows[::order]) for rows in zip(*turns, strict=True))]


def _compiled_loop(
    step: Callable[..., _Tensors],
    carries: _Tensors,
    sequences: _Tensors,
    examples: _Tensors,
    reverse: bool,
) -> _Tensors:
    """A loop keeps lists for its gradient, and those cannot leave a compiled function.

    So for a tape around that function, the backward pass runs the loop again.
    """
    bodies, whole = [], private.compiled_graph()

    def noted(*given: tf.Tensor) -> _Tensors:
        bodies.append(tf.compat.v1.get_default_graph())
        return step(*given)

    results = _while_loop(noted, carries, sequences, examples, reverse)
    used = [
        x for x in private.captures_of(bodies[0]) if x.dtype.is_floating or x.dtype == tf.resource
    ]
    count, operands = len(results), [*carries, *sequences, *used]

    def again(upstream: _Tensors) -> list[Any]:
        # Cut off, since the step may use the same tensors from outside.
        first, rows = ([*map(tf.stop_gradient, group)] for group in (carries, sequences))
        blank = step(*first, *map(_blank_row, rows))[len(first) :]
        pairs = zip(_while_loop(step, first, rows, blank, reverse), upstream, strict=True)
        targets, weights = zip(*((y, g) for y, g in pairs if y.dtype.is_floating), strict=True)
        return tf.gradients(targets, [*first, *rows, *map(private.captured, used)], weights)

    def gradient(op: tf.Operation, *upstream: Any) -> list[Any]:
        if private.is_being_traced(whole):  # so the tape is inside
            return [*upstream[:count], *[None] * len(operands)]
        with private.tracing_for_xla():
            found = again(upstream[:count])
        return [*[None] * count, *(g if g is None else _last_derivative(g) for g in found)]

    outputs = tf.identity_n([*results, *operands])
    private.set_graph_gradient(outputs[0].op, gradient)
    return outputs[:count]


def _last_derivative(gradient: tf.Tensor) -> tf.Tensor:
    def refuse(*_: Any) -> NoReturn:
        raise SpecError(
            "a scan under jit_compile has no second derivative and no forward mode from outside "
            "its function. Move the tapes or the accumulator inside, or leave jit_compile out."
        )

    [marked] = tf.identity_n([tf.convert_to_tensor(gradient)])
    private.set_graph_gradient(marked.op, refuse)
    return marked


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
    tensors = [*map(tf.convert_to_tensor, operands)]
    if private.has_tangents(tensors):
        raise SpecError(
            f"{function.__name__} has its own gradient, which forward mode cannot follow. "
            "Use tf.GradientTape in place of tf.autodiff.ForwardAccumulator."
        )

    def rule(upstream: _Tensors, results: _Tensors, given: _Tensors) -> _Tensors:
        return gradient(*upstream, *results, *given)

    return with_rule(lambda *given: [function(*given)], rule, tensors)[0]
