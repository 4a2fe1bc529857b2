"""Builds Python syntax. Text from a spec enters it only as a literal or a checked name."""

import ast
import functools
import json
import keyword
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

LINE_LENGTH = 100
INDENT = "    "
Binding = Callable[[], ast.expr]


def is_name(text: str) -> bool:
    is_normal = unicodedata.normalize("NFKC", text) == text
    return text.isidentifier() and is_normal and not keyword.iskeyword(text)


def literal(value: Any) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    return repr(value)


def docstring(text: str) -> list[str]:
    def escaped(character: str) -> str:
        is_plain = character.isprintable() and character != "\\"
        return character if is_plain else repr(character)[1:-1]

    lines = ["".join(map(escaped, line)).replace('"""', r"\"\"\"") for line in text.split("\n")]
    if len(lines) == 1 and not lines[0].endswith('"'):
        return [f'"""{lines[0]}"""']
    return [f'"""{lines[0]}', *lines[1:], '"""']


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Filler(ast.NodeTransformer):
    def __init__(
        self, bindings: Mapping[str, Binding], drops_off: bool, macros: Mapping[str, Any]
    ) -> None:
        self._bindings, self._drops_off, self._macros = bindings, drops_off, macros

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._bindings[node.id]() if node.id in self._bindings else node

    def visit_Call(self, node: ast.Call) -> Any:
        if isinstance(node.func, ast.Name) and node.func.id in self._macros:
            return self._macros[node.func.id](ast.unparse(node.args[0]))
        bound = [k for k in node.keywords if getattr(k.value, "id", None) in self._bindings]
        self.generic_visit(node)
        if self._drops_off:
            node.keywords = [k for k in node.keywords if k not in bound or not _is_off(k.value)]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        own = [each for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
        self.generic_visit(node.args)  # its defaults
        node.body = self._inside(each.arg for each in own).visit(node.body)
        for each in own:
            each.arg = f"_{each.arg}" if each.arg in self._bindings else each.arg
        return node

    def visit_ListComp(self, node: Any) -> Any:
        first = node.generators[0]
        items, first.iter = self.visit(first.iter), ast.Constant(None)
        targets = (each for loop in node.generators for each in ast.walk(loop.target))
        self._inside(each.id for each in targets if isinstance(each, ast.Name)).generic_visit(node)
        first.iter = items
        return node

    visit_GeneratorExp = visit_SetComp = visit_DictComp = visit_ListComp

    def _inside(self, names: Iterable[str]) -> "_Filler":
        """For a scope with variables of its own, which may be named like operands."""
        own = {n: functools.partial(ast.Name, f"_{n}") for n in names if n in self._bindings}
        return _Filler({**self._bindings, **own}, self._drops_off, self._macros)


def _is_off(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and (node.value is None or node.value is False)


def fill(
    spelling: str, bindings: Mapping[str, Binding], drops_off: bool = True, **macros: Any
) -> Any:
    """A spelling with its names replaced. `drops_off` omits keywords bound to None or False."""
    [statement] = ast.parse(spelling).body
    filled = _Filler(bindings, drops_off, macros).visit(statement)
    return filled.value if isinstance(filled, ast.Expr) else filled


class _Unparser(ast.NodeTransformer):
    """Prefers double quotes, as formatters do."""

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return ast.Name(literal(node.value)) if isinstance(node.value, str) else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts = [
            getattr(p, "value", p) if isinstance(p, ast.FormattedValue) else p for p in node.values
        ]
        # A variable may yet be renamed, which its text would not follow.
        if any(hasattr(each, "variable") for each in ast.walk(node)) or any(
            getattr(p, "format_spec", None) or getattr(p, "conversion", -1) != -1
            for p in node.values
        ):
            return node  # from a user's spelling
        return ast.Name(f_string([p.value if isinstance(p, ast.Constant) else p for p in parts]))


def f_string(parts: Sequence[object]) -> str:
    """Each part is an expression to put in, or else stands for itself."""
    if not any(isinstance(part, ast.expr) for part in parts):
        return literal("".join(map(str, parts)))
    texts = (
        f"{{{ast.unparse(part)}}}"
        if isinstance(part, ast.expr)
        else str(part).replace("{", "{{").replace("}", "}}")
        for part in parts
    )
    return "f" + literal("".join(texts))


def unparse(node: ast.AST) -> str:
    return ast.unparse(_Unparser().visit(node))


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else "" for line in lines]


def bracketed(opening: str, items: Sequence[str], closing: str, width: int) -> list[str]:
    """On one line if that fits, then with the items on one line, then with a line for each."""
    joined = ", ".join(items)
    if len(opening + joined + closing) <= width:
        return [opening + joined + closing]
    inner = [joined] if len(INDENT + joined) <= width else [f"{item}," for item in items]
    return [opening, *indented(inner), closing]
