"""Calls that can be timed, on TensorFlow."""

import tensorflow as tf

from isolayer.backends.live import timed_call
from isolayer.backends.live.timed_call import MethodCall, Work
from isolayer.spec.ir.nests import flatten


class TimedCall(timed_call.TimedCall):
    compiler = "tf.function"

    def __init__(self, work: Work, compiled: bool) -> None:
        def run(*arrays: tf.Tensor) -> list[tf.Tensor]:
            if not work.backward:
                return flatten(work.function(*arrays))[0]
            with tf.GradientTape() as tape:
                tape.watch(floats := [x for x in arrays if x.dtype.is_floating])
                results = flatten(work.function(*arrays))[0]
                sums = [tf.reduce_sum(y) for y in results if y.dtype.is_floating]
                total = sum((tf.cast(y, sums[0].dtype) for y in sums[1:]), sums[0])
            return [total, tape.gradient(total, [*floats, *work.trainables])]

        self._run = tf.function(run, autograph=False) if compiled else run
        self._arrays, self._has_gpu = [*map(tf.identity, work.arrays)], bool(self.gpu())

    def __call__(self) -> tf.Tensor:
        y = self._run(*self._arrays)[0]
        if self._has_gpu:
            tf.test.experimental.sync_devices()
        return y

    def peak_on_gpu(self) -> int:
        tf.config.experimental.reset_memory_stats("GPU:0")
        before = tf.config.experimental.get_memory_info("GPU:0")["current"]
        self()
        return max(tf.config.experimental.get_memory_info("GPU:0")["peak"] - before, 0)

    @staticmethod
    def gpu() -> str | None:
        for device in tf.config.get_visible_devices("GPU"):
            return tf.config.experimental.get_device_details(device).get("device_name", "a GPU")
        return None

    @staticmethod
    def work_of(model: tf.Module, call: MethodCall, backward: bool) -> Work:
        method = model if call.method == "forward" else getattr(model, call.method)
        mode = {"training": True} if call.training else {}
        arrays, trainables = [*call.arrays.values()], model.trainable_variables
        return Work(lambda *xs: method(**call.keywords(xs), **mode), arrays, backward, trainables)
