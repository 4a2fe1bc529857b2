"""One class for a family of layers whose code differs only in its numbers.

Each number that varies becomes an argument of the constructor: a static field that has its value
in every member, an expression of such fields, or else an argument of its own. Nothing is guessed,
since whatever replaces a number equals it for every layer that the file makes.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.methods import bound_in
from isolayer.backends.codegen.syntax import expression, is_name, literal
from isolayer.backends.codegen.templates import Hole, Template
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.patterns import field_shape
from isolayer.spec.structure import structure_of

_LARGEST_AXIS = 4  # a number up to this equals a size by chance
_MOST_EXTRAS, _LONGEST_SHAPE = 6, 8
_NAME = re.compile(r"(?!\d)[^-+*/%()\[\]\s]+")  # `\w` lacks the vowel signs of some scripts


@dataclass
class Argument:
    name: str  # in the constructor
    attribute: str | None  # under which the module keeps it
    values: list[str]  # as code, for each member
    kind: str | None
    is_size: bool = False


class Family:
    def __init__(self, members: Sequence[Template]) -> None:
        self.members, self.first = members, members[0]
        self.arguments: dict[str, Argument] = {}
        self._replacements: dict[ast.AST, tuple[str, bool]] = {}
        self._extras: dict[str, Argument] = {}  # by their values
        self._statics = [dict(member.draft.statics) for member in members]
        self._numbers = dict(self._numeric_statics())
        words = dict.fromkeys(self.first.sizes)
        self._declared = {word: found for word in words if (found := self._evaluated(word))}
        self._sizes = [
            name for name in self._numbers if name in _names_in(" ".join(self._declared))
        ]

    @property
    def is_readable(self) -> bool:
        """With many arguments that no static explains, a class for each member reads better."""
        return len(self._extras) <= _MOST_EXTRAS

    def _numeric_statics(self) -> Iterator[tuple[str, list[float]]]:
        for name in self._statics[0]:
            values = [structure_of(m.layer).statics.get(name) for m in self.members]
            if {*map(type, values)} in ({int}, {float}) and all(abs(x) < math.inf for x in values):  # type: ignore[arg-type]
                yield name, values  # type: ignore[misc]
            elif all(map(_is_shape, values)):
                for at, column in enumerate(zip(*values, strict=False)):
                    yield f"{name}[{at}]", [*column]

    def _evaluated(self, word: str) -> list[float] | None:
        """A word of a shape string, for each member."""
        names = _names_in(word)
        if not names or not all(name in self._numbers for name in names):
            return None
        try:
            rows = ({n: self._numbers[n][at] for n in names} for at in range(len(self.members)))
            return [field_shape(word, row.get)[0] for row in rows]
        except SpecError:
            return None

    def _candidates(self, names: Sequence[str]) -> Iterator[tuple[str, list[float]]]:
        """Expressions of these statics with their values, the simplest first."""
        yield from ((name, self._numbers[name]) for name in names)
        yield from self._declared.items()
        whole = {n: self._numbers[n] for n in names if type(self._numbers[n][0]) is int}
        for (name, values), factor in itertools.product(whole.items(), (2, 3, 4)):
            yield f"{factor} * {name}", [factor * x for x in values]
        for (a, left), (b, right) in itertools.permutations(whole.items(), 2):
            if min(right) > 1:
                yield f"{a} * {b}", [x * y for x, y in zip(left, right, strict=True)]
                yield f"{a} // {b}", [x // y for x, y in zip(left, right, strict=True)]

    def _explained(self, holes: Sequence[Hole]) -> str | None:
        values, hint = repr([hole.value for hole in holes]), holes[0].hint
        if hint and repr(self._evaluated(hint) or self._numbers.get(hint)) == values:
            is_constant = len({hole.value for hole in holes}) == 1
            if not (is_constant and holes[0].is_passed_on and hint not in self._sizes):
                return hint
        if len({repr(hole.value) for hole in holes}) > 1:
            found = (
                code for code, own in self._candidates([*self._numbers]) if repr(own) == values
            )
            return next(found, None)
        value = holes[0].value
        if holes[0].is_index or type(value) is not int or value <= _LARGEST_AXIS:
            return None
        large = [name for name, own in self._numbers.items() if min(own) > _LARGEST_AXIS]
        candidates = self._candidates(large if self._sizes else [])
        matches = [code for code, own in candidates if repr(own) == values]
        is_unclear = len({*matches} & {*large}) > 1
        return matches[0] if matches and not is_unclear else None

    def with_arguments(self, reserved: Set[str]) -> Family:
        """Without this, the class keeps its one member's numbers. `reserved` has attributes."""
        used: set[str] = set()
        for holes in zip(*(member.holes for member in self.members), strict=True):
            if code := self._explained(holes):
                used.update(name for name in _names_in(code) if name in self._sizes)
            elif len({repr(hole.value) for hole in holes}) > 1:
                code = self._extra(holes, reserved).name
            if code:
                self._replacements[holes[0].node] = code, holes[0].in_constructor
        for name in self._statics[0]:
            values = [statics[name] for statics in self._statics]
            is_size = name in used - {"setup"} and values != ["1" for _ in values]
            if is_size or len({*values}) > 1:
                kinds = {type(structure_of(m.layer).statics.get(name)) for m in self.members}
                kind = kinds.pop().__name__ if kinds in ({int}, {float}, {bool}, {str}) else None
                others = {*self._statics[0], *(x.name for x in self._extras.values())} - {name}
                local = free_name(name, {"setup", "range", "layer", *others})
                self.arguments[name] = Argument(local, name, values, kind, is_size)
        self.arguments |= {extra.name: extra for extra in self._extras.values()}
        return self

    def _extra(self, holes: Sequence[Hole], reserved: Set[str]) -> Argument:
        hole, key = holes[0], repr([hole.value for hole in holes])
        taken = {"setup", "range", "layer", "i", "spec", *vars(self.first.layer), *self._statics[0]}
        taken |= bound_in(self.first.functions[0])  # the counters of its loops
        taken |= {
            name.lstrip("_") for name in {*taken, *reserved, *dir(type(self.first.layer))}
        } | {x.name for x in self._extras.values()}
        if key not in self._extras:
            kind = None if isinstance(hole.value, str) else type(hole.value).__name__
            # Its attribute gets an underscore, and Python would mangle a name with two.
            wish = (hole.hint or "").lstrip("_") if hole.is_passed_on else ""
            name = free_name(
                wish if is_name(wish) else "size" if kind == "int" else "factor", taken
            )
            values = [x.value if isinstance(x.value, str) else literal(x.value) for x in holes]
            self._extras[key] = Argument(name, None, values, kind)
        extra = self._extras[key]
        if not hole.is_passed_on:
            extra.attribute = f"_{extra.name}"
        return extra

    def call_arguments(self, member: Template) -> Iterator[tuple[Argument, bool, ast.expr]]:
        """For making one member: each argument, whether it goes by position, and its value."""
        at = self.members.index(member)
        for argument in self._in_order():
            yield argument, argument.is_size, expression(argument.values[at])

    def _in_order(self) -> list[Argument]:
        return sorted(self.arguments.values(), key=lambda argument: not argument.is_size)

    def body(self) -> list[ast.stmt]:
        """The attributes and the functions of the class."""
        lines = [f"{name} = {code}" for name, code in self._attributes()]
        if self.first.draft.other_statics:
            lines.append(f"_other_statics = {literal(self.first.draft.other_statics)}")
        lines += self.first.draft.paths
        filler = _Filler(self._replacements, self.arguments)
        constructor, *methods = self.first.functions
        for function in self.first.functions:
            filler.visit(function)
        start = next(node for node in ast.walk(constructor.body[0]) if isinstance(node, ast.Call))
        for argument in self._in_order():
            kind = ast.Name(argument.kind) if argument.kind else None
            constructor.args.args.append(ast.arg(argument.name, kind))
            if argument.attribute:
                kept = ast.keyword(argument.attribute, ast.Name(argument.name))
                start.keywords.append(kept)
        return [*ast.parse("\n".join(lines)).body, constructor, *methods]

    def _attributes(self) -> Iterator[tuple[str, str]]:
        kinds = {x.attribute: x.kind for x in self.arguments.values() if x.attribute}
        for name in {**self._statics[0], **kinds}:
            if name not in kinds:
                yield name, self._statics[0][name]
            elif kinds[name] is None or kinds[name] in self._statics[0]:  # as `str` may be
                yield name, "iso.Static()"
            else:
                yield name, f"iso.Static[{kinds[name]}]()"


def _is_shape(value: object) -> bool:
    """Not a table: every pair of its entries would be tried for every number in the code."""
    return type(value) is tuple and len(value) <= _LONGEST_SHAPE and {*map(type, value)} == {int}


def _names_in(code: str) -> list[str]:
    return _NAME.findall(code)


class _Filler(ast.NodeTransformer):
    def __init__(
        self, replacements: Mapping[ast.AST, tuple[str, bool]], arguments: Mapping[str, Argument]
    ) -> None:
        self._replacements, self._arguments = replacements, arguments

    def visit(self, node: ast.AST) -> ast.AST:
        if node not in self._replacements:
            return self.generic_visit(node)
        code, in_constructor = self._replacements[node]

        def access(found: re.Match[str]) -> str:
            argument = self._arguments.get(found[0])
            if argument and in_constructor:
                return argument.name
            return f"self.{argument.attribute if argument else found[0]}"

        return expression(_NAME.sub(access, code))
