"""Reaches the kernels from JAX: a callback on the CPU, and XLA's PTX call on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from isolayer.backends.fast_ops import FastOp, Route, run_on_host
from isolayer.kernels.kernel import Layout

_Function = Callable[..., jax.Array]
_Pair = tuple[jax.Array, jax.Array]


def gpu_architecture() -> int | None:
    """The compute capability of JAX's default device, such as 90, if that is NVIDIA's."""
    device = jax.local_devices()[0]
    capability = getattr(device, "compute_capability", "") if device.platform == "gpu" else ""
    return int(capability.replace(".", "")) if capability[:1].isdigit() else None


def _abstract(layouts: tuple[Layout, ...]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(*layout) for layout in layouts)


def _on_host(op: FastOp, route: Route, sizes: tuple[int, ...], x: jax.Array) -> _Pair:
    def fill(context: Any, outputs: Any, x: Any) -> None:
        arrays = [np.asarray(output) for output in outputs]
        run_on_host(op.kernel, route, np.asarray(x), arrays, sizes, op.attributes, threads=0)

    outputs = _abstract(op.kernel.outputs(Layout(x.shape, x.dtype.name)))
    return buffer_callback(fill, outputs)(x)


def _on_gpu(op: FastOp, architecture: int, sizes: tuple[int, ...], x: jax.Array) -> _Pair:
    from isolayer.kernels.ptx import xla_call

    launch = op.kernel.launch(Layout(x.shape, x.dtype.name), sizes, **op.attributes)
    call = xla_call(launch, architecture)
    numbers: dict[str, Any] = {name: np.int32(number) for name, number in call.numbers.items()}
    result, kept, *_ = jax.ffi.ffi_call(call.target, _abstract(call.outputs))(
        x, **call.texts, **numbers
    )
    return result, kept


def _differentiable(run: Callable[[jax.Array], _Pair]) -> Callable[[jax.Array], jax.Array]:
    """Gives a kernel every transformation: a mapped axis is more rows, and the slope is a mask."""
    batched = jax.custom_batching.custom_vmap(run)
    batched.def_vmap(lambda size, is_mapped, x: (batched(x), (True, True)))
    select = jax.custom_jvp(batched.__call__)

    @select.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> Any:
        result, kept = select(*primals)
        no_tangent = np.zeros(kept.shape, jax.dtypes.float0)
        return (result, kept), (jnp.where(kept, tangents[0], 0), no_tangent)

    return lambda x: select(x)[0]


def with_kernels(name: str, **attributes: Any) -> Callable[[_Function], _Function]:
    """Decorates an op's plain form, so that a call with `layer=` takes a kernel where it can."""
    op = FastOp(name, attributes)

    def decorate(plain: _Function) -> _Function:
        @functools.partial(jax.jit, static_argnums=(1, 2, 3))
        def routed(x: jax.Array, sizes: tuple[int, ...], on_cpu: Route, gpu: int | None) -> Any:
            branches = {}
            if on_cpu != "plain":
                branches["cpu"] = _differentiable(functools.partial(_on_host, op, on_cpu, sizes))
            if gpu:
                branches["cuda"] = _differentiable(functools.partial(_on_gpu, op, gpu, sizes))
            # Only lowering knows the device that traced code will run on.
            return jax.lax.platform_dependent(x, default=lambda x: plain(x, *sizes), **branches)

        def compare(probe: Any, sizes: tuple[int, ...]) -> tuple[Any, Any]:
            with jax.core.eval_context():
                x = jnp.asarray(probe)
                fast = routed(x, sizes, "plain", gpu_architecture())
                return np.asarray(fast), np.asarray(plain(x, *sizes))

        def fast(x: jax.Array, *sizes: int, layer: Any) -> jax.Array:
            mode, dtype, gpu = layer._manifest.kernels, x.dtype.name, gpu_architecture()
            is_symbolic = any(map(jax.export.is_symbolic_dim, (*x.shape, *sizes)))
            obstacle = "an exported function cannot hold it" if is_symbolic else None
            is_small = not is_symbolic and op.is_too_small_for_callback(mode, x.size)
            on_cpu, refusal = op.plan("off" if is_small else mode, "cpu", dtype, obstacle, compare)
            if gpu:  # it is the default device, so only there is a missing kernel an error
                on_gpu, refusal = op.plan(mode, "gpu", dtype, obstacle, compare)
                gpu = gpu if on_gpu == "gpu" else None
            if refusal:
                op.refuse(layer, refusal)
            if mode == "off" or is_symbolic or x.size == 0:
                return plain(x, *sizes)
            return routed(x, sizes, on_cpu, gpu)

        return fast

    return decorate
