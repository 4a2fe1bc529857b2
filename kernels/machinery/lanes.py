"""Vectors of floats that stay in registers, for Numba. It would keep an array's sums in memory.

LLVM splits each into as many of the processor's own vectors as it takes.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANES = 32


class _Lanes(types.Type):
    def __init__(self, dtype: Any, count: int = LANES) -> None:
        super().__init__(f"lanes({dtype} x {count})")
        self.dtype, self.count = dtype, count


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        entry = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(entry, kind.count))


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


def _picked(builder: Any, a: Any, b: Any, places: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, len(places))([*places]))


@intrinsic
def partial_dot(typer: Any, a: Any, b: Any) -> Any:
    """Eight numbers, whose sum is the dot product. `add_sums` finishes several at a time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *terms = (
            builder.fmul(
                *(_picked(builder, x, x, range(first, first + 8)) for x in arguments),
                flags=["contract"],
            )
            for first in range(0, LANES, 8)
        )
        for term in terms:
            total = builder.fadd(total, term, flags=["contract"])
        return total

    return _Lanes(a.dtype, 8)(a, a), generate


@intrinsic
def add_sums(typer: Any, totals: Any, index: Any, partials: Any) -> Any:
    """Adds the sum of each of one or four partial dot products to `totals`, from the index on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def folded(a: Any, b: Any, places: Sequence[int], gap: int) -> Any:
            partners = [place + gap for place in places]
            return builder.fadd(_picked(builder, a, b, places), _picked(builder, a, b, partners))

        # Each step is one that processors have: within the halves, until the last.
        a, b, c, d = (cgutils.unpack_tuple(builder, arguments[2]) * 4)[:4]
        left, right = (folded(x, y, [0, 8, 1, 9, 4, 12, 5, 13], 2) for x, y in ((a, b), (c, d)))
        halves = folded(left, right, [0, 1, 8, 9, 4, 5, 12, 13], 2)
        sums = folded(halves, halves, range(len(partials)), 4)
        start = context.make_array(totals)(context, builder, arguments[0]).data
        place = builder.bitcast(builder.gep(start, [arguments[1]]), sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(place, align=1), sums), place, align=1)

    return types.void(totals, types.int64, partials), generate
