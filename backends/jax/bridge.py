"""Reaches the kernels from JAX: a callback on the CPU, and XLA's PTX call on a GPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from isolayer.backends.fast_ops import FastOp, Route, as_tuple, run_on_host
from isolayer.backends.jax import derivatives
from isolayer.backends.jax.derivatives import Function
from isolayer.kernels.kernel import Layout


def gpu_architecture() -> int | None:
    """The compute capability of JAX's default device, such as 90, if that is NVIDIA's."""
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return int(capability.replace(".", "")) if capability[:1].isdigit() else None


def _abstract(layouts: tuple[Layout, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(*layout) for layout in layouts)


def _layouts(arrays: Sequence[jax.Array]) -> list[Layout]:
    return [Layout(x.shape, x.dtype.name) for x in arrays]


def _on_host(op: FastOp, route: Route, sizes: Any, options: Any, *arrays: jax.Array) -> Any:
    def fill(context: Any, outputs: Any, *inputs: Any) -> None:
        given, filled = ([*map(np.asarray, group)] for group in (inputs, outputs))
        run_on_host(op.kernel, route, given, filled, sizes, options, threads=0)

    outputs = _abstract(op.kernel.outputs(*_layouts(arrays), *sizes, **options))
    return buffer_callback(fill, outputs)(*arrays)


def _on_gpu(op: FastOp, architecture: int, sizes: Any, options: Any, *arrays: jax.Array) -> Any:
    from isolayer.kernels.ptx import xla_call

    launch = op.kernel.launch(_layouts(arrays), sizes, **options)
    call = xla_call(launch, architecture)
    numbers: dict[str, Any] = {name: np.int32(number) for name, number in call.numbers.items()}
    found = jax.ffi.ffi_call(call.target, _abstract(call.outputs))(*arrays, **call.texts, **numbers)
    return tuple(found[: len(launch.outputs)])


def _routed(op: FastOp, plain: Function, sizes: Any, on_cpu: Route, gpu: int | None) -> Function:
    def by_platform(
        default: Function, finish: Any = lambda run: run, backward: bool = False
    ) -> Any:
        runs, options = {}, op.options(backward)
        if on_cpu != "plain":
            runs["cpu"] = functools.partial(_on_host, op, on_cpu, sizes, options)
        if gpu:
            runs["cuda"] = functools.partial(_on_gpu, op, gpu, sizes, options)
        branches = {
            name: finish(derivatives.batched(run, op.kernel.is_mappable))
            for name, run in runs.items()
        }
        # Only lowering knows the device that traced code will run on.
        return lambda *arrays: jax.lax.platform_dependent(*arrays, default=default, **branches)

    if on_cpu == "plain" and not gpu:
        return plain
    if op.kernel.gradient == "mask":
        return by_platform(plain, derivatives.through_mask)
    if op.kernel.gradient == "kernel":
        plain, counts = jax.jit(plain), (op.kernel.arrays, op.kernel.notes)  # traced only once

        def with_blank_notes(*arrays: jax.Array) -> Any:
            results = plain(*arrays)
            layouts = op.kernel.outputs(*_layouts(arrays), *sizes, **op.options())
            return *results, *(jnp.zeros(*layout) for layout in layouts[len(results) :])

        backward = by_platform(derivatives.pullback_of(plain, *counts), backward=True)
        return derivatives.with_backward(by_platform(with_blank_notes), backward, plain, *counts)
    search = by_platform(plain, lambda run: lambda *arrays: (run(*arrays)[0].astype(int),))
    return lambda *arrays: search(*jax.lax.stop_gradient(arrays))


def with_kernels(name: str, **attributes: Any) -> Callable[[Function], Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: Function) -> Function:
        @functools.partial(jax.jit, static_argnums=(1, 2, 3))
        def routed(arrays: Any, sizes: tuple[int, ...], on_cpu: Route, gpu: int | None) -> Any:
            run = _routed(op, lambda *given: as_tuple(plain(*given, *sizes)), sizes, on_cpu, gpu)
            return results if len(results := run(*arrays)) > 1 else results[0]

        def compare(probe: list[Any], sizes: tuple[int, ...]) -> Any:
            with jax.core.eval_context():
                arrays = [*map(jnp.asarray, probe)]
                results = routed(arrays, sizes, "plain", gpu_architecture()), plain(*arrays, *sizes)
                return jax.device_get([*map(as_tuple, results)])

        def fast(*operands: Any, layer: Any) -> Any:
            (arrays, sizes), mode = op.split(operands), layer._manifest.kernels
            shapes, dtype, gpu = [x.shape for x in arrays], arrays[0].dtype.name, gpu_architecture()
            is_symbolic = any(map(jax.export.is_symbolic_dim, itertools.chain(*shapes, sizes)))
            obstacle = "an exported function cannot hold it" if is_symbolic else None
            is_small = op.is_too_small_for_callback(mode, shapes)
            on_cpu, refusal = op.plan("off" if is_small else mode, "cpu", dtype, obstacle, compare)
            if gpu:  # it is the default device, so only there is a missing kernel an error
                on_gpu, refusal = op.plan(mode, "gpu", dtype, obstacle, compare)
                gpu = gpu if on_gpu == "gpu" else None
            if refusal:
                op.refuse(layer, refusal)
            if mode == "off" or is_symbolic or arrays[0].size == 0:
                return plain(*operands)
            return routed(arrays, sizes, on_cpu, gpu)

        return fast

    return decorate
