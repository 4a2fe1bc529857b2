"""What generated JAX code imports as `iso`."""

from numpy import asarray as to_numpy

from isolayer.backends.arguments import require
from isolayer.backends.array_files import ArrayFile
from isolayer.backends.building import GIVEN
from isolayer.backends.jax.arguments import accept, accept_size, float64, model_dtype
from isolayer.backends.jax.bridge import with_kernels
from isolayer.backends.jax.module import Module, Setup, frozen, move, stateful

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Module",
    "Setup",
    "accept",
    "accept_size",
    "float64",
    "frozen",
    "model_dtype",
    "move",
    "require",
    "stateful",
    "to_numpy",
    "with_kernels",
]
