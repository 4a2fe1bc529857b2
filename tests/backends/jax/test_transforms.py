"""Loops, gathers, reshapes and custom gradients on a batch that is split over two devices."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import GRU, Conv, Embedding, Flatten, GroupNorm, MaxPool, Sequential
from isolayer.spec import Layer, Trainable, init, ops, shaped, trainable


@ops.custom_gradient(lambda upstream, y, x, w: (upstream * w, ops.sum(upstream * x, (0, 1))))
def scaled(x, w):
    return x * w


class Network(Layer):
    front: Layer
    back: Layer
    scale: Trainable = trainable("2", default=init.ones)

    @shaped("int[batch time]")
    def forward(self, tokens):
        return self.back(scaled(self.front(tokens), self.scale))


def gradients(call, model, x):
    return jax.jit(jax.grad(lambda p, m, x: (call(m.bind(p), x) ** 2).sum()))(
        model.params(), model, x
    )


def compare():
    model, x = lower(Network(Embedding(5, 2), GRU(2, 3)), "jax"), np.arange(12).reshape(4, 3) % 5
    expected = gradients(call := lambda model, x: model(x), model, x)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("batch",), (kind,))
        by_shard = jax.shard_map(call, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"))
        for each in (call, by_shard):
            with jax.set_mesh(mesh):
                found = gradients(each, model, jax.device_put(x, NamedSharding(mesh, P("batch"))))
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), found, expected)


def regrouped(x):
    """Each reshape both joins and splits axes."""
    batch, height, width, channels = x.shape
    blocks = ops.reshape(x, (batch, height // 2, 2, width // 2, 2 * channels))
    return ops.reshape(ops.reshape(blocks, (batch * 2, -1, 4)), (1, -1, 8))


RESHAPING = [
    Sequential([Conv(4, 4, 2, padding="same"), GroupNorm(2, 4), MaxPool(2), Flatten()]),
    as_layer(regrouped, "batch 4 4 4"),
    as_layer(lambda x: ops.reshape(x, (1, -1)), "batch 4 4 4"),
    as_layer(lambda x: ops.pad(ops.tile(ops.repeat(x, 2, 1), (1, 3)), 1), "batch 4 4 4"),
    as_layer(lambda x: ops.max(x, (0, 2)) + ops.min(x), "batch 4 4 4"),
    as_layer(lambda x: ops.take(x, [3, 0, 0], 0), "batch 4 4 4"),
]


def compare_reshapes():
    x = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype("float32")
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,))

    @jax.jit
    def results(model, x):
        def loss(params, x):
            return jax.numpy.sin(model.bind(params)(x)).sum()

        return model(x), jax.grad(loss, (0, 1))(model.params(), x)

    for spec in RESHAPING:
        expected = results(model := lower(spec, "jax"), x)
        with jax.set_mesh(mesh):
            found = results(model, jax.device_put(x, NamedSharding(mesh, P("batch"))))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), found, expected)
        if spec is RESHAPING[0]:
            assert found[0].sharding.spec[0] == "batch"  # nothing was gathered


@pytest.mark.slow
def test_each_kind_of_mesh_gives_one_devices_gradients():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-P", __file__], env=environment, check=True)


if __name__ == "__main__":
    compare()
    compare_reshapes()
