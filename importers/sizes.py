"""Sizes, which PyTorch has as SymPy's expressions, as a spec's arithmetic."""

from collections.abc import Mapping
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
ROUNDINGS = {"TruncToInt": np.trunc, "FloorToInt": np.floor, "CeilToInt": np.ceil}


class UnknownSizeError(Exception):
    """No tensor at hand has it, or a spec's sizes have no such function."""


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
    if kind in ROUNDINGS:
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


def first_misrounded(size: Any, inner: Any) -> int | None:
    """The least value of `inner`, up to 2**20, at which our code for `size` is not Python's."""
    given = {"n": np.arange(2**20)}
    try:
        exact, unrounded = (eval(code_of(x, {inner: "n"}), given) for x in (size, size.args[0]))
    except UnknownSizeError:
        return 0
    differs = exact != ROUNDINGS[type(size).__name__](unrounded)
    return int(differs.argmax()) if differs.any() else None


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
