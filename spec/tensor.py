"""`Tensor`: what a method computes with, whether it is being traced or run on NumPy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from isolayer.spec import writes
from isolayer.spec.errors import INSTEAD_OF_A_LOOP, NotConcreteError, SpecError, line_of, warn_at
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.shapes import TensorType, as_public, rank, show, volume
from isolayer.spec.ir.sizes import Axes, keep_exact

if TYPE_CHECKING:
    from isolayer.spec.ir.sizes import Extent
    from isolayer.spec.ir.values import Array
    from isolayer.spec.layer import Layer
    from isolayer.spec.ops.record import Operand
    from isolayer.spec.tracing.run import Run

USE_OPS = "Use the function from isolayer.spec.ops instead: those work on every backend."

# What NumPy calls when its array stands on the left of one of a tensor's operators.
_OPERATOR_UFUNCS = {
    np.true_divide: "divide",
    np.power: "pow",
    np.left_shift: "bitwise_left_shift",
    np.right_shift: "bitwise_right_shift",
    **{
        getattr(np, name): name
        for name in (
            *("add", "subtract", "multiply", "matmul", "equal", "not_equal"),
            *("less", "less_equal", "greater", "greater_equal", "floor_divide", "remainder"),
            *("bitwise_and", "bitwise_or", "bitwise_xor"),
        )
    },
}


def _operator(name: str, *, reflected: bool = False) -> Any:
    def method(self: Tensor, *others: Operand) -> Tensor:
        operands = (*others, self) if reflected else (self, *others)
        function = getattr(self.run.ops, name)
        result = function(*operands)
        if name in ("add", "subtract", "multiply", "negative"):
            keep_exact(result, function, operands)
        return result

    return method


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *arguments: object, **keywords: object) -> Tensor:
        return getattr(self.run.ops, name)(self, *arguments, **keywords)

    method.__name__, method.__doc__ = name, f"`ops.{name}`."
    return method


def _as_one(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence | None) else given


def _in_place(name: str) -> Any:
    compute = _operator(name)

    def method(self: Tensor, other: Operand) -> Tensor:
        if line := line_of(sys._getframe(1)):
            return writes.rebound(self, line, lambda: compute(self, other))
        return compute(self, other)

    return method


class Tensor:
    """What a layer's methods compute with, in place of `torch.Tensor`.

    It has Python's operators, indexing, `shape`, `dtype` and NumPy's everyday methods; the rest is
    in `ops`. While a model is built it has no values, so `if` cannot depend on it.

    >>> def scaled_tail(x: Tensor) -> Tensor:
    ...     return x[..., 1:] * x.shape[-1]
    >>> lower(layers.Sequential([scaled_tail]), "numpy")([1, 2, 3])
    array([6., 9.])
    """

    def __init__(self, run: Run, type: TensorType, value: Any) -> None:
        self.run = run
        self.type = type
        self.value = value  # a node's output while tracing; real numbers in the reference
        self.key = object()  # the same for every handle on this value
        self.bound: Extent | None = None  # for ints that are known to lie in range(bound)
        self.literal: Array | None = None  # the floats that it stands for, before any rounding
        # For arithmetic on whole powers of sizes: its value, and what computes that in a float.
        self.in_float: tuple[Any, Callable[[str], Tensor]] | None = None
        self.narrow: Tensor | None = None  # what it is a broadcast of, with as many axes
        self.field: tuple[Layer, str] | None = None
        self.is_part = False  # indexing made it, so NumPy would write through it
        self.history: writes.History | None = None

    def handle(self) -> Tensor:
        """The same value, out of reach of `self[i] = v`."""
        writes.note_read(self)
        other = object.__new__(Tensor)  # copy.copy is slow, and this runs for each operand
        vars(other).update(vars(self))
        other.field, other.is_part, other.history = None, False, None
        return other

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
        has_more = sum(not isinstance(size, Axes) for size in self.type.shape) > 2
        if has_more and (line := line_of(sys._getframe(1))):
            problem = "it swaps the last two axes, where NumPy reverses all. Write .mT for that."
            warn_at(line, f".T of a {self.type}", problem)
        return self.mT

    @property
    def mT(self) -> Tensor:
        return self.run.ops.matrix_transpose(self)

    def reshape(self, *shape: Any) -> Tensor:
        """`ops.reshape`. The sizes may also stand one by one."""
        return self.run.ops.reshape(self, _as_one(shape))

    def transpose(self, *axes: Any) -> Tensor:
        """`ops.transpose`: all axes in their new order, as in NumPy, or none to reverse them."""
        return self.run.ops.transpose(self, _as_one(axes) if axes else None)

    swapaxes, squeeze, astype = map(_method, ("swapaxes", "squeeze", "astype"))
    sum, mean, max, min = map(_method, ("sum", "mean", "max", "min"))

    def assign(self, value: Operand) -> None:
        """Gives a buffer a new value, which carries no gradient: `self.count.assign(new)`."""
        if self.field is None:
            raise SpecError("assign works only on a buffer. Write self.name.assign(value).")
        active_run("assign").assign(*self.field, value)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", reflected=True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", reflected=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imatmul__, __ipow__ = _in_place("matmul"), _in_place("pow")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__, __irshift__ = _in_place("bitwise_left_shift"), _in_place("bitwise_right_shift")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __pos__, __neg__ = _operator("positive"), _operator("negative")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")
    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise NotConcreteError(
            "a tensor has no value while the model is built, so `if`, `while`, `and`, `or` and "
            "`not` cannot use it. Branch with ops.cond and loop with ops.while_loop, or choose for "
            "each entry with ops.where(condition, a, b). Combine conditions with &, | and ~."
        )

    def _refuse_escape(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotConcreteError(
            "a tensor cannot become a Python number or another library's array: that would cut "
            f"it out of the model, gradient and all. {USE_OPS} An array to fill in starts as "
            "ops.zeros(shape)."
        )

    __array__ = __float__ = __int__ = __index__ = numpy = item = tolist = _refuse_escape

    def __getitem__(self, key: object) -> Tensor:
        part = self.run.subscripts.read(self, key).handle()
        if writes.is_basic(key):
            part.is_part = True
            writes.note_part(part, self, key)
        return part

    def __setitem__(self, key: object, value: Operand) -> None:
        """Points this handle at a changed copy, so gradients reach both old and new entries."""
        if self.field:
            raise SpecError(
                f"the field {self.field[1]!r} cannot be written to by index. Change "
                "ops.copy(self.field), and give that to `assign` if the field is a buffer."
            )
        if self.is_part:
            raise SpecError(
                "this tensor is a part of another, which writing to it would not change. "
                "Write out[i, j] = v rather than out[i][j] = v, or change ops.copy(out[i])."
            )
        written = self.run.subscripts.written
        if line := line_of(sys._getframe(1)):
            changed = writes.overwritten(self, key, line, lambda: written(self, key, value))
        else:
            changed = written(self, key, value).handle()
        vars(self).update(vars(changed))

    def __len__(self) -> int:
        if not self.type.shape or not isinstance(self.type.shape[0], int):
            raise NotConcreteError(
                f"the shape {show(self.type.shape)} has no fixed first size, so it cannot be "
                f"iterated over or given to len(). Read sizes from x.shape. {INSTEAD_OF_A_LOOP}"
            )
        return self.type.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[index] for index in range(len(self))])

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **kwargs: object
    ) -> Tensor:
        is_operator = method == "__call__" and not kwargs and not isinstance(inputs[0], Tensor)
        if is_operator and ufunc in _OPERATOR_UFUNCS:
            return getattr(self.run.ops, _OPERATOR_UFUNCS[ufunc])(*inputs)
        raise _foreign(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Callable[..., object], *details: object) -> NoReturn:
        raise _foreign(f"numpy.{function.__name__}")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], *details: object, **named: object
    ) -> NoReturn:
        raise _foreign(f"torch's {function.__name__}")

    def __repr__(self) -> str:
        values = f", {self.value}" if isinstance(self.value, np.ndarray) else ""
        return f"Tensor({self.type}{values})"


def _foreign(function: str) -> SpecError:
    return SpecError(f"{function} was applied to a traced tensor. {USE_OPS}")
