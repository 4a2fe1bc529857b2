"""Reaches the kernels from TensorFlow: a NumPy function on the CPU, and XLA's PTX call on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from isolayer.backends.fast_ops import FastOp, Route, run_on_host
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.functions import unconverted
from isolayer.kernels.kernel import Layout, aligned_empty

_Function = Callable[..., tf.Tensor]


@functools.cache
def gpu_architecture() -> int | None:
    """The compute capability of the first visible GPU, such as 90, if that is NVIDIA's."""
    for device in tf.config.get_visible_devices("GPU"):
        if capability := tf.config.experimental.get_device_details(device).get(
            "compute_capability"
        ):
            return 10 * capability[0] + capability[1]
    return None


def _device_kind(x: tf.Tensor) -> str:
    """Where an op will run: in the enclosing `tf.device`, or else on the GPU if there is one."""
    if not gpu_architecture():
        return "cpu"
    kind = tf.DeviceSpec.from_string(tf.identity(x).device).device_type
    return (kind or "gpu").lower()


def _obstacle(device: str, x: tf.Tensor, sizes: tuple[Any, ...]) -> str | None:
    if tf.executing_eagerly():
        return None
    if device == "gpu":
        is_known = x.shape.is_fully_defined() and not any(map(tf.is_tensor, sizes))
        return None if is_known else "on a GPU it needs every size while tracing"
    if private.is_compiling():
        return "XLA cannot call a CPU kernel"
    return "a SavedModel cannot hold a CPU kernel" if private.is_saving() else None


def _on_host(op: FastOp, route: Route, x: tf.Tensor, sizes: tuple[Any, ...]) -> Any:
    threads = tf.config.threading.get_intra_op_parallelism_threads()

    def run(x: Any, *sizes: Any) -> Any:
        outputs = [aligned_empty(layout) for layout in op.kernel.outputs(Layout.of(x))]
        run_on_host(op.kernel, route, x, outputs, [*map(int, sizes)], op.attributes, threads)
        return outputs

    outputs = tf.numpy_function(run, [x, *sizes], [x.dtype, tf.bool], stateful=False)
    for output in outputs:
        output.set_shape(x.shape)
    return outputs


@functools.cache
def _gpu_function(op: FastOp, layout: Layout, sizes: tuple[int, ...], architecture: int) -> Any:
    from isolayer.kernels.ptx import xla_call

    call = xla_call(op.kernel.launch(layout, sizes, **op.attributes), architecture)
    attributes = [f"{name} = {_mlir_string(text)}" for name, text in call.texts.items()]
    attributes += [f"{name} = {number} : i32" for name, number in call.numbers.items()]
    outputs = [tf.TensorSpec(*output) for output in call.outputs]

    @tf.function(jit_compile=True, autograph=False)
    def run(x: tf.Tensor) -> Any:
        return private.custom_call(call.target, [x], outputs, f"{{{', '.join(attributes)}}}")[:2]

    return run


def _mlir_string(text: str) -> str:
    return (
        '"'
        + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in text.encode())
        + '"'
    )


def _select(op: FastOp, route: Route, x: tf.Tensor, sizes: tuple[Any, ...]) -> tf.Tensor:
    @tf.custom_gradient
    def select(x: tf.Tensor) -> Any:
        x = tf.stop_gradient(x)  # or an enclosing tape would look for the kernel's own gradient
        if route == "gpu":
            layout = Layout(tuple(x.shape), x.dtype.name)
            result, kept = _gpu_function(op, layout, sizes, gpu_architecture())(x)
        else:
            result, kept = _on_host(op, route, x, sizes)
        return result, lambda upstream: tf.where(kept, upstream, 0)

    return select(x)


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: _Function) -> _Function:
        def compare(probe: Any, sizes: tuple[int, ...]) -> tuple[Any, Any]:
            with tf.init_scope():
                x = tf.constant(probe)
                return _select(op, "gpu", x, sizes).numpy(), plain(x, *sizes).numpy()

        @unconverted
        def fast(x: tf.Tensor, *sizes: Any, layer: Any) -> tf.Tensor:
            x, mode = tf.convert_to_tensor(x), layer._manifest.kernels
            device, entries = _device_kind(x), x.shape.num_elements()
            is_callback = device == "cpu" and not tf.executing_eagerly()
            if is_callback and op.is_too_small_for_callback(mode, entries):
                return plain(x, *sizes)
            route, refusal = op.plan(
                mode, device, x.dtype.name, _obstacle(device, x, sizes), compare
            )
            if refusal:
                op.refuse(layer, refusal)
            if route == "plain" or entries == 0:
                return plain(x, *sizes)
            return _select(op, route, x, sizes)

        return fast

    return decorate
