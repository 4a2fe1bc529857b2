"""Reaches the kernels from JAX: a callback on the CPU, and XLA's PTX call on a GPU."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from isolayer.backends.jax import transforms
from isolayer.backends.jax.transforms import on_each_shard, varying_like
from isolayer.backends.runtime.dispatch import Dispatcher, Function, Route, Sizes, run_on_host
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout
from isolayer.spec.ir.values import Array


def gpu_architecture() -> int | None:
    """The compute capability of JAX's default device, such as 90, if that is NVIDIA's."""
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return int(capability.replace(".", "")) if capability[:1].isdigit() else None


def _is_on_gpu(x: jax.Array) -> bool:
    """False for a tracer, which does not say."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and any(device.platform == "gpu" for device in x.devices())


def _abstract(layouts: tuple[Layout, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(*layout) for layout in layouts)


def _layouts(arrays: Sequence[jax.Array]) -> list[Layout]:
    return [Layout(x.shape, x.dtype.name) for x in arrays]


def _on_host(
    op: Dispatcher[jax.Array],
    route: Route,
    sizes: Sizes,
    options: Mapping[str, Any],
    *arrays: jax.Array,
) -> Any:
    def fill(context: object, outputs: Any, *inputs: object) -> None:
        given, filled = ([*map(np.asarray, group)] for group in (inputs, outputs))
        run_on_host(op.kernel, route, given, filled, sizes, options)

    outputs = _abstract(op.kernel.outputs(*_layouts(arrays), *sizes, **options))
    return varying_like(buffer_callback(fill, outputs)(*arrays), *arrays)


def _on_gpu(
    op: Dispatcher[jax.Array],
    architecture: int,
    sizes: Sizes,
    options: Mapping[str, Any],
    *arrays: jax.Array,
) -> Any:
    from isolayer.kernels.machinery.ptx import xla_call

    def run(launch: Launch, inputs: Sequence[jax.Array]) -> Any:
        call = xla_call(launch, architecture)
        numbers: dict[str, Any] = {name: np.int32(number) for name, number in call.numbers.items()}
        function = jax.ffi.ffi_call(call.target, _abstract(call.outputs))
        return varying_like(
            function(*inputs, **call.texts, **numbers)[: len(launch.outputs)], *inputs
        )

    return op.kernel.launch(_layouts(arrays), sizes, **options).through(run, arrays)


class _Plan(NamedTuple):
    mode: str
    sizes: tuple[int, ...]
    on_cpu: Route
    gpu: int | None  # its architecture, if the kernel is to run there


def _by_platform(
    op: Dispatcher[jax.Array],
    plan: _Plan,
    default: Function,
    finish: Any = None,
    backward: bool = False,
) -> Function:
    runs, options = {}, op.options(backward)
    if plan.on_cpu != "plain":
        runs["cpu"] = functools.partial(_on_host, op, plan.on_cpu, plan.sizes, options)
    if plan.gpu:
        runs["cuda"] = functools.partial(_on_gpu, op, plan.gpu, plan.sizes, options)
    branches = {
        name: transforms.batched(run, op.kernel.is_product, backward) for name, run in runs.items()
    }
    branches = {name: finish(run) if finish else run for name, run in branches.items()}

    def run(*arrays: jax.Array) -> Any:
        try:
            return jax.lax.platform_dependent(*arrays, default=default, **branches)
        except LaunchError as error:
            if not backward:
                raise
            op.give_up(plan.mode, error)
            return default(*arrays)

    return run


def _routed(op: Dispatcher[jax.Array], plain: Function, plan: _Plan, *arrays: jax.Array) -> Any:
    kernel = op.kernel
    if plan.on_cpu == "plain" and not plan.gpu:
        return plain(*arrays)
    if kernel.gradient == "mask":
        return _by_platform(op, plan, plain, transforms.through_mask)(*arrays)
    if kernel.gradient is None:
        search = _by_platform(op, plan, plain, lambda run: lambda *x: (run(*x)[0].astype(int),))
        return search(*jax.lax.stop_gradient(arrays))
    plain = jax.jit(plain)  # so that it is traced only once

    def with_blank_residuals(*given: jax.Array) -> Any:
        results = plain(*given)
        layouts = kernel.outputs(*_layouts(given), *plan.sizes, **op.options())
        residuals = [jnp.zeros(*layout) for layout in layouts[len(results) :]]
        return *results, *varying_like(residuals, *given)

    counts = len(arrays) - kernel.flags, kernel.flags, kernel.residuals
    forward = _by_platform(op, plan, with_blank_residuals)
    backward = _by_platform(op, plan, transforms.pullback_of(plain, *counts), backward=True)
    return transforms.with_backward(forward, backward, plain, *counts)(*arrays)


class _Dispatcher(Dispatcher[jax.Array]):
    overhead = 1 / 4  # of the other frameworks', beside the time of their plain forms

    def __init__(self, name: str, attributes: Mapping[str, object], plain: Function) -> None:
        super().__init__(name, attributes, plain)

        def routed(arrays: Sequence[jax.Array], plan: _Plan) -> Any:
            run = functools.partial(_routed, self, self.plain_at(plan.sizes), plan)
            results = on_each_shard(run, arrays, 1 if self.kernel.is_product else len(arrays))
            return results if len(results) > 1 else results[0]

        self._jitted = jax.jit(routed, static_argnums=1)

    def devices(self, x: jax.Array, mode: str) -> tuple[str, ...]:
        """Only lowering knows the device that traced code will run on."""
        if not gpu_architecture() or (mode == "interpret" and not _is_on_gpu(x)):
            return ("cpu",)
        return "cpu", "gpu"

    def is_compiled(self) -> bool:
        return True

    def obstacle(self, arrays: Sequence[jax.Array], sizes: Sizes, device: str) -> str | None:
        every_size = itertools.chain(*self.shapes(arrays), sizes)
        is_symbolic = any(map(jax.export.is_symbolic_dim, every_size))
        return "an exported function cannot hold it" if is_symbolic else None

    def should_launch(self, routes: Sequence[Route], arrays: Sequence[jax.Array]) -> bool:
        # XLA splits a plain product well by itself, but would gather a plain top-k's batch.
        return self.kernel.work is not None or routes[0] != "plain" or routes[-1] == "gpu"

    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[jax.Array], sizes: Sizes
    ) -> Any:
        gpu = gpu_architecture() if routes[-1] == "gpu" else None
        return self._jitted(arrays, _Plan(mode, sizes, routes[0], gpu))

    def probe_kernel(
        self, card: object, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        run = functools.partial(
            _on_gpu, self, gpu_architecture() or 0, sizes, self.options(backward)
        )
        with jax.enable_x64(arrays[0].dtype == np.float64):
            return jax.device_get(jax.jit(run)(*arrays))

    def probe_plain_form(
        self,
        card: object,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        plain, flags = self.plain_at(sizes), self.kernel.flags
        pull_back = transforms.pullback_of(plain, len(arrays) - flags, flags, 0)
        with jax.enable_x64(arrays[0].dtype == np.float64), jax.default_matmul_precision("highest"):
            gradients = jax.jit(pull_back)(*arrays, *cotangents) if cotangents else ()
            return jax.device_get([*jax.jit(plain)(*arrays), *gradients])


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    return lambda plain: _Dispatcher(name, attributes, plain).call
