"""The models written by hand with tf.nn, and a step for any module."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.training.specs import HEADS, RATE, WIDTH

MODES = ["eager", "compiled", "XLA"]
Variables = Iterator[tf.Variable]


def dense(x: tf.Tensor, params: Variables) -> tf.Tensor:
    return x @ next(params) + next(params)


def layer_norm(x: tf.Tensor, params: Variables) -> tf.Tensor:
    mean, var = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(var + 1e-5) * next(params) + next(params)


def mlp(x: tf.Tensor, params: Variables, running: Variables) -> tf.Tensor:
    return dense(tf.nn.relu(dense(tf.nn.relu(dense(x, params)), params)), params)


def cnn(x: tf.Tensor, params: Variables, running: Variables) -> tf.Tensor:
    for _ in range(2):
        x = tf.nn.conv2d(x, next(params), 1, "SAME") + next(params)
        statistics, scale, shift = tf.nn.moments(x, [0, 1, 2]), next(params), next(params)
        for new, old in zip(statistics, running, strict=False):
            old.assign(0.9 * old + 0.1 * new)
        x = tf.nn.relu(tf.nn.batch_normalization(x, *statistics, shift, scale, 1e-5))
        x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    return dense(tf.reshape(x, [x.shape[0], -1]), params)


def transformer(x: tf.Tensor, params: Variables, running: Variables) -> tf.Tensor:
    hidden, (batch, time, _), order = layer_norm(x, params), x.shape, [0, 2, 1, 3]
    query, key, value = (
        tf.transpose(tf.reshape(dense(hidden, params), [batch, time, HEADS, -1]), order)
        for _ in range(3)
    )
    scores = tf.matmul(query * (WIDTH // HEADS) ** -0.5, key, transpose_b=True)
    earlier = tf.linalg.band_part(tf.ones([time, time], tf.bool), -1, 0)
    heads = tf.nn.softmax(tf.where(earlier, scores, -np.inf)) @ value
    x += dense(tf.reshape(tf.transpose(heads, order), x.shape), params)
    x += dense(tf.nn.gelu(dense(layer_norm(x, params), params)), params)
    return dense(tf.reduce_mean(x, 1), params)


class ByHand(tf.Module):
    def __init__(self, name: str, trainables: list[np.ndarray]) -> None:
        self.function = {"MLP": mlp, "CNN": cnn, "transformer": transformer}[name]
        self.params = tuple(map(tf.Variable, trainables))
        self.running = tuple(tf.Variable(tf.ones(n), trainable=False) for n in (16, 16, 32, 32))

    def __call__(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        return self.function(x, iter(self.params), iter(self.running))


by_hand = ByHand


def step_of(
    contender: str, model: Any, mode: str, x: np.ndarray, labels: np.ndarray
) -> Callable[[], float]:
    variables, batch = list(model.trainable_variables), (tf.constant(x), tf.constant(labels))

    def update(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_sub(RATE * gradient)
        return loss

    run = update if mode == "eager" else tf.function(update, jit_compile=mode == "XLA")
    return lambda: float(run(*batch))
