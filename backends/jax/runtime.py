"""What generated JAX code imports as `iso`."""

from numpy import asarray as to_numpy

from isolayer.backends.jax.arrays import (
    accept,
    accept_float,
    accept_size,
    dtype_of,
    float64,
    model_dtype,
)
from isolayer.backends.jax.attention import attention
from isolayer.backends.jax.bridge import kernel, with_kernels
from isolayer.backends.jax.checkpoints import checkpoint
from isolayer.backends.jax.control_flow import associative_scan, cond, scan, while_loop
from isolayer.backends.jax.fft import fftn, irfftn, rfftn
from isolayer.backends.jax.functions import (
    floor_divide,
    nearest,
    reduce_max,
    reduce_min,
    searchsorted,
    take,
    top_indices,
    wide,
    widened,
)
from isolayer.backends.jax.linalg import (
    cholesky,
    det,
    eigh,
    inv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svdvals,
)
from isolayer.backends.jax.module import (
    Module,
    Setup,
    additions,
    frozen,
    move,
    named_tuple,
    stateful,
    trainable_filter,
)
from isolayer.backends.jax.nn import avg_pool, batch_norm, conv, conv_transpose, max_pool
from isolayer.backends.jax.random import dropout, next_key, normal, stream_at, uniform, unit
from isolayer.backends.jax.transforms import concatenate, reshape, with_gradient
from isolayer.backends.jax.updates import updated
from isolayer.backends.runtime.arguments import (
    Nested,
    accept_flag,
    broadcastable,
    check_nest,
    check_result,
    overload,
    overloaded,
    refuse,
    require,
)
from isolayer.backends.runtime.array_files import ArrayFile
from isolayer.backends.runtime.dispatch import after_top_k
from isolayer.backends.runtime.edits import check_inlined, check_mode
from isolayer.backends.runtime.setup import GIVEN, Layers, Static

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Layers",
    "Module",
    "Nested",
    "Setup",
    "Static",
    "accept",
    "accept_flag",
    "accept_float",
    "accept_size",
    "additions",
    "after_top_k",
    "associative_scan",
    "attention",
    "avg_pool",
    "batch_norm",
    "broadcastable",
    "check_inlined",
    "check_mode",
    "check_nest",
    "check_result",
    "checkpoint",
    "cholesky",
    "concatenate",
    "cond",
    "conv",
    "conv_transpose",
    "det",
    "dropout",
    "dtype_of",
    "eigh",
    "fftn",
    "float64",
    "floor_divide",
    "frozen",
    "inv",
    "irfftn",
    "kernel",
    "max_pool",
    "model_dtype",
    "move",
    "named_tuple",
    "nearest",
    "next_key",
    "normal",
    "overload",
    "overloaded",
    "qr",
    "reduce_max",
    "reduce_min",
    "refuse",
    "require",
    "reshape",
    "rfftn",
    "scan",
    "searchsorted",
    "slogdet",
    "solve",
    "solve_triangular",
    "stateful",
    "stream_at",
    "svdvals",
    "take",
    "to_numpy",
    "top_indices",
    "trainable_filter",
    "uniform",
    "unit",
    "updated",
    "while_loop",
    "wide",
    "widened",
    "with_gradient",
    "with_kernels",
]
