"""Reaches the kernels from JAX: a callback on the CPU, and XLA's PTX call on a GPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from isolayer.backends.jax import transforms
from isolayer.backends.jax.transforms import Function, on_each_shard, varying_like
from isolayer.backends.runtime.dispatch import FastOp, Route, as_tuple, run_on_host
from isolayer.backends.runtime.first_use import Runs
from isolayer.kernels.machinery.kernel import Launch, LaunchError, Layout
from isolayer.kernels.machinery.threads import Threads

_CALLBACK_COST = 1 / 4  # of the other frameworks', beside the time of their plain forms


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


def _on_host(op: FastOp, route: Route, sizes: Any, options: Any, *arrays: jax.Array) -> Any:
    def fill(context: Any, outputs: Any, *inputs: Any) -> None:
        given, filled = ([*map(np.asarray, group)] for group in (inputs, outputs))
        run_on_host(op.kernel, route, given, filled, sizes, options, Threads())

    outputs = _abstract(op.kernel.outputs(*_layouts(arrays), *sizes, **options))
    return varying_like(buffer_callback(fill, outputs)(*arrays), *arrays)


def _on_gpu(op: FastOp, architecture: int, sizes: Any, options: Any, *arrays: jax.Array) -> Any:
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
    op: FastOp, plan: _Plan, default: Function, finish: Any = None, backward: bool = False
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
        try:  # only lowering knows the device that traced code will run on
            return jax.lax.platform_dependent(*arrays, default=default, **branches)
        except LaunchError as error:
            if not backward:
                raise
            op.give_up(plan.mode, error)
            return default(*arrays)

    return run


def _routed(op: FastOp, plain: Function, plan: _Plan, *arrays: jax.Array) -> Any:
    kernel = op.kernel
    if plan.on_cpu == "plain" and not plan.gpu:
        return plain(*arrays)
    if kernel.gradient == "mask":
        return _by_platform(op, plan, plain, transforms.through_mask)(*arrays)
    if kernel.gradient is None:
        search = _by_platform(op, plan, plain, lambda run: lambda *x: (run(*x)[0].astype(int),))
        return search(*jax.lax.stop_gradient(arrays))
    plain = jax.jit(plain)  # so that it is traced only once

    def with_blank_notes(*given: jax.Array) -> Any:
        results = plain(*given)
        layouts = kernel.outputs(*_layouts(given), *plan.sizes, **op.options())
        notes = [jnp.zeros(*layout) for layout in layouts[len(results) :]]
        return *results, *varying_like(notes, *given)

    counts = len(arrays) - kernel.flags, kernel.flags, kernel.notes
    forward = _by_platform(op, plan, with_blank_notes)
    backward = _by_platform(op, plan, transforms.pullback_of(plain, *counts), backward=True)
    return transforms.with_backward(forward, backward, plain, *counts)(*arrays)


def _runs(op: FastOp, plain: Function) -> Runs:
    def by_kernel(arrays: Any, sizes: Any, backward: bool) -> Any:
        run = functools.partial(_on_gpu, op, gpu_architecture() or 0, sizes, op.options(backward))
        with jax.enable_x64(arrays[0].dtype == np.float64):
            return jax.device_get(jax.jit(run)(*arrays))

    def by_plain_form(arrays: Any, sizes: Any, upstream: Any) -> Any:
        def run(*given: jax.Array) -> Any:
            return as_tuple(plain(*given, *sizes))

        pull_back = transforms.pullback_of(run, len(arrays) - op.kernel.flags, op.kernel.flags, 0)
        with jax.enable_x64(arrays[0].dtype == np.float64), jax.default_matmul_precision("highest"):
            gradients = jax.jit(pull_back)(*arrays, *upstream) if upstream else ()
            return jax.device_get([*jax.jit(run)(*arrays), *gradients])

    return Runs(by_kernel, by_plain_form)


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: Function) -> Function:
        runs = _runs(op, plain)

        @functools.partial(jax.jit, static_argnums=1)
        def routed(arrays: Any, plan: _Plan) -> Any:
            run = functools.partial(_routed, op, lambda *x: as_tuple(plain(*x, *plan.sizes)), plan)
            results = on_each_shard(run, arrays, 1 if op.kernel.is_product else len(arrays))
            return results if len(results) > 1 else results[0]

        def fast(*operands: Any, layer: Any) -> Any:
            (arrays, sizes), mode, gpu = (
                op.split(operands),
                layer._manifest.kernels,
                gpu_architecture(),
            )
            if not op.has_route(mode, "gpu" if gpu else "cpu"):
                return plain(*operands)
            shapes = [x.shape for x in arrays]
            is_symbolic = any(map(jax.export.is_symbolic_dim, itertools.chain(*shapes, sizes)))
            obstacle = "an exported function cannot hold it" if is_symbolic else op.misfit(shapes)

            def route(device: str) -> tuple[Route, str | None]:
                if not is_symbolic and op.would_be_slower(
                    mode, device, shapes, True, _CALLBACK_COST
                ):
                    return "plain", None
                return op.plan(mode, device, arrays[0].dtype.name, obstacle, runs)

            on_cpu, refusal = route("cpu")
            if gpu and mode == "interpret" and not _is_on_gpu(arrays[0]):
                gpu = None
            if gpu:  # it is the default device, so only there is a missing kernel an error
                on_gpu, refusal = route("gpu")
                gpu = gpu if on_gpu == "gpu" else None
            if refusal:
                op.refuse(layer, refusal)
            # XLA splits a plain product well by itself, but would gather a plain top-k's batch.
            is_idle = on_cpu == "plain" and not gpu and op.kernel.work is None
            if is_symbolic or is_idle or op.is_empty(shapes):
                return plain(*operands)
            try:
                return routed(arrays, _Plan(mode, sizes, on_cpu, gpu))
            except LaunchError as error:
                op.give_up(mode, error)
                return plain(*operands)

        return fast

    return decorate
