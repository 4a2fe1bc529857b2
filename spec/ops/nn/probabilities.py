"""The pieces of a classifier's loss."""

import numpy as np

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType, demand, expose_axes
from isolayer.spec.ir.sizes import Extent
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.logic import where
from isolayer.spec.ops.record import NumpyFunction, Op, Operand, as_tensor, checked_size, trial
from isolayer.spec.tensor import Tensor


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _largest(x: Array, axis: int) -> Array:
    """Fused kernels subtract a rounded logsumexp, which errs in proportion to this."""
    return np.abs(x.max(axis, keepdims=True, initial=-np.inf))


def _softmax_type(x: TensorType, axis: int) -> TensorType:
    expose_axes(x.shape, [axis])
    return x


def _softmax_op(
    name: str,
    numpy: NumpyFunction,
    pullback: NumpyFunction,
    error_scale: NumpyFunction,
) -> Op:
    op: Op = Op(
        name,
        {"x": "float"},
        _softmax_type,
        numpy,
        (pullback,),
        {
            "torch": f"torch.{name}(x, dim=axis)",
            "jax": f"jax.nn.{name}(x, axis=axis)",
            "tensorflow": f"tf.nn.{name}(x, axis=axis)",
        },
        rounding="absolute",
        error_scale=error_scale,
        trials=(trial(lambda x: (op(x, axis=-1), op(x, axis=0)), "m ... n"),),
    )
    return op


SOFTMAX = _softmax_op(
    "softmax",
    lambda x, axis: np.exp(_log_softmax(x, axis)),
    lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),
    lambda y, x, axis: y * _largest(x, axis),
)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow.

    >>> run(lambda: ops.softmax(np.log([1, 3])))
    array([0.25, 0.75])
    """
    return SOFTMAX(x, axis=axis)


LOG_SOFTMAX = _softmax_op(
    "log_softmax",
    _log_softmax,
    lambda g, y, x, axis: g - np.exp(y) * g.sum(axis, keepdims=True),
    lambda y, x, axis: _largest(x, axis),
)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`log(softmax(x))` along `axis`, without underflow.

    >>> run(lambda: ops.log_softmax([0.0, 1000.0]))
    array([-1000., 0.])
    """
    return LOG_SOFTMAX(x, axis=axis)


ONE_HOT = Op(
    "one_hot",
    {"indices": "int", "n": "size"},
    rule=lambda indices, n: TensorType((*indices.shape, n), dtypes.FLOAT),
    numpy=lambda indices, n: indices[..., None] == np.arange(n),
    pullbacks=(None, None),
    spellings={
        # nn.functional.one_hot raises for an index that is out of range.
        "torch": "(indices[..., None] == torch.arange(n, device=indices.device)).to(DTYPE)",
        "jax": "jax.nn.one_hot(indices, n, dtype=DTYPE)",
        "tensorflow": lambda indices, n: (
            "tf.one_hot(indices, n, dtype=DTYPE)"
            if isinstance(n, int)
            else "tf.one_hot(indices, tf.cast(n, tf.int32), dtype=DTYPE)"
        ),
    },
    rounding="exact",
    trials=(trial(lambda i, x: one_hot(i, x.shape[-1]) * x, "int[...]", "... n"),),
)


def one_hot(indices: Operand, n: Extent) -> Tensor:
    """One-hot encoding: floats with a new last axis of size `n`, which are 1 at each index.

    A negative index counts from the end, and one that is out of range gives only zeros.

    >>> run(lambda: ops.one_hot([2, 0], 3))
    array([[0., 0., 1.], [1., 0., 0.]])
    """
    indices, n = as_tensor(indices), checked_size("ops.one_hot: n", n)
    demand(n >= 0, "ops.one_hot: n is negative. Give the number of classes.")
    if indices.dtype == dtypes.INT and indices.bound is None:
        indices = where(indices < 0, indices + n, indices)
    return ONE_HOT(indices, n)
