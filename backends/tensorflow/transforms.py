"""What keeps generated code right under TensorFlow's tapes and `tf.recompute_grad`.

`tf.vectorized_map` would drop a `tf.custom_gradient` in silence, so each has a converter.
`tf.recompute_grad` calls a function again for its gradient. That second pass gets the draws and
buffers that the first one read, in the same order, and assigns nothing. So does that of
`ops.checkpoint`, from its `Replay`.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from isolayer.backends.runtime.replays import Replay, current_replay, skips_write
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import unconverted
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


_HOLDS_A_TRACE = (
    "ops.checkpoint cannot repeat a layer that draws random numbers or assigns a buffer inside a "
    "tf.function of its own. Take that off the child, and put tf.function around the whole step."
)
_SEEDS = "seeds"  # the source of native draws


def replaying(replay: Replay) -> contextlib.AbstractContextManager[None]:
    replay.graph = private.current_graph()
    return replay.entered()


def own_replay() -> Replay | None:
    """None in a function that has begun to be traced since, which must keep none of its tensors."""
    replay = current_replay()
    return replay if replay and private.is_inside(replay.graph) else None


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
    if (replay := current_replay()) and replay.is_repeat:
        raise SpecError(_HOLDS_A_TRACE)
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

    def draw() -> tf.Tensor:
        return _repeatable(lambda: tf.random.uniform([2], 0, tf.int32.max, tf.int32), _passes())

    _guard_trace()
    if replay := own_replay():
        seed = replay.read(_SEEDS, draw)
        replay.note_write(_SEEDS)
        return seed
    return draw() if _passes() else None


@private.left_unconverted
def snapshot(buffer: tf.Variable) -> tf.Tensor:
    if replay := own_replay():
        return replay.read(id(buffer), lambda: _read_outside_loops(buffer, replay))
    return _read(buffer)


def _read(buffer: tf.Variable) -> tf.Tensor:
    passes = [each for each in private.recomputed_passes() if not each.is_outside_trace]
    return _repeatable(buffer.read_value, passes)


def _read_outside_loops(buffer: tf.Variable, replay: Replay) -> tf.Tensor:
    """A tensor of a loop's or a branch's own graph would be of no use to the second pass."""
    while replay.outer:
        replay = replay.outer
    is_there = replay.graph is private.current_graph()
    with contextlib.nullcontext() if is_there else replay.graph.as_default():
        return _read(buffer)


def may_assign(buffer: tf.Variable) -> bool:
    """False in a second pass. Ask once for each write."""
    _guard_trace()
    return not skips_write(own_replay(), id(buffer)) and all(x.tape is None for x in _passes())


@private.left_unconverted
def assign(buffer: tf.Variable, value: tf.Tensor) -> None:
    if may_assign(buffer):
        buffer.assign(value)
