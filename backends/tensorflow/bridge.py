"""Reaches the kernels from TensorFlow: a NumPy function on the CPU, and XLA's PTX call on a GPU."""

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from isolayer.backends.runtime import dispatch
from isolayer.backends.runtime.dispatch import Dispatcher, Function, Route, as_tuple
from isolayer.backends.runtime.kernel_places import as_released
from isolayer.backends.tensorflow import private
from isolayer.backends.tensorflow.arrays import adopted, to_numpy, unconverted
from isolayer.backends.tensorflow.transforms import custom_gradient
from isolayer.kernels.machinery.bound import (
    LaunchError,
    Layout,
    Needed,
    Roles,
    Sizes,
    picked,
    replaced,
)
from isolayer.spec.ir.values import Array

_GPU = "GPU"  # TensorFlow's name for the kind of device
_NEEDS_SIZES = "its `accepts` or `residuals` needs every size while tracing"


@functools.cache
def gpu_architecture() -> int | None:
    """The compute capability of the first visible GPU, such as 90, if that is NVIDIA's."""
    for device in tf.config.get_visible_devices("GPU"):
        if capability := tf.config.experimental.get_device_details(device).get(
            "compute_capability"
        ):
            return 10 * capability[0] + capability[1]
    return None


def gpu_name() -> str:
    devices = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return next((details.get("device_name", "") for details in devices), "")


def _device_kind(x: tf.Tensor) -> str:
    """Where an op will run, as far as a trace can tell: on the GPU, unless told otherwise."""
    if not gpu_architecture():
        return "cpu"
    device = tf.identity(x).device
    if not device and is_traced_by(private.DATASET_TRACER):
        return "cpu"
    kind = tf.DeviceSpec.from_string(device or private.callers_device()).device_type
    return (kind or "gpu").lower()


def _runs_on_gpu() -> tf.Tensor:
    """Known only as a graph runs: one trace serves whichever device it is called under."""
    return tf.equal(tf.raw_ops.DeviceIndex(device_names=[_GPU]), 0)


def is_traced_by(module: str) -> bool:
    """Only the call stack tells: a module or an inner function hides the loop's name scope."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return module in modules


def _layouts(arrays: Sequence[tf.Tensor]) -> tuple[Layout, ...]:
    """With None for a size that is unknown while tracing."""
    return tuple(Layout(tuple(x.shape), x.dtype.name) for x in arrays)


def _with_nans(arrays: Sequence[tf.Tensor], sizes: Sizes) -> tuple[list[Layout], Sizes]:
    """So that an unknown size can go through the arithmetic of a kernel's shapes."""

    def number(size: object) -> Any:
        return math.nan if size is None or tf.is_tensor(size) else size

    layouts = [Layout(tuple(map(number, x.shape)), x.dtype) for x in _layouts(arrays)]
    return layouts, tuple(map(number, sizes))


def _outputs(
    op: Dispatcher[tf.Tensor], arrays: Sequence[tf.Tensor], sizes: Sizes, backward: bool
) -> list[Layout]:
    found = op.kernel.outputs(*_with_nans(arrays, sizes), backward)
    return [Layout(tuple(None if math.isnan(n) else n for n in y.shape), y.dtype) for y in found]  # type: ignore[misc]


def _on_host(
    op: Dispatcher[tf.Tensor],
    route: Route,
    arrays: Sequence[tf.Tensor],
    sizes: Sizes,
    backward: bool,
    needed: Needed = None,
) -> Any:
    from isolayer.kernels.machinery.memory import aligned_empty

    threads = tf.config.threading.get_intra_op_parallelism_threads()

    def run(*given: Any) -> list[Array]:
        inputs, sizes = [*map(np.asarray, given[: len(arrays)])], (*map(int, given[len(arrays) :]),)
        layouts = op.kernel.outputs([*map(Layout.of, inputs)], sizes, backward)
        outputs = [*map(aligned_empty, layouts)]
        op.run_on_host(route, inputs, outputs, sizes, backward, threads, needed=needed)
        return outputs

    if tf.executing_eagerly():  # where `numpy_function` would copy every array, both ways
        return tuple(map(adopted, run(*map(private.host_view, arrays), *sizes)))
    layouts = _outputs(op, arrays, sizes, backward)
    dtypes = [tf.as_dtype(layout.dtype) for layout in layouts]
    outputs = as_tuple(tf.numpy_function(run, [*arrays, *sizes], dtypes, stateful=False))
    for output, layout in zip(outputs, layouts, strict=True):
        output.set_shape(layout.shape)
    if needed is None or all(needed):
        return outputs
    # A tape around this graph may ask for the rest after all. If none does, their op is dropped.
    rest = _on_host(op, route, arrays, sizes, backward)
    return tuple(a if own else b for a, b, own in zip(outputs, rest, needed, strict=True))


@functools.cache
def _gpu_function(
    op: Dispatcher[tf.Tensor],
    layouts: tuple[Layout, ...],
    sizes: Sizes,
    backward: bool,
    architecture: int,
) -> Any:
    from isolayer.backends.tensorflow import custom_calls
    from isolayer.kernels.machinery.schedule import Schedule, schedule_of
    from isolayer.kernels.machinery.tuning import tuned

    def prepare(schedule: Schedule, arrays: list[Array]) -> Callable[[], object]:
        run = custom_calls.launcher(schedule, architecture)
        tensors = [tf.identity(tf.constant(x)) for x in arrays]  # which takes them to the card
        return lambda: tf.reshape(run(*tensors)[0], [-1])[0].numpy()

    schedule = schedule_of(op.kernel, layouts, sizes, backward)
    if schedule.has_choices:
        schedule = tuned(schedule, gpu_name(), prepare)
    return custom_calls.launcher(schedule, architecture)


def _through_mask(run: Function, x: tf.Tensor) -> tf.Tensor:
    result, kept = run([x])

    def rule(cotangents: Any, results: Any, given: Any) -> Any:
        return [tf.where(given[1], cotangents[0], 0)]

    def select(*given: tf.Tensor) -> Any:
        return [result], lambda *cotangents: rule(cotangents, None, given)

    return custom_gradient(select, rule, [x, kept])[0]


def pullback(function: Function, count: int) -> Function:
    """It takes `count` arrays, and then the cotangents."""

    def pull_back(*given: tf.Tensor) -> Any:
        with private.with_tapes():
            arrays = [tf.identity(x) for x in given[:count]]  # one tensor may stand twice
            with tf.GradientTape() as tape:
                tape.watch(arrays)
                results = list(as_tuple(function(*arrays)))
            return tape.gradient(results, arrays, list(given[count:]), unconnected_gradients="zero")

    return pull_back


def _as_one_op(run: Function, plain: Function, *given: tf.Tensor) -> Any:
    """The results of `run`, with the derivatives of `plain`, to any order and in either mode."""

    def op(*inputs: tf.Tensor) -> Any:
        pull_back = pullback(plain, len(inputs))
        return run(*inputs), lambda *cotangents: _as_one_op(
            pull_back, pull_back, *inputs, *cotangents
        )

    def rule(cotangents: Any, results: Any, operands: Any) -> Any:
        return pullback(plain, len(inputs))(*operands, *cotangents)

    inputs = [*map(tf.identity, map(tf.convert_to_tensor, given))]
    if private.traces_tangents(inputs):
        return plain(*inputs)
    return custom_gradient(op, rule, inputs)


def _with_backward(
    run: Function, plain: Function, roles: Roles, arrays: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    count, others = len(roles.floats), [at for at in range(len(arrays)) if at not in roles.floats]
    outputs: list[tf.Tensor] = []

    def arguments(operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return replaced(arrays, [*roles.floats, *others], operands)

    def pull_back(operands: Sequence[tf.Tensor]) -> Function:
        return pullback(roles.of_floats(plain, arguments(operands)), count)

    def rule(cotangents: Any, results: Any, operands: Any) -> Any:
        return pull_back(operands)(*operands[:count], *cotangents)

    def forward(*operands: tf.Tensor) -> Any:
        outputs[:] = run(arguments(operands))
        saved, by_plain_form = outputs[roles.first_saved :], pull_back(operands)

        def backward(needed: Needed, *given: tf.Tensor) -> Any:
            own = arguments([*given[:count], *operands[count:]])
            return run([*own, *saved, *given[count:]], True, needed)

        def gradients(*cotangents: tf.Tensor) -> Any:
            # Once the graph is complete, a tape around it is asking, and may want any of them.
            needed = watched if not graph or private.is_being_traced(graph) else [True] * count
            by_kernel = functools.partial(backward, needed)
            found = _as_one_op(by_kernel, by_plain_form, *operands[:count], *cotangents)
            return [g if own or graph else None for g, own in zip(found, needed, strict=True)]

        return picked(outputs, roles.float_results), gradients

    operands = [*map(tf.identity, picked(arrays, roles.floats)), *picked(arrays, others)]
    watched = [*map(private.is_watched, operands[:count])]
    if not any(watched) or private.has_tangents(operands):
        watched = [True] * count
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    results = custom_gradient(forward, rule, operands)
    return replaced(outputs[: roles.results], roles.float_results, results)


def _on_gpu(
    op: Dispatcher[tf.Tensor], arrays: Sequence[tf.Tensor], sizes: Sizes, backward: bool
) -> Any:
    return _gpu_function(op, _layouts(arrays), sizes, backward, gpu_architecture())(*arrays)


def _as_the_kernel_would(
    op: Dispatcher[tf.Tensor],
    roles: Roles,
    inputs: Sequence[tf.Tensor],
    sizes: Sizes,
    backward: bool,
) -> tuple[tf.Tensor, ...]:
    """Each output of one pass of the kernel, by the plain form. The residuals are blank."""
    plain, arguments = op.plain_at(sizes), inputs[: roles.arguments]
    floats = picked(inputs, roles.floats)
    pull_back = pullback(roles.of_floats(plain, arguments), len(floats))
    if backward:
        gradients = pull_back(*floats, *inputs[-len(roles.float_results) :])
        return tuple(map(tf.convert_to_tensor, gradients))
    outputs = [*plain(*arguments)]
    if op.kernel.definition.selects:
        outputs += [tf.cast(pull_back(*floats, tf.ones_like(outputs[0]))[0], tf.bool)]
    residuals = _outputs(op, inputs, sizes, backward)[len(outputs) :]
    return *outputs, *(tf.zeros([n or 0 for n in x.shape], x.dtype) for x in residuals)


class _Dispatcher(Dispatcher[tf.Tensor]):
    def devices(self, x: tf.Tensor, mode: str) -> tuple[str, ...]:
        return (_device_kind(x),)

    def tensors(self, operands: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return [*map(tf.convert_to_tensor, operands)]

    def layouts(self, arrays: Sequence[tf.Tensor]) -> tuple[Layout, ...]:
        return _layouts(arrays)

    def knows_shapes(self, arrays: Sequence[tf.Tensor], sizes: Sizes) -> bool:
        if tf.executing_eagerly():
            return True
        return all(x.shape.is_fully_defined() for x in arrays) and not any(map(tf.is_tensor, sizes))

    def is_compiled(self) -> bool:
        return not tf.executing_eagerly()

    def obstacle(self, arrays: Sequence[tf.Tensor], sizes: Sizes, device: str) -> str | None:
        if tf.executing_eagerly():
            return None
        if is_traced_by(tf.vectorized_map.__module__):
            return "tf.vectorized_map would call it once for each example"
        if private.is_saving():
            return "a SavedModel cannot hold it"
        is_known = self.knows_shapes(arrays, sizes)
        if device == "gpu":
            return None if is_known else "on a GPU it needs every size while tracing"
        if private.is_compiling():
            return "XLA cannot call a CPU kernel"
        return None if is_known or self._takes_open_sizes(arrays, sizes) else _NEEDS_SIZES

    def _takes_open_sizes(self, arrays: Sequence[tf.Tensor], sizes: Sizes) -> bool:
        if "accepts" in self.kernel.definition.parts:
            return False
        try:
            _outputs(self, arrays, sizes, backward=False)
        except (TypeError, ValueError, AttributeError):
            return False
        return True

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[tf.Tensor]) -> bool:
        return routes[0] != "plain" and not private.traces_tangents(arrays)

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[tf.Tensor], sizes: Sizes
    ) -> Any:
        [route], roles = routes, self.kernel.roles(*_with_nans(arrays, sizes))
        # XLA is told no device as it compiles, so there the trace has had to decide.
        may_move = route == "gpu" and not (tf.executing_eagerly() or private.is_compiling())
        started_on_gpu = _runs_on_gpu() if may_move else None

        def run(given: Sequence[tf.Tensor], backward: bool = False, needed: Needed = None) -> Any:
            # A gather's gradient is IndexedSlices, and an enclosing tape would look for the
            # kernel's own gradient.
            inputs = [*map(tf.stop_gradient, self.tensors(given))]
            elsewhere = functools.partial(
                _as_the_kernel_would, self, roles, inputs, sizes, backward
            )
            if not self.has_pass(route, backward):
                return elsewhere()
            if route != "gpu":
                return _on_host(self, route, inputs, sizes, backward, needed)
            on_gpu = functools.partial(_on_gpu, self, inputs, sizes, backward)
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

        if self.kernel.definition.selects:
            return _through_mask(run, *arrays)
        if roles.is_differentiable:
            results = _with_backward(run, self.plain_at(sizes), roles, arrays)
        else:
            results = run(arrays)[: roles.results]
        return tuple(results) if len(results) > 1 else results[0]

    def probe_kernel(
        self, card: object, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        return [*map(to_numpy, _on_gpu(self, [*map(tf.constant, arrays)], sizes, backward))]

    def probe_plain_form(
        self,
        card: object,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, tensors = self.plain_at(sizes), [*map(tf.constant, arrays)]
        found, roles = [*plain(*tensors)], self.kernel.roles(_layouts(tensors), sizes)
        if cotangents:
            given = [*tensors, *map(tf.constant, cotangents)]
            found += _as_the_kernel_would(self, roles, given, sizes, backward=True)
        return [*map(to_numpy, found)]


def kernel(place: str, **description: Any) -> Callable[[Function], Function]:
    """For a plain form, so that a call with `layer=` takes the kernel where it can."""
    return lambda plain: unconverted(_Dispatcher(plain, place, **description).call)


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """`kernel`, as files of release 0.1 call it."""
    return kernel(**as_released(name, attributes))


after_top_k = unconverted(dispatch.after_top_k)
