"""Attention in TensorFlow, which has no fused call for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from isolayer.backends.runtime.attention import (
    Operands,
    Tiles,
    Tools,
    attend_whole,
    block_size,
    is_large_cache,
    is_long,
    is_step,
    may_hide_keys,
)
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import shape
from isolayer.backends.tensorflow.bridge import is_traced_by, pullback
from isolayer.backends.tensorflow.functions import moveaxis, wide
from isolayer.backends.tensorflow.transforms import custom_gradient


def _matmul(a: tf.Tensor, b: tf.Tensor, transpose_a: bool, transpose_b: bool) -> tf.Tensor:
    rows, keys = a.shape[-2], b.shape[-2]
    is_thin = transpose_b and rows in range(2, 9) and (keys is None or is_large_cache(keys))
    if is_thin and not private.is_compiling():  # the CPU's kernel is twice as quick this way round
        return tf.linalg.matrix_transpose(tf.matmul(b, a, False, not transpose_a))
    return tf.matmul(a, b, transpose_a, transpose_b)


def _sum_like(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if x.shape.is_fully_defined() and x.shape == like.shape:
        return x
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(like), s1=tf.shape(x))[0]
    return tf.reshape(tf.reduce_sum(x, axes), shape(like))


def _window(x: tf.Tensor, start: Any, size: Any, axis: int) -> tf.Tensor:
    starts, sizes, known = [0] * x.shape.rank, shape(x), x.shape.as_list()
    starts[axis], sizes[axis], known[axis] = start, size, None if tf.is_tensor(size) else size
    y = tf.slice(x, _int64(starts), _int64(sizes))
    y.set_shape(known)
    return y


def _loop(count: Any, step: Callable[..., list[Any]], state: list[Any]) -> list[Any]:
    if tf.executing_eagerly():
        for at in range(int(count)):
            state = step(at, state)
        return state

    def turn(at: tf.Tensor, old: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        pairs = zip(step(at, old), state, strict=True)
        return at + 1, [tf.ensure_shape(new, first.shape) for new, first in pairs]

    if not all(x.shape.is_fully_defined() for x in state):  # a scatter refuses an empty batch
        count *= tf.sign(tf.reduce_min([tf.size(x, tf.int64) for x in state]))
    start = tf.constant(0, tf.int64), state
    # Turns that ran side by side would each hold a tile.
    return tf.while_loop(lambda at, _: at < count, turn, start, parallel_iterations=1)[1]


def _blanks(count: int, like: tf.Tensor) -> Any:
    """Eagerly a list, since each write would copy a tensor."""
    if tf.executing_eagerly():
        return [tf.zeros_like(like)] * count
    return tf.zeros([count, *shape(like)], like.dtype)


def _add_at(stack: Any, at: Any, x: tf.Tensor) -> Any:
    if isinstance(stack, list):
        stack[at] += x
        return stack
    if private.is_compiling():  # XLA's scatter refuses an empty batch, even if it never runs
        return private.written_at(stack, at, _window(stack, at, 1, 0) + x)
    return tf.tensor_scatter_nd_add(stack, [[at]], x[None])


def _int64(x: Any) -> tf.Tensor:
    return tf.convert_to_tensor(x, tf.int64)


_TOOLS = Tools(
    shape=shape,
    reshape=tf.reshape,
    moveaxis=moveaxis,
    concat=tf.concat,
    arange=lambda count: tf.range(count, dtype=tf.int64),
    cast=tf.cast,
    wide=wide,
    where=lambda flags, x, y: tf.where(flags, x if tf.is_tensor(x) else tf.cast(x, y.dtype), y),
    exp=tf.exp,
    maximum=tf.maximum,
    minimum=lambda a, b: tf.minimum(_int64(a), b),
    max=lambda x: tf.reduce_max(x, -1, keepdims=True),
    sum=lambda x: tf.reduce_sum(x, -1, keepdims=True),
    any=lambda x, axis=-1: tf.reduce_any(x, axis, keepdims=True),
    softmax=tf.nn.softmax,
    matmul=_matmul,
    sum_like=_sum_like,
    window=_window,
    loop=_loop,
    blanks=_blanks,
    add_at=_add_at,
    stacked=tf.convert_to_tensor,
)


@private.left_unconverted
def attention(
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    mask: tf.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    offset: Any = None,
    grouped: bool = False,
) -> tf.Tensor:
    query, key, value = map(tf.convert_to_tensor, (query, key, value))
    scale = _usual_scale(query) if scale is None else scale
    if mask is not None:
        mask = tf.convert_to_tensor(mask)
        while mask.shape.rank < 2:
            mask = mask[None]
    if isinstance(offset, tf.Variable):
        offset = tf.convert_to_tensor(offset)
    source = key.shape[-2]
    has_cache = offset is not None and source is not None and is_large_cache(source)
    given = Operands(query * scale, key, value, mask, 0 if causal and offset is None else offset)
    if _goes_by_tiles(given, has_cache):
        return _by_tiles(given, grouped)
    if has_cache and _takes_any_size():
        given = _filled(given)
    if is_step(query.shape[-2], source) and may_hide_keys(given):
        return _step(given, grouped)
    return attend_whole(_TOOLS, given, grouped)


def _usual_scale(query: tf.Tensor) -> Any:
    depth = shape(query)[-1]
    if isinstance(depth, int):
        return max(depth, 1) ** -0.5
    return tf.cast(tf.cast(depth, tf.float64) ** -0.5, query.dtype)


def _is_mapped() -> bool:
    return not tf.executing_eagerly() and is_traced_by(tf.vectorized_map.__module__)


def _takes_any_size() -> bool:
    """Whether a shape may follow from a tensor's value."""
    return tf.executing_eagerly() or not (private.is_compiling() or _is_mapped())


def _filled(given: Operands) -> Operands:
    """Without the keys that no query sees."""
    query, key, value, mask, offset = given
    time, source = shape(query)[-2], key.shape[-2]
    is_shared = not tf.is_tensor(offset) or not offset.shape.rank
    reach = offset if is_shared else tf.reduce_max(offset)
    if tf.executing_eagerly():
        end = min(max(int(reach) + time, 0), source)
    else:
        end = tf.clip_by_value(_TOOLS.minimum(reach, source) + time, 0, source)
    if mask is not None and mask.shape[-1] != 1:
        mask = _window(mask, 0, end, -1) if mask.shape[-1] else mask[..., :end]
    sees_the_rest = is_shared and query.shape[-2] == 1
    key, value = _window(key, 0, end, -2), _window(value, 0, end, -2)
    return Operands(query, key, value, mask, None if sees_the_rest else offset)


def _goes_by_tiles(given: Operands, has_cache: bool) -> bool:
    query, key, value, mask, _ = given
    time, source = query.shape[-2], key.shape[-2]
    matrices = [x.shape[-2:] for x in (query, key, value, mask) if x is not None]
    if not all(each.is_fully_defined() for each in matrices):
        return False
    if 0 in [*query.shape, *key.shape, *value.shape]:
        return False
    if not (is_long(time, source) or (has_cache and not _takes_any_size())):
        return False
    return _takes_own_gradient(given)


def _takes_own_gradient(given: Operands) -> bool:
    # A SavedModel would lose the gradient, and the other two would not use it.
    has_tangents = private.has_tangents([*filter(tf.is_tensor, given)])
    return not (private.is_saving() or has_tangents or _is_mapped())


# Of floats, and of other tensors that get no gradient.
_Function: TypeAlias = Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor]], Sequence[tf.Tensor]]


def _step(given: Operands, grouped: bool) -> tf.Tensor:
    """Clears the keys and values that no query sees only if the result is not finite."""

    def forward(own: Operands) -> list[tf.Tensor]:
        y = attend_whole(_TOOLS, own, grouped, clears=False)
        is_finite = tf.math.is_finite(tf.reduce_sum(y))
        return [tf.cond(is_finite, lambda: y, lambda: attend_whole(_TOOLS, own, grouped))]

    if not (private.may_be_differentiated() or private.is_in_forward_mode()):
        return forward(given)[0]
    if tf.executing_eagerly() or not _takes_own_gradient(given):
        return attend_whole(_TOOLS, given, grouped)
    return _in_place_of_whole(given, grouped, [forward])


def _by_tiles(given: Operands, grouped: bool) -> tf.Tensor:
    """Its gradient goes by tiles too, and every further derivative holds the scores whole."""
    results: list[tf.Tensor] = []

    def forward(own: Operands) -> list[tf.Tensor]:
        results[:] = _cut_off(Tiles(_TOOLS, own, grouped, block_size()).forward())
        return [tf.cast(results[0], given.query.dtype)]

    def backward(own: Operands, cotangent: tf.Tensor) -> list[tf.Tensor]:
        of_mask = own.mask is not None and own.mask.dtype.is_floating
        tiles = Tiles(_TOOLS, own, grouped, block_size())
        return _cut_off(tiles.backward(results, cotangent, of_mask))

    return _in_place_of_whole(given, grouped, [forward, backward])


def _in_place_of_whole(
    given: Operands, grouped: bool, quicker: Sequence[Callable[..., list[tf.Tensor]]]
) -> tf.Tensor:
    """`quicker` give the result and perhaps its gradient, from the operands and any cotangent."""
    names = [name for name, x in given._asdict().items() if tf.is_tensor(x)]
    tensors = [getattr(given, name) for name in names]
    count = sum(x.dtype.is_floating for x in tensors)  # the floats come first

    def operands(floats: Sequence[tf.Tensor], others: Sequence[tf.Tensor]) -> Operands:
        return given._replace(**dict(zip(names, [*floats[:count], *others], strict=True)))

    def whole(floats: Sequence[tf.Tensor], others: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [attend_whole(_TOOLS, operands(floats, others), grouped)]

    def run(function: Any, floats: Sequence[tf.Tensor], others: Sequence[tf.Tensor]) -> Any:
        floats = _cut_off(floats)
        return function(operands(floats, others), *floats[count:])

    functions = [functools.partial(run, each) for each in quicker]
    return _standing_for(whole, functions, tensors[:count], tensors[count:])[0]


def _cut_off(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Or a tape would keep each tile."""
    return [*map(tf.stop_gradient, tensors)]


def _standing_for(
    plain: _Function,
    quicker: Sequence[_Function],
    floats: Sequence[tf.Tensor],
    others: Sequence[tf.Tensor],
) -> Sequence[tf.Tensor]:
    """The results of `plain`. While they last, `quicker` run for it, its pullback, and so on."""
    count, floats = len(floats), [tf.identity(tf.convert_to_tensor(x)) for x in floats]
    if private.traces_tangents(floats):
        return plain(floats, others)

    def pull_back(given: Sequence[tf.Tensor], others: Sequence[tf.Tensor]) -> Any:
        return pullback(lambda *own: tuple(plain(own, others)), count)(*given)

    def rule(cotangents: Any, results: Any, given: Any) -> Any:
        return pull_back([*given[:count], *cotangents], given[count:])

    def op(*given: tf.Tensor) -> Any:
        own, rest = given[:count], given[count:]
        results = (quicker[0] if quicker else plain)(own, rest)
        return results, lambda *more: _standing_for(pull_back, quicker[1:], [*own, *more], rest)

    return custom_gradient(op, rule, [*floats, *map(tf.identity, others)])
