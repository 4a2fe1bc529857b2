"""Turns one statement for each node into code for people: nested, and with the spec's names."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import dataclass

from isolayer.backends.printing.syntax import is_name, unparse, wrapped

_LONGEST_NESTING = 80


@dataclass(eq=False)
class Variable:
    name: str  # a wish, until `_choose_names`
    is_wanted: bool = False  # the spec named it, so it stays a variable even if it is used once

    def __call__(self) -> ast.expr:
        node = ast.Name(self.name)
        node.variable = self  # type: ignore[attr-defined]
        return node


@dataclass(eq=False)
class Statement:
    value: ast.expr
    targets: tuple[Variable, ...] = ()
    unpacks: bool = False
    has_effect: bool = False
    prefix: str = ""  # "return ", or an assignment to a field

    def references(self) -> Iterator[tuple[ast.Name, Variable]]:
        for node in ast.walk(self.value):
            if isinstance(node, ast.Name) and hasattr(node, "variable"):
                yield node, node.variable


def render(
    statements: list[Statement], arguments: list[Variable], taken: Set[str], width: int
) -> list[str]:
    statements = _nested(statements)
    _choose_names(statements, arguments, taken)
    lines = []
    for statement in statements:
        for node, variable in statement.references():
            node.id = variable.name
        names = [target.name for target in statement.targets]
        left = ", ".join(names) + "," * (statement.unpacks and len(names) == 1)
        prefix = f"{left} = " if names else statement.prefix
        if isinstance(statement.value, ast.Tuple) and len(statement.value.elts) > 1:
            bare = prefix + ", ".join(map(unparse, statement.value.elts))
            if len(bare) <= width:
                lines.append(bare)
                continue
        lines += wrapped(prefix, statement.value, width)
    return lines


class _Inliner(ast.NodeTransformer):
    def __init__(self, variable: Variable, value: ast.expr) -> None:
        self._variable, self._value = variable, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if getattr(node, "variable", None) is self._variable else node


def _nested(statements: list[Statement]) -> list[Statement]:
    """Moves each value that is used once into its use, but never across an assignment."""
    uses = Counter(variable for s in statements for _, variable in s.references())
    movable: dict[Variable, Statement] = {}
    moved = set()
    for statement in statements:
        for node, variable in list(statement.references()):
            source = movable.get(variable)
            if source is None:
                continue
            is_returned = node is statement.value and statement.prefix == "return "
            length = len(unparse(statement.value)) + len(unparse(source.value)) - len(node.id)
            is_short = length <= _LONGEST_NESTING or isinstance(source.value, ast.Subscript)
            if is_returned or (is_short and not variable.is_wanted and not source.has_effect):
                statement.value = _Inliner(variable, source.value).visit(statement.value)
                moved.add(source)
        if statement.has_effect:
            movable.clear()
        if (
            len(statement.targets) == 1
            and not statement.unpacks
            and uses[statement.targets[0]] == 1
        ):
            movable[statement.targets[0]] = statement
    return [statement for statement in statements if statement not in moved]


def _choose_names(statements: list[Statement], arguments: list[Variable], taken: Set[str]) -> None:
    """Gives each variable the name it wishes for, unless another still needs that name."""
    last_use = {v: index for index, s in enumerate(statements) for _, v in s.references()}
    holders = {argument.name: argument for argument in arguments}
    for index, statement in enumerate(statements):
        for target in statement.targets:
            if target not in last_use:
                target.name = "_"
                continue
            wish = target.name if is_name(target.name) else "value"
            for name in itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count(2))):
                if name not in taken and (
                    name not in holders or last_use.get(holders[name], 0) <= index
                ):
                    target.name, holders[name] = name, target
                    break
        if all(target.name == "_" for target in statement.targets):
            statement.targets = ()
