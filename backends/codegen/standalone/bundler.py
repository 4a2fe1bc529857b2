"""Copies into a generated file the parts of isolayer that it uses, from their one source."""

import ast
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from isolayer.backends.codegen.standalone.sources import (
    Definition,
    Import,
    Source,
    Symbol,
    Use,
    defined_by,
    source_of,
    uses,
)
from isolayer.backends.codegen.syntax import LINE_LENGTH, bracketed

_SUBSTITUTES = "isolayer.backends.codegen.standalone.substitutes"
_EXAMPLE = re.compile(r'\n\n +>>> .*?(?=""")', re.DOTALL)
_NAMESPACE = Import("types", "SimpleNamespace", "SimpleNamespace")


def bundle(
    code: str, imports: Iterable[str], modules: Mapping[str, str], taken: Collection[str]
) -> tuple[str, str]:
    """The imports and the definitions that `code` needs before it.

    `imports` are its own lines, and `modules` are ours, by the name under which it uses each.
    """
    nodes = [*ast.walk(ast.parse(code))]
    reads = {(n.value.id, n.attr) for n in nodes if _is_attribute_of(n, modules)}  # type: ignore[attr-defined]
    own = [_parsed(line) for line in imports]
    made = _Bundle(own, {*taken, *modules} - {each.name for each in own})
    members = {key: made.add(source_of(modules[key[0]]).find(key[1])) for key in sorted(reads)}
    made.add(_NAMESPACE)
    made.name_symbols()
    blocks = made.definitions()
    for alias, keys in itertools.groupby(members, lambda key: key[0]):
        items = [f"{key[1]}={made.names[members[key]]}" for key in keys]
        opening = f"{alias} = {made.names[_NAMESPACE]}("
        blocks.append("\n".join(bracketed(opening, items, ")", LINE_LENGTH)))
    return made.imports(), "\n\n\n".join(blocks)


def _is_attribute_of(node: ast.AST, names: Collection[str]) -> bool:
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in names


def _parsed(line: str) -> Import:
    [statement] = ast.parse(line).body
    [alias], origin = statement.names, getattr(statement, "module", None)  # type: ignore[attr-defined]
    return Import(origin or alias.name, alias.name if origin else None, alias.asname or alias.name)


class _Bundle:
    def __init__(self, imports: list[Import], taken: set[str]) -> None:
        self._taken = taken
        self._hidden: dict[Symbol, set[str]] = {symbol: set() for symbol in imports}
        self._seen: set[ast.stmt] = set()
        self._statements: list[tuple[Source, ast.stmt, list[Use]]] = []
        self.names: dict[Symbol, str] = {}

    def add(self, symbol: Symbol | Source | None) -> Symbol:
        assert isinstance(symbol, Definition | Import), symbol
        if isinstance(symbol, Definition) and symbol.name in source_of(_SUBSTITUTES).definitions:
            symbol = symbol._replace(module=_SUBSTITUTES)
        self._hidden.setdefault(symbol, set())
        if isinstance(symbol, Definition):
            source = source_of(symbol.module)
            self._add_statement(source, source.definitions[symbol.name])
            for statement in source.statements:
                if _extends(statement, symbol.name):
                    self._add_statement(source, statement)
        return symbol

    def _add_statement(self, source: Source, statement: ast.stmt) -> None:
        if statement not in self._seen:
            self._seen.add(statement)
            for name in defined_by(statement):
                self._hidden.setdefault(Definition(source.module, name), set())
            found = [use._replace(symbol=self.add(use.symbol)) for use in uses(source, statement)]
            for use in found:
                self._hidden[use.symbol] |= use.hidden
            self._statements.append((source, statement, found))

    def name_symbols(self) -> None:
        for symbol, hidden in self._hidden.items():
            longer = f"{symbol.module.rpartition('.')[2]}_{symbol.name.lstrip('_')}"
            wishes = itertools.chain(
                [symbol.name, longer], (f"{longer}_{n}" for n in itertools.count(2))
            )
            self.names[symbol] = next(w for w in wishes if w not in self._taken and w not in hidden)
            self._taken.add(self.names[symbol])

    def imports(self) -> str:
        plain, members = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for symbol, name in self.names.items():
            if isinstance(symbol, Import):
                real = symbol.member or symbol.module
                group = members if symbol.member else plain
                group[symbol.module].append(real if real == name else f"{real} as {name}")
        lines = [(m, f"import {each}") for m in sorted(plain) for each in plain[m]]
        lines += [(m, f"from {m} import {', '.join(sorted(members[m]))}") for m in sorted(members)]
        groups = (
            [line for m, line in lines if (m.partition(".")[0] in sys.stdlib_module_names) == first]
            for first in (True, False)
        )
        return "\n\n".join("\n".join(group) for group in groups)

    def definitions(self) -> list[str]:
        blocks: list[str] = []
        # As they run when the modules are imported.
        order = sorted(self._statements, key=lambda s: (s[0].depth, s[0].module, s[1].lineno))
        for source, statement, found in order:
            text = self._text(source, statement, found)
            is_short = "\n" not in text and blocks and not re.search(r"^\s", blocks[-1], re.M)
            blocks += [f"{blocks.pop()}\n{text}" if is_short else text]
        return blocks

    def _text(self, source: Source, statement: ast.stmt, found: list[Use]) -> str:
        lines = [line.encode() for line in source.lines]  # the parser counts columns in bytes
        for node, symbol, _ in sorted(found, key=lambda use: -use.node.col_offset):
            line, name = lines[node.lineno - 1], self.names[symbol].encode()
            lines[node.lineno - 1] = line[: node.col_offset] + name + line[node.end_col_offset :]
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            new = self.names[Definition(source.module, statement.name)]
            at = statement.lineno - 1
            lines[at] = re.sub(rb"(?<= )\w+", new.encode(), lines[at], count=1)
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        while lines[first - 2].startswith(b"#"):
            first -= 1
        text = b"\n".join(lines[first - 1 : statement.end_lineno]).decode()
        return _EXAMPLE.sub("", text)  # it would need isolayer


def _extends(statement: ast.stmt, name: str) -> bool:
    """Whether it registers something with `name`, as `@name.defjvp` or `name.register(...)` do."""
    heads = getattr(statement, "decorator_list", None) or [getattr(statement, "value", None)]
    is_registration = isinstance(statement, ast.FunctionDef | ast.Expr)
    return is_registration and any(
        _is_attribute_of(getattr(head, "func", head), [name]) for head in heads if head
    )
