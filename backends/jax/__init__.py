"""JAX: a model is a registered pytree."""

from isolayer.backends.registry import Backend

BACKEND = Backend("jax", order=1, is_generated=True)
