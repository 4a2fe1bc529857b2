"""Vectors of floats that stay in registers, for Numba. It would keep an array's sums in memory.

LLVM splits each into as many of the processor's own vectors as it takes.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 32


class _Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        super().__init__(f"lanes({dtype})")
        self.dtype = dtype


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        entry = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(entry, LANES))


def _row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    start = context.make_array(kind)(context, builder, arguments[0]).data
    rows = builder.bitcast(start, context.get_value_type(_Lanes(kind.dtype)).as_pointer())
    return builder.gep(rows, [arguments[1]])


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(
        ir.VectorType(number.type, LANES)(None), number, cgutils.int32_t(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


@intrinsic
def load(typer: Any, rows: Any, index: Any) -> Any:
    """One row of a dense array, [n, LANES]."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_row(context, builder, *call), align=1)

    return _Lanes(rows.dtype)(rows, types.int64), generate


@intrinsic
def store(typer: Any, rows: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _row(context, builder, signature, arguments), align=1)

    return types.void(rows, types.int64, _Lanes(rows.dtype)), generate


@intrinsic
def zeros(typer: Any, like: Any) -> Any:
    """In the dtype of an array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Lanes(like.dtype)(like), generate


@intrinsic
def added(typer: Any, total: Any, factor: Any, lanes: Any) -> Any:
    """`total + factor * lanes`, for one number as the factor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        term = builder.fmul(_repeated(builder, arguments[1]), arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], term, flags=["contract"])

    return total(total, total.dtype, total), generate


@intrinsic
def dot(typer: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def part(lanes: Any, first: int, count: int) -> Any:
            places = ir.VectorType(cgutils.int32_t, count)([*range(first, first + count)])
            return builder.shuffle_vector(lanes, lanes, places)

        # In quarters, so that each product but the first is fused with its sum.
        count = LANES // 4
        total, *terms = (
            builder.fmul(*(part(x, first, count) for x in arguments), flags=["contract"])
            for first in range(0, LANES, count)
        )
        for term in terms:
            total = builder.fadd(total, term, flags=["contract"])
        while count := count // 2:
            total = builder.fadd(part(total, 0, count), part(total, count, count))
        return builder.extract_element(total, cgutils.int32_t(0))

    return a.dtype(a, a), generate
