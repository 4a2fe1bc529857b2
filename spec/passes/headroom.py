"""Computes in float32 what would leave float16's range on its way to a result that fits.

That is a number such as the -1e9 of a mask, with what follows from it up to the softmax; and a
sum, a count or a tiny number, up to the division, root or logarithm that it reaches.
"""

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Node, Value
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.sizes import Size
from isolayer.spec.ops.record import ASTYPE, overflows_half, underflows_half

_WIDER = {dtypes.FLOAT: dtypes.WIDE, "float16": "float32"}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result of these is out of range if an operand is.
_CARRIERS = _names(
    """
    abs add broadcast_to concat cumsum divide flip full index max maximum mean min minimum moveaxis
    multiply negative permute_dims reshape roll scalar sqrt stop_gradient subtract sum where
    """
)
_SHRINKERS = _names("divide log log10 log1p log2 rsqrt sqrt")
_EXPONENTIALS = _names("exp log_softmax logaddexp logsumexp sigmoid softmax")
_LOGARITHMIC = _names("log_softmax logsumexp")  # a masked entry is still near -1e9
_COMPARISONS = _names("equal greater greater_equal less less_equal not_equal")
_KNOWN = _CARRIERS | _SHRINKERS | _EXPONENTIALS | _COMPARISONS
_SMALL_FACTOR = 1 / 16
_LEAST_RADICAND = 65504.0**-2  # whose `rsqrt` float16 holds


def with_headroom(nodes: Sequence[Node]) -> Sequence[Node]:
    """The same values. Each cast back is a node of its own, which is dead if nothing needs it."""
    known = [node for node in nodes if isinstance(node, Apply) and _is_known(node)]
    chosen = {
        *_following(known, _has_huge_number, _CARRIERS | _LOGARITHMIC),
        *_scaled_by_huge_roots(known),
        *_before_shrinking(known, _following(known, _adds_tiny_number, _CARRIERS)),
        *_before_shrinking(known, _following(known, _is_total, _CARRIERS - {"sqrt"})),
    }
    chosen |= {n for n in known if n.op.name in _COMPARISONS and _has_tiny_number(n)}
    used = {x for node in chosen for x in _values(node)}
    chosen |= {node for node in known if node.op is ASTYPE and node.outputs[0] in used}
    chosen = {node for node in chosen if any(map(_is_narrow, (*node.inputs, *node.outputs)))}
    return _widened(nodes, chosen) if chosen else nodes


def _is_known(node: Apply) -> bool:
    if node.op is ASTYPE:
        return node.inputs[0].type.dtype == dtypes.INT
    return (node.op.name in _KNOWN or _exponent(node) < 1) and not node.op.is_users


def _exponent(node: Apply) -> float:
    return node.attributes.get("exponent", 1) if node.op.name == "pow" else 1


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Value) and x.type.dtype in _WIDER


def _numbers(node: Apply) -> list[Any]:
    return [*node.inputs, node.attributes.get("value")]


def _has_huge_number(node: Apply) -> bool:
    return any(map(overflows_half, _numbers(node)))


def _has_tiny_number(node: Apply) -> bool:
    return any(map(underflows_half, _numbers(node)))


def _adds_tiny_number(node: Apply) -> bool:
    return node.op.name in ("add", "maximum", "scalar", "where") and _has_tiny_number(node)


def _is_total(node: Apply) -> bool:
    is_size = node.op.name == "scalar" and isinstance(node.inputs[0], Size)
    return is_size or node.op.name in ("cumsum", "sum")


def _values(node: Node) -> set[Value]:
    return {x for x in node.inputs if isinstance(x, Value)}


def _following(
    nodes: Sequence[Apply], is_source: Callable[[Apply], bool], carriers: Set[str]
) -> list[Apply]:
    """The sources, and the nodes that their results are carried to."""
    found: list[Apply] = []
    carried: set[Value] = set()
    for node in nodes:
        if is_source(node) or carried & _values(node):
            found.append(node)
            if node.op.name in carriers or node.op is ASTYPE:
                carried.update(node.outputs)
    return found


def _scaled_by_huge_roots(nodes: Sequence[Apply]) -> list[Apply]:
    """The products in `x * rsqrt(total + 1e-12)`, where a row of zeros would meet an infinity."""

    def is_source(node: Apply) -> bool:
        tiny = filter(underflows_half, _numbers(node))
        return _adds_tiny_number(node) and any(abs(x) < _LEAST_RADICAND for x in tiny)

    reached = _following(nodes, is_source, _CARRIERS)
    roots = {node.outputs[0] for node in reached if node.op.name == "rsqrt"}
    return [node for node in nodes if node.op.name == "multiply" and roots & _values(node)]


def _before_shrinking(nodes: Sequence[Apply], among: Sequence[Apply]) -> list[Apply]:
    """Those that bring a value back into range, and those that lead to them."""
    reciprocals = {
        node.outputs[0]
        for node in nodes
        if (node.op.name == "divide" and not isinstance(node.inputs[0], Value))
        or _exponent(node) < 0
    }

    def is_small(x: Any) -> bool:
        if isinstance(x, int | float):
            return abs(x) <= _SMALL_FACTOR
        return isinstance(x, Value) and x in reciprocals

    found: list[Apply] = []
    needed: set[Value] = set()
    for node in reversed(among):
        is_scaled = node.op.name == "multiply" and any(map(is_small, node.inputs))
        shrinks = node.op.name in _SHRINKERS or _exponent(node) < 1
        if shrinks or is_scaled or node.outputs[0] in needed:
            found.append(node)
            needed |= _values(node)
    return found


def _widened(nodes: Sequence[Node], chosen: set[Apply]) -> list[Node]:
    rewritten: list[Node] = []
    wide: dict[Value, Value] = {}
    used = {x for node in chosen for x in _values(node)}

    def twin(x: Value, name: str | None = None) -> Value:
        wide[x] = Value(TensorType(x.type.shape, _WIDER[x.type.dtype]), name)
        return wide[x]

    def cast(node: Node, x: Value, y: Value) -> None:
        rewritten.append(Apply((x,), (y,), node.line, ASTYPE, {"dtype": y.type.dtype}))

    for node in nodes:
        if not isinstance(node, Apply) or node not in chosen:
            rewritten.append(node)
            continue
        for x in node.inputs:
            if _is_narrow(x) and x not in wide:
                cast(node, x, twin(x))
        inputs = tuple(wide[x] if _is_narrow(x) else x for x in node.inputs)
        [old] = node.outputs
        new = twin(old, old.name if old in used else None) if _is_narrow(old) else old
        attributes = {k: new.type.dtype if k == "dtype" else x for k, x in node.attributes.items()}
        rewritten.append(
            dataclasses.replace(node, inputs=inputs, outputs=(new,), attributes=attributes)
        )
        if new is not old:
            cast(node, new, old)
    return rewritten
