"""The models written by hand as functions of a list of arrays, and a step for each contender."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.training.specs import HEADS, RATE

MODES = ["eager", "compiled"]
Arrays = Iterator[jax.Array]


def dense(x: jax.Array, params: Arrays) -> jax.Array:
    return x @ next(params) + next(params)


def normed(x: jax.Array, mean: jax.Array, var: jax.Array, params: Arrays) -> jax.Array:
    return (x - mean) * jax.lax.rsqrt(var + 1e-5) * next(params) + next(params)


def layer_norm(x: jax.Array, params: Arrays) -> jax.Array:
    return normed(x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True), params)


def mlp(params: Arrays, running: list[jax.Array], x: jax.Array) -> Any:
    return dense(jax.nn.relu(dense(jax.nn.relu(dense(x, params)), params)), params), running


def cnn(params: Arrays, running: list[jax.Array], x: jax.Array) -> Any:
    statistics, layout, window = [], ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for _ in range(2):
        x = jax.lax.conv_general_dilated(x, next(params), (1, 1), "SAME", None, None, layout)
        x += next(params)
        statistics += [x.mean((0, 1, 2)), x.var((0, 1, 2))]
        x = jax.nn.relu(normed(x, *statistics[-2:], params))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
    pairs = zip(running, jax.lax.stop_gradient(statistics), strict=True)
    return dense(x.reshape(len(x), -1), params), [0.9 * old + 0.1 * new for old, new in pairs]


def transformer(params: Arrays, running: list[jax.Array], x: jax.Array) -> Any:
    hidden = layer_norm(x, params)
    parts = [dense(hidden, params).reshape(*x.shape[:2], HEADS, -1) for _ in range(3)]
    x += dense(jax.nn.dot_product_attention(*parts, is_causal=True).reshape(x.shape), params)
    x += dense(jax.nn.gelu(dense(layer_norm(x, params), params), approximate=False), params)
    return dense(x.mean(1), params), running


def by_hand(name: str, trainables: list[np.ndarray]) -> Any:
    running = [jnp.ones(n) for n in (16, 16, 32, 32) if name == "CNN"]
    function = {"MLP": mlp, "CNN": cnn, "transformer": transformer}[name]
    return function, [*map(jnp.asarray, trainables)], running


def descend(forward: Any, params: Any, labels: jax.Array) -> Any:
    """`forward(params)` gives logits and new buffers. This gives the loss, and both updated."""

    def loss(params: Any) -> Any:
        logits, buffers = forward(params)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean(), buffers

    (value, buffers), gradients = jax.value_and_grad(loss, has_aux=True)(params)
    return value, jax.tree.map(lambda p, g: p - RATE * g, params, gradients), buffers


def step_of(
    contender: str, model: Any, mode: str, x: np.ndarray, labels: np.ndarray
) -> Callable[[], float]:
    def ours(model: Any, x: jax.Array, labels: jax.Array) -> Any:
        loss, params, model = descend(
            lambda p: model.bind(p).apply(x, training=True), model.params(), labels
        )
        return loss, model.bind(params)

    def theirs(state: Any, x: jax.Array, labels: jax.Array) -> Any:
        def forward(params: Any) -> Any:
            if contender == "keras":
                return model.stateless_call(params, state[1], x, training=True)
            return model[0](iter(params), state[1], x)

        loss, *state_after = descend(forward, state[0], labels)
        return loss, state_after

    if contender == "keras":
        groups = model.trainable_variables, model.non_trainable_variables
        state = [[variable.value for variable in group] for group in groups]
    else:
        state = model if contender == "isolayer" else list(model[1:])
    update = ours if contender == "isolayer" else theirs
    update, batch = jax.jit(update) if mode == "compiled" else update, jax.device_put((x, labels))

    def step() -> float:
        nonlocal state
        loss, state = update(state, *batch)
        return float(loss)

    return step
