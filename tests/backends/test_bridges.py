"""Each kernel that computes, through each bridge: its numbers, and every kind of derivative."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch
from frameworks import each_framework, gradients, run

from isolayer.backends import lower
from isolayer.conformance.trials import as_layer
from isolayer.spec import ops


def spline(x):
    ahead = ops.spline(x[..., 0], x[..., 1:10], x[..., 10:19], x[..., 19:27], 1.5)
    back = ops.spline(x[..., 1], x[..., :3], x[..., 3:6], x[..., 6:9], 1.5, inverse=True)
    return ops.stack([*ahead, *back], -1)


# With the number of kernels that a call and its backward pass run.
USES = {
    "spline": (spline, 4),
    "nearest": (lambda x: ops.nearest(x, 2)[0], 1),
    "product": (lambda x: ops.keep_top_k(x, 2, by="magnitude") @ x[:3].T, 2),
}
X = np.random.default_rng(0).normal(size=(5, 33)).astype(np.float32)
each_use = pytest.mark.parametrize("name", USES)


def models(name, backend, kernels="require", **options):
    spec = as_layer(USES[name][0], "5 33")
    return [lower(spec, backend, kernels=mode, **options) for mode in (kernels, "off")]


def assert_close(got, expected):
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        a, b = (np.asarray(x.detach() if torch.is_tensor(x) else x, float) for x in (a, b))
        np.testing.assert_allclose(a, b, 1e-4, 1e-4 * np.abs(b).max())


@each_framework
@each_use
@pytest.mark.parametrize(("kernels", "route"), [("require", "cpu"), ("interpret", "interpret")])
def test_values_and_gradients(backend, name, kernels, route, routes):
    fast, plain = models(name, backend, kernels)[0], models(name, "torch")[1]
    upstream = np.random.default_rng(1).normal(size=run(plain, X).shape)
    compiler = "aot_eager" if route == "cpu" or backend == "jax" else None
    assert_close(gradients(fast, X, upstream, compiler), gradients(plain, X, upstream))
    assert routes == [route] * USES[name][1]


@each_use
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kernels", ["require", "interpret"])
def test_sixteen_bit_floats(name, dtype, kernels):
    def step(model):
        y = model(x := torch.tensor(X).to(getattr(torch, dtype)).requires_grad_())
        return y, *torch.autograd.grad(y.sum(), x)

    for got, expected in zip(*map(step, models(name, "torch", kernels, dtype=dtype)), strict=True):
        steps = 2 * torch.finfo(got.dtype).eps  # the interpreter truncates to bfloat16
        torch.testing.assert_close(
            got, expected, rtol=steps, atol=steps * expected.abs().max().item()
        )


def second_derivative(f, x):
    [slope] = torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sin().sum(), x)


@each_use
@pytest.mark.parametrize(
    "transform",
    [
        second_derivative,
        lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),)),
        lambda f, x: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(torch.stack([x, -x])),
    ],
    ids=["twice", "jvp", "vmap"],
)
def test_pytorchs_transforms(name, transform):
    assert_close(*(transform(model, torch.tensor(X)) for model in models(name, "torch")))


def summed(f):
    return lambda x: jnp.sin(f(x)).sum()


@pytest.mark.parametrize(
    "name",
    ["product", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spline", "nearest"))],
)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(summed(jax.grad(summed(f)))),
        lambda f: lambda x: jax.jvp(jax.grad(summed(jax.checkpoint(f))), (x,), (x[::-1],)),
        lambda f: jax.grad(summed(lambda x: jax.jvp(f, (x,), (x[::-1],))[1])),
        lambda f: lambda x: jax.vmap(jax.grad(summed(f)))(jnp.stack([x, -x])),
        jax.jacfwd,
    ],
    ids=["twice", "jvp of grad", "grad of jvp", "vmap", "jacfwd"],
)
def test_jaxs_transforms(name, transform):
    assert_close(*(jax.jit(transform(model.forward))(X) for model in models(name, "jax")))


@each_use
def test_nested_tapes_and_forward_mode(name):
    def derivatives(model, x=tf.constant(X)):  # noqa: B008
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(model(x))
            slope = tf.sin(inner.gradient(y, x))
        with tf.autodiff.ForwardAccumulator(x, x[::-1]) as forward:
            y = model(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                waves = tf.sin(model(x))
            first = tape.gradient(waves, x)
        return outer.gradient(slope, x), forward.jvp(y), forward.jvp(first)

    assert_close(*map(derivatives, models(name, "tensorflow")))
