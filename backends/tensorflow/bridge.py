"""Reaches the kernels from TensorFlow: a NumPy function on the CPU, and XLA's PTX call on a GPU."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from isolayer.backends.runtime import dispatch
from isolayer.backends.runtime.dispatch import FastOp, Route, as_tuple, run_on_host
from isolayer.backends.runtime.first_use import Runs
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import adopted, unconverted
from isolayer.backends.tensorflow.transforms import Rule, custom_gradient
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout
from isolayer.kernels.machinery.memory import aligned_empty
from isolayer.kernels.machinery.threads import Threads

_Function = Callable[..., Any]
_GPU = "GPU"  # TensorFlow's name for the kind of device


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
    """Where an op will run, as far as a trace can tell: on the GPU, unless told otherwise."""
    if not gpu_architecture():
        return "cpu"
    device = tf.identity(x).device
    if not device and _is_traced_by(private.DATASET_TRACER):
        return "cpu"
    kind = tf.DeviceSpec.from_string(device or private.callers_device()).device_type
    return (kind or "gpu").lower()


def _runs_on_gpu() -> tf.Tensor:
    """Known only as a graph runs: one trace serves whichever device it is called under."""
    return tf.equal(tf.raw_ops.DeviceIndex(device_names=[_GPU]), 0)


def _is_traced_by(module: str) -> bool:
    """Only the call stack tells: a module or an inner function hides the loop's name scope."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return module in modules


def _obstacle(device: str, is_known: bool) -> str | None:
    if tf.executing_eagerly():
        return None
    if _is_traced_by(tf.vectorized_map.__module__):
        return "tf.vectorized_map would call it once for each example"
    if private.is_saving():
        return "a SavedModel cannot hold it"
    if device == "gpu":
        return None if is_known else "on a GPU it needs every size while tracing"
    return "XLA cannot call a CPU kernel" if private.is_compiling() else None


def _layouts(arrays: Sequence[tf.Tensor]) -> tuple[Layout, ...]:
    """With None for a size that is unknown while tracing."""
    return tuple(Layout(tuple(x.shape), x.dtype.name) for x in arrays)


def _on_host(op: FastOp, route: Route, arrays: Any, sizes: Any, backward: bool) -> Any:
    threads, options = tf.config.threading.get_intra_op_parallelism_threads(), op.options(backward)

    def run(*given: Any) -> Any:
        inputs, sizes = [*map(np.asarray, given[: len(arrays)])], [*map(int, given[len(arrays) :])]
        layouts = op.kernel.outputs(*map(Layout.of, inputs), *sizes, **options)
        outputs = [*map(aligned_empty, layouts)]
        run_on_host(op.kernel, route, inputs, outputs, sizes, options, Threads(threads))
        return outputs

    if tf.executing_eagerly():  # where `numpy_function` would copy every array, both ways
        return tuple(map(adopted, run(*map(private.host_view, arrays), *sizes)))
    known = (None if tf.is_tensor(size) else size for size in sizes)
    layouts = op.kernel.outputs(*_layouts(arrays), *known, **options)
    dtypes = [tf.as_dtype(layout.dtype) for layout in layouts]
    outputs = as_tuple(tf.numpy_function(run, [*arrays, *sizes], dtypes, stateful=False))
    for output, layout in zip(outputs, layouts, strict=True):
        output.set_shape(layout.shape)
    return outputs


@functools.cache
def _gpu_function(op: FastOp, layouts: Any, sizes: Any, backward: bool, architecture: int) -> Any:
    from isolayer.kernels.machinery.ptx import xla_call

    last = op.kernel.launch(layouts, sizes, **op.options(backward))
    # Compiled out here, where an error is still the compiler's own.
    calls = {id(launch): xla_call(launch, architecture) for launch in last.chain()}

    def run(launch: Launch, arrays: Sequence[tf.Tensor]) -> Any:
        call = calls[id(launch)]
        attributes = [f"{name} = {_mlir_string(text)}" for name, text in call.texts.items()]
        attributes += [f"{name} = {number} : i32" for name, number in call.numbers.items()]
        outputs = [tf.TensorSpec(*output) for output in call.outputs]
        found = private.custom_call(call.target, arrays, outputs, f"{{{', '.join(attributes)}}}")
        return tuple(found[: len(launch.outputs)])

    return tf.function(lambda *arrays: last.through(run, arrays), jit_compile=True, autograph=False)


def _mlir_string(text: str) -> str:
    return (
        '"'
        + "".join(chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in text.encode())
        + '"'
    )


def _through_mask(run: _Function, x: tf.Tensor) -> tf.Tensor:
    result, kept = run([x])

    def rule(upstream: Any, results: Any, given: Any) -> Any:
        return [tf.where(given[1], upstream[0], 0)]

    def select(*given: tf.Tensor) -> Any:
        return [result], lambda *upstream: rule(upstream, None, given)

    return custom_gradient(select, rule, [x, kept])[0]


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


def _plain_rule(plain: _Function, count: int) -> Rule:
    """The operands after the first `count` are flags."""

    def rule(upstream: Any, results: Any, given: Any) -> Any:
        pull_back = _pullback(lambda *floats: plain(*floats, *given[count:]), count)
        return pull_back(*given[:count], *upstream)

    return rule


def _as_one_op(run: _Function, plain: _Function, *given: tf.Tensor) -> Any:
    """The results of `run`, with the derivatives of `plain`, to any order and in either mode."""

    def op(*inputs: tf.Tensor) -> Any:
        pull_back = _pullback(plain, len(inputs))
        return run(*inputs), lambda *upstream: _as_one_op(pull_back, pull_back, *inputs, *upstream)

    inputs = [*map(tf.identity, map(tf.convert_to_tensor, given))]
    if private.traces_tangents(inputs):
        return plain(*inputs)
    return custom_gradient(op, _plain_rule(plain, len(inputs)), inputs)


def _with_backward(run: _Function, plain: _Function, floats: Any, flags: Any, notes: int) -> Any:
    count = len(floats)

    def forward(*arrays: tf.Tensor) -> Any:
        inputs = arrays[:count]
        outputs = run(inputs)
        results, noted = outputs[: len(outputs) - notes], outputs[len(outputs) - notes :]

        def backward(*given: tf.Tensor) -> Any:
            return run([*given[:count], *noted, *given[count:]], True)

        pull_back = _pullback(lambda *given: plain(*given, *flags), count)
        return results, lambda *upstream: _as_one_op(backward, pull_back, *inputs, *upstream)

    operands = [*map(tf.identity, floats), *flags]
    results = custom_gradient(forward, _plain_rule(plain, count), operands)
    return tuple(results) if len(results) > 1 else results[0]


def _on_gpu(op: FastOp, arrays: Any, sizes: Any, backward: bool) -> Any:
    return _gpu_function(op, _layouts(arrays), sizes, backward, gpu_architecture())(*arrays)


def _as_the_kernel_would(
    op: FastOp, plain: _Function, inputs: Sequence[tf.Tensor], sizes: Any, backward: bool
) -> tuple[tf.Tensor, ...]:
    """Each output of one pass of the kernel, by the plain form. The notes are blank."""
    kernel = op.kernel
    layouts = kernel.outputs(*_layouts(inputs), *sizes, **op.options(backward))
    count = len(layouts) if backward else len(inputs) - kernel.flags
    floats, flags = inputs[:count], inputs[count : count + kernel.flags]

    def of_floats(*given: tf.Tensor) -> Any:
        return plain(*given, *flags, *sizes)

    pull_back = _pullback(of_floats, count)
    if backward:
        gradients = pull_back(*floats, *inputs[count + kernel.flags + kernel.notes :])
        return tuple(map(tf.convert_to_tensor, gradients))
    outputs = [*as_tuple(of_floats(*floats))]
    if kernel.gradient == "mask":
        outputs += pull_back(*floats, tf.ones_like(outputs[0]))
    outputs += [tf.zeros(*layout) for layout in layouts[len(outputs) :]]
    return tuple(tf.cast(y, layout.dtype) for y, layout in zip(outputs, layouts, strict=True))


def _by_kernel(
    op: FastOp, mode: str, route: Route, plain: _Function, arrays: Any, sizes: Any
) -> Any:
    count = len(arrays) - op.kernel.flags
    floats, flags = arrays[:count], arrays[count:]

    def of_arrays(*given: tf.Tensor) -> Any:
        return plain(*given, *sizes)

    # XLA is told no device as it compiles, so there the trace has had to decide.
    may_move = route == "gpu" and not (tf.executing_eagerly() or private.is_compiling())
    started_on_gpu = _runs_on_gpu() if may_move else None

    def run(given: Sequence[tf.Tensor], backward: bool = False) -> Any:
        dense = [*map(tf.convert_to_tensor, given)]  # a gather's gradient is IndexedSlices
        # An enclosing tape would look for the kernel's own gradient.
        inputs = [*map(tf.stop_gradient, (*dense[:count], *flags, *dense[count:]))]
        if route != "gpu":
            return _on_host(op, route, inputs, sizes, backward)
        on_gpu = functools.partial(_on_gpu, op, inputs, sizes, backward)
        elsewhere = functools.partial(_as_the_kernel_would, op, plain, inputs, sizes, backward)
        try:
            if started_on_gpu is None:
                return on_gpu()
            # A backward kernel needs the notes, which only the forward kernel fills.
            is_on_gpu = started_on_gpu & _runs_on_gpu() if backward else started_on_gpu
            return as_tuple(tf.cond(is_on_gpu, on_gpu, elsewhere))
        except LaunchError as error:
            if not backward:
                raise
            op.give_up(mode, error)
            return elsewhere()

    if op.kernel.gradient == "mask":
        return _through_mask(run, *floats)
    if op.kernel.gradient == "kernel":
        return _with_backward(run, of_arrays, floats, flags, op.kernel.notes)
    return tf.cast(run(floats)[0], tf.int64)


def _runs(op: FastOp, plain: _Function) -> Runs:
    def by_kernel(arrays: Any, sizes: Any, backward: bool) -> Any:
        return [y.numpy() for y in _on_gpu(op, [*map(tf.constant, arrays)], sizes, backward)]

    def by_plain_form(arrays: Any, sizes: Any, upstream: Any) -> Any:
        count, arrays = len(arrays) - op.kernel.flags, [*map(tf.constant, arrays)]
        pull_back = _pullback(lambda *floats: plain(*floats, *arrays[count:], *sizes), count)
        gradients = pull_back(*arrays[:count], *map(tf.constant, upstream)) if upstream else ()
        return [
            tf.convert_to_tensor(y).numpy() for y in (*as_tuple(plain(*arrays, *sizes)), *gradients)
        ]

    return Runs(by_kernel, by_plain_form)


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: _Function) -> _Function:
        runs = _runs(op, plain)

        @unconverted
        def fast(*operands: Any, layer: Any) -> Any:
            mode, device = layer._manifest.kernels, _device_kind(operands[0])
            if not op.has_route(mode, device):
                return plain(*operands)
            arrays, sizes = op.split(operands)
            arrays = [*map(tf.convert_to_tensor, arrays)]
            shapes = [tuple(x.shape) for x in arrays]
            is_known = all(x.shape.is_fully_defined() for x in arrays)
            if is_known and op.would_be_slower(mode, device, shapes, not tf.executing_eagerly()):
                return plain(*arrays, *sizes)
            obstacle = _obstacle(device, is_known and not any(map(tf.is_tensor, sizes)))
            obstacle = obstacle or (op.misfit(shapes) if is_known else None)
            route, refusal = op.plan(mode, device, arrays[0].dtype.name, obstacle, runs)
            if refusal:
                op.refuse(layer, refusal)
            if route == "plain" or op.is_empty(shapes) or private.traces_tangents(arrays):
                return plain(*arrays, *sizes)
            try:
                return _by_kernel(op, mode, route, plain, arrays, sizes)
            except LaunchError as error:
                op.give_up(mode, error)
                return plain(*arrays, *sizes)

        return fast

    return decorate


after_top_k = unconverted(dispatch.after_top_k)
