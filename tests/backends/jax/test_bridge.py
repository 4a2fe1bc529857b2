import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_uses import assert_close
from pretend_gpu import claim_gpu

from isolayer.backends import lower
from isolayer.layers import Dense, MaskedDense, Sequential, TopK
from isolayer.spec import SpecError, init

X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 4, 6)), "float32")


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.vmap(f, in_axes=1),
        lambda f: jax.vmap(jax.vmap(f)),
        lambda f: jax.vmap(jax.grad(lambda x: (f(x) ** 2).sum())),
        lambda f: jax.grad(lambda x: (jax.vmap(jax.checkpoint(f))(x) ** 2).sum()),
        jax.jacfwd,
        lambda f: jax.hessian(lambda x: (f(x) ** 3).sum()),
    ],
)
def test_transforms_use_the_kernel_and_agree_with_the_plain_form(transform, routes):
    fast, plain = (lower(TopK(k=2, axis=-1), "jax", kernels=mode) for mode in ("require", "off"))
    np.testing.assert_allclose(*(jax.jit(transform(model.forward))(X) for model in (fast, plain)))
    assert routes


def test_auto_skips_the_callback_for_a_small_input(routes):
    np.testing.assert_array_equal(
        lower(TopK(k=2), "jax")(X), lower(TopK(k=2), "jax", kernels="off")(X)
    )
    assert not routes


def test_an_export_with_a_symbolic_batch_takes_the_plain_form():
    def exported(kernels):
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 6"), "float32")
        return jax.export.export(jax.jit(lower(TopK(k=2), "jax", kernels=kernels).forward))(batch)

    np.testing.assert_array_equal(
        exported("auto").call(X), lower(TopK(k=2), "jax", kernels="off")(X)
    )
    with pytest.raises(SpecError, match="exported function"):
        exported("require")


@pytest.mark.parametrize(
    ("spec", "kernels"),
    [
        (Sequential([TopK(k=1, axis=-1), Dense(24, 64)]), "require"),
        (MaskedDense(24, 64, init.bernoulli(0.5)), "interpret"),
    ],
)
def test_vmap_of_a_product_is_one_call_with_more_rows(spec, kernels, routes):
    fast, plain = (jax.vmap(lower(spec, "jax", kernels=mode)) for mode in (kernels, "off"))
    x = X.reshape(3, 24)
    np.testing.assert_allclose(jax.jit(fast)(x), jax.jit(plain)(x), 1e-5, 1e-6)
    assert len(routes) == 1


def test_with_a_gpu_a_model_on_the_cpu_can_still_be_interpreted(routes, monkeypatch):
    claim_gpu(monkeypatch)
    model = lower(TopK(k=1), "jax", kernels="interpret")
    for call in (model, jax.jit(model.forward)):
        assert call(jnp.array([[1.0, 2.0]])).tolist() == [[0, 2]]
    assert routes == ["interpret"] * 2


@pytest.mark.parametrize("spec", [TopK(k=2), MaskedDense(6, 3, init.bernoulli(0.5), "tanh")])
def test_an_export_with_fixed_shapes_takes_the_plain_form_where_a_call_does_not(spec, routes):
    model = lower(spec, "jax", kernels="require")
    step = jax.jit(jax.value_and_grad(lambda x: (model(x) ** 2).sum()))
    expected = jax.block_until_ready(step(X))
    assert routes
    routes.clear()
    assert_close(jax.export.deserialize(jax.export.export(step)(X).serialize()).call(X), expected)
    assert not routes
