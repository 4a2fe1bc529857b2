"""Sizes, which PyTorch has as SymPy's expressions, as a spec's arithmetic."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

_OPERATORS = {
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "{} // {}"),
    **dict.fromkeys(["Mod", "PythonMod"], "{} % {}"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "{} / {}"),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], "{} ** {}"),
    "ToFloat": "{}",
    "Identity": "{}",
    "OpaqueUnaryFn_sqrt": "{} ** 0.5",
}
_FACTORS = 1, 2, 3, 4, 8, 64, 1000, 2**20
_RELATIONS = {"==", "!=", "<", "<=", ">", ">="}


class UnknownSizeError(Exception):
    """No tensor at hand has it, or a spec's sizes have no such function."""


class Limits:
    """What the captured graphs assume of the arguments' sizes."""

    def __init__(self, example: Mapping[Any, int]) -> None:
        self.example = example  # by symbol
        self.conditions: dict[Any, bool] = {}  # each with whether the author's code asked it
        self.equal: dict[Any, Any] = {}  # the symbols that stand for others, or for numbers

    def settled(self, expression: Any) -> Any:
        """With the example's choice in place of each `max` and `min`, and that as a limit."""
        if not isinstance(expression, sympy.Basic):
            return expression
        if not expression.args:
            return self.equal.get(
                expression, int(expression) if expression.is_Integer else expression
            )
        parts = [*map(self.settled, expression.args)]
        kind = type(expression).__name__
        if kind not in ("Max", "Min"):
            return expression if parts == [*expression.args] else expression.func(*parts)
        chosen = (max if kind == "Max" else min)(
            parts,
            key=lambda part: (
                sympy.sympify(part).subs(self.example),
                isinstance(part, int) == (kind == "Min"),
            ),
        )
        for part in parts:
            self.add((sympy.Ge if kind == "Max" else sympy.Le)(chosen, part), is_authors=False)
        return chosen

    def fix(self, sizes: Iterable[Any]) -> None:
        """From now on these are as in the example."""
        for size in sizes:
            for symbol in getattr(size, "free_symbols", ()):
                self.identify(symbol, self.example[symbol])

    def identify(self, size: Any, other: Any) -> None:
        """From now on `other` stands for the symbol `size`."""
        size, other = self.settled(size), self.settled(other)
        if isinstance(size, sympy.Symbol) and size != other:
            self.equal = {x: other if y == size else y for x, y in self.equal.items()}
            self.equal[size] = other
            earlier, self.conditions = self.conditions, {}
            for condition, is_authors in earlier.items():
                self._keep(self.settled(condition), is_authors)

    def _keep(self, condition: Any, is_authors: bool) -> None:
        if getattr(condition, "free_symbols", None):
            self.conditions[condition] = is_authors or self.conditions.get(condition, False)

    def add(self, condition: Any, is_authors: bool) -> None:
        """PyTorch's own code also asks about strides and sizes of 1, which change no result."""
        if not getattr(condition, "free_symbols", None):
            return
        if not is_authors and (isinstance(condition, sympy.Ne) or _only_excludes_one(condition)):
            return
        if isinstance(condition, sympy.And):
            for part in condition.args:
                self.add(part, is_authors)
        elif isinstance(condition, sympy.Or):
            self.add(next(x for x in condition.args if x.subs(self.example)), is_authors)
        else:
            condition = self.settled(condition)
            if is_authors or not _only_excludes_one(condition):
                self._keep(condition, is_authors)

    def drop_implied(self) -> None:
        """PyTorch's own code asks much that follows from the rest, but that SymPy cannot prove.

        Such a condition goes if it holds at each of many sizes at which the rest do. A size that
        has only one value left is fixed.
        """
        symbols = sorted({x for each in self.conditions for x in each.free_symbols}, key=str)
        points = np.array([*_around([self.example[x] for x in symbols])], object)
        holds = {x: _where_it_holds(x, symbols, points) for x in self.conditions}
        holds = {x: found for x, found in holds.items() if found.any()}
        for condition in sorted(holds, key=lambda x: -len(str(x))):
            rest = np.all(
                [np.ones(len(points)), *(y for x, y in holds.items() if x != condition)], 0
            )
            if not self.conditions[condition] and holds[condition][rest].all():
                del self.conditions[condition], holds[condition]
        for at, symbol in enumerate(symbols):
            own = [found for x, found in holds.items() if x.free_symbols == {symbol}]
            if own and len({*points[np.all(own, 0), at]}) == 1:
                self.fix([symbol])

    def tests(self, names: Mapping[Any, str]) -> Iterator[Any]:
        """A condition that a spec cannot state fixes its sizes instead."""
        for condition in [*self.conditions]:
            try:
                if getattr(condition, "rel_op", None) not in _RELATIONS:
                    raise UnknownSizeError
                code_of(condition.lhs - condition.rhs, names)
                yield condition
            except UnknownSizeError:
                for symbol in sorted(condition.free_symbols, key=str):
                    yield sympy.Eq(symbol, self.example[symbol])


def _around(example: Sequence[int]) -> Iterator[list[int]]:
    """Sizes that differ from the example in one place, in two, or in all."""
    choices = [
        sorted({*range(2, 66), *range(max(n - 8, 2), n + 9), *(n * k for k in _FACTORS)})
        for n in example
    ]
    generator = random.Random(0)
    for at, own in enumerate(choices):
        yield from ([*example[:at], n, *example[at + 1 :]] for n in own)
    for turn in range(600):
        share = 0.5 if turn % 2 else 1
        yield [
            generator.choice(own) if generator.random() < share else n
            for n, own in zip(example, choices, strict=True)
        ]
    yield from ([n * k for n in example] for k in _FACTORS)


def _where_it_holds(condition: Any, symbols: Sequence[Any], points: Any) -> Any:
    """As far as a spec can state it."""
    names = {symbol: f"size[{at}]" for at, symbol in enumerate(symbols)}
    try:
        sides = [code_of(side, names) for side in condition.args]
        test = compile(f" {condition.rel_op} ".join(sides), "<limit>", "eval")
    except (UnknownSizeError, AttributeError):
        return np.zeros(len(points), bool)

    def holds(size: Any) -> bool:
        try:
            return bool(eval(test, {"size": size}))
        except ZeroDivisionError:
            return False

    return np.array([*map(holds, points)])


def _only_excludes_one(condition: Any) -> bool:
    if not isinstance(condition, sympy.core.relational.Relational) or condition.rel_op in (
        "==",
        "!=",
    ):
        return False
    is_strict = condition.rel_op in ("<", ">")
    if condition.lts.is_number:
        return bool(condition.lts <= 2 - is_strict)
    # Strides are compared, as in `width < width * height`.
    factors = sympy.cancel(condition.gts / condition.lts)
    return not factors.is_number and sympy.denom(factors) == 1


def code_of(size: Any, known: Mapping[Any, str]) -> str:
    """`known` has the code of some expressions. Brackets may be more than needed."""
    size = sympy.sympify(size)
    if size.is_number:
        return f"({int(size) if size.is_Integer else float(size)})"
    if size in known:
        return known[size]
    for whole, code in known.items():
        if (gap := size - whole).is_Integer:
            return f"({code} {'+' if gap > 0 else '-'} {abs(gap)})"
        if (ratio := size / whole).is_Rational and not whole.is_Symbol:
            return _scaled(code, ratio.p, ratio.q)
    kind = type(size).__name__
    if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
        top, bottom = _as_ratio(size.args[0])
        top = top + bottom - 1 if kind == "CeilToInt" else top
        return (
            code_of(top, known)
            if bottom == 1
            else f"({code_of(top, known)} // {code_of(bottom, known)})"
        )
    if kind == "Add":
        terms = sorted(
            size.args, key=lambda term: (term.could_extract_minus_sign(), term.is_number)
        )
        signed = (
            f"- {code_of(-term, known)}"
            if term.could_extract_minus_sign()
            else f"+ {code_of(term, known)}"
            for term in terms
        )
        return f"({' '.join(signed).removeprefix('+ ')})"
    if kind == "Mul":
        return f"({' * '.join(code_of(part, known) for part in size.args)})"
    if kind not in _OPERATORS:
        raise UnknownSizeError
    return f"({_OPERATORS[kind].format(*(code_of(part, known) for part in size.args))})"


def _scaled(code: str, top: int, bottom: int) -> str:
    return f"({code}{f' * {top}' * (top != 1)}{f' // {bottom}' * (bottom != 1)})"


def _as_ratio(size: Any) -> tuple[Any, Any]:
    """A float as a quotient of whole numbers."""
    kind = type(size).__name__
    if size.is_integer:
        return size, 1
    if size.is_number:
        return Fraction(float(size)).limit_denominator(10**6).as_integer_ratio()
    if kind == "ToFloat":
        return size.args[0], 1
    if kind not in ("Mul", "Add", "IntTrueDiv", "FloatTrueDiv"):
        raise UnknownSizeError
    top, bottom = _as_ratio(size.args[0])
    for a, b in map(_as_ratio, size.args[1:]):
        if kind == "Add":
            top, bottom = top * b + a * bottom, bottom * b
        else:
            top, bottom = (top * a, bottom * b) if kind == "Mul" else (top * b, bottom * a)
    return top, bottom
