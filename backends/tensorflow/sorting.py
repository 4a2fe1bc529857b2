"""Extremes, sorting and search. TensorFlow's own lose NaNs under XLA, or rank them anywhere."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.custom_gradients import with_rule
from isolayer.backends.tensorflow.functions import (
    at_least_float32,
    moveaxis,
    shape,
    unconverted,
    wide,
)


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
    reduce: Callable[..., tf.Tensor], x: tf.Tensor, axis: Any = None, keepdims: bool = False
) -> tf.Tensor:
    """XLA may compute `x` twice and round it differently, and then no entry equals the result."""
    rank = x.shape.rank
    named = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    axes = sorted(at % rank for at in named)
    order = [*(at for at in range(rank) if at not in axes), *axes]
    find = argmax if reduce is tf.reduce_max else argmin

    def rule(upstream: Any, results: Any, given: Any) -> list[tf.Tensor]:
        moved = tf.transpose(given[0], order)
        sizes = shape(moved)
        kept, count = sizes[: rank - len(axes)], math.prod(sizes[rank - len(axes) :])
        rows = tf.reshape(moved, [*kept, count])
        y, slope = (tf.reshape(each, [*kept, 1]) for each in (*results, *upstream))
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


def _top(ranks: tf.Tensor, k: Any) -> tf.Tensor:
    k = tf.cast(k, tf.int32) if tf.is_tensor(k) else k
    return tf.cast(tf.math.top_k(ranks, k).indices, tf.int64)


@unconverted
def top_indices(x: tf.Tensor, k: Any) -> tf.Tensor:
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
