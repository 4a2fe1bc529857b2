"""Checks on static fields that several layers share."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np

from isolayer.spec import SpecError

Sizes: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def check_count(field: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise SpecError(f"field {field!r} is {value!r}. Give a whole number from {least} up.")


def check_divisor(field: str, value: int, **multiples: int) -> None:
    check_count(field, value)
    for name, multiple in multiples.items():
        check_count(name, multiple)
        if multiple % value:
            raise SpecError(f"field {field!r} is {value}. Give a divisor of {name}={multiple}.")


def check_flag(field: str, value: object) -> None:
    """Other libraries take a count or a rate in the same position, which would read as true."""
    if not isinstance(value, bool | np.bool_):
        raise SpecError(f"field {field!r} is {value!r}. Give True or False.")


def check_share(field: str, value: object) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise SpecError(f"field {field!r} is {value!r}. Give a number from 0 to 1.")


def check_positive(field: str, value: object) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise SpecError(f"field {field!r} is {value!r}. Give a number above 0.")


def window_of(field: str, sizes: Sizes) -> tuple[int, ...]:
    """One number stands for a square."""
    window = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes, sizes)
    if len(window) not in _AXES:
        raise SpecError(f"field {field!r} is {sizes!r}. Give a size for each of 1, 2 or 3 axes.")
    for size in window:
        check_count(field, size)
    return window


def axis_names(window: tuple[int, ...]) -> tuple[str, ...]:
    return _AXES[len(window)]
