"""Rewrites that make a translation read as its author would have written it."""

import ast
import re
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.statements import Statement, Variable
from isolayer.backends.codegen.syntax import INDENT

_LONGEST_REPEATED_SHAPE = 30
# Of each op that takes such a keyword, but for the stride of a pool.
DEFAULTS: dict[str, float] = {
    "stride": 1,
    "dilation": 1,
    "groups": 1,
    "padding": 0,
    "output_padding": 0,
    "offset": 0,
}
DEFAULTS |= {"eps": 1e-5, "momentum": 0.1, "dropout": 0.0}


def _axis(node: ast.expr) -> tuple[Any, int] | None:
    """The variable and the axis of `x.shape[axis]`."""
    match node:
        case ast.Subscript(ast.Attribute(ast.Name() as x, "shape"), ast.Constant(int(axis))):
            return getattr(x, "variable", x.id), axis
    return None


def _shortened(items: list[ast.expr]) -> list[ast.expr]:
    """`*(a, b)` becomes `a, b`, and `x.shape[0], x.shape[1]` becomes `*x.shape[:2]`."""
    inner = [getattr(x.value, "elts", None) if isinstance(x, ast.Starred) else None for x in items]
    items = [x for own, given in zip(items, inner, strict=True) for x in given or [own]]
    first = _axis(items[0]) if items else None
    count = next(
        (at for at, x in enumerate(items) if not first or _axis(x) != (first[0], at)), len(items)
    )
    if count < 2:
        return items
    leading = ast.Subscript(items[0].value, ast.Slice(upper=ast.Constant(count)))  # type: ignore[attr-defined]
    return [ast.Starred(leading), *items[count:]]


class _Sizes(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if getattr(node.func, "attr", None) in ("reshape", "roll"):
            node.args = _shortened(node.args)
        for at, x in enumerate(node.args):
            if isinstance(x, ast.Tuple):
                x.elts = _shortened(x.elts)
                if len(x.elts) == 1 and isinstance(x.elts[0], ast.Starred):
                    node.args[at] = x.elts[0].value
        return node


def tidied(code: ast.expr) -> ast.expr:
    return _Sizes().visit(code)


def _new_axes(node: ast.expr) -> list[ast.expr] | None:
    """The entries of a subscript that only adds axes, counted from the front."""
    entries = node.elts if isinstance(node, ast.Tuple) else [node]
    return entries if {*map(ast.unparse, entries)} <= {"None", ":"} else None


class _Finish(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if (name := ast.unparse(node.func)).startswith("ops."):
            usual = {k: repr(x) for k, x in DEFAULTS.items() if k != "stride" or "conv" in name}
            node.keywords = [
                k for k in node.keywords if usual.get(k.arg or "") != ast.unparse(k.value)
            ]
            while node.args and ast.unparse(node.args[-1]) == "None":
                node.args.pop()
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.value, ast.Subscript):
            return node
        first, second = _new_axes(node.value.slice), _new_axes(node.slice)
        if not (first and second):
            return node
        joined = [x if ast.unparse(x) == "None" or not first else first.pop(0) for x in second]
        return ast.Subscript(node.value.value, ast.Tuple([*joined, *first]))


def finished(module: ast.Module) -> ast.Module:
    """Without keywords that give the default, and with one subscript for several new axes."""
    return _Finish().visit(module)


def with_shapes_named(statements: list[Statement]) -> list[Statement]:
    """A long shape that several reshapes take is worked out once."""
    uses: dict[Any, list[tuple[Statement, ast.Call]]] = defaultdict(list)
    for statement in statements:
        for call in ast.walk(statement.value):
            if isinstance(call, ast.Call) and getattr(call.func, "attr", None) == "reshape":
                shape = Statement(ast.Tuple(call.args))
                variables = (variable for _, variable in shape.references())
                uses[ast.unparse(shape.value), *variables].append((statement, call))
    statements = [*statements]
    for (text, *_), found in uses.items():
        if len(found) > 1 and len(text) > _LONGEST_REPEATED_SHAPE:
            (first, call), variable = found[0], Variable("shape")
            statements.insert(statements.index(first), Statement(ast.Tuple(call.args), (variable,)))
            for _, call in found:
                call.args = [variable()]
    return statements


def with_loops(lines: list[str], lengths: Mapping[str, int], taken: Set[str]) -> list[str]:
    """A loop wherever a value goes through a whole list, however short, and whatever its name."""
    text = "".join(f"{line}\n" for line in lines)
    entry = free_name("layer", {*taken, *re.findall(r"(?<![\w.])\w+", text)})
    for holder, count in lengths.items():
        first = rf"^(\w+) = {re.escape(holder)}\[0\]\((\w+)((?:, [\w, ]+)?)\)\n"
        found = re.search(first, text, re.MULTILINE)
        if not found or count < 2 or found[1] in found[3].split(", "):
            continue
        x, start, rest = found.groups()
        turns = [f"{x} = {holder}[{at}]({x}{rest})\n" for at in range(1, count)]
        rolled = [f"for i in range(1, {count}):\n", f"{INDENT}{x} = {holder}[i]({x}{rest})\n"]
        loop = f"{x} = {start}\n" * (x != start)
        loop += f"for {entry} in {holder}:\n{INDENT}{x} = {entry}({x}{rest})\n"
        returning = [*turns[:-1], turns[-1].replace(f"{x} =", "return", 1)]
        text = text.replace("".join([found[0], *returning]), f"{loop}return {x}\n")
        for later in turns, rolled:
            text = text.replace("".join([found[0], *later]), loop)
    return text.split("\n")[:-1]
