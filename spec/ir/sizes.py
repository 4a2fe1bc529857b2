"""Sizes that are known only at run time: integer polynomials over the arguments' shapes."""

from __future__ import annotations

import functools
import math
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

import numpy as np

from isolayer.spec.errors import (
    INSTEAD_OF_A_LOOP,
    NotConcreteError,
    SpecError,
    is_users,
    line_of,
    warn_at,
)
from isolayer.spec.ir.context import active_run

_HIGHEST_DEGREE = 16


@dataclass(frozen=True)
class Axes:
    """The run of axes that `...` stands for: an argument's shape less some at each end."""

    argument: str
    front: int = 0
    back: int = 0
    in_a_shape = "..."

    def __repr__(self) -> str:
        if not self.front and not self.back:
            return f"{self.argument}.shape"
        return f"{self.argument}.shape[{self.front or ''}:{-self.back or ''}]"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Real | Size) and is_users(sys._getframe(1)):
            raise NotConcreteError(
                "this entry of a shape stands for all the axes of `...`, so it cannot be compared "
                "with a size. Index the shape, as in x.shape[0], or name its axes in @shaped."
            )
        return isinstance(other, Axes) and vars(self) == vars(other)

    def __mul__(self, other: Extent) -> Extent:
        """Makes `math.prod(x.shape[1:])` work."""
        return Size.of(Volume(self)) * other

    __rmul__ = __mul__


@dataclass(frozen=True)
class Dim:
    argument: str
    index: int

    def __repr__(self) -> str:
        return f"{self.argument}.shape[{self.index}]"


@dataclass(frozen=True)
class Volume:
    axes: Axes

    def __repr__(self) -> str:
        return f"prod({self.axes})"


@dataclass(frozen=True)
class Rank:
    argument: str

    def __repr__(self) -> str:
        return f"{self.argument}.ndim"


@dataclass(frozen=True)
class IntArgument:
    argument: str

    def __repr__(self) -> str:
        return self.argument


@dataclass(frozen=True)
class Quotient:
    dividend: Terms
    divisor: Terms

    @functools.cached_property
    def _text(self) -> str:
        """Kept, since terms are sorted by it: nested quotients would take exponential time."""
        return f"(({from_terms(self.dividend)}) // ({from_terms(self.divisor)}))"

    def __repr__(self) -> str:
        return self._text


Atom: TypeAlias = Dim | Volume | Rank | IntArgument | Quotient
Term: TypeAlias = tuple[tuple[Atom, ...], int]
Terms: TypeAlias = tuple[Term, ...]


def terms_of(size: Extent) -> Terms:
    if isinstance(size, Size):
        return size.terms
    return (((), int(size)),) if size else ()


def from_terms(terms: Iterable[Term]) -> Extent:
    """Collects like terms into the one canonical form, which is a plain int where it can be."""
    totals: dict[tuple[Atom, ...], int] = {}
    for atoms, factor in terms:
        product = tuple(sorted(atoms, key=repr))
        totals[product] = totals.get(product, 0) + factor
    kept = [term for term in totals.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return totals.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (term[1] < 0, not term[0], repr(term[0])))))


def same(left: Extent | Axes, right: Extent | Axes) -> bool:
    """Whether two sizes are the same expression; `==` would make a Condition."""
    if isinstance(left, Axes) or isinstance(right, Axes):
        return isinstance(left, Axes) and isinstance(right, Axes) and left == right
    return terms_of(left) == terms_of(right)


def evaluate(size: Extent, value_of: Callable[[Atom], Extent]) -> Extent:
    """Replaces each atom, those inside quotients too."""

    def factor_of(atom: Atom) -> Extent:
        if not isinstance(atom, Quotient):
            return value_of(atom)
        dividend, divisor = from_terms(atom.dividend), from_terms(atom.divisor)
        return evaluate(dividend, value_of) // evaluate(divisor, value_of)

    return sum(factor * math.prod(map(factor_of, atoms)) for atoms, factor in terms_of(size))


def _add(left: Extent, right: Extent) -> Extent:
    return from_terms(terms_of(left) + terms_of(right))


def _subtract(left: Extent, right: Extent) -> Extent:
    return _add(left, _multiply(right, -1))


def _multiply(left: Extent, right: Extent) -> Extent:
    return from_terms((a + b, m * n) for a, m in terms_of(left) for b, n in terms_of(right))


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    if not terms_of(divisor):
        raise SpecError(f"the size {dividend} is divided by 0. Check the divisor.")
    exact = _divide_exactly(terms_of(dividend), terms_of(divisor))
    return Size.of(Quotient(terms_of(dividend), terms_of(divisor))) if exact is None else exact


def _divide_exactly(dividend: Terms, divisor: Terms) -> Extent | None:
    if dividend == divisor:
        return 1
    if len(divisor) > 1:
        return None
    [(cancelled, by)] = divisor
    quotient = []
    for atoms, factor in dividend:
        left = list(atoms)
        for atom in cancelled:
            if atom not in left:
                return None
            left.remove(atom)
        if factor % by:
            return None
        quotient.append((tuple(left), factor // by))
    return from_terms(quotient)


def _remainder(dividend: Extent, divisor: Extent) -> Extent:
    return dividend - divisor * _floor_divide(dividend, divisor)


def _arithmetic(
    whole: Callable[[Extent, Extent], Extent] | None, general: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """An operator and its mirror. With anything but a whole number, a size acts as a tensor."""

    def combine(size: Size, other: Any, is_mirrored: bool) -> Any:
        if whole and isinstance(other, Size | Integral):
            return whole(other, size) if is_mirrored else whole(size, other)  # type: ignore[arg-type]
        if not isinstance(other, Size | Real | complex | np.ndarray):
            return NotImplemented
        tensor = active_run("A size").size_as_tensor(size)
        return general(other, tensor) if is_mirrored else general(tensor, other)

    return (lambda a, b: combine(a, b, False)), (lambda a, b: combine(a, b, True))


def _power(base: Any, exponent: Any) -> Any:
    """As in Python, whole numbers give a float where the exponent is negative."""
    run, operands = active_run("A size"), (base, exponent)
    if not all(isinstance(each, Size | Real | np.ndarray) for each in operands):
        return NotImplemented
    if all(isinstance(each, Size | Integral) for each in operands):
        if isinstance(exponent, Integral) and 0 <= int(exponent) <= _HIGHEST_DEGREE:
            return math.prod([base] * int(exponent))  # still a size, which cannot overflow
        is_natural = exponent >= 0
        if isinstance(is_natural, Condition) and isinstance(exponent <= 0, Condition):
            # One dtype would have to serve both signs.
            fix = f"the exponent {exponent} of a whole number is negative. Make the base a float."
            run.require(is_natural, fix)
        elif isinstance(is_natural, Condition) or not is_natural:
            operands = 1.0 * base, exponent
    power = operator.pow(*(run.size_as_tensor(x) if isinstance(x, Size) else x for x in operands))
    keep_exact(power, operator.pow, operands)
    return power


def keep_exact(result: Any, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
    """An int tensor wraps where Python's would not, so a float of it is computed in floats."""
    if result.dtype != "int":
        return
    exact = [*map(_in_float, operands)]

    def in_float(dtype: str) -> Any:
        ops = result.run.ops
        wide = "wide" if dtype == "float" else dtype
        pairs = zip(exact, operands, strict=True)
        return ops.astype(
            function(*(f(wide) if f else ops.astype(x, wide) for f, x in pairs)), dtype
        )

    if all(f or isinstance(x, Size | Integral) for f, x in zip(exact, operands, strict=True)):
        result.in_float = result.value, in_float


def _in_float(x: Any) -> Callable[[str], Any] | None:
    found = getattr(x, "in_float", None)
    return found[1] if found and found[0] is x.value else None


def _compared_with_float(size: Size, relation: str, number: Any) -> Any:
    if math.isfinite(number) and number == int(number):
        return RELATIONS[relation](size, int(number))
    if relation in ("==", "!=") or not math.isfinite(number):
        return bool(RELATIONS[relation](0, number))  # every whole number gives the same answer
    return size <= math.floor(number) if relation in ("<", "<=") else size > math.floor(number)


def _comparison(relation: str) -> Any:
    def compare(size: Size, other: Any) -> Any:
        other = other[()] if isinstance(other, np.ndarray) else other
        if isinstance(other, np.ndarray):
            return RELATIONS[relation](active_run("A size").size_as_tensor(size), other)
        if isinstance(other, Real) and not isinstance(other, Integral):
            return _compared_with_float(size, relation, other)
        if not isinstance(other, Size | Integral):
            return NotImplemented
        condition = Condition(size, relation, from_terms(terms_of(other)))  # type: ignore[arg-type]
        decided = condition.decide()
        return condition if decided is None else decided

    return compare


class Size:
    """A run-time size. It does arithmetic like an int, but cannot steer `if` or `for`."""

    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @classmethod
    def of(cls, atom: Atom) -> Size:
        return cls((((atom,), 1),))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no, but does not say what it looks for."""
        line = line_of(sys._getframe(1))
        if line and re.search(r"isinstance\(.*\bint\b", line.quoted()):
            problem = "it is known only at run time, so it is no int. Test for a tuple or a tensor."
            warn_at(line, f"the size {self}", problem)
        return Size

    @property
    def atom(self) -> Atom | None:
        """The single atom that this size consists of, if it is that simple."""
        (atoms, factor), *others = self.terms
        return atoms[0] if len(atoms) == factor == 1 and not others else None

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(_subtract, operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(_remainder, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    def __pow__(self, exponent: Any) -> Any:
        return _power(self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return _power(base, self)

    def __neg__(self) -> Extent:
        return self * -1

    def _refuse(self) -> NoReturn:
        raise NotConcreteError(
            f"the size {self} is known only at run time, so it cannot become a Python value. "
            "Compute with it as it is (ops.sqrt takes a size), or make it a static field and name "
            "that in @shaped."
        )

    __bool__ = __hash__ = __int__ = __float__ = _refuse

    def __index__(self) -> NoReturn:
        raise NotConcreteError(
            f"the size {self} is known only at run time, so a Python loop or list cannot have that "
            f"length. {INSTEAD_OF_A_LOOP} Or make it a static field, and name that in @shaped."
        )

    def __repr__(self) -> str:
        products = (
            " * ".join([*([str(factor)] if factor != 1 or not atoms else []), *map(repr, atoms)])
            for atoms, factor in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


Extent: TypeAlias = int | Size

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True, eq=False)
class Condition:
    """A comparison of sizes that only the call can settle."""

    left: Extent
    relation: str
    right: Extent

    def decide(self) -> bool | None:
        """The answer, if it is the same for all sizes that are not negative."""
        low, high = _bounds(self.left - self.right)
        holds = RELATIONS[self.relation]
        answers = {holds(low, 0), holds(high, 0), holds(min(max(0, low), high), 0)}
        return answers.pop() if len(answers) == 1 else None

    def __bool__(self) -> NoReturn:
        raise NotConcreteError(
            f"`{self}` is known only at run time, so `if`, `and`, `or` and `assert` cannot use "
            "it. State a limit with ops.require(condition, message), or make the size a static "
            "field and name that in @shaped."
        )

    def __eq__(self, other: object) -> NoReturn:
        self.__bool__()

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def _bounds(size: Extent) -> tuple[float, float]:
    """Bounds a size by a polynomial with no quotients, then by the signs of its factors."""
    polynomial: dict[tuple[Atom, ...], Fraction] = defaultdict(Fraction)
    low = high = Fraction(0)
    for atoms, factor in terms_of(size):
        if not any(isinstance(atom, Quotient) for atom in atoms):
            polynomial[atoms] += factor
        elif parts := _as_fraction(atoms):
            # a // d lies between a / d - (d - 1) / d and a / d.
            dividend, divisor = parts
            for inner, inner_factor in dividend:
                polynomial[inner] += Fraction(factor * inner_factor, divisor)
            rounding = Fraction(-factor * (divisor - 1), divisor)
            low, high = low + min(rounding, Fraction()), high + max(rounding, Fraction())
        else:
            return 0 if _has_no_minus(terms_of(size)) else -math.inf, math.inf
    constant = polynomial.pop((), 0)
    return (
        -math.inf if any(f < 0 for f in polynomial.values()) else math.ceil(constant + low),
        math.inf if any(f > 0 for f in polynomial.values()) else math.floor(constant + high),
    )


def _has_no_minus(terms: Terms) -> bool:
    quotients = (atom for atoms, _ in terms for atom in atoms if isinstance(atom, Quotient))
    return all(factor > 0 for _, factor in terms) and all(
        _has_no_minus(each.dividend + each.divisor) for each in quotients
    )


def _as_fraction(atoms: tuple[Atom, ...]) -> tuple[Terms, int] | None:
    """The parts of a lone quotient of a polynomial and a positive number."""
    quotient = atoms[0]
    if len(atoms) > 1 or not isinstance(quotient, Quotient):
        return None
    divisor = from_terms(quotient.divisor)
    is_nested = any(isinstance(atom, Quotient) for inner, _ in quotient.dividend for atom in inner)
    if is_nested or not isinstance(divisor, int) or divisor < 0:
        return None
    return quotient.dividend, divisor
