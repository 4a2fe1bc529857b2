"""Branches and loops: Python's own when eager, and TensorFlow's in a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import tensorflow as tf

from isolayer.backends.runtime.replays import Replay
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import Size, shape, unconverted
from isolayer.backends.tensorflow.transforms import own_replay, replaying
from isolayer.spec.errors import UNBOUNDED_GRADIENT, SpecError
from isolayer.spec.ir.prefixes import Joins, prefixes

_Tensors: TypeAlias = Sequence[tf.Tensor]
_Step: TypeAlias = Callable[..., _Tensors]


def _tensors(values: Sequence[Any]) -> list[tf.Tensor]:
    return [*map(tf.convert_to_tensor, values)]


def _tensors_in(uses: Sequence[Any]) -> list[tf.Tensor]:
    return _tensors([x for each in uses for x in getattr(each, "trainable_variables", [each])])


def _with_zero_gradients(results: _Tensors, uses: Sequence[Any]) -> _Tensors:
    """A tape would give None to the tensors and layers of code that has not run."""
    watched = [*filter(private.is_watched, _tensors_in(uses))]
    if not watched:
        return results
    zero = tf.add_n([tf.cast(tf.reduce_sum(x[None][:0]), tf.float32) for x in watched])
    return [y - tf.cast(zero, y.dtype) if y.dtype.is_floating else y for y in _tensors(results)]


@unconverted
def cond(flag: tf.Tensor, if_true: _Step, if_false: _Step, uses: Sequence[Any] = ()) -> _Tensors:
    if tf.executing_eagerly():
        return _with_zero_gradients(if_true() if flag else if_false(), uses)

    def choose(branches: Sequence[_Step], given: _Tensors) -> _Tensors:
        first, second = branches
        return tf.cond(flag, lambda: _tensors(first()), lambda: _tensors(second()))

    return _in_graph("cond", choose, [if_true, if_false], [])


@unconverted
def while_loop(
    condition: Callable[..., tf.Tensor],
    step: _Step,
    state: _Tensors,
    max_steps: Size | None = None,
    uses: Sequence[Any] = (),
) -> _Tensors:
    def loop(steps: Sequence[_Step], start: _Tensors) -> _Tensors:
        def turn(*old: tf.Tensor) -> _Tensors:
            return [tf.ensure_shape(y, x.shape) for y, x in zip(steps[0](*old), old, strict=True)]

        is_tensor = tf.is_tensor(max_steps)
        bound = tf.cast(max_steps, tf.int32) if is_tensor else max_steps
        return tf.while_loop(condition, turn, [*start], maximum_iterations=bound)

    state, done = _tensors(state), 0
    if not tf.executing_eagerly():
        if private.has_tangents([*state, *_tensors_in(uses)]):
            raise SpecError(
                "forward mode cannot follow a loop inside a tf.function, unless its length is "
                "known while tracing. Call the model eagerly, or use tf.GradientTape."
            )
        state = _in_graph("while_loop", loop, [step], state)
    else:
        while (max_steps is None or done < max_steps) and condition(*state):
            state, done = step(*state), done + 1
        state = _tensors(state) if done else _with_zero_gradients(state, uses)
    if max_steps is not None:
        return state
    refusing = functools.partial(tf.raw_ops.PreventGradient, message=UNBOUNDED_GRADIENT)
    return [refusing(input=y) if y.dtype.is_floating else y for y in state]


@unconverted
def scan(step: _Step, carries: _Tensors, sequences: _Tensors, reverse: bool = False) -> _Tensors:
    count, length = len(carries), shape(sequences[0])[0]
    if tf.executing_eagerly() and length:
        return _unrolled(step, carries, sequences, reverse)
    carries, sequences = _tensors(carries), _tensors(sequences)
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

    def loop(steps: Sequence[_Step], given: _Tensors) -> _Tensors:
        first, rows = given[:count], given[count:]
        is_same_graph = rows[0].graph is blanks[0].graph
        blank = examples if is_same_graph else step(*first, *map(_blank_row, rows))[count:]
        return _scan_in_graph(steps[0], first, rows, blank, reverse)

    return _in_graph("scan", loop, [step], [*carries, *sequences])


def _unrolled(step: _Step, carries: _Tensors, sequences: _Tensors, reverse: bool) -> _Tensors:
    count, order, turns = len(carries), -1 if reverse else 1, []
    for rows in list(zip(*map(tf.unstack, sequences), strict=True))[::order]:
        results = step(*carries, *rows)
        carries = results[:count]
        turns.append(results[count:])
    return [*carries, *(tf.stack(rows[::order]) for rows in zip(*turns, strict=True))]


def _in_graph(
    name: str,
    run: Callable[[Sequence[_Step], _Tensors], _Tensors],
    functions: Sequence[_Step],
    given: _Tensors,
) -> _Tensors:
    """`run(functions, given)`, which puts the functions into a branch or a loop.

    Those keep lists for their gradient, which cannot leave a compiled function. So for a tape
    around that function, the backward pass runs them again, on the buffers as they were.
    """
    if not private.is_compiling():
        return run(functions, given)
    bodies, whole = [], private.compiled_graph()

    def watched(function: _Step, *tensors: tf.Tensor) -> _Tensors:
        bodies.append(tf.compat.v1.get_default_graph())
        return _tensors(function(*tensors))

    with replaying(reads := Replay(own_replay())):
        results = run([functools.partial(watched, each) for each in functions], given)
    captures = {id(x): x for body in bodies for x in private.captures_of(body)}
    used = [x for x in captures.values() if x.dtype.is_floating or x.dtype == tf.resource]
    count, operands = len(results), [*given, *used]

    def again(cotangents: _Tensors) -> list[Any]:
        # Cut off, since the functions may use the same tensors from outside.
        first = [*map(tf.stop_gradient, given)]
        with replaying(Replay(None, reads)):
            pairs = zip(run(functions, first), cotangents, strict=True)
        targets, weights = zip(*((y, g) for y, g in pairs if y.dtype.is_floating), strict=True)
        return tf.gradients(targets, [*first, *map(private.captured, used)], weights)

    def gradient(op: tf.Operation, *cotangents: tf.Tensor) -> list[Any]:
        if private.is_being_traced(whole):  # so the tape is inside
            return [*cotangents[:count], *[None] * len(operands)]
        with private.tracing_for_xla():
            found = again(cotangents[:count])
        return [*[None] * count, *(g if g is None else _last_derivative(name, g) for g in found)]

    outputs = tf.identity_n([*results, *operands])
    private.set_graph_gradient(outputs[0].op, gradient)
    return outputs[:count]


def _last_derivative(name: str, gradient: tf.Tensor) -> tf.Tensor:
    def refuse(*_: Any) -> NoReturn:
        raise SpecError(
            f"a {name} under jit_compile has no second derivative and no forward mode from outside "
            "its function. Move the tapes or the accumulator inside, or leave jit_compile out."
        )

    [marked] = tf.identity_n([tf.convert_to_tensor(gradient)])
    private.set_graph_gradient(marked.op, refuse)
    return marked


def _blank_row(x: tf.Tensor) -> tf.Tensor:
    if x.shape[0] == 0 and x.dtype.is_floating:
        return tf.reduce_sum(x, 0)  # so that the gradient is empty, and not None
    return tf.zeros(shape(x)[1:], x.dtype)


def _scan_in_graph(
    step: _Step,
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


def _alternate(a: tf.Tensor, b: tf.Tensor, axis: int) -> tf.Tensor:
    at, sizes = axis % a.shape.rank, shape(a)
    return tf.reshape(tf.stack([a, b], at + 1), [*sizes[:at], 2 * sizes[at], *sizes[at + 1 :]])


@unconverted
def associative_scan(combine: _Step, sequences: _Tensors, axis: int = 0) -> _Tensors:
    sequences = _tensors(sequences)
    known = [x.shape[axis] for x in sequences if x.shape[axis] is not None]
    if known:
        sized = [_with_length(x, axis, known[0]) for x in sequences]
        return prefixes(combine, sized, axis, Joins(tf.concat, _alternate))

    return _swept(combine, sequences, axis)


def _swept(combine: _Step, sequences: _Tensors, axis: int) -> _Tensors:
    """The same combinations as `prefixes`, level by level, for a length that is not known yet.

    In each turn, every `2 * reach`th entry from a first one takes in the entry `reach` before it.
    """
    length = shape(sequences[0])[axis]
    places, powers = tf.range(length), tf.constant([2**level for level in range(48)], tf.int64)
    up, down = (powers[: tf.math.count_nonzero(n * powers <= length)] for n in (2, 3))
    reaches = tf.concat([up, down[::-1]], 0)
    firsts = tf.concat([2 * up - 1, 3 * down[::-1] - 1], 0)

    def turn(*given: tf.Tensor) -> _Tensors:
        *xs, reach, first = given
        is_due = (places >= first) & ((places - first) % tf.maximum(2 * reach, 1) == 0)
        # XLA needs fixed shapes, so the others repeat a combination that is due.
        later = tf.where(is_due, places, first)
        pairs = later - reach, later
        new = combine(*(tf.gather(x, at, axis=axis) for at in pairs for x in xs))
        flags = (is_due[(..., *[None] * (x.shape.rank - 1 - axis % x.shape.rank))] for x in xs)
        return [*map(tf.where, flags, new, xs)]

    return scan(turn, sequences, [reaches, firsts])


def _with_length(x: tf.Tensor, axis: int, length: int) -> tf.Tensor:
    sizes = x.shape.as_list()
    sizes[axis] = length
    return tf.ensure_shape(x, sizes)
