"""Reaches the kernels from TensorFlow: a NumPy function on the CPU, and XLA's PTX call on a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from isolayer.backends import fusing
from isolayer.backends.fast_ops import FastOp, Route, as_tuple, run_on_host
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.functions import unconverted
from isolayer.kernels.kernel import Layout
from isolayer.kernels.memory import aligned_empty

_Function = Callable[..., Any]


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


def _obstacle(device: str, arrays: list[tf.Tensor], sizes: tuple[Any, ...]) -> str | None:
    if tf.executing_eagerly():
        return None
    if device == "gpu":
        is_known = all(x.shape.is_fully_defined() for x in arrays) and not any(
            map(tf.is_tensor, sizes)
        )
        return None if is_known else "on a GPU it needs every size while tracing"
    if private.is_compiling():
        return "XLA cannot call a CPU kernel"
    return "a SavedModel cannot hold a CPU kernel" if private.is_saving() else None


def _layouts(arrays: Sequence[tf.Tensor]) -> tuple[Layout, ...]:
    """With None for a size that is unknown while tracing."""
    return tuple(Layout(tuple(x.shape), x.dtype.name) for x in arrays)


def _on_host(op: FastOp, route: Route, arrays: Any, sizes: Any, backward: bool) -> Any:
    threads, options = tf.config.threading.get_intra_op_parallelism_threads(), op.options(backward)

    def run(*given: Any) -> Any:
        inputs, sizes = [*map(np.asarray, given[: len(arrays)])], [*map(int, given[len(arrays) :])]
        layouts = op.kernel.outputs(*map(Layout.of, inputs), *sizes, **options)
        outputs = [*map(aligned_empty, layouts)]
        run_on_host(op.kernel, route, inputs, outputs, sizes, options, threads)
        return outputs

    known = (None if tf.is_tensor(size) else size for size in sizes)
    layouts = op.kernel.outputs(*_layouts(arrays), *known, **options)
    dtypes = [tf.as_dtype(layout.dtype) for layout in layouts]
    outputs = as_tuple(tf.numpy_function(run, [*arrays, *sizes], dtypes, stateful=False))
    for output, layout in zip(outputs, layouts, strict=True):
        output.set_shape(layout.shape)
    return outputs


@functools.cache
def _gpu_function(op: FastOp, layouts: Any, sizes: Any, backward: bool, architecture: int) -> Any:
    from isolayer.kernels.ptx import xla_call

    launch = op.kernel.launch(layouts, sizes, **op.options(backward))
    call = xla_call(launch, architecture)
    attributes = [f"{name} = {_mlir_string(text)}" for name, text in call.texts.items()]
    attributes += [f"{name} = {number} : i32" for name, number in call.numbers.items()]
    outputs = [tf.TensorSpec(*output) for output in call.outputs]

    @tf.function(jit_compile=True, autograph=False)
    def run(*arrays: tf.Tensor) -> Any:
        found = private.custom_call(call.target, arrays, outputs, f"{{{', '.join(attributes)}}}")
        return tuple(found[: len(launch.outputs)])

    return run


def _mlir_string(text: str) -> str:
    return (
        '"'
        + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in text.encode())
        + '"'
    )


def _through_mask(run: _Function, x: tf.Tensor) -> tf.Tensor:
    @tf.custom_gradient
    def select(x: tf.Tensor) -> Any:
        result, kept = run([x])
        return result, lambda upstream: tf.where(kept, upstream, 0)

    return select(x)


def _pullback(function: _Function, count: int) -> _Function:
    """It takes `count` arrays, and then the upstream gradients."""

    def pull_back(*given: tf.Tensor) -> Any:
        with private.with_tapes():
            arrays = [tf.identity(x) for x in given[:count]]  # one tensor may stand twice
            with tf.GradientTape() as tape:
                tape.watch(arrays)
                results = list(as_tuple(function(*arrays)))
            return tape.gradient(results, arrays, list(given[count:]), unconnected_gradients="zero")

    return pull_back


def _as_one_op(run: _Function, plain: _Function, *given: tf.Tensor) -> Any:
    """The results of `run`, with the derivatives of `plain`, to any order and in either mode."""

    @tf.custom_gradient
    def op(*inputs: tf.Tensor) -> Any:
        pull_back = _pullback(plain, len(inputs))
        return run(*inputs), lambda *upstream: _as_one_op(pull_back, pull_back, *inputs, *upstream)

    return op(*map(tf.identity, given))


def _with_backward(run: _Function, plain: _Function, arrays: Sequence[Any], notes: int) -> Any:
    count = len(arrays)

    @tf.custom_gradient
    def forward(*inputs: tf.Tensor) -> Any:
        outputs = run(inputs)
        results, noted = outputs[: len(outputs) - notes], outputs[len(outputs) - notes :]

        def backward(*given: tf.Tensor) -> Any:
            return run([*given[:count], *noted, *given[count:]], True)

        return results, lambda *upstream: _as_one_op(
            backward, _pullback(plain, count), *inputs, *upstream
        )

    results = as_tuple(forward(*map(tf.identity, arrays)))
    return results if len(results) > 1 else results[0]


def _by_kernel(op: FastOp, route: Route, plain: _Function, arrays: Any, sizes: Any) -> Any:
    def run(inputs: Sequence[tf.Tensor], backward: bool = False) -> Any:
        # An enclosing tape would look for the kernel's own gradient.
        inputs = [*map(tf.stop_gradient, inputs)]
        if route == "gpu":
            return _gpu_function(op, _layouts(inputs), sizes, backward, gpu_architecture())(*inputs)
        return _on_host(op, route, inputs, sizes, backward)

    if op.kernel.gradient == "mask":
        return _through_mask(run, *arrays)
    if op.kernel.gradient == "kernel":
        return _with_backward(run, lambda *given: plain(*given, *sizes), arrays, op.kernel.notes)
    return tf.cast(run(arrays)[0], tf.int64)


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: _Function) -> _Function:
        def compare(probe: list[Any], sizes: tuple[int, ...]) -> Any:
            with tf.init_scope():
                arrays = [*map(tf.constant, probe)]
                results = _by_kernel(op, "gpu", plain, arrays, sizes), plain(*arrays, *sizes)
                return [[y.numpy() for y in as_tuple(each)] for each in results]

        @unconverted
        def fast(*operands: Any, layer: Any) -> Any:
            (arrays, sizes), mode = op.split(operands), layer._manifest.kernels
            arrays = [*map(tf.convert_to_tensor, arrays)]
            device, dtype = _device_kind(arrays[0]), arrays[0].dtype.name
            is_callback = device == "cpu" and not tf.executing_eagerly()
            if is_callback and op.is_too_small_for_callback(mode, [tuple(x.shape) for x in arrays]):
                return plain(*arrays, *sizes)
            route, refusal = op.plan(mode, device, dtype, _obstacle(device, arrays, sizes), compare)
            if refusal:
                op.refuse(layer, refusal)
            if route == "plain" or arrays[0].shape.num_elements() == 0:
                return plain(*arrays, *sizes)
            return _by_kernel(op, route, plain, arrays, sizes)

        return fast

    return decorate


after_top_k = unconverted(fusing.after_top_k)
