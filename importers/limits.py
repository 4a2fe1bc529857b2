"""The limits that a capture puts on the sizes of the arguments."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy

from isolayer.importers.sizes import ROUNDINGS, UnknownSizeError, code_of, first_misrounded

_MOST_SCANNED = 2048
_FACTORS = 1, 2, 3, 4, 8, 64, 1000, 2**20
_RELATIONS = {"==", "!=", "<", "<=", ">", ">="}


class Limits:
    """What the captured graphs assume of the arguments' sizes."""

    def __init__(self, example: Mapping[Any, int]) -> None:
        self.example = example  # by symbol
        self.conditions: dict[Any, bool] = {}  # each with whether the author's code asked it
        self._dropped: dict[Any, None] = {}  # which ask only whether some size is 1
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
            condition = (sympy.Ge if kind == "Max" else sympy.Le)(chosen, part)
            is_of_an_argument = isinstance(getattr(condition, "gts", None), sympy.Symbol)
            if not (is_of_an_argument and _only_excludes_one(condition)):
                self._keep(condition, is_authors=False)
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
            condition = getattr(condition, "canonical", condition)
            self.conditions[condition] = is_authors or self.conditions.get(condition, False)

    def add(self, condition: Any, is_authors: bool) -> None:
        """PyTorch's own code also asks about strides and sizes of 1, which change no result."""
        if not getattr(condition, "free_symbols", None):
            return
        if not is_authors and (isinstance(condition, sympy.Ne) or _only_excludes_one(condition)):
            self._dropped[condition] = None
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

    def turning_points(self, symbol: Any) -> list[int]:
        """Downwards from the example: each size at which another dropped condition fails."""
        symbols = [*self.example]
        sizes = range(min(self.example[symbol], _MOST_SCANNED), 1, -1)
        points = [[n if x == symbol else self.example[x] for x in symbols] for n in sizes]
        own = (self.settled(x) for x in self._dropped if symbol in x.free_symbols)
        holds = (_where_it_holds(x, symbols, points) for x in own if x not in (True, False))
        return sorted({sizes[x.argmin()] for x in holds if x.any() and not x.all()}, reverse=True)

    def pinned(self) -> set[Any]:
        """The sizes that are limited only since the example makes one inside 1."""
        own = (x for x, is_authors in self.conditions.items() if not is_authors)
        return {
            x
            for each in own
            if isinstance(each, sympy.Eq) and each.rhs in (0, 1)
            for x in each.free_symbols
        }

    def check_rounding(self, sizes: Iterable[Any]) -> None:
        """A spec works out `int(0.7 * n)` exactly, and so differs from floats at some sizes."""
        parts = (x for size in sizes for x in sympy.preorder_traversal(size))
        for part in dict.fromkeys(x for x in parts if type(x).__name__ in ROUNDINGS):
            if not part.atoms(sympy.Float):
                continue
            inner = {
                x.args[0] for x in sympy.preorder_traversal(part) if type(x).__name__ == "ToFloat"
            }
            limit = first_misrounded(part, *inner) if len(inner) == 1 else 0
            if limit is None:
                continue
            if all(x.subs(self.example) < limit for x in inner) and limit:
                self._keep(self.settled(inner.pop() < limit), is_authors=True)
            else:
                self.fix([part])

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
