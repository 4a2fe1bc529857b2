"""Each kernel that computes, through each bridge: its numbers, and every kind of derivative."""

import numpy as np
import pytest
from frameworks import each_framework, gradients, run
from installed import jax, jnp, tf, torch
from kernel_uses import USES, X, assert_close

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer

each_use = pytest.mark.parametrize("name", USES)


def models(name, backend, kernels="require", **options):
    spec = as_layer(USES[name][0], "5 33")
    return [lower(spec, backend, kernels=mode, **options) for mode in (kernels, "off")]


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


def batched_upstream(y, x):
    return torch.autograd.grad(y, x, torch.stack([y, y * y]), is_grads_batched=True)


def mapped_upstream(y, x):
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v))(torch.stack([y, y * y]))


def dual_upstream(y, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        [slope] = torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach() ** 2))
        return tuple(forward_ad.unpack_dual(slope))


@pytest.mark.parametrize("name", ["spline", "product"])
@pytest.mark.parametrize("backward", [batched_upstream, mapped_upstream, dual_upstream])
def test_a_transform_of_only_the_backward_pass(name, backward):
    x = torch.tensor(X, requires_grad=True)
    assert_close(*(backward(model(x), x) for model in models(name, "torch")))


def summed(f):
    return lambda x: jnp.sin(f(x)).sum()


@pytest.mark.parametrize(
    "name",
    ["masked", *(pytest.param(name, marks=pytest.mark.slow) for name in USES if name != "masked")],
)
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(summed(jax.grad(summed(f)))),
        lambda f: lambda x: jax.jvp(jax.grad(summed(jax.checkpoint(f))), (x,), (x[::-1],)),
        lambda f: jax.grad(summed(lambda x: jax.jvp(f, (x,), (x[::-1],))[1])),
        lambda f: lambda x: jax.vmap(jax.grad(summed(f)))(jnp.stack([x, -x])),
        lambda f: jax.jacfwd(f),
    ],
    ids=["twice", "jvp of grad", "grad of jvp", "vmap", "jacfwd"],
)
def test_jaxs_transforms(name, transform):
    assert_close(*(jax.jit(transform(model.forward))(X) for model in models(name, "jax")))


@each_use
@pytest.mark.promises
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
