"""A draft as syntax with holes: the numbers and initialisers in which like layers may differ."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from isolayer.backends.codegen.classes import Draft
from isolayer.backends.codegen.methods import bound_in, hoist_helpers
from isolayer.spec.layer import Layer
from isolayer.spec.structure import methods_of, tags_of

_NUMBER = re.compile(r"(?<![\w.])(0|[1-9][0-9]{0,8})(?!\w|\.[0-9])")


@dataclass(eq=False)
class Hole:
    node: ast.expr
    value: int | float | str  # an initialiser is its code
    in_constructor: bool
    hint: str | None = None  # how the spec or a child's constructor calls it
    is_passed_on: bool = False  # to a child, or as an initialiser
    is_index: bool = False


class Template:
    def __init__(self, draft: Draft, layer: Layer, path: str) -> None:
        self.draft, self.layer, self.path = draft, layer, path
        self.functions: list[ast.FunctionDef] = ast.parse(draft.functions).body  # type: ignore[assignment]
        self.hints: dict[ast.AST, str] = {}
        self.passed_on: set[ast.AST] = set()
        self.holes: list[Hole] = []
        self.sizes: list[str] = []  # the words of its shape strings
        for function in self.functions:
            hoist_helpers(function)
        self.variables = {name for function in self.functions for name in bound_in(function)}

    def references(self) -> Iterator[tuple[ast.FunctionDef, ast.AST, int]]:
        """Each name of a child's class, or the call of it, with the number of its draft."""
        for function in self.functions:
            for node in ast.walk(function):
                name = getattr(node, "func", None) if function is self.functions[0] else node
                if isinstance(name, ast.Name) and (at := re.fullmatch(r"__draft_(\d+)__", name.id)):
                    yield function, node, int(at[1])

    def skeleton(self) -> str:
        """Finds the holes, and gives the rest as text to compare."""
        parts = []
        for function in self.functions:
            for node in ast.walk(function):
                if isinstance(node, ast.Call):
                    self._read_call(node, function.name)
            heading = [function.args, function.returns, *function.decorator_list]
            parts += [function.name, *(ast.dump(each) for each in heading if each)]
            parts.append(self._described(function.body, function is self.functions[0]))
        return "\n".join(parts)

    def _read_call(self, call: ast.Call, method: str) -> None:
        match ast.unparse(call.func) if isinstance(call.func, ast.Attribute) else None, call.args:
            case "setup.trainable" | "setup.buffer", [ast.Constant(str(name)), shape, initial, *_]:
                tag = tags_of(self.layer)[name]
                self._hint(shape, tag.shape if tag else "")
                self.hints[initial] = f"initial_{name}"
                self.passed_on.add(initial)
            case "iso.accept" | "iso.broadcastable", [_, ast.Constant(str(name)), _, shape, *_]:
                self._hint(shape, self._shape_of(method, name))
            case "iso.require", [_, _, ast.Constant(str(message))]:
                # Its numbers may differ too.
                parts = enumerate(_NUMBER.split(message))
                call.args[2] = ast.JoinedStr(
                    [
                        ast.FormattedValue(ast.Constant(int(part)), -1)
                        if at % 2
                        else ast.Constant(part)
                        for at, part in parts
                    ]
                )

    def _shape_of(self, name: str, argument: str) -> str:
        """The shape string of an argument, or "" if the method has none."""
        method = methods_of(self.layer).get(name)
        declared = method.shape_strings(self.layer).values() if method else ()
        shapes = {path: text for _, texts in declared for path, text in texts.items()}
        return re.sub(r"(broadcast\s+)?\w+\[|[\]?]", "", shapes.get(argument, ""))

    def _hint(self, shape: ast.expr, text: str) -> None:
        words = re.sub(r"\s*([-+*/%]+)\s*", r"\1", text).split()
        self.sizes += words
        # From the end, since a first word may stand for several axes.
        self.hints.update(zip(getattr(shape, "elts", [])[::-1], words[::-1], strict=False))

    def _described(self, node: object, in_constructor: bool, is_index: bool = False) -> str:
        if isinstance(node, list):
            return f"[{','.join(self._described(each, in_constructor, is_index) for each in node)}]"
        if not isinstance(node, ast.AST):
            return repr(node)
        value = node.value if isinstance(node, ast.Constant) else None
        is_passed_on = node in self.passed_on
        if is_passed_on and ast.unparse(node).startswith(("init.", "iso.GIVEN")):
            value = ast.unparse(node)
        elif type(value) not in (int, float):
            is_range = getattr(getattr(node, "func", None), "id", None) == "range"
            fields = (
                self._described(x, in_constructor, is_range or name == "slice")
                for name, x in ast.iter_fields(node)
            )
            return f"{type(node).__name__}({','.join(fields)})"
        hole = Hole(node, value, in_constructor, self.hints.get(node), is_passed_on, is_index)  # type: ignore[arg-type]
        self.holes.append(hole)
        return type(value).__name__
