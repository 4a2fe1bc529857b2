"""Array ops that take more than one call in TensorFlow: arithmetic, indexing, sorting and search.

TensorFlow's own extremes and sorts lose NaNs under XLA, or rank them anywhere.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.neighbors import TILE, Search
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import Size, shape, unconverted
from isolayer.backends.tensorflow.transforms import with_rule


@unconverted
def matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`a @ b`, for vectors too."""
    if b.shape.rank == 1:
        return tf.squeeze(matmul(a, tf.expand_dims(b, -1)), -1)
    if a.shape.rank == 1:
        return tf.squeeze(tf.matmul(tf.expand_dims(a, 0), b), -2)
    return tf.matmul(a, b)


@unconverted
def moveaxis(x: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    order = list(range(x.shape.rank))
    order.insert(destination % x.shape.rank, order.pop(source))
    return tf.transpose(x, order)


def at_least_float32(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


@unconverted
def wide(x: tf.Tensor) -> tf.Tensor:
    """With at least float32's precision."""
    return tf.cast(x, tf.float32) if x.dtype.size == 2 else x


@unconverted
def widened(function: Callable[..., tf.Tensor], *operands: Any, **options: Any) -> tf.Tensor:
    """Computes with 16-bit floats in float32. Any numbers and sizes go straight to that dtype."""
    tensors = [x for x in operands if tf.is_tensor(x)]
    dtype = next((x.dtype for x in tensors if x.dtype.is_floating), tensors[0].dtype)
    wider = at_least_float32(dtype)
    operands = tuple(
        tf.cast(x, wider) if tf.is_tensor(x) else tf.constant(x, wider) for x in operands
    )
    return tf.cast(function(*operands, **options), dtype)


@unconverted
def floor_divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Agrees with `%`, where `//` floors a quotient that has been rounded: 1 // 0.1 is 9."""
    quotient, rest = a / b, a % b
    has_rest = tf.math.is_finite(quotient) | (tf.math.is_inf(a) & (b != 0))  # which is NaN then
    whole = tf.where(has_rest, tf.round((a - rest) / b), quotient)
    # Only an infinite divisor of the other sign leaves that much.
    whole = tf.where(tf.math.is_inf(rest), -tf.ones_like(whole), whole)
    return tf.where(False, a, tf.where(False, b, tf.stop_gradient(whole)))


@unconverted
def elu(x: tf.Tensor, alpha: float) -> tf.Tensor:
    """`tf.nn.elu` takes `exp(x) - 1`, which is 0 for a tiny `x`."""
    rest = tf.where(is_positive := x > 0, tf.zeros_like(x), x)
    return tf.where(is_positive, x, alpha * tf.math.expm1(rest))


@unconverted
def gelu(x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
    """The constants of `tf.nn.gelu` pass through float32."""
    if approximate:
        z = wide(x)  # its cube would overflow float16
        inner = math.sqrt(2 / math.pi) * (z + 0.044715 * z * tf.square(z))
        return tf.cast(0.5 * z * (1 + tf.tanh(inner)), x.dtype)
    return 0.5 * x * tf.math.erfc(x * -math.sqrt(0.5))


@unconverted
def logaddexp(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    larger = tf.stop_gradient(tf.maximum(a, b))
    offset = tf.where(tf.math.is_finite(larger), larger, 0)
    # One of the two is exactly 1, so this keeps all of the other, however small.
    first, second = tf.exp(a - offset), tf.exp(b - offset)
    return offset + tf.math.log1p(tf.where(a > b, first - 1 + second, second - 1 + first))


def _with_dense_gradient(x: tf.Tensor) -> tf.Tensor:
    """The gradient of a gather is an IndexedSlices, and that of a reshape makes it dense."""
    return tf.reshape(x, shape(x))


@unconverted
def take(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(_with_dense_gradient(x), indices, axis=axis % x.shape.rank)


@unconverted
def take_along_axis(x: tf.Tensor, indices: tf.Tensor, axis: int) -> tf.Tensor:
    """As one gather from the flattened tensor, whose gradient takes any rank and empty axes."""
    sizes, axis = shape(x), axis % x.shape.rank
    positions, stride = 0, 1
    for at in reversed(range(len(sizes))):
        own = tf.reshape(tf.range(sizes[at], dtype=tf.int64), [-1] + [1] * (len(sizes) - 1 - at))
        positions = positions + (indices if at == axis else own) * stride
        stride = stride * sizes[at]
    return tf.gather(tf.reshape(x, [-1]), positions)


def _ranks(x: tf.Tensor, nan_is_least: bool = False) -> tf.Tensor:
    """Ints that are ordered as the floats are."""
    if not x.dtype.is_floating:
        return x
    x, ints = tf.cast(x, at_least_float32(x.dtype)), tf.int64 if x.dtype.size == 8 else tf.int32
    magnitude = tf.bitcast(tf.abs(x), ints)
    ranks = tf.where(x < 0, -magnitude, magnitude)
    return tf.where(
        tf.math.is_nan(x), tf.constant(ints.min if nan_is_least else ints.max, ints), ranks
    )


def _choose(a: tf.Tensor, b: tf.Tensor, a_wins: tf.Tensor, b_wins: tf.Tensor) -> tf.Tensor:
    # Where neither wins they tie, or one is NaN.
    return tf.where(a_wins, a, tf.where(b_wins, b, a / 2 + b / 2))


@unconverted
def maximum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _choose(a, b, a > b, b > a) if a.dtype.is_floating else tf.maximum(a, b)


@unconverted
def minimum(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _choose(a, b, a < b, b < a) if a.dtype.is_floating else tf.minimum(a, b)


def _with_a_winner(
    reduce: Callable[..., tf.Tensor],
    x: tf.Tensor,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> tf.Tensor:
    """XLA may compute `x` twice and round it differently, and then no entry equals the result."""
    rank = x.shape.rank
    named = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = sorted(at % rank for at in named)
    order = [*(at for at in range(rank) if at not in axes), *axes]
    find = argmax if reduce is tf.reduce_max else argmin

    def rule(cotangents: Any, results: Any, given: Any) -> list[tf.Tensor]:
        moved = tf.transpose(given[0], order)
        sizes = shape(moved)
        kept, count = sizes[: rank - len(axes)], math.prod(sizes[rank - len(axes) :])
        rows = tf.reshape(moved, [*kept, count])
        y, slope = (tf.reshape(each, [*kept, 1]) for each in (*results, *cotangents))
        is_first = tf.equal(tf.range(count, dtype=tf.int64), find(rows, -1, keepdims=True))
        winners = is_first | tf.equal(rows, y)
        ties = tf.reduce_sum(tf.cast(winners, at_least_float32(x.dtype)), -1, keepdims=True)
        shares = tf.where(winners, tf.cast(wide(slope) / ties, x.dtype), 0)
        return [tf.transpose(tf.reshape(shares, sizes), [*map(order.index, range(rank))])]

    return with_rule(lambda x: [reduce(x, axis, keepdims)], rule, [x])[0]


def _keeping_nan(reduce: Callable[..., tf.Tensor], x: tf.Tensor, options: Any) -> tf.Tensor:
    if not x.dtype.is_floating:
        return reduce(x, **options)
    is_compiled = not tf.executing_eagerly() and private.is_compiling()
    is_compiled = is_compiled and x.shape.rank and not private.has_tangents([x])
    y = _with_a_winner(reduce, x, **options) if is_compiled else reduce(x, **options)
    return tf.where(tf.reduce_any(tf.math.is_nan(x), **options), tf.constant(math.nan, x.dtype), y)


@unconverted
def reduce_max(x: tf.Tensor, **options: Any) -> tf.Tensor:
    return _keeping_nan(tf.reduce_max, x, options)


@unconverted
def reduce_min(x: tf.Tensor, **options: Any) -> tf.Tensor:
    return _keeping_nan(tf.reduce_min, x, options)


def _first_largest(ranks: tf.Tensor, axis: int, keepdims: bool) -> tf.Tensor:
    found = tf.argmax(ranks, axis)
    return tf.expand_dims(found, axis) if keepdims else found


@unconverted
def argmax(x: tf.Tensor, axis: int, keepdims: bool = False) -> tf.Tensor:
    return _first_largest(_ranks(x), axis, keepdims)


@unconverted
def argmin(x: tf.Tensor, axis: int, keepdims: bool = False) -> tf.Tensor:
    return _first_largest(tf.bitwise.invert(_ranks(x, nan_is_least=True)), axis, keepdims)


def _top(ranks: tf.Tensor, k: Size) -> tf.Tensor:
    k = tf.cast(k, tf.int32) if tf.is_tensor(k) else k
    return tf.cast(tf.math.top_k(ranks, k).indices, tf.int64)


@unconverted
def top_indices(x: tf.Tensor, k: Size) -> tf.Tensor:
    return _top(_ranks(x), k)


@unconverted
def argsort(x: tf.Tensor, axis: int, descending: bool = False) -> tf.Tensor:
    ranks = moveaxis(_ranks(x), axis, -1)
    order = _top(ranks if descending else tf.bitwise.invert(ranks), shape(ranks)[-1])
    return moveaxis(order, -1, axis)


@unconverted
def searchsorted(sequence: tf.Tensor, values: tf.Tensor, side: str) -> tf.Tensor:
    *leading, count = shape(values)
    rows = math.prod(leading)
    search = tf.raw_ops.LowerBound if side == "left" else tf.raw_ops.UpperBound
    found = search(
        sorted_inputs=tf.reshape(_ranks(sequence), [rows, shape(sequence)[-1]]),
        values=tf.reshape(_ranks(values), [rows, count]),
        out_type=tf.int64,
    )
    return tf.reshape(found, [*leading, count])


def _least(a: Size, b: Size) -> Size:
    return -_most(-a, -b)


def _most(a: Size, b: Size) -> Size:
    """Of two sizes. XLA needs those that are known to stay ints."""
    if tf.is_tensor(a) or tf.is_tensor(b):
        return tf.maximum(tf.cast(a, tf.int64), tf.cast(b, tf.int64))
    return max(a, b)


def _top_k(x: tf.Tensor, k: Size) -> Any:
    """On a GPU, XLA's top-k can lose other entries of a row that has a NaN."""
    numbers = tf.where(tf.math.is_nan(x), tf.constant(math.inf, x.dtype), x)
    return tf.math.top_k(numbers, tf.cast(k, tf.int32))


class _Search(Search):
    shape = staticmethod(shape)
    least = staticmethod(_least)
    where = staticmethod(tf.where)
    sum = staticmethod(tf.reduce_sum)
    mean = staticmethod(tf.reduce_mean)
    min = staticmethod(tf.reduce_min)
    sort = staticmethod(lambda x: tf.cast(tf.sort(x), tf.int64))
    top_k = staticmethod(_top_k)
    top_indices = staticmethod(top_indices)
    take_along_axis = staticmethod(take_along_axis)

    def products(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        has_gpu = tf.config.get_visible_devices("GPU")
        is_rough = has_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
        dtype = tf.float64 if is_rough else a.dtype
        return tf.cast(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), transpose_b=True), a.dtype)

    def rows(self, among: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(among, indices, batch_dims=1)

    def if_all(
        self, flags: tf.Tensor, then: Callable[[], tf.Tensor], otherwise: Callable[[], tf.Tensor]
    ) -> tf.Tensor:
        return tf.cond(tf.reduce_all(flags), then, otherwise)

    def by_tiles(
        self, function: Callable[[tf.Tensor], tf.Tensor], points: tf.Tensor, cost: Size, count: Size
    ) -> tf.Tensor:
        sets, n, _ = self.shape(points)
        step = _most(1, _least(n, TILE // _most(cost, 1)))
        tiles = -(-n // step)
        runs = tf.reshape(tf.minimum(tf.range(tiles * step, dtype=tf.int64), n - 1), [tiles, step])
        each = tf.TensorSpec(
            [None if tf.is_tensor(s) else s for s in (sets, step, count)], tf.int64
        )
        search = unconverted(lambda run: function(tf.gather(points, run, axis=1)))
        found = tf.cond(
            tf.convert_to_tensor(tiles > 0),  # no stack of no tiles has a shape
            lambda: tf.map_fn(search, runs, fn_output_signature=each, parallel_iterations=1),
            lambda: tf.zeros([tiles, sets, step, count], tf.int64),
        )
        return tf.reshape(tf.transpose(found, [1, 0, 2, 3]), [sets, tiles * step, count])[:, :n]


@unconverted
def nearest(points: tf.Tensor, among: tf.Tensor, count: Size) -> tf.Tensor:
    found = _Search()(tf.stop_gradient(points), tf.stop_gradient(among), count)
    return tf.ensure_shape(found, [*points.shape[:2], None if tf.is_tensor(count) else count])
