"""Branches and loops under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from isolayer import lower, ops
from isolayer.conformance.cases.trials import as_layer


def rooted(x, max_steps):
    """Below 0 a step would give NaN."""
    x = ops.cond(x > 0, ops.sqrt, ops.negative, x)
    return ops.while_loop(lambda a: a > 1, lambda a: ops.sqrt(a) - 2, x, max_steps)


@pytest.mark.promises
def test_each_mapped_sample_takes_its_own_way_and_no_nan_from_another():
    model, x = lower(as_layer(lambda x: rooted(x, 50), ""), "jax"), jnp.array([-0.5, 4, 81**2])
    y, slopes = jax.jit(jax.vmap(jax.value_and_grad(model)))(x)
    np.testing.assert_allclose(y, [0.5, 2**0.5 - 2, 7**0.5 - 2], 1e-6)
    np.testing.assert_allclose(slopes, [-1, 2**-3.5, 1 / (162 * 18 * 2 * 7**0.5)], 1e-5)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(model))(4.0), slopes[1], 1e-6)


@pytest.mark.slow
def test_a_loop_of_many_blocks_has_two_derivatives_and_a_huge_bound_is_free():
    def grown(x):
        return ops.while_loop(lambda s: s[1] < 100, lambda s: (s[0] * x, s[1] + 1), (1.0, 0), 10**9)

    model = lower(as_layer(lambda x: grown(x)[0], ""), "jax")
    assert jax.jit(jax.grad(jax.grad(model)))(1.0) == 9900
