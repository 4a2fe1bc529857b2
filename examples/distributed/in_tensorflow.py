"""Trains the classifier on two devices, with `MirroredStrategy`."""

from typing import Any

import tensorflow as tf
from common import BATCHES, RATE, classifier, report

from isolayer import lower

[cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def train(strategy: tf.distribute.Strategy) -> Any:
    with strategy.scope():
        model = lower(classifier, "tensorflow", kernels="require")
        optimizer = tf.keras.optimizers.SGD(RATE)
        optimizer.build(model.trainable_variables)

    def on_each_replica(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x, training=True))
            loss = tf.nn.compute_average_loss(each)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    @tf.function
    def step(batch: Any) -> tf.Tensor:
        return strategy.reduce("sum", strategy.run(on_each_replica, batch), axis=None)

    batches = tf.data.Dataset.from_tensor_slices(tuple(map(tf.stack, zip(*BATCHES, strict=True))))
    return [float(step(each)) for each in strategy.experimental_distribute_dataset(batches)], model


alone, _ = train(tf.distribute.get_strategy())
losses, model = train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
report("MirroredStrategy", losses, alone, model)
