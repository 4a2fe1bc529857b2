"""Neighbour search."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from isolayer.backends.runtime.neighbors import TILE, Search
from isolayer.backends.tensorflow import functions, sorting


def _least(a: Any, b: Any) -> Any:
    return -_most(-a, -b)


def _most(a: Any, b: Any) -> Any:
    """Of two sizes. XLA needs those that are known to stay ints."""
    if tf.is_tensor(a) or tf.is_tensor(b):
        return tf.maximum(tf.cast(a, tf.int64), tf.cast(b, tf.int64))
    return max(a, b)


def _top_k(x: tf.Tensor, k: Any) -> Any:
    """On a GPU, XLA's top-k can lose other entries of a row that has a NaN."""
    numbers = tf.where(tf.math.is_nan(x), tf.constant(math.inf, x.dtype), x)
    return tf.math.top_k(numbers, tf.cast(k, tf.int32))


class _Search(Search):
    shape = staticmethod(functions.shape)
    least = staticmethod(_least)
    where = staticmethod(tf.where)
    sum = staticmethod(tf.reduce_sum)
    mean = staticmethod(tf.reduce_mean)
    min = staticmethod(tf.reduce_min)
    sort = staticmethod(lambda x: tf.cast(tf.sort(x), tf.int64))
    top_k = staticmethod(_top_k)
    top_indices = staticmethod(sorting.top_indices)
    take_along_axis = staticmethod(functions.take_along_axis)

    def products(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        has_gpu = tf.config.get_visible_devices("GPU")
        is_rough = has_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
        dtype = tf.float64 if is_rough else a.dtype
        return tf.cast(tf.matmul(tf.cast(a, dtype), tf.cast(b, dtype), transpose_b=True), a.dtype)

    def rows(self, among: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(among, indices, batch_dims=1)

    def if_all(self, flags: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return tf.cond(tf.reduce_all(flags), then, otherwise)

    def by_tiles(self, function: Callable[[Any], Any], points: Any, cost: Any, count: Any) -> Any:
        sets, n, _ = self.shape(points)
        step = _most(1, _least(n, TILE // _most(cost, 1)))
        tiles = -(-n // step)
        runs = tf.reshape(tf.minimum(tf.range(tiles * step, dtype=tf.int64), n - 1), [tiles, step])
        each = tf.TensorSpec(
            [None if tf.is_tensor(s) else s for s in (sets, step, count)], tf.int64
        )
        search = functions.unconverted(lambda run: function(tf.gather(points, run, axis=1)))
        found = tf.cond(
            tf.convert_to_tensor(tiles > 0),  # no stack of no tiles has a shape
            lambda: tf.map_fn(search, runs, fn_output_signature=each, parallel_iterations=1),
            lambda: tf.zeros([tiles, sets, step, count], tf.int64),
        )
        return tf.reshape(tf.transpose(found, [1, 0, 2, 3]), [sets, tiles * step, count])[:, :n]


@functions.unconverted
def nearest(points: tf.Tensor, among: tf.Tensor, count: Any) -> tf.Tensor:
    found = _Search()(tf.stop_gradient(points), tf.stop_gradient(among), count)
    return tf.ensure_shape(found, [*points.shape[:2], None if tf.is_tensor(count) else count])
