"""Calls that can be timed, on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from isolayer.backends.jax.module import Module
from isolayer.backends.live import timed_call
from isolayer.backends.live.timed_call import MethodCall, Work


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _forward(function: Callable[..., object], arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return jax.tree.leaves(function(*arrays))


def _with_gradients(function: Callable[..., object], arrays: Sequence[jax.Array]) -> object:
    def total(floats: dict[int, jax.Array]) -> object:
        results = _forward(function, [floats.get(at, x) for at, x in enumerate(arrays)])
        return sum(y.sum() for y in results if _is_float(y))

    return jax.value_and_grad(total)({at: x for at, x in enumerate(arrays) if _is_float(x)})


class TimedCall(timed_call.TimedCall):
    compiler = "jax.jit"

    def __init__(self, work: Work, compiled: bool) -> None:
        run = _with_gradients if work.backward else _forward
        self._run: Any = jax.jit(run) if compiled else run
        self._is_compiled = compiled
        self._arguments = Partial(work.function), jax.device_put(list(work.arrays))

    def __call__(self) -> jax.Array:
        return jax.block_until_ready(self._run(*self._arguments))[0]

    def peak_on_gpu(self) -> int | None:
        """The allocator's peak cannot be reset, so this is what the program asks of it."""
        plan = self._is_compiled and self._run.lower(*self._arguments).compile().memory_analysis()
        return plan.temp_size_in_bytes + plan.output_size_in_bytes if plan else None

    @staticmethod
    def gpu() -> str | None:
        return None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind

    @staticmethod
    def work_of(model: Module, call: MethodCall, backward: bool) -> Work:
        params, count = model.params(), len(call.arrays)

        def run(model: Module, *given: jax.Array) -> object:
            bound = model.bind(dict(zip(params, given[count:], strict=True)))
            keywords = call.keywords(given[:count])
            return bound.apply(method=call.method, training=call.training, **keywords)[0]

        # The model is an argument, or XLA would fold its buffers as constants.
        return Work(Partial(run, model), [*call.arrays.values(), *params.values()], backward)
