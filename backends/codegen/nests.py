"""Nests in generated code: building them, taking them apart, and their annotations."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isolayer.backends.codegen.scope import FileScope
from isolayer.backends.codegen.syntax import expression, fill, literal, unparse
from isolayer.spec.ir.nests import Nest

_MOST_UNPACKED = 8


def built(nest: Nest, leaves: Sequence[ast.expr], file: FileScope, named: str = "result") -> Any:
    """The containers around these leaves. `named` is the spelling around each named tuple."""

    def build(nest: Nest, leaves: Iterator[ast.expr]) -> ast.expr:
        if nest.is_leaf:
            return next(leaves)
        members = [build(member, leaves) for member in nest.members]
        if nest.kind is type(None):
            return ast.Constant(None)
        if nest.kind is dict:
            return ast.Dict([*map(ast.Constant, nest.keys)], members)
        if nest.kind in (tuple, list):
            return ast.List(members) if nest.kind is list else ast.Tuple(members)
        call = ast.Call(ast.Name(file.named_tuple(nest.kind)), members, [])
        return fill(named, {"result": lambda: call})

    return build(nest, iter(leaves))


def outline(nest: Nest, file: FileScope) -> str:
    """What `iso.check_nest` compares with: the containers, with `...` for each tensor."""
    return unparse(built(nest, [ast.Constant(...) for _ in nest.paths()], file))


def subscripted(holder: Callable[[], ast.expr], keys: Sequence[Any]) -> ast.expr:
    return functools.reduce(
        lambda x, key: ast.Subscript(x, expression(literal(key))), keys, holder()
    )


def unpacking(nest: Nest) -> str | None:
    """The targets of an assignment, with `{}` for each leaf; None if indexing reads better."""

    def targets(nest: Nest) -> str:
        if nest.is_leaf or nest.kind is type(None):
            return "{}" if nest.is_leaf else "_"
        return f"({', '.join(map(targets, nest.members))}{',' * (len(nest.members) == 1)})"

    is_flat = all(member.is_leaf for member in nest.members)
    if any(each.kind is dict for each in nest.containers()):
        return None
    return targets(nest)[1:-1] if is_flat or len(nest.paths()) <= _MOST_UNPACKED else None


def annotation(nest: Nest, tensor: str) -> str:
    if nest.is_leaf or nest.kind is type(None):
        return tensor if nest.is_leaf else "None"
    members = [annotation(member, tensor) for member in nest.members]
    common = members[0] if len({*members}) == 1 else "iso.Nested"
    if nest.kind is dict:
        return f"dict[{type(nest.keys[0]).__name__ if nest.keys else 'str'}, {common}]"
    if nest.kind is list:
        return f"list[{common}]"
    if len(members) > 1 and common not in (tensor, "iso.Nested"):
        return f"tuple[{common}, ...]"
    return f"tuple[{', '.join(members) or '()'}]"


def named_tuples_in(nest: Nest) -> Iterator[type]:
    return (x.kind for x in nest.containers() if x.kind and hasattr(x.kind, "_fields"))
