"""New tensors. They follow the model's device, and a float follows its dtype."""

import math
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import Dims, TensorType, demand, size_at
from isolayer.spec.ir.sizes import Extent, Size
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.manipulation import broadcast_arrays, broadcast_to, new_shape, reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    Shape,
    Spelling,
    as_tensor,
    checked_size,
    errors_of,
    overflows_half,
    trial,
    widened,
)
from isolayer.spec.tensor import Tensor


def _full_spelling(pattern: str, general: str, large: str | None = None) -> Spelling:
    def pick(shape: Dims, value: float, dtype: str) -> str:
        if value in (0, 1):
            return pattern.format("ones" if value else "zeros")
        return large if large and overflows_half(value) else general

    return pick


FULL = Op(
    "full",
    {},
    lambda shape, value, dtype: TensorType(shape, dtype),
    lambda shape, value, dtype: np.full(shape, value),
    (),
    {
        "torch": _full_spelling(
            "torch.{}(shape, dtype=DTYPE, device=DEVICE)",
            "torch.full(shape, value, dtype=DTYPE, device=DEVICE)",
            "tensor(value).expand(shape).clone()",
        ),
        "jax": _full_spelling("jnp.{}(shape, DTYPE)", "jnp.full(shape, value, DTYPE)"),
        "tensorflow": _full_spelling(
            "tf.{}(shape, DTYPE)", "tf.broadcast_to(tensor(value), shape)"
        ),
    },
    rounding="exact_if_short",
    trials=(
        trial(
            lambda x: (
                x + full_like(x, 0.3),
                zeros((2, x.shape[-1]), int),
                ones((), bool),
                full((), 7),
            ),
            "... n",
        ),
    ),
)


def full(shape: Shape, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor filled with one value, whose dtype it has by default.

    >>> run(lambda: ops.full(2, 7))
    array([7, 7])
    """
    with errors_of("full"):
        value = as_tensor(fill_value)
        dtype = dtypes.parse(value.dtype if dtype is None else dtype, may_be_complex=True)
        if dtype == dtypes.COMPLEX and isinstance(fill_value, int | float):
            return astype(full(shape, fill_value, float), dtype)
        if not isinstance(fill_value, int | float):
            return broadcast_to(astype(fill_value, dtype), shape)
        kind = {dtypes.BOOL: bool, dtypes.INT: int}.get(dtype, float)
        return FULL(shape=new_shape(shape), value=kind(fill_value), dtype=dtype)


def zeros(shape: Shape, dtype: DTypeLike = float) -> Tensor:
    """A tensor of zeros, on the model's device.

    >>> run(lambda: ops.zeros((1, 2)))
    array([[0., 0.]])
    """
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: DTypeLike = float) -> Tensor:
    """A tensor of ones, on the model's device.

    >>> run(lambda: ops.ones(2, dtype=int))
    array([1, 1])
    """
    return full(shape, 1, dtype)


def empty(shape: Shape, dtype: DTypeLike = float) -> Tensor:
    """A tensor to fill in. It holds zeros, so that every backend gives the same numbers.

    >>> run(lambda: ops.empty(2))
    array([0., 0.])
    """
    return zeros(shape, dtype)


def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor of the shape and dtype of `x`, filled with one value.

    >>> run(lambda: ops.full_like([1.0, 2.0], 7))
    array([7., 7.])
    """
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros of the shape and dtype of `x`.

    >>> run(lambda: ops.zeros_like([1, 2]))
    array([0, 0])
    """
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """Ones of the shape and dtype of `x`.

    >>> run(lambda: ops.ones_like([3.0, 4.0]))
    array([1., 1.])
    """
    return full_like(x, 1, dtype)


def empty_like(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor to fill in, of the shape and dtype of `x`. It holds zeros.

    >>> run(lambda: ops.empty_like([1, 2]))
    array([0, 0])
    """
    return zeros_like(x, dtype)


def asarray(x: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor from a number, a size, a nested list or a NumPy array.

    >>> run(lambda: ops.asarray([1, 2], float))
    array([1., 2.])
    """
    return as_tensor(x) if dtype is None else astype(x, dtype)


def copy(x: Operand) -> Tensor:
    """A copy that `out[i] = v` may change, like `Tensor.clone`.

    >>> run(lambda: ops.copy([1, 2]))
    array([1, 2])
    """
    return as_tensor(x)


ARANGE = Op(
    "arange",
    {"n": "size"},
    lambda n: TensorType((n,), dtypes.INT),
    np.arange,
    (None,),
    {
        "torch": "torch.arange(n, device=DEVICE)",
        "jax": "jnp.arange(n)",
        "tensorflow": "tf.range(n, dtype=tf.int64)",
    },
    trials=(trial(lambda x: (x * arange(x.shape[-1]), tril(x), eye(x.shape[-1], 3)), "... m n"),),
)


def arange(start: Any, stop: Any = None, step: float = 1, dtype: DTypeLike | None = None) -> Tensor:
    """Evenly spaced numbers from `start` up to but excluding `stop`. Both may be run-time sizes.

    >>> run(lambda: ops.arange(1, 7, 2))
    array([1, 3, 5])
    """
    start, stop = (0, start) if stop is None else (start, stop)
    with errors_of("arange"):
        if isinstance(step, Size) or not step:
            raise SpecError(f"the step is {step}. Give a Python number other than 0.")
        if isinstance(start, Size) or isinstance(stop, Size):
            span = checked_size("stop", stop) - checked_size("start", start)
            step = cast(int, checked_size("the step between sizes", step))
            count = ((span if step > 0 else -span) + abs(step) - 1) // abs(step)
            demand(count >= 0, "the range of ops.arange ends before it starts. Swap its ends.")
        else:
            count = max(0, math.ceil((stop - start) / step))
        x = ARANGE(count)
        x.bound = count
        is_float = any(isinstance(number, float | np.floating) for number in (start, stop, step))
        x = _wide(x) if is_float else x
        x = x if step == 1 else x * step
        x = x if (start == 0) is True else x + start
        return astype(x, (float if is_float else int) if dtype is None else dtype)


def _wide(counts: Tensor) -> Tensor:
    """A 16-bit float could not tell large counts apart."""
    return astype(counts, dtypes.WIDE)


def linspace(
    start: Operand, stop: Operand, num: Extent, endpoint: bool = True, dtype: DTypeLike = float
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which may be scalar tensors.

    >>> run(lambda: ops.linspace(0, 1, 3))
    array([0. , 0.5, 1. ])
    """
    with errors_of("linspace"):
        count = checked_size("num", num)
        gaps = as_tensor(count - 1 if endpoint else count)
        share = _wide(arange(num)) / _wide(where(gaps > 0, gaps, 1))
        start, stop = (widened(x) if isinstance(x, Tensor) else x for x in (start, stop))
        return astype((1 - share) * start + share * stop, dtype)


def _offsets(rows: Extent, columns: Extent) -> Tensor:
    """Each entry's column less its row."""
    return arange(columns) - arange(rows)[:, None]


def eye(
    n_rows: Extent, n_cols: Extent | None = None, k: Extent = 0, dtype: DTypeLike = float
) -> Tensor:
    """A matrix with ones on its `k`-th diagonal, and zeros elsewhere.

    >>> run(lambda: ops.eye(2))
    array([[1., 0.], [0., 1.]])
    """
    with errors_of("eye"):
        return astype(_offsets(n_rows, n_rows if n_cols is None else n_cols) == k, dtype)


def tril(x: Operand, k: Extent = 0) -> Tensor:
    """The lower triangle: sets to 0 what lies above the `k`-th diagonal of the last two axes.

    >>> run(lambda: ops.tril([[1, 2], [3, 4]]))
    array([[1, 0], [3, 4]])
    """
    with errors_of("tril"):
        x = as_tensor(x)
        return where(_offsets(*_matrix_shape(x)) <= k, x, False)


def triu(x: Operand, k: Extent = 0) -> Tensor:
    """The upper triangle: sets to 0 what lies below the `k`-th diagonal of the last two axes.

    >>> run(lambda: ops.triu([[1, 2], [3, 4]]))
    array([[1, 2], [0, 4]])
    """
    with errors_of("triu"):
        x = as_tensor(x)
        return where(_offsets(*_matrix_shape(x)) >= k, x, False)


def _matrix_shape(x: Tensor) -> tuple[Extent, Extent]:
    return size_at(x.type.shape, -2), size_at(x.type.shape, -1)


def meshgrid(*vectors: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from vectors. The default indexing is NumPy's "xy", not PyTorch's "ij".

    >>> run(lambda: ops.meshgrid([1, 2], [3, 4]))
    (array([[1, 2], [1, 2]]), array([[3, 3], [4, 4]]))
    """
    if indexing not in ("xy", "ij"):
        raise SpecError(f'ops.meshgrid got indexing={indexing!r}. Use "xy" or "ij".')
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = ([-1 if i == axis else 1 for i in range(len(axes))] for axis in axes)
    return broadcast_arrays(*map(reshape, vectors, shapes))
