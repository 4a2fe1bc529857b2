"""Takes out of a graph what libraries compute only to suit PyTorch's tracers and kernels."""

import itertools
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from isolayer.importers.operators import name_in_table
from isolayer.importers.private import example_of, expression_of

_aten = torch.ops.aten


def simplify(graph: Graph) -> list[tuple[Any, Any]]:
    """It gives the pairs of sizes that it has taken to be equal."""
    equal: list[tuple[Any, Any]] = []
    for node in graph.nodes:
        match _name(node):
            case "index.Tensor":
                equal += _without_identity_lookup(node)
            case "bitwise_and" | "__and__" | "logical_and":
                _without_true_operand(node)
            case "scaled_dot_product_attention":
                _without_broadcasts(node)
    return equal


def _name(node: Any) -> str | None:
    return name_in_table(node.target) if isinstance(node, Node) else None


def _shape(node: Any) -> list[Any]:
    return [*map(expression_of, node.meta["val"].shape)]


def _source(node: Any) -> Any:
    """Behind the operators that only add axes of size 1, or nothing."""
    while _name(node) == "unsqueeze" or _changes_nothing(node):
        node = node.args[0]
    return node


def _changes_nothing(node: Any) -> bool:
    if _name(node) == "add":
        return type(node.args[1]) is int and node.args[1] == 0
    return _name(node) in ("alias", "clone", "slice") and _shape(node) == _shape(node.args[0])


def _is_count(node: Any) -> bool:
    return _name(node) == "arange" and len(node.args) == 1


def _without_identity_lookup(node: Node) -> list[tuple[Any, Any]]:
    """`mask[arange(batch)[:, None, None], arange(length)]` only adds axes."""
    x, indices = node.all_input_nodes[0], [*node.args[1]]  # type: ignore[misc]
    if len(indices) != len(_shape(x)) or not all(_is_count(_source(each)) for each in indices):
        return []
    axes = [[at for at, n in enumerate(_shape(each)[::-1]) if n != 1] for each in indices]
    pairs = [(own, _shape(_source(each))[0]) for own, each in zip(_shape(x), indices, strict=True)]
    is_in_order = all(axes) and all(a > b for a, b in itertools.pairwise(axes))
    hints = zip(
        x.meta["val"].shape, (_source(each).meta["val"].shape[0] for each in indices), strict=True
    )
    are_symbols = all(a == b or {type(a), type(b)} == {sympy.Symbol} for a, b in pairs)
    if not (is_in_order and are_symbols and all(example_of(a) == example_of(b) for a, b in hints)):
        return []
    node.target, node.args = _aten.view.default, (x, [0] * len(_shape(node)))
    return pairs


def _is_true(node: Any) -> bool:
    node = _source(node)
    if _name(node) == "expand":
        return _is_true(node.args[0])
    if _name(node) == "ge":
        return _is_count(_source(node.args[0])) and node.args[1] == 0
    return _name(node) in ("ones", "new_ones", "ones_like")


def _without_true_operand(node: Node) -> None:
    if any(not isinstance(x, Node) or x.meta["val"].dtype != torch.bool for x in node.args):
        return
    for own, other in node.args, node.args[::-1]:
        if _is_true(own):
            node.target, node.args = _aten.expand.default, (other, [])
            return


def _without_broadcasts(node: Node) -> None:
    """`ops.attention` shares keys between heads, and broadcasts a mask."""
    query, key, value, *rest = node.args
    own = _before_repeated_heads(key), _before_repeated_heads(value)
    if all(own) and _shape(own[0])[1] == _shape(own[1])[1] and _shape(query)[1] == _shape(key)[1]:
        key, value = own
    while rest and _name(rest[0]) == "expand":
        rest[0] = rest[0].all_input_nodes[0]  # type: ignore[union-attr]
    node.args = query, key, value, *rest


def _before_repeated_heads(node: Any) -> Node | None:
    """The `x` of `x[:, :, None].expand(b, heads, n, time, depth).reshape(b, -1, time, depth)`."""
    if _name(node) not in ("view", "_unsafe_view"):
        return None
    expanded = _source(node.args[0])
    if _name(expanded) != "expand" or len(_shape(expanded)) != 5:
        return None
    batch, heads, n, *rest = _shape(expanded)
    x = expanded.args[0]
    while _changes_nothing(x):
        x = x.args[0]
    if _name(x) != "unsqueeze" or _shape(x) != [batch, heads, 1, *rest]:
        return None
    is_merged = _shape(node) == [batch, heads * n, *rest]
    return x.args[0] if is_merged and _shape(x.args[0]) == [batch, heads, *rest] else None
