"""Turns one statement for each node into code for people: nested, and with the spec's names."""

from __future__ import annotations

import ast
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass

from isolayer.backends.codegen.loops import Line, rolled
from isolayer.backends.codegen.syntax import indented, is_name, unparse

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
class Function:
    """A nested function, which is defined just before the statement that uses it."""

    variable: Variable
    arguments: list[Variable]
    statements: list[Statement]

    def captured(self) -> set[Variable]:
        own = {*self.arguments, *(v for s in self.statements for v in s.defined())}
        used = {v for s in self.statements for v in (*s.captured(), *dict(s.references()).values())}
        return used - own

    def lines(self, taken: Set[str], lengths: Mapping[str, int]) -> list[str]:
        taken = {*taken, self.variable.name, *(variable.name for variable in self.captured())}
        names: set[str] = set()
        for argument in self.arguments:
            argument.name = next(n for n in _spellings(argument) if n not in taken | names)
            names.add(argument.name)
        heading = f"def {self.variable.name}({', '.join(v.name for v in self.arguments)}):"
        return [heading, *indented(render(self.statements, self.arguments, taken, lengths))]


@dataclass(eq=False)
class Statement:
    value: ast.expr
    targets: tuple[Variable, ...] = ()
    unpacks: bool = False
    has_effect: bool = False
    prefix: str = ""  # "return ", or an assignment to a field
    functions: tuple[Function, ...] = ()
    layout: str | None = None  # of targets that are nested, with `{}` for each

    def opening(self) -> str:
        """What stands before the value."""
        if self.layout and self.targets:
            return f"{self.layout.format(*(target.name for target in self.targets))} = "
        names = ", ".join(target.name for target in self.targets)
        if self.unpacks and len(self.targets) == 1:
            return f"{names}, = "
        return f"{names} = " if names else self.prefix

    def defined(self) -> list[Variable]:
        return [*(function.variable for function in self.functions), *self.targets]

    def captured(self) -> set[Variable]:
        return {variable for function in self.functions for variable in function.captured()}

    def references(self) -> Iterator[tuple[ast.Name, Variable]]:
        for node in ast.walk(self.value):
            if isinstance(node, ast.Name) and hasattr(node, "variable"):
                yield node, node.variable


def render(
    statements: list[Statement],
    arguments: list[Variable],
    taken: Set[str],
    lengths: Mapping[str, int],
) -> list[str]:
    """A line for each statement. `lengths` has those of the layer's lists, by their code."""
    statements = _nested(statements)
    _choose_names(statements, arguments, taken)
    variables = [*arguments, *(v for s in statements for v in (*s.defined(), *s.captured()))]
    variables += [variable for s in statements for _, variable in s.references()]
    in_use = {*taken, *(variable.name for variable in variables)}
    lines: list[str] = []
    waiting: list[Line] = []
    for statement in statements:
        if statement.functions:
            lines += rolled(waiting, lengths, in_use)
            lines += [line for each in statement.functions for line in each.lines(taken, lengths)]
            waiting = []
        for node, variable in statement.references():
            node.id = variable.name
        waiting.append(Line(statement.opening(), statement.value, lengths))
    return [*lines, *rolled(waiting, lengths, in_use)]


class _Inliner(ast.NodeTransformer):
    def __init__(self, variable: Variable, value: ast.expr) -> None:
        self._variable, self._value = variable, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._value if getattr(node, "variable", None) is self._variable else node


def _nested(statements: list[Statement]) -> list[Statement]:
    """Moves each value that is used once into its use, but never across an assignment."""
    uses = Counter(variable for s in statements for _, variable in s.references())
    uses.update(variable for s in statements for variable in s.captured())
    movable: dict[Variable, Statement] = {}
    moved = set()
    for statement in statements:
        for node, variable in list(statement.references()):
            source = movable.get(variable)
            if source is None:
                continue
            is_returned = node is statement.value and statement.prefix == "return "
            may_move = not (variable.is_wanted or source.has_effect)
            if is_returned or (may_move and _fits_into(statement, source, node)):
                statement.value = _Inliner(variable, source.value).visit(statement.value)
                moved.add(source)
        if statement.has_effect:
            movable.clear()
        if (
            len(statement.targets) == 1
            and not (statement.unpacks or statement.functions)
            and uses[statement.targets[0]] == 1
        ):
            movable[statement.targets[0]] = statement
    return [statement for statement in statements if statement not in moved]


def _fits_into(statement: Statement, source: Statement, use: ast.Name) -> bool:
    length = len(unparse(statement.value)) + len(unparse(source.value)) - len(use.id)
    return length <= _LONGEST_NESTING or isinstance(source.value, ast.Subscript)


def _choose_names(statements: list[Statement], arguments: list[Variable], taken: Set[str]) -> None:
    """Gives each variable the name it wishes for, unless another still needs that name."""
    last_use = {v: index for index, s in enumerate(statements) for _, v in s.references()}
    # A nested function may run after the method has returned, as a gradient does.
    last_use |= {v: len(statements) for s in statements for v in s.captured()}
    holders = {argument.name: argument for argument in arguments}

    def choose(variable: Variable, done_by: int) -> None:
        for name in _spellings(variable):
            is_held = name in holders and last_use.get(holders[name], -1) > done_by
            if name not in taken and not is_held:
                variable.name, holders[name] = name, variable
                return

    for index, statement in enumerate(statements):
        for function in statement.functions:
            choose(function.variable, index - 1)
        for target in statement.targets:
            if target in last_use:
                choose(target, index)
            else:
                target.name = "_"
        if all(target.name == "_" for target in statement.targets):
            statement.targets = ()


def _spellings(variable: Variable) -> Iterator[str]:
    wish = variable.name if is_name(variable.name) and variable.name != "_" else "value"
    return itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count(2)))
