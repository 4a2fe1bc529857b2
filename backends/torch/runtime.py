"""What generated PyTorch code imports as `iso`."""

from isolayer.backends.runtime.arguments import refuse, require
from isolayer.backends.runtime.array_files import ArrayFile
from isolayer.backends.runtime.edits import check_mode
from isolayer.backends.runtime.overloads import overload, overloaded
from isolayer.backends.runtime.results import named_tuple
from isolayer.backends.runtime.setup import GIVEN, Layers, Static
from isolayer.backends.torch.additions import additions
from isolayer.backends.torch.arguments import (
    accept,
    accept_size,
    dtype_of,
    model_device,
    model_dtype,
)
from isolayer.backends.torch.arrays import to_numpy
from isolayer.backends.torch.attention import attention
from isolayer.backends.torch.autocast import without_autocast
from isolayer.backends.torch.bridge import after_top_k, with_kernels
from isolayer.backends.torch.buffers import assign, assign_once, snapshot_once
from isolayer.backends.torch.control_flow import scan, with_gradient
from isolayer.backends.torch.fences import rounded_once, snapshot, unless_exporting
from isolayer.backends.torch.functions import (
    add_at,
    batch_norm,
    floor_divide,
    group_norm,
    layer_norm,
    linear,
    maximum_at,
    standardize,
    take,
    take_along_axis,
    wide,
    widened,
)
from isolayer.backends.torch.module import Module, Setup, check_inlined, move
from isolayer.backends.torch.neighbors import nearest
from isolayer.backends.torch.random import dropout, normal, uniform, unit
from isolayer.backends.torch.sorting import argsort, searchsorted, top_indices
from isolayer.backends.torch.windows import avg_pool, conv, conv_transpose, max_pool

__all__ = [
    "GIVEN",
    "ArrayFile",
    "Layers",
    "Module",
    "Setup",
    "Static",
    "accept",
    "accept_size",
    "add_at",
    "additions",
    "after_top_k",
    "argsort",
    "assign",
    "assign_once",
    "attention",
    "avg_pool",
    "batch_norm",
    "check_inlined",
    "check_mode",
    "conv",
    "conv_transpose",
    "dropout",
    "dtype_of",
    "floor_divide",
    "group_norm",
    "layer_norm",
    "linear",
    "max_pool",
    "maximum_at",
    "model_device",
    "model_dtype",
    "move",
    "named_tuple",
    "nearest",
    "normal",
    "overload",
    "overloaded",
    "refuse",
    "require",
    "rounded_once",
    "scan",
    "searchsorted",
    "snapshot",
    "snapshot_once",
    "standardize",
    "take",
    "take_along_axis",
    "to_numpy",
    "top_indices",
    "uniform",
    "unit",
    "unless_exporting",
    "wide",
    "widened",
    "with_gradient",
    "with_kernels",
    "without_autocast",
]
