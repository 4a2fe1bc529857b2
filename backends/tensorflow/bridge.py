"""Reaches the kernels from TensorFlow: a NumPy function on the CPU, and XLA's PTX call on a GPU."""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from isolayer.backends.runtime import dispatch
from isolayer.backends.runtime.dispatch import (
    Dispatcher,
    Function,
    Route,
    Sizes,
    as_tuple,
    run_on_host,
)
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import adopted, unconverted
from isolayer.backends.tensorflow.transforms import Rule, custom_gradient
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout
from isolayer.spec.ir.values import Array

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


def _layouts(arrays: Sequence[tf.Tensor]) -> tuple[Layout, ...]:
    """With None for a size that is unknown while tracing."""
    return tuple(Layout(tuple(x.shape), x.dtype.name) for x in arrays)


def _on_host(
    op: Dispatcher[tf.Tensor],
    route: Route,
    arrays: Sequence[tf.Tensor],
    sizes: Sizes,
    backward: bool,
) -> Any:
    from isolayer.kernels.machinery.memory import aligned_empty

    threads, options = tf.config.threading.get_intra_op_parallelism_threads(), op.options(backward)

    def run(*given: Any) -> list[Array]:
        inputs, sizes = [*map(np.asarray, given[: len(arrays)])], [*map(int, given[len(arrays) :])]
        layouts = op.kernel.outputs(*map(Layout.of, inputs), *sizes, **options)
        outputs = [*map(aligned_empty, layouts)]
        run_on_host(op.kernel, route, inputs, outputs, sizes, options, threads)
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
def _gpu_function(
    op: Dispatcher[tf.Tensor],
    layouts: tuple[Layout, ...],
    sizes: Sizes,
    backward: bool,
    architecture: int,
) -> Any:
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
    escaped = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


def _through_mask(run: Function, x: tf.Tensor) -> tf.Tensor:
    result, kept = run([x])

    def rule(cotangents: Any, results: Any, given: Any) -> Any:
        return [tf.where(given[1], cotangents[0], 0)]

    def select(*given: tf.Tensor) -> Any:
        return [result], lambda *cotangents: rule(cotangents, None, given)

    return custom_gradient(select, rule, [x, kept])[0]


def _pullback(function: Function, count: int) -> Function:
    """It takes `count` arrays, and then the cotangents."""

    def pull_back(*given: tf.Tensor) -> Any:
        with private.with_tapes():
            arrays = [tf.identity(x) for x in given[:count]]  # one tensor may stand twice
            with tf.GradientTape() as tape:
                tape.watch(arrays)
                results = list(as_tuple(function(*arrays)))
            return tape.gradient(results, arrays, list(given[count:]), unconnected_gradients="zero")

    return pull_back


def _plain_rule(plain: Function, count: int) -> Rule:
    """The operands after the first `count` are flags."""

    def rule(cotangents: Any, results: Any, given: Any) -> Any:
        pull_back = _pullback(lambda *floats: plain(*floats, *given[count:]), count)
        return pull_back(*given[:count], *cotangents)

    return rule


def _as_one_op(run: Function, plain: Function, *given: tf.Tensor) -> Any:
    """The results of `run`, with the derivatives of `plain`, to any order and in either mode."""

    def op(*inputs: tf.Tensor) -> Any:
        pull_back = _pullback(plain, len(inputs))
        return run(*inputs), lambda *cotangents: _as_one_op(
            pull_back, pull_back, *inputs, *cotangents
        )

    inputs = [*map(tf.identity, map(tf.convert_to_tensor, given))]
    if private.traces_tangents(inputs):
        return plain(*inputs)
    return custom_gradient(op, _plain_rule(plain, len(inputs)), inputs)


def _with_backward(
    run: Function,
    plain: Function,
    floats: Sequence[tf.Tensor],
    flags: Sequence[tf.Tensor],
    residuals: int,
) -> Any:
    count = len(floats)

    def forward(*arrays: tf.Tensor) -> Any:
        inputs = arrays[:count]
        outputs = run(inputs)
        results, saved = outputs[: len(outputs) - residuals], outputs[len(outputs) - residuals :]

        def backward(*given: tf.Tensor) -> Any:
            return run([*given[:count], *saved, *given[count:]], True)

        pull_back = _pullback(lambda *given: plain(*given, *flags), count)
        return results, lambda *cotangents: _as_one_op(backward, pull_back, *inputs, *cotangents)

    operands = [*map(tf.identity, floats), *flags]
    results = custom_gradient(forward, _plain_rule(plain, count), operands)
    return tuple(results) if len(results) > 1 else results[0]


def _on_gpu(
    op: Dispatcher[tf.Tensor], arrays: Sequence[tf.Tensor], sizes: Sizes, backward: bool
) -> Any:
    return _gpu_function(op, _layouts(arrays), sizes, backward, gpu_architecture())(*arrays)


def _as_the_kernel_would(
    op: Dispatcher[tf.Tensor], inputs: Sequence[tf.Tensor], sizes: Sizes, backward: bool
) -> tuple[tf.Tensor, ...]:
    """Each output of one pass of the kernel, by the plain form. The residuals are blank."""
    kernel = op.kernel
    layouts = kernel.outputs(*_layouts(inputs), *sizes, **op.options(backward))
    count = len(layouts) if backward else len(inputs) - kernel.flags
    floats, flags = inputs[:count], inputs[count : count + kernel.flags]

    def of_floats(*given: tf.Tensor) -> Any:
        return op.plain(*given, *flags, *sizes)

    pull_back = _pullback(of_floats, count)
    if backward:
        gradients = pull_back(*floats, *inputs[count + kernel.flags + kernel.residuals :])
        return tuple(map(tf.convert_to_tensor, gradients))
    outputs = [*as_tuple(of_floats(*floats))]
    if kernel.gradient == "mask":
        outputs += pull_back(*floats, tf.ones_like(outputs[0]))
    outputs += [tf.zeros(*layout) for layout in layouts[len(outputs) :]]
    return tuple(tf.cast(y, layout.dtype) for y, layout in zip(outputs, layouts, strict=True))


class _Dispatcher(Dispatcher[tf.Tensor]):
    def devices(self, x: tf.Tensor, mode: str) -> tuple[str, ...]:
        return (_device_kind(x),)

    def tensors(self, operands: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return [*map(tf.convert_to_tensor, operands)]

    def shapes(self, arrays: Sequence[tf.Tensor]) -> list[tuple[int, ...]]:
        return [tuple(x.shape) for x in arrays]

    def knows_shapes(self, arrays: Sequence[tf.Tensor]) -> bool:
        return tf.executing_eagerly() or all(x.shape.is_fully_defined() for x in arrays)

    def is_compiled(self) -> bool:
        return not tf.executing_eagerly()

    def obstacle(self, arrays: Sequence[tf.Tensor], sizes: Sizes, device: str) -> str | None:
        if tf.executing_eagerly():
            return None
        if _is_traced_by(tf.vectorized_map.__module__):
            return "tf.vectorized_map would call it once for each example"
        if private.is_saving():
            return "a SavedModel cannot hold it"
        if device == "gpu":
            is_known = self.knows_shapes(arrays) and not any(map(tf.is_tensor, sizes))
            return None if is_known else "on a GPU it needs every size while tracing"
        return "XLA cannot call a CPU kernel" if private.is_compiling() else None

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[tf.Tensor]) -> bool:
        return routes[0] != "plain" and not private.traces_tangents(arrays)

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[tf.Tensor], sizes: Sizes
    ) -> Any:
        [route], count = routes, len(arrays) - self.kernel.flags
        floats, flags = arrays[:count], arrays[count:]
        # XLA is told no device as it compiles, so there the trace has had to decide.
        may_move = route == "gpu" and not (tf.executing_eagerly() or private.is_compiling())
        started_on_gpu = _runs_on_gpu() if may_move else None

        def run(given: Sequence[tf.Tensor], backward: bool = False) -> Any:
            dense = self.tensors(given)  # a gather's gradient is IndexedSlices
            # An enclosing tape would look for the kernel's own gradient.
            inputs = [*map(tf.stop_gradient, (*dense[:count], *flags, *dense[count:]))]
            if route != "gpu":
                return _on_host(self, route, inputs, sizes, backward)
            on_gpu = functools.partial(_on_gpu, self, inputs, sizes, backward)
            elsewhere = functools.partial(_as_the_kernel_would, self, inputs, sizes, backward)
            try:
                if started_on_gpu is None:
                    return on_gpu()
                # A backward kernel needs the residuals, which only the forward kernel fills.
                is_on_gpu = started_on_gpu & _runs_on_gpu() if backward else started_on_gpu
                return as_tuple(tf.cond(is_on_gpu, on_gpu, elsewhere))
            except LaunchError as error:
                if not backward:
                    raise
                self.give_up(mode, error)
                return elsewhere()

        if self.kernel.gradient == "mask":
            return _through_mask(run, *floats)
        if self.kernel.gradient == "kernel":
            return _with_backward(run, self.plain_at(sizes), floats, flags, self.kernel.residuals)
        return tf.cast(run(floats)[0], tf.int64)

    def probe_kernel(
        self, card: object, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        return [y.numpy() for y in _on_gpu(self, [*map(tf.constant, arrays)], sizes, backward)]

    def probe_plain_form(
        self,
        card: object,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, tensors = self.plain_at(sizes), [*map(tf.constant, arrays)]
        rule = _plain_rule(plain, len(arrays) - self.kernel.flags)
        gradients = rule([*map(tf.constant, cotangents)], (), tensors) if cotangents else ()
        return [y.numpy() for y in self.tensors([*plain(*tensors), *gradients])]


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    return lambda plain: unconverted(_Dispatcher(name, attributes, plain).call)


after_top_k = unconverted(dispatch.after_top_k)
