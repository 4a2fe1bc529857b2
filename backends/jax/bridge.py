"""Reaches the kernels from JAX: a callback on the CPU, and XLA's PTX call on a GPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from isolayer.backends.jax import transforms
from isolayer.backends.jax.transforms import on_each_shard, varying_like
from isolayer.backends.runtime.dispatch import Dispatcher, Function, Route
from isolayer.backends.runtime.kernel_places import as_released
from isolayer.kernels.machinery.bound import LaunchError, Layout, Needed, Sizes
from isolayer.spec.ir.values import Array

if TYPE_CHECKING:
    from isolayer.kernels.machinery.schedule import Schedule


def gpu_architecture() -> int | None:
    """The compute capability of JAX's default device, such as 90, if that is NVIDIA's."""
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return int(capability.replace(".", "")) if capability[:1].isdigit() else None


def _is_on_gpu(x: jax.Array) -> bool:
    """False for a tracer, which does not say."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and any(device.platform == "gpu" for device in x.devices())


def _abstract(layouts: Sequence[Layout]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(*layout) for layout in layouts)


def _layouts(arrays: Sequence[jax.Array]) -> tuple[Layout, ...]:
    return tuple(Layout(x.shape, x.dtype.name) for x in arrays)


def _outputs(
    op: Dispatcher[jax.Array], arrays: Sequence[jax.Array], sizes: Sizes, backward: bool
) -> list[Layout]:
    """In the dtypes that JAX has now: its ints have 32 bits, unless x64 is on."""
    layouts = op.kernel.outputs(_layouts(arrays), sizes, backward)
    return [*map(_canonical, layouts)]


def _canonical(layout: Layout) -> Layout:
    return Layout(layout.shape, jax.dtypes.canonicalize_dtype(layout.dtype).name)


def _on_host(
    op: Dispatcher[jax.Array],
    route: Route,
    sizes: Sizes,
    backward: bool,
    *arrays: jax.Array,
    needed: Needed = None,
) -> Any:
    def fill(context: object, outputs: Any, *inputs: object) -> None:
        given, filled = ([*map(np.asarray, group)] for group in (inputs, outputs))
        op.run_on_host(route, given, filled, sizes, backward, needed=needed)

    outputs = _abstract(_outputs(op, arrays, sizes, backward))
    return varying_like(buffer_callback(fill, outputs)(*arrays), *arrays)


def _on_gpu(
    op: Dispatcher[jax.Array], architecture: int, sizes: Sizes, backward: bool, *arrays: jax.Array
) -> Any:
    from isolayer.kernels.machinery.schedule import schedule_of
    from isolayer.kernels.machinery.tuning import tuned

    def prepare(schedule: "Schedule", given: list[Array]) -> Callable[[], object]:
        run = jax.jit(functools.partial(_launch_on_gpu, schedule, architecture))
        with jax.enable_x64(has_x64):
            inputs = jax.device_put(given)

        def call() -> object:
            with jax.enable_x64(has_x64):
                return jax.block_until_ready(run(*inputs))

        return call

    has_x64 = (
        jax.dtypes.canonicalize_dtype(float).name == "float64"
    )  # which a thread has for itself
    schedule = schedule_of(op.kernel, _layouts(arrays), sizes, backward).holding(_canonical)
    schedule = tuned(schedule, jax.local_devices()[0].device_kind, prepare)
    return varying_like(_launch_on_gpu(schedule, architecture, *arrays), *arrays)


def _launch_on_gpu(schedule: "Schedule", architecture: int, *arrays: jax.Array) -> Any:
    from isolayer.kernels.machinery import ptx

    def run(call: ptx.XlaCall, operands: list[jax.Array]) -> Any:
        numbers: dict[str, Any] = {name: np.int32(number) for name, number in call.numbers.items()}
        outputs = _abstract(call.outputs)
        function = jax.ffi.ffi_call(call.target, outputs, input_output_aliases=call.aliases)
        return function(*varying_like(operands, *arrays), **call.texts, **numbers)

    calls = ptx.xla_calls(schedule, architecture)
    return ptx.through_xla(schedule, calls, arrays, run, jnp.zeros, jnp.astype)


class _Plan(NamedTuple):
    mode: str
    sizes: tuple[int, ...]
    on_cpu: Route
    gpu: int | None  # its architecture, if the kernel is to run there


def _with_flags(plain: Function, x: jax.Array) -> Any:
    """What a kernel that selects would give."""
    [y], [slope] = jax.jvp(plain, [x], [jnp.ones_like(x)])
    return y, slope != 0


def _by_platform(
    op: Dispatcher[jax.Array],
    plan: _Plan,
    default: Function,
    needed: Needed = None,
) -> Function:
    """The forward pass; or given the gradients that are needed, the backward pass."""
    runs, backward = {}, needed is not None
    if plan.on_cpu != "plain" and op.has_pass(plan.on_cpu, backward):
        runs["cpu"] = functools.partial(
            _on_host, op, plan.on_cpu, plan.sizes, backward, needed=needed
        )
    if plan.gpu and op.has_pass("gpu", backward):
        runs["cuda"] = functools.partial(_on_gpu, op, plan.gpu, plan.sizes, backward)
    selects = op.kernel.definition.selects
    exported = functools.partial(_with_flags, default) if selects else default

    def branch(run: Function) -> Function:
        run = transforms.unless_exported(run, exported)
        run = transforms.batched(run, op.kernel, plan.sizes, backward)
        return transforms.through_mask(run) if selects else run

    branches = {name: branch(run) for name, run in runs.items()}

    def run(*arrays: jax.Array) -> Any:
        try:
            return jax.lax.platform_dependent(*arrays, default=default, **branches)
        except LaunchError as error:
            if not backward:
                raise
            op.give_up(plan.mode, error)
            return default(*arrays)

    return run if branches else default


def _routed(op: Dispatcher[jax.Array], plain: Function, plan: _Plan, *arrays: jax.Array) -> Any:
    if plan.on_cpu == "plain" and not plan.gpu:
        return plain(*arrays)
    if op.kernel.definition.selects:
        return _by_platform(op, plan, plain)(*arrays)
    plain = jax.jit(plain)  # so that it is traced only once
    roles = op.kernel.roles(_layouts(arrays), plan.sizes)

    def with_blank_residuals(*given: jax.Array) -> Any:
        layouts = _outputs(op, given, plan.sizes, backward=False)[roles.results :]
        return varying_like([*plain(*given), *(jnp.zeros(*each) for each in layouts)], *given)

    forward = _by_platform(op, plan, with_blank_residuals)
    if not roles.is_differentiable:
        return forward(*jax.lax.stop_gradient(arrays))[: roles.results]

    def backward(needed: Needed) -> Function:
        return _by_platform(op, plan, transforms.pullback_of(plain, roles), needed=needed)

    return transforms.with_backward(forward, backward, plain, roles)(*arrays)


class _Dispatcher(Dispatcher[jax.Array]):
    overhead = 1 / 4  # beside the time of the plain form

    def __init__(self, plain: Function, place: str, **description: Any) -> None:
        super().__init__(plain, place, **description)

        def routed(arrays: Sequence[jax.Array], plan: _Plan) -> Any:
            run = functools.partial(_routed, self, self.plain_at(plan.sizes), plan)
            can_split = functools.partial(self._can_split, _layouts(arrays), plan.sizes)
            results = on_each_shard(run, arrays, self.kernel.batched, can_split)
            return tuple(results) if len(results) > 1 else results[0]

        self._jitted = jax.jit(routed, static_argnums=1)

    def _can_split(self, layouts: Sequence[Layout], sizes: Sizes, count: int) -> bool:
        from isolayer.backends.runtime.first_use import has_independent_rows

        kernel, by_plain_form = self.kernel, functools.partial(self.probe_plain_form, None)
        return kernel.takes_in_shards(layouts, sizes, count) and (
            kernel.definition.is_verified
            or has_independent_rows(kernel, layouts, sizes, by_plain_form)
        )

    def devices(self, x: jax.Array, mode: str) -> tuple[str, ...]:
        """Only lowering knows the device that traced code will run on."""
        if not gpu_architecture() or (mode == "interpret" and not _is_on_gpu(x)):
            return ("cpu",)
        return "cpu", "gpu"

    def layouts(self, arrays: Sequence[jax.Array]) -> tuple[Layout, ...]:
        return _layouts(arrays)

    def is_compiled(self) -> bool:
        return True

    def obstacle(self, arrays: Sequence[jax.Array], sizes: Sizes, device: str) -> str | None:
        every_size = itertools.chain(*(x.shape for x in arrays), sizes)
        is_symbolic = any(map(jax.export.is_symbolic_dim, every_size))
        return "an exported function cannot hold it" if is_symbolic else None

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[jax.Array]) -> bool:
        # XLA would gather the batch of a plain top-k, so that too runs on each shard.
        has_rows = self.kernel.definition.is_verified and any(self.kernel.batched)
        splits_rows = has_rows and self.has_pass("cpu", backward=False)
        return splits_rows or routes[0] != "plain" or routes[-1] == "gpu"

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[jax.Array], sizes: Sizes
    ) -> Any:
        gpu = gpu_architecture() if routes[-1] == "gpu" else None
        return self._jitted(arrays, _Plan(mode, sizes, routes[0], gpu))

    def probe_kernel(
        self, card: object, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        run = functools.partial(_on_gpu, self, gpu_architecture() or 0, sizes, backward)
        with _as_given(arrays):
            return jax.device_get(jax.jit(run)(*arrays))

    def probe_plain_form(
        self,
        card: object,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, roles = self.plain_at(sizes), self.kernel.roles([*map(Layout.of, arrays)], sizes)

        def both(arrays: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
            pull_back = transforms.pullback_of(plain, roles)
            return *plain(*arrays), *(pull_back(*arrays, *cotangents) if cotangents else ())

        with _as_given(arrays), jax.default_matmul_precision("highest"):
            return jax.device_get(jax.jit(both)(arrays, cotangents))


def _as_given(arrays: Sequence[Array]) -> Any:
    """A trial runs in a thread of its own, where x64 may be off."""
    return jax.enable_x64(any(x.itemsize == 8 for x in arrays))


kernel = _Dispatcher.decorator


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """`kernel`, as files of release 0.1 call it."""
    return kernel(**as_released(name, attributes))
