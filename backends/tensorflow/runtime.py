"""What generated TensorFlow code imports as `iso`."""

from numpy import asarray as to_numpy

from isolayer.backends.array_files import ArrayFile
from isolayer.backends.building import GIVEN
from isolayer.backends.tensorflow.arguments import accept, accept_size, model_dtype, require
from isolayer.backends.tensorflow.bridge import with_kernels
from isolayer.backends.tensorflow.functions import (
    at_least_float32,
    matmul,
    moveaxis,
    shape,
    widened,
)
from isolayer.backends.tensorflow.module import Module, Setup, move

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Module",
    "Setup",
    "accept",
    "accept_size",
    "at_least_float32",
    "matmul",
    "model_dtype",
    "move",
    "moveaxis",
    "require",
    "shape",
    "to_numpy",
    "widened",
    "with_kernels",
]
