"""Flax NNX: a model is an `nnx.Module` around the JAX classes."""

from isolayer.backends.registry import Backend

BACKEND = Backend("nnx", order=101, needs="flax")
