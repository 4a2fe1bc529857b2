"""What the ops on batches of matrices share: their shapes, and what a bad matrix gives."""

from collections.abc import Callable
from typing import Any

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.shapes import Dims, TensorType, agree, expose
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.complex_tensor import is_complex, refusal
from isolayer.spec.ops.record import NumpyFunction, Op, Operand, promoted
from isolayer.spec.tensor import Tensor


def real_floats(*operands: Operand) -> list[Tensor]:
    tensors = promoted(*operands, kind="float")
    for x in filter(is_complex, tensors):
        raise refusal(x)
    return tensors


def matrix_sizes(x: TensorType) -> tuple[Dims, Extent, Extent]:
    """The batch's shape, the rows and the columns."""
    shape = expose(x.shape, back=2)
    if len(shape) < 2:
        raise SpecError(f"{x} is no matrix. Give it the shape [..., rows, columns].")
    return shape[:-2], shape[-2], shape[-1]


def square_sizes(x: TensorType) -> tuple[Dims, Extent]:
    batch, rows, columns = matrix_sizes(x)
    message = (
        f"the matrix {x} is not square: it has {rows} rows and {columns} columns. Give it the "
        "shape [..., n, n]. For least squares, factor it with ops.linalg.qr."
    )
    return batch, agree(rows, columns, message)


def smaller(a: Extent, b: Extent) -> Extent:
    if (a <= b) is True or (a >= b) is True:
        return a if (a <= b) is True else b
    # Sizes have no `min`. This quotient is -1 if a < b, and else 0.
    return b + (b - a) * ((a - b) // (a + b + 1))


def is_finite(a: Array) -> Array:
    return np.asarray(np.isfinite(a).all((-2, -1)))


def or_identity(a: Array, is_good: Array) -> Array:
    return np.where(is_good[..., None, None], a, np.eye(*a.shape[-2:]))


def or_nan(y: Array, is_good: Array, axes: int) -> Array:
    """Each entry of the batch has so many axes."""
    return np.where(np.asarray(is_good)[(..., *[None] * axes)], y, np.nan)


def of_finite(function: NumpyFunction, axes: int) -> NumpyFunction:
    """NaN for a matrix that is not finite, for which LAPACK may raise an error."""

    def guarded(a: Array) -> Array:
        is_good = is_finite(a)
        return or_nan(function(or_identity(a, is_good)), is_good, axes)

    return guarded


singular_values = of_finite(np.linalg.svdvals, 1)


def least_singular_value(a: Array, *others: Array) -> Array:
    return singular_values(a).min(-1, initial=np.inf)


def matrix_op(
    name: str,
    rule: Callable[..., TensorType],
    numpy: NumpyFunction,
    *pullbacks: NumpyFunction | None,
    **details: Any,
) -> Op:
    """The meaning of one result. Each backend spells the fused op around it, which gives all."""
    operands: Any = dict.fromkeys("ab"[: len(pullbacks)], "float")
    return Op(
        name,
        operands,
        rule,
        numpy,
        pullbacks,
        mixed_axes=lambda **attributes: (-2, -1),
        is_listed=False,
        **details,
    )
