import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import Gate
from rows import awkward

from isolayer.backends import lower
from isolayer.backends.jax import functions
from isolayer.layers import BatchNorm, Dropout, Sequential
from isolayer.spec.ops.sorting import TOP_INDICES


def test_a_gpu_ranks_integers():
    """Its kernel for floats, which XLA takes at these sizes, does not rank NaN."""
    traced = jax.jit(lambda x: functions.top_indices(x, 16)).trace(jnp.zeros((2, 1024)))
    for platform, dtype in (("cuda", "i32"), ("cpu", "f32")):
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        [call] = [line for line in lines if "chlo.top_k" in line]
        assert f": tensor<2x1024x{dtype}> ->" in call


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_those_integers_are_in_the_order_of_every_backend(dtype):
    x = awkward((3, 1024), dtype)
    with jax.enable_x64(dtype == "float64"):
        found = jax.jit(lambda x: jax.lax.top_k(functions._ranks(x), 1024)[1])(x)
    np.testing.assert_array_equal(found, TOP_INDICES.numpy(x.astype(float), 1024))


def test_the_search_for_neighbours_ranks_no_nan():
    scores, _ = functions._top_k(jnp.array([1, -np.nan, 2, np.nan]), 4)
    assert scores.tolist() == [np.inf, np.inf, 2, 1]


@pytest.mark.slow
def test_a_checkpoint_repeats_draws_and_assigns_once():
    model = lower(Sequential([Dropout(0.5), BatchNorm(4), Gate(4)]), "jax")
    x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")

    def loss(x):
        y, after = model.apply(x, training=True)
        return jnp.sin(y).sum(), after

    found, expected = (jax.jit(jax.grad(f, has_aux=True))(x) for f in (jax.checkpoint(loss), loss))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)
