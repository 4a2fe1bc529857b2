"""Differentiates, trains and places JAX models for the conformance suite."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import NDArray

from isolayer.backends import driving
from isolayer.backends.models import places


def prepare() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_default_matmul_precision", "highest")


@contextmanager
def second_device() -> Iterator[tuple[Any, str]]:
    """Models start on the default device, which is the GPU if there is one."""
    device = jax.devices("cpu")[-1]
    yield device, f"{device}, moved from {jax.devices()[0].device_kind}"


def device_of(array: Any) -> Any:
    return array.device


def write(model: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    for path, place in places(model).items():
        if path in arrays:
            setattr(place.module, place.name, jnp.array(arrays[path], place.array.dtype))
    return model


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _gradients(
    method: str, training: bool, sizes: Any, model: Any, varied: Any, fixed: Any, upstream: Any
) -> Any:
    def loss(params: Any, varied: Any) -> Any:
        arguments = {**dict(sizes), **fixed, **varied}
        result, after = model.bind(params).apply(method=method, training=training, **arguments)
        outputs = driving.as_outputs(result)
        return driving.weighted_sum(outputs, upstream, jnp.sum) + 0.0, (outputs, after)

    return jax.grad(loss, (0, 1), has_aux=True)(model.params(), varied)


def differentiate(model: Any, call: driving.Invocation, device: Any = None) -> driving.Outcome:
    fixed = jax.device_put(call.arrays(), device)
    sizes = tuple((name, x) for name, x in call.arguments.items() if name not in fixed)
    varied = {name: fixed.pop(name) for name in call.float_names()}
    upstream = jax.device_put(list(call.upstream), device)
    (by_path, by_input), (outputs, after) = _gradients(
        call.method, call.training, sizes, model, varied, fixed, upstream
    )

    def step() -> Any:
        return after.bind(_descend(after.params(), by_path))

    return driving.Outcome(outputs, by_input, by_path, step)


@jax.jit
def _descend(params: Any, gradients: Any) -> Any:
    """JAX ships no optimiser, and every one works on `params()` as this does."""
    rate, decay = driving.LEARNING_RATE, driving.WEIGHT_DECAY
    return jax.tree.map(lambda p, g: p - rate * (g + decay * p), params, gradients)
