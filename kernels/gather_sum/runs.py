"""Arithmetic on runs of floats, by their addresses, for Numba.

LLVM's own vector loops check for overlap and take 32 entries at a time, which for the short runs
of a graph's rows costs more than the work.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

_LANES = 8
_FUSED = ("contract",)


def _steps(builder: Any, length: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
    """Emits a loop over whole vectors and one over the rest. In each: the offset and the type."""
    whole = builder.and_(length, length.type(-_LANES))
    loops = (length.type(0), whole, _LANES), (whole, length, 1)
    for start, stop, lanes in loops:
        with cgutils.for_range_slice(builder, start, stop, length.type(lanes)) as (offset, _):
            yield offset, ir.VectorType(kind, lanes)


def _pointer(builder: Any, address: Any, offset: Any, vector: Any) -> Any:
    first = builder.inttoptr(address, vector.element.as_pointer())
    return builder.bitcast(builder.gep(first, [offset]), vector.as_pointer())


def _load(builder: Any, address: Any, offset: Any, vector: Any) -> Any:
    return builder.load(_pointer(builder, address, offset, vector), align=4, typ=vector)


@intrinsic
def add_scaled(typer: Any, target: Any, source: Any, length: Any, factor: Any) -> Any:
    """`target += factor * source`, in the factor's dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source, length, factor = arguments
        for offset, vector in _steps(builder, length, factor.type):
            first = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
            lanes = ir.VectorType(ir.IntType(32), vector.count)(None)
            factors = builder.shuffle_vector(first, first, lanes)
            term = builder.fmul(factors, _load(builder, source, offset, vector), flags=_FUSED)
            total = builder.fadd(_load(builder, target, offset, vector), term, flags=_FUSED)
            builder.store(total, _pointer(builder, target, offset, vector), align=4)

    return types.void(types.int64, types.int64, types.int64, factor), generate


@intrinsic
def dot(typer: Any, a: Any, b: Any, length: Any, zero: Any) -> Any:
    """In the dtype of `zero`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, length, zero = arguments
        vectors = (ir.VectorType(zero.type, lanes) for lanes in (_LANES, 1))
        sums = {each.count: cgutils.alloca_once_value(builder, each(None)) for each in vectors}
        for offset, vector in _steps(builder, length, zero.type):
            pair = (_load(builder, address, offset, vector) for address in (a, b))
            term, own = builder.fmul(*pair, flags=_FUSED), sums[vector.count]
            builder.store(builder.fadd(builder.load(own), term, flags=_FUSED), own)
        total, lanes = builder.load(sums[_LANES]), _LANES
        while lanes := lanes // 2:
            indices = ir.VectorType(ir.IntType(32), lanes)
            halves = (indices([*range(first, first + lanes)]) for first in (0, lanes))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        return builder.extract_element(
            builder.fadd(total, builder.load(sums[1])), ir.IntType(32)(0)
        )

    return zero(types.int64, types.int64, types.int64, zero), generate
