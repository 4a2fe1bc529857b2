"""`Tensor`: what a method computes with, whether it is being traced or run on NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from isolayer.spec import dtypes
from isolayer.spec.context import active_run
from isolayer.spec.errors import NotConcreteError, SpecError
from isolayer.spec.shapes import TensorType, as_public, rank, volume

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer
    from isolayer.spec.run import Run

USE_OPS = "Use the function from isolayer.spec.ops instead: those work on every backend."

# What NumPy calls when its array stands on the left of one of a tensor's operators.
_OPERATOR_UFUNCS = {
    np.true_divide: "divide",
    np.power: "pow",
    np.bitwise_and: "logical_and",
    np.bitwise_or: "logical_or",
    **{
        getattr(np, name): name
        for name in (
            *("add", "subtract", "multiply", "matmul", "equal", "not_equal"),
            *("less", "less_equal", "greater", "greater_equal"),
        )
    },
}


def _op(name: str) -> Any:
    from isolayer.spec import ops  # they return Tensors, so they import this module

    return getattr(ops, name)


def _operator(name: str, *, mirrored: bool = False) -> Any:
    def method(self: Tensor, *others: Any) -> Tensor:
        return _op(name)(*others, self) if mirrored else _op(name)(self, *others)

    return method


class Tensor:
    """An array inside a layer's method. Compute with its operators and with `ops`."""

    def __init__(self, run: Run, type: TensorType, value: Any) -> None:
        self.run = run
        self.type = type
        self.value = value  # a node's output while tracing; real numbers in the reference
        self.field: tuple[Layer, str] | None = None

    @property
    def shape(self) -> Any:
        """A tuple of sizes. Those that depend on the input are symbolic while tracing."""
        return as_public(self.type.shape)

    @property
    def dtype(self) -> str:
        return dtypes.Spelled(self.type.dtype)

    @property
    def ndim(self) -> Any:
        return rank(self.type.shape)

    @property
    def size(self) -> Any:
        return volume(self.type.shape)

    @property
    def T(self) -> Tensor:
        return _op("matrix_transpose")(self)

    def assign(self, value: Any) -> None:
        """Gives a buffer a new value, which carries no gradient: `self.count.assign(new)`."""
        if self.field is None:
            raise SpecError("assign works only on a buffer. Write self.name.assign(value).")
        active_run("assign").assign(*self.field, value)

    __add__, __radd__ = _operator("add"), _operator("add", mirrored=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", mirrored=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", mirrored=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", mirrored=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", mirrored=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", mirrored=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", mirrored=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", mirrored=True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise NotConcreteError(
            "a tensor has no value while the model is built, so `if`, `while`, `and`, `or` and "
            "`not` cannot use it. Choose with ops.where(condition, a, b), and combine conditions "
            "with &, | and ~."
        )

    def _refuse_escape(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotConcreteError(
            "a tensor cannot become a Python number or another library's array: that would cut "
            f"it out of the model, gradient and all. {USE_OPS}"
        )

    __array__ = __float__ = __int__ = __index__ = numpy = item = tolist = _refuse_escape

    def _refuse_indexing(self, *args: Any) -> NoReturn:
        raise NotConcreteError(
            "a tensor cannot be indexed, iterated over or given to len(). Select with ops.where "
            "or ops.one_hot, add an axis with ops.reshape, and read sizes from x.shape."
        )

    __getitem__ = __setitem__ = __iter__ = __len__ = _refuse_indexing

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Tensor:
        is_operator = method == "__call__" and not kwargs and not isinstance(inputs[0], Tensor)
        if is_operator and ufunc in _OPERATOR_UFUNCS:
            return _op(_OPERATOR_UFUNCS[ufunc])(*inputs)
        raise _foreign(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Any, *details: Any) -> NoReturn:
        raise _foreign(f"numpy.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, *details: Any, **named: Any) -> NoReturn:
        raise _foreign(f"torch's {function.__name__}")

    def __repr__(self) -> str:
        values = f", {self.value}" if isinstance(self.value, np.ndarray) else ""
        return f"Tensor({self.type}{values})"


def _foreign(function: str) -> SpecError:
    return SpecError(f"{function} was applied to a traced tensor. {USE_OPS}")
