"""What generated TensorFlow code imports as `iso`."""

from isolayer.backends.runtime.arguments import refuse
from isolayer.backends.runtime.array_files import ArrayFile
from isolayer.backends.runtime.edits import check_inlined
from isolayer.backends.runtime.overloads import overload, overloaded
from isolayer.backends.runtime.results import named_tuple
from isolayer.backends.runtime.setup import GIVEN, Layers, Static
from isolayer.backends.tensorflow.additions import additions
from isolayer.backends.tensorflow.arguments import (
    accept,
    accept_size,
    dtype_of,
    model_dtype,
    require,
    to_numpy,
)
from isolayer.backends.tensorflow.bridge import after_top_k, with_kernels
from isolayer.backends.tensorflow.control_flow import scan, with_gradient
from isolayer.backends.tensorflow.functions import (
    at_least_float32,
    elu,
    floor_divide,
    gelu,
    logaddexp,
    matmul,
    moveaxis,
    shape,
    take,
    take_along_axis,
    wide,
    widened,
)
from isolayer.backends.tensorflow.module import Module, Setup, buffer, move
from isolayer.backends.tensorflow.neighbors import nearest
from isolayer.backends.tensorflow.normalization import batch_norm
from isolayer.backends.tensorflow.random import dropout, normal, uniform, unit
from isolayer.backends.tensorflow.recomputation import assign, snapshot
from isolayer.backends.tensorflow.sorting import (
    argmax,
    argmin,
    argsort,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    searchsorted,
    top_indices,
)
from isolayer.backends.tensorflow.windows import avg_pool, conv, conv_transpose, max_pool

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
    "argmax",
    "argmin",
    "argsort",
    "assign",
    "at_least_float32",
    "avg_pool",
    "batch_norm",
    "buffer",
    "check_inlined",
    "conv",
    "conv_transpose",
    "dropout",
    "dtype_of",
    "elu",
    "floor_divide",
    "gelu",
    "logaddexp",
    "matmul",
    "max_pool",
    "maximum",
    "minimum",
    "model_dtype",
    "move",
    "moveaxis",
    "named_tuple",
    "nearest",
    "normal",
    "overload",
    "overloaded",
    "reduce_max",
    "reduce_min",
    "refuse",
    "require",
    "scan",
    "searchsorted",
    "shape",
    "snapshot",
    "take",
    "take_along_axis",
    "to_numpy",
    "top_indices",
    "uniform",
    "unit",
    "wide",
    "widened",
    "with_gradient",
    "with_kernels",
]
