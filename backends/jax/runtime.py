"""What generated JAX code imports as `iso`."""

from numpy import asarray as to_numpy

from isolayer.backends.jax.additions import additions
from isolayer.backends.jax.arguments import accept, accept_size, dtype_of, float64, model_dtype
from isolayer.backends.jax.bridge import with_kernels
from isolayer.backends.jax.control_flow import scan, with_gradient
from isolayer.backends.jax.functions import (
    batch_norm,
    floor_divide,
    reduce_max,
    reduce_min,
    searchsorted,
    take,
    top_indices,
    wide,
    widened,
)
from isolayer.backends.jax.module import Module, Setup, frozen, move, stateful, trainable_filter
from isolayer.backends.jax.neighbors import nearest
from isolayer.backends.jax.random import dropout, normal, uniform, unit
from isolayer.backends.jax.results import named_tuple
from isolayer.backends.jax.sharding import concatenate, reshape
from isolayer.backends.jax.windows import avg_pool, conv, conv_transpose, max_pool
from isolayer.backends.runtime.arguments import refuse, require
from isolayer.backends.runtime.array_files import ArrayFile
from isolayer.backends.runtime.edits import check_inlined, check_mode
from isolayer.backends.runtime.fused_children import after_top_k
from isolayer.backends.runtime.overloads import overload, overloaded
from isolayer.backends.runtime.setup import GIVEN, Layers, Static

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Layers",
    "Module",
    "Setup",
    "Static",
    "accept",
    "accept_size",
    "additions",
    "after_top_k",
    "avg_pool",
    "batch_norm",
    "check_inlined",
    "check_mode",
    "concatenate",
    "conv",
    "conv_transpose",
    "dropout",
    "dtype_of",
    "float64",
    "floor_divide",
    "frozen",
    "max_pool",
    "model_dtype",
    "move",
    "named_tuple",
    "nearest",
    "normal",
    "overload",
    "overloaded",
    "reduce_max",
    "reduce_min",
    "refuse",
    "require",
    "reshape",
    "scan",
    "searchsorted",
    "stateful",
    "take",
    "to_numpy",
    "top_indices",
    "trainable_filter",
    "uniform",
    "unit",
    "wide",
    "widened",
    "with_gradient",
    "with_kernels",
]
