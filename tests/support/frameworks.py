"""Calls and differentiates a model in its own framework's usual way, with NumPy on both ends."""

import numpy as np
import pytest
from installed import FRAMEWORKS, MISSING, jax, jnp, optax, tf, torch

from isolayer.backends.runtime.models import places, reach, runtime_of

INSTALLED = [name for name in FRAMEWORKS if name not in MISSING]
each_framework = pytest.mark.parametrize("backend", FRAMEWORKS)
each_backend = pytest.mark.parametrize("backend", [*FRAMEWORKS, "numpy"])


def backend_of(model):
    return model._manifest.backend


def to_numpy(model, result):
    if isinstance(result, tuple):
        return tuple(to_numpy(model, part) for part in result)
    return np.array(runtime_of(model).to_numpy(result))


def tensor(backend, array):
    if backend == "torch":
        return torch.tensor(array)
    return jnp.asarray(array) if backend == "jax" else tf.constant(array)


def run(model, *arguments, method="forward", **keywords):
    if backend_of(model) == "torch":
        model.eval()
    return to_numpy(model, getattr(model, method)(*arguments, **keywords))


def run_training(model, *arguments):
    """The result, and the model afterwards."""
    if backend_of(model) == "torch":
        result = model.train()(*arguments)
    elif backend_of(model) == "jax":
        result, model = model.apply(*arguments, training=True)
    else:
        result = model(*arguments, training=True)
    return to_numpy(model, result), model


def stored(model, path):
    return to_numpy(model, reach(model, path))


def gradients(model, x, upstream=None, compiler=None):
    """The output, and the gradients of its weighted sum: by path, and as "x" for the input.

    `compiler` is a backend of torch.compile; on the other frameworks any value compiles.
    """
    backend = backend_of(model)
    x = tensor(backend, np.asarray(x, np.float32))
    weights = 1.0 if upstream is None else tensor(backend, np.asarray(upstream, np.float32))
    if backend == "torch":
        torch.compiler.reset()
        model.zero_grad()
        call = torch.compile(model, fullgraph=True, backend=compiler) if compiler else model
        y = call(x.requires_grad_())
        (y * weights).sum().backward()
        found = {"x": x.grad, **{path: p.grad for path, p in model.named_parameters()}}
    elif backend == "jax":

        def loss(params, x):
            y = model.bind(params)(x)
            return (y * weights).sum(), y

        differentiate = jax.grad(loss, (0, 1), has_aux=True)
        (by_path, by_x), y = (jax.jit(differentiate) if compiler else differentiate)(
            model.params(), x
        )
        found = {"x": by_x, **by_path}
    else:
        trainables = {
            path: p.array for path, p in places(model).items() if p.slot.role == "trainable"
        }
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = (tf.function(model) if compiler else model)(x)
            total = tf.reduce_sum(y * weights)
        found = tape.gradient(total, {"x": x, **trainables})
    return to_numpy(model, y), {name: to_numpy(model, g) for name, g in found.items()}


def train_with_adamw(model, x, steps=3):
    """Minimises the sum of the output with the framework's AdamW: rate 0.1, decay 0.5."""
    x = np.asarray(x, np.float32)
    if backend_of(model) == "torch":
        optimizer = torch.optim.AdamW(
            model.requires_grad_(True).parameters(), 0.1, weight_decay=0.5
        )
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    elif backend_of(model) == "jax":
        optimizer = optax.adamw(0.1, weight_decay=0.5)
        moments = optimizer.init(model.params())
        slope = jax.jit(jax.grad(lambda params, model: model.bind(params)(x).sum()))
        for _ in range(steps):
            updates, moments = optimizer.update(
                slope(model.params(), model), moments, model.params()
            )
            model = model.bind(optax.apply_updates(model.params(), updates))
    else:
        optimizer = tf.keras.optimizers.AdamW(0.1, weight_decay=0.5)
        for _ in range(steps):
            with tf.GradientTape() as tape:
                total = tf.reduce_sum(model(x))
            variables = model.trainable_variables
            optimizer.apply_gradients(zip(tape.gradient(total, variables), variables, strict=True))
    return model
