"""Reads isolayer's own modules as text: importing a runtime would import its framework."""

import ast
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

_FUNCTIONS = ast.FunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Definition(NamedTuple):
    module: str
    name: str


class Import(NamedTuple):
    """Of something outside isolayer. With no `member`, it is the module itself."""

    module: str
    member: str | None
    name: str


Symbol: TypeAlias = Definition | Import


class Source:
    def __init__(self, module: str) -> None:
        self.module = module
        self.lines = _file(module).read_text("utf-8").splitlines()
        self.statements = ast.parse("\n".join(self.lines)).body
        self._imports: dict[str, tuple[str, str | None]] = {}
        self.definitions: dict[str, ast.stmt] = {}
        for statement in self.statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                origin = getattr(statement, "module", None)
                for alias in statement.names:
                    place = (origin, alias.name) if origin else (alias.name, None)
                    self._imports[alias.asname or alias.name] = place
            else:
                self.definitions |= dict.fromkeys(defined_by(statement), statement)

    def find(self, name: str) -> "Symbol | Source | None":
        """What a global name stands for; None for a builtin."""
        if name not in self._imports:
            return Definition(self.module, name) if name in self.definitions else None
        module, member = self._imports[name]
        if module.partition(".")[0] != "isolayer" or not member:
            return Import(module, member, name)
        return _submodule(module, member) or source_of(module).find(member)

    @functools.cached_property
    def depth(self) -> int:
        """More than that of every module of ours that it imports."""
        ours = ((m, member) for m, member in self._imports.values() if m.startswith("isolayer."))
        return 1 + max(
            ((_submodule(*each) or source_of(each[0])).depth for each in ours), default=0
        )


source_of = functools.cache(Source)


def _submodule(package: str, name: str | None) -> Source | None:
    is_one = _file(package).name == "__init__.py" and _file(f"{package}.{name}").exists()
    return source_of(f"{package}.{name}") if is_one else None


def _file(module: str) -> Path:
    _, part, *rest = module.split(".")
    found = importlib.util.find_spec(f"isolayer.{part}")
    assert found and found.origin
    path = Path(found.origin).parent.joinpath(*rest)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    return [*_bound(statement)] if isinstance(statement, ast.Assign | ast.AnnAssign) else []


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a scope binds, apart from those of the scopes inside it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            yield child.id
        elif isinstance(child, ast.arg):
            yield child.arg
        elif isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child.name
        elif not isinstance(child, _FUNCTIONS | _COMPREHENSIONS):
            yield from _bound(child)


class Use(NamedTuple):
    node: ast.Name | ast.Attribute
    symbol: Symbol
    hidden: frozenset[str]  # local names, which could not stand for it here


def uses(source: Source, node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[Use]:
    """Each mention of a global, with `module.name` as one."""
    if isinstance(node, ast.ClassDef):  # an attribute may be named as a global is
        attributes = [t for s in node.body if isinstance(s, ast.Assign) for t in s.targets]
        for child in ast.iter_child_nodes(node):
            yield from (use for use in uses(source, child, local) if use.node not in attributes)
        return
    root = node.value if isinstance(node, ast.Attribute) else node
    found = source.find(root.id) if isinstance(root, ast.Name) and root.id not in local else None
    if isinstance(node, ast.Attribute) and isinstance(found, Source):
        found = found.find(node.attr)
    elif not isinstance(node, ast.Name):
        found = None
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(found, Definition | Import):
        yield Use(node, found, local)
        return
    inner = local | {*_bound(node)} if isinstance(node, _FUNCTIONS | _COMPREHENSIONS) else local
    for child in ast.iter_child_nodes(node):
        # Annotations, defaults and decorators are read outside the function.
        is_outside = isinstance(node, ast.FunctionDef) and child not in node.body
        yield from uses(source, child, local if is_outside else inner)
