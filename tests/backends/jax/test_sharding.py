"""Loops, gathers and custom gradients on a split batch, in a process that has two devices."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from isolayer.backends import lower
from isolayer.layers import GRU, Embedding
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


@pytest.mark.slow
def test_each_kind_of_mesh_gives_one_devices_gradients():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-P", __file__], env=environment, check=True)


if __name__ == "__main__":
    compare()
