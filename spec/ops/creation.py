"""New tensors. They follow the model's device, and a float follows its dtype."""

import math
from typing import Any, Literal

import numpy as np

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import Dims, TensorType, demand, size_at
from isolayer.spec.ir.sizes import Size
from isolayer.spec.ops.elementwise.arithmetic import astype
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.manipulation import broadcast_arrays, broadcast_to, new_shape, reshape
from isolayer.spec.ops.record import (
    Op,
    Operand,
    as_tensor,
    checked_size,
    named,
    overflows_half,
    trial,
    widened,
)
from isolayer.spec.tensor import Tensor


def _filled(pattern: str, general: str, large: str | None = None) -> Any:
    def pick(shape: Dims, value: Any, dtype: str) -> str:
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
        "torch": _filled(
            "torch.{}(shape, dtype=DTYPE, device=DEVICE)",
            "torch.full(shape, value, dtype=DTYPE, device=DEVICE)",
            "tensor(value).expand(shape).clone()",
        ),
        "jax": _filled("jnp.{}(shape, DTYPE)", "jnp.full(shape, value, DTYPE)"),
        "tensorflow": _filled("tf.{}(shape, DTYPE)", "tf.broadcast_to(tensor(value), shape)"),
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


def full(shape: Any, fill_value: Operand, dtype: Any = None) -> Tensor:
    with named("full"):
        value = as_tensor(fill_value)
        dtype = dtypes.parse(value.dtype if dtype is None else dtype)
        if not isinstance(fill_value, int | float):
            return broadcast_to(astype(fill_value, dtype), shape)
        kind = {dtypes.BOOL: bool, dtypes.INT: int}.get(dtype, float)
        return FULL(shape=new_shape(shape), value=kind(fill_value), dtype=dtype)


def zeros(shape: Any, dtype: Any = float) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = float) -> Tensor:
    return full(shape, 1, dtype)


def empty(shape: Any, dtype: Any = float) -> Tensor:
    """The same as `zeros`, so that every backend gives the same numbers."""
    return zeros(shape, dtype)


def full_like(x: Operand, fill_value: Operand, dtype: Any = None) -> Tensor:
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype)


def zeros_like(x: Operand, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


def empty_like(x: Operand, dtype: Any = None) -> Tensor:
    return zeros_like(x, dtype)


def asarray(x: Operand, dtype: Any = None) -> Tensor:
    """A tensor from a number, a size, a nested list or a NumPy array."""
    return as_tensor(x) if dtype is None else astype(x, dtype)


def copy(x: Operand) -> Tensor:
    """The same values, in a tensor that `out[i] = v` may change."""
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


def arange(start: Any, stop: Any = None, step: float = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced numbers from `start` up to, and without, `stop`. Both may be sizes."""
    start, stop = (0, start) if stop is None else (start, stop)
    with named("arange"):
        if isinstance(step, Size) or not step:
            raise SpecError(f"the step is {step}. Give a Python number other than 0.")
        if isinstance(start, Size) or isinstance(stop, Size):
            span = checked_size("stop", stop) - checked_size("start", start)
            step = checked_size("the step between sizes", step)
            count = ((span if step > 0 else -span) + abs(step) - 1) // abs(step)
            demand(count >= 0, "the range of ops.arange ends before it starts. Swap its ends.")
        else:
            count = max(0, math.ceil((stop - start) / step))
        x = ARANGE(count)
        x.below = count
        is_float = any(isinstance(number, float | np.floating) for number in (start, stop, step))
        x = _wide(x) if is_float else x
        x = x if step == 1 else x * step
        x = x if (start == 0) is True else x + start
        return astype(x, (float if is_float else int) if dtype is None else dtype)


def _wide(counts: Any) -> Tensor:
    """A 16-bit float could not tell large counts apart."""
    return astype(counts, dtypes.WIDE)


def linspace(
    start: Operand, stop: Operand, num: Any, endpoint: bool = True, dtype: Any = float
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, which may be scalar tensors."""
    with named("linspace"):
        gaps = as_tensor(checked_size("num", num) - bool(endpoint))
        share = _wide(arange(num)) / _wide(where(gaps > 0, gaps, 1))
        start, stop = (widened(x) if isinstance(x, Tensor) else x for x in (start, stop))
        return astype((1 - share) * start + share * stop, dtype)


def _offsets(rows: Any, columns: Any) -> Tensor:
    """Each entry's column less its row."""
    return arange(columns) - arange(rows)[:, None]


def eye(n_rows: Any, n_cols: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    with named("eye"):
        return astype(_offsets(n_rows, n_rows if n_cols is None else n_cols) == k, dtype)


def tril(x: Operand, k: Any = 0) -> Tensor:
    """Sets to 0 what lies above the `k`-th diagonal of the last two axes."""
    with named("tril"):
        x = as_tensor(x)
        return where(_offsets(*_matrix_shape(x)) <= k, x, False)


def triu(x: Operand, k: Any = 0) -> Tensor:
    """Sets to 0 what lies below the `k`-th diagonal of the last two axes."""
    with named("triu"):
        x = as_tensor(x)
        return where(_offsets(*_matrix_shape(x)) >= k, x, False)


def _matrix_shape(x: Tensor) -> tuple[Any, Any]:
    return size_at(x.type.shape, -2), size_at(x.type.shape, -1)


def meshgrid(*vectors: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise SpecError(f'ops.meshgrid got indexing={indexing!r}. Use "xy" or "ij".')
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shapes = ([-1 if i == axis else 1 for i in range(len(axes))] for axis in axes)
    return broadcast_arrays(*map(reshape, vectors, shapes))
