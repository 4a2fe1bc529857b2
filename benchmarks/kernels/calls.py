"""Turns a function of arrays into calls that wait for their results, eager and compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from isolayer.backends import lower, move
from isolayer.spec import Layer

Calls = dict[str, Callable[[], Any]]  # by mode


class Work(NamedTuple):
    """`function` takes the arrays. With `backward`, its sum is differentiated."""

    function: Callable[..., Any]
    arrays: Sequence[np.ndarray]
    backward: bool
    trainables: Sequence[Any] = ()  # that it holds itself, on PyTorch and TensorFlow
    compiles: bool = True


def own_work(
    spec: Layer, inputs: Sequence[np.ndarray], backward: bool, backend: str, kernels: str = "auto"
) -> Work:
    model, count = lower(spec, backend, kernels=kernels), len(inputs)
    if backend == "torch":
        model = move(model, torch_device())
        return Work(model, inputs, backward, [*model.parameters()])
    if backend == "tensorflow":
        return Work(model, inputs, backward, model.trainable_variables)
    params = model.params()

    def bound(*arrays: Any) -> Any:
        return model.bind(dict(zip(params, arrays[count:], strict=True)))(*arrays[:count])

    return Work(bound, [*inputs, *params.values()], backward)


def _total(results: Any, add_up: Callable[[Any], Any]) -> Any:
    return sum(map(add_up, results if isinstance(results, tuple) else (results,)))


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def in_torch(work: Work) -> Calls:
    import torch

    device = torch_device()
    arrays = [torch.tensor(x, device=device, requires_grad=work.backward) for x in work.arrays]

    def call(function: Callable[..., Any]) -> Any:
        y = function(*arrays)
        if work.backward:
            torch.autograd.grad(y := _total(y, torch.sum), [*arrays, *work.trainables])
        if device == "cuda":
            torch.cuda.synchronize()
        return y.detach()

    modes = {"eager": work.function}
    if work.compiles:
        torch._dynamo.config.recompile_limit = 1000  # past it, a function would run eagerly
        modes["compiled"] = torch.compile(work.function, dynamic=False)
    return {mode: lambda f=function: call(f) for mode, function in modes.items()}


def in_jax(work: Work) -> Calls:
    import jax

    def with_gradients(*arrays: Any) -> Any:
        return jax.value_and_grad(lambda each: _total(work.function(*each), jax.numpy.sum))(arrays)

    run = jax.jit(with_gradients if work.backward else lambda *each: (work.function(*each),))
    arrays = jax.device_put(list(work.arrays))
    return {"compiled": lambda: jax.block_until_ready(run(*arrays))[0]}


def in_tensorflow(work: Work) -> Calls:
    import tensorflow as tf

    def run(*arrays: Any) -> Any:
        if not work.backward:
            return (work.function(*arrays),)
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            y = _total(work.function(*arrays), tf.reduce_sum)
        return y, tape.gradient(y, [*arrays, *work.trainables])

    def call(function: Callable[..., Any]) -> Any:
        y = function(*arrays)[0]
        if has_gpu:
            tf.test.experimental.sync_devices()
        return y

    arrays, has_gpu = [*map(tf.constant, work.arrays)], bool(tf.config.list_logical_devices("GPU"))
    modes = {"eager": run, "compiled": tf.function(run, autograph=False)}
    return {mode: lambda f=function: call(f) for mode, function in modes.items()}


def copies(arrays: Sequence[np.ndarray], backend: str | None) -> Callable[[], Any]:
    """On that backend's device, or with NumPy."""
    if backend is None:
        return lambda: [x.copy() for x in arrays]

    def negated(*given: Any) -> Any:
        # XLA would leave out a plain copy, and this moves the same bytes.
        negatives = [-x for x in given]
        return negatives[0] if backend == "torch" else negatives

    calls = CALLS[backend](Work(negated, arrays, backward=False, compiles=False))
    return next(iter(calls.values()))


CALLS = {"torch": in_torch, "jax": in_jax, "tensorflow": in_tensorflow}
