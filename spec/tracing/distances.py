"""Works out `stop - start` for int tensors that differ by a size, as `at + n` and `at` do."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Value
from isolayer.spec.ir.sizes import Extent

# A sum of values, each with its factor. The term of None is a size alone.
_Sum: TypeAlias = dict[Value | None, Extent]


def distance(start: Any, stop: Any, producers: Mapping[Value, Apply]) -> Extent | None:
    """None if it depends on a tensor's value."""
    sums: dict[Value, _Sum] = {}

    def as_sum(x: Any) -> _Sum:
        if not isinstance(x, Value):
            return {None: x}
        if x not in sums:
            node = producers.get(x)
            sums[x] = (node and _applied(node.op.name, *map(as_sum, node.inputs))) or {x: 1}
        return sums[x]

    gap = _added(as_sum(stop), _scaled(as_sum(start), -1))
    return gap.get(None, 0) if gap.keys() <= {None} else None


def _applied(op: str, a: _Sum, b: _Sum | None = None) -> _Sum | None:
    if b is None:
        return _scaled(a, -1) if op == "negative" else a
    if op != "multiply":
        return _added(a, b if op == "add" else _scaled(b, -1))
    a, b = (a, b) if b.keys() <= {None} else (b, a)
    return _scaled(a, b.get(None, 0)) if b.keys() <= {None} else None


def is_linear(node: Apply) -> bool:
    names = ("add", "subtract", "multiply", "negative", "scalar")
    result = node.outputs[0].type
    return node.op.name in names and result.dtype == dtypes.INT and not result.shape


def _added(a: _Sum, b: _Sum) -> _Sum:
    total = {term: a.get(term, 0) + b.get(term, 0) for term in [*a, *b]}
    return {term: factor for term, factor in total.items() if (factor == 0) is not True}


def _scaled(a: _Sum, factor: Extent) -> _Sum:
    return {term: own * factor for term, own in a.items()}
