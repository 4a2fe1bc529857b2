"""What keeps generated code right under TensorFlow's tapes, loops and `tf.recompute_grad`.

`tf.vectorized_map` would drop a `tf.custom_gradient` in silence, so each has a converter.
`tf.recompute_grad` calls a function again for its gradient. That second pass gets the draws and
buffers that the first one read, in the same order, and assigns nothing.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import shape, unconverted
from isolayer.spec.errors import SpecError

_Tensors: TypeAlias = Sequence[tf.Tensor]
_Flagged: TypeAlias = Sequence[tuple[tf.Tensor, bool]]  # with whether each has the mapped axis
# (cotangents, results, operands) -> the gradients of the first operands. It may run in
# another graph than the call, so it gets every tensor that it needs.
Rule: TypeAlias = Callable[[_Tensors, _Tensors, _Tensors], _Tensors]


def with_rule(function: Callable[..., _Tensors], rule: Rule, operands: _Tensors) -> list[tf.Tensor]:
    """The results of `function(*operands)`, whose gradient is `rule`."""

    def with_pullback(*given: tf.Tensor) -> Any:
        def pull_back(*cotangents: tf.Tensor) -> Any:
            # `results` are those that are returned, so a second derivative follows the rule too.
            return rule([*map(tf.convert_to_tensor, cotangents)], results, given)

        return [*map(tf.identity, function(*given))], pull_back

    results = custom_gradient(with_pullback, rule, [*map(tf.identity, operands)])
    return results


def custom_gradient(
    function: Callable[..., Any], rule: Rule, operands: _Tensors
) -> list[tf.Tensor]:
    """`function` gives results and their pullback. Once it is mapped, `rule` stands for that."""

    @tf.custom_gradient
    def op(*given: tf.Tensor) -> Any:
        results, pull_back = function(*given[: len(operands)])

        def padded(*cotangents: tf.Tensor) -> list[Any]:
            gradients = pull_back(*cotangents)
            return [*gradients, *[None] * (len(given) - len(gradients))]

        return [*results], padded

    if tf.executing_eagerly() or private.is_saving():
        return op(*operands)
    # An op with no mapped operand would be copied, and lose its rule. This always counts as mapped.
    results = op(*operands, tf.TensorArray(tf.int32, 1, element_shape=[]).stack())
    count = len(results)

    def convert(inputs: _Flagged, size: tf.Tensor) -> _Flagged:
        return [*_mapped(rule, inputs[:count], inputs[count:-1], size), *inputs[count:]]

    private.when_vectorized(results[0].op, convert)
    return results


def _mapped(rule: Rule, results: _Flagged, operands: _Flagged, size: tf.Tensor) -> _Flagged:
    tensors, flags = zip(*operands, strict=True)
    is_mapped = any(flags) or any(flag for _, flag in results)
    values = [y if flag or not is_mapped else tf.repeat(y[None], size, 0) for y, flag in results]

    def for_each(cotangents: _Tensors, found: _Tensors, given: _Tensors) -> _Tensors:
        def for_one(rows: Any) -> Any:
            own = iter(rows[2])
            each = [next(own) if flag else x for x, flag in zip(given, flags, strict=True)]
            return [*map(tf.convert_to_tensor, rule(rows[0], rows[1], each))]

        mapped = [x for x, flag in zip(given, flags, strict=True) if flag]
        gradients = tf.vectorized_map(for_one, ([*cotangents], [*found], mapped), warn=False)
        pairs = zip(gradients, flags, strict=False)
        return [gradient if flag else tf.reduce_sum(gradient, 0) for gradient, flag in pairs]

    constants = [*map(tf.stop_gradient, values)]
    outputs = with_rule(lambda *_: constants, for_each if is_mapped else rule, tensors)
    return [(y, is_mapped) for y in outputs]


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

    def watched_step(*given: tf.Tensor) -> _Tensors:
        bodies.append(tf.compat.v1.get_default_graph())
        return step(*given)

    results = _while_loop(watched_step, carries, sequences, examples, reverse)
    used = [
        x for x in private.captures_of(bodies[0]) if x.dtype.is_floating or x.dtype == tf.resource
    ]
    count, operands = len(results), [*carries, *sequences, *used]

    def again(cotangents: _Tensors) -> list[Any]:
        # Cut off, since the step may use the same tensors from outside.
        first, rows = ([*map(tf.stop_gradient, group)] for group in (carries, sequences))
        blank = step(*first, *map(_blank_row, rows))[len(first) :]
        pairs = zip(_while_loop(step, first, rows, blank, reverse), cotangents, strict=True)
        targets, weights = zip(*((y, g) for y, g in pairs if y.dtype.is_floating), strict=True)
        return tf.gradients(targets, [*first, *rows, *map(private.captured, used)], weights)

    def gradient(op: tf.Operation, *cotangents: tf.Tensor) -> list[Any]:
        if private.is_being_traced(whole):  # so the tape is inside
            return [*cotangents[:count], *[None] * len(operands)]
        with private.tracing_for_xla():
            found = again(cotangents[:count])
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
    """`gradient(cotangent, result, *operands)` gives those of the first operands."""
    tensors = [*map(tf.convert_to_tensor, operands)]
    if private.has_tangents(tensors):
        raise SpecError(
            f"{function.__name__} has its own gradient, which forward mode cannot follow. "
            "Use tf.GradientTape in place of tf.autodiff.ForwardAccumulator."
        )

    def rule(cotangents: _Tensors, results: _Tensors, given: _Tensors) -> _Tensors:
        return gradient(*cotangents, *results, *given)

    return with_rule(lambda *given: [function(*given)], rule, tensors)[0]


# For each call, by the id of the object that stands for it: that object, and what was read.
_READS: dict[int, tuple[Any, list[tf.Tensor]]] = {}
# For each second pass, by its tape: what it has still to read.
_UNREAD: weakref.WeakKeyDictionary[Any, Iterator[tf.Tensor]] = weakref.WeakKeyDictionary()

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
