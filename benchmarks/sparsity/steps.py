"""A whole AdamW step on a mean square, in each framework's usual way."""

from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], float]


def in_torch(model: Any, x: np.ndarray, is_inner: bool = True) -> Step:
    import torch

    inputs, optimizer = (
        torch.tensor(x, requires_grad=is_inner),
        torch.optim.AdamW(model.parameters()),
    )

    def step() -> float:
        optimizer.zero_grad()
        inputs.grad = None
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return step


def in_jax(model: Any, x: np.ndarray, is_inner: bool = True) -> Step:
    import jax
    import optax

    optimizer, params = optax.adamw(1e-3), jax.tree.map(jax.numpy.array, model.params())
    carried, inputs = (params, optimizer.init(params)), jax.device_put(x)

    def update(carried: Any, model: Any, x: Any) -> Any:
        def loss_of(params: Any, x: Any) -> Any:
            return (model.bind(params)(x) ** 2).mean()

        params, moments = carried
        loss, (gradients, of_x) = jax.value_and_grad(loss_of, (0, 1))(params, x)
        changes, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, changes), moments), loss, of_x if is_inner else None

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal carried
        carried, loss, _ = jax.block_until_ready(compiled(carried, model, inputs))
        return float(loss)

    return step


def in_tensorflow(model: Any, x: np.ndarray, is_inner: bool = True) -> Step:
    import tensorflow as tf

    optimizer, inputs = tf.keras.optimizers.AdamW(), tf.constant(x)

    @tf.function
    def update(x: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([x] if is_inner else [])
            loss = tf.reduce_mean(tf.square(model(x)))
        of_x, *gradients = tape.gradient(loss, [x, *model.trainable_variables])
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss, of_x

    return lambda: float(update(inputs)[0])


# A layer that `is_inner` also finds its input's gradient.
STEPS = {"torch": in_torch, "jax": in_jax, "tensorflow": in_tensorflow}
