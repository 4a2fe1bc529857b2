"""A run that moves from one framework to the next, through checkpoints."""

import numpy as np
import pytest
from installed import jax, tf, torch

from isolayer.backends import load, lower, save, state
from isolayer.layers import BatchNorm, Conv, Dense, Dropout, Flatten, MaxPool, Sequential
from isolayer.spec import Layer, child, ops, shaped

RATE = 0.05


class Network(Layer):
    @child
    def body(self):
        return Sequential(
            [
                *(Conv(1, 8, 3, padding="same"), BatchNorm(8), ops.relu, MaxPool(2), Dropout(0.2)),
                *(Conv(8, 8, 3), BatchNorm(8), ops.relu, Flatten(), Dropout(0.3), Dense(32, 4)),
            ]
        )

    @shaped("batch 8 8 1", "int[batch]")
    def forward(self, images, labels):
        scores = ops.log_softmax(self.body(images))
        return -ops.mean(ops.take_along_axis(scores, labels[:, None]))


def train_torch(model, batches, losses):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch in batches:
        optimizer.zero_grad()
        loss = model.train()(*batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model


def train_jax(model, batches, losses):
    @jax.jit
    def step(model, *batch):
        (loss, model), gradients = jax.value_and_grad(
            lambda params: model.bind(params).apply(*batch, training=True), has_aux=True
        )(model.params())
        return loss, model.bind(jax.tree.map(lambda p, g: p - RATE * g, model.params(), gradients))

    for batch in batches:
        loss, model = step(model, *batch)
        losses.append(float(loss))
    return model


def train_tensorflow(model, batches, losses):
    optimizer = tf.keras.optimizers.SGD(RATE)
    for batch in batches:
        with tf.GradientTape() as tape:
            loss = model(*batch, training=True)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        losses.append(float(loss))
    return model


@pytest.mark.promises
def test_it_follows_the_losses_of_an_uninterrupted_run(tmp_path):
    rng = np.random.default_rng(0)
    patterns, labels = rng.normal(size=(4, 8, 8, 1)), rng.integers(0, 4, (30, 16))
    batches = [(np.float32(patterns[y] + rng.normal(size=(16, 8, 8, 1))), y) for y in labels]
    expected, losses, file = [], [], tmp_path / "run.safetensors"
    whole = train_torch(lower(Network(), "torch", random="portable"), batches, expected)
    legs = {"torch": train_torch, "jax": train_jax, "tensorflow": train_tensorflow}
    for leg, (backend, train) in enumerate(legs.items()):
        model = lower(Network(), backend, seed=leg, random="portable")
        model = train(load(model, file) if leg else model, batches[10 * leg :][:10], losses)
        save(model, file)
    print("largest difference:", np.abs(np.subtract(losses, expected)).max())
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) / 2
    for path, array in state(whole).items():
        np.testing.assert_allclose(state(model)[path], array, rtol=0, atol=1e-3)
