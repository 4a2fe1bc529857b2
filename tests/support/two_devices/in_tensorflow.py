"""A script, since the devices must be set before TensorFlow starts."""

import numpy as np
import tensorflow as tf

from isolayer.backends import load, lower, state
from isolayer.layers import BatchNorm, Dense, Dropout, MaskedDense, Sequential, TopK
from isolayer.spec import init

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
X = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)


def trained_once(spec, x=X, **options):
    with strategy.scope():
        model = lower(spec, "tensorflow", **options)
    halves = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(np.split(x, 2)[replica.replica_id_in_sync_group])
    )
    step = tf.function(lambda x: strategy.run(lambda own: model(own, training=True), (x,)))
    return strategy.gather(step(halves), 0), model


spec = Sequential([MaskedDense(32, 32, init.bernoulli(0.5)), Dropout(0.5), TopK(k=2), Dense(32, 3)])
y, model = trained_once(spec, random="portable", kernels="require")
np.testing.assert_allclose(y, lower(spec, "numpy", random="portable")(X, training=True), 1e-4, 1e-5)
load(model, values := state(lower(spec, "tensorflow", seed=1)))
np.testing.assert_equal(state(model), values)
for copy in model.layers[0].mask.values:
    np.testing.assert_array_equal(copy, values["layers.0.mask"])

tf.random.set_seed(0)
assert not np.array_equal(*np.split(trained_once(Dropout(0.5), np.ones_like(X))[0].numpy(), 2))

for copy in trained_once(BatchNorm(32))[1].mean.values:
    np.testing.assert_allclose(copy, 0.1 * X.mean(0), 1e-5, 1e-6)
