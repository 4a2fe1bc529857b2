"""Runs models the same way when a release is pinned, and when it is tested."""

import contextlib
import importlib

import numpy as np

from isolayer.backends import state

FRAMEWORKS = ("torch", "jax", "tensorflow")
MODES = {"evaluation": False, "training": True}
_TOLERANCES = {"float16": 1e-2, "float32": 2e-5}


def runtime_of(backend):
    return importlib.import_module(f"isolayer.backends.{backend}.runtime")


def built_model(module, case, kernels):
    options = {"dtype": case["dtype"], "kernels": kernels, "random": "portable"}
    return getattr(module, case["class"])(seed=1, **options)


def with_float64(backend, case):
    if backend == "jax" and case["needs_float64"]:
        import jax

        return jax.enable_x64(True)
    return contextlib.nullcontext()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def prefixed(prefix, arrays):
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix, arrays):
    start = f"{prefix}/"
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def assert_same(got, expected, dtype="float32"):
    assert expected
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        assert got[name].shape == array.shape, name
        assert got[name].dtype.kind == array.dtype.kind, name
        within = _TOLERANCES[dtype]
        np.testing.assert_allclose(got[name], array, within, within, err_msg=name)


def called(backend, model, x, training):
    """The result of `forward`, and the model after it."""
    if backend == "torch":
        return model.train(training)(x), model
    if backend == "jax":
        import jax

        return jax.jit(lambda model, x: model.apply(x, training=training))(model, x)
    return model(x, training=training), model


def behaviour(backend, model, x, modes=tuple(MODES)):
    """Its state, and then the result and the new state in each mode in turn."""
    found = prefixed("state", state(model))
    for mode in modes:
        y, model = called(backend, model, x, MODES[mode])
        found[f"{mode}/output"] = runtime_of(backend).to_numpy(y)
        found |= prefixed(f"{mode}/state", state(model))
    return found


def step(backend, model, x, training):
    """The outputs of one call, its gradients, and the state that it leaves."""
    outputs, gradients, model = _STEPS[backend](model, x, training)
    arrays = prefixed("output", dict(enumerate(outputs))) | prefixed("gradient", gradients)
    found = {name: runtime_of(backend).to_numpy(array) for name, array in arrays.items()}
    return found | prefixed("state", state(model))


def _upstream(y, position):
    """Uneven weights for the loss, so that a gradient in the wrong place shows."""
    shape = tuple(y.shape)
    return np.cos(position + np.arange(np.prod(shape), dtype="float32")).reshape(shape)


def _torch_step(model, x, training):
    import torch

    x = torch.tensor(x, requires_grad=True)
    outputs = as_tuple(model.train(training)(x))
    loss = sum((y * torch.tensor(_upstream(y, at))).sum() for at, y in enumerate(outputs))
    leaves = {"x": x, **dict(model.named_parameters())}
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return outputs, dict(zip(leaves, gradients, strict=True)), model


def _jax_step(model, x, training):
    import jax

    def loss(params, x, model):
        results, model = model.bind(params).apply(x, training=training)
        outputs = as_tuple(results)
        return sum((y * _upstream(y, at)).sum() for at, y in enumerate(outputs)), (outputs, model)

    slopes = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (of_params, of_x), (outputs, model) = slopes(model.params(), x, model)
    return outputs, {"x": of_x, **of_params}, model


def _tensorflow_step(model, x, training):
    import tensorflow as tf

    from isolayer.backends.runtime.models import reach

    fields = {path: reach(model, path) for path in state(model)}
    leaves = {"x": tf.Variable(x), **{path: v for path, v in fields.items() if v.trainable}}
    with tf.GradientTape() as tape:
        outputs = as_tuple(model(leaves["x"], training=training))
        loss = sum(
            tf.reduce_sum(tf.cast(y, tf.float32) * _upstream(y, at)) for at, y in enumerate(outputs)
        )
    return outputs, tape.gradient(loss, leaves), model


_STEPS = {"torch": _torch_step, "jax": _jax_step, "tensorflow": _tensorflow_step}
