"""The shape strings of fields and of `@shaped`, and matching an argument against one."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.entries import (
    Entries,
    fits,
    group_position,
)
from isolayer.spec.ir.shapes import Dims, group_index
from isolayer.spec.ir.sizes import Axes, Dim, Size

# Gives the value of a static field or property, or None if the layer has none of that name.
Statics: TypeAlias = Callable[[str], Any]

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


@dataclass(frozen=True)
class Pattern:
    entries: Entries
    dtype: str = dtypes.FLOAT

    def shape(self, argument: str, names: dict[str, Any]) -> Dims:
        """The symbolic shape of an argument. `names` keeps what each name first stood for."""
        at = group_position(self.entries)
        length = len(self.entries)
        shape: list[Any] = []
        for index, entry in enumerate(self.entries):
            if isinstance(entry, int):
                shape.append(entry)
            elif index == at:
                shape.append(names.setdefault(entry, Axes(argument, at, length - 1 - at)))
            else:
                position = index if at is None or index < at else index - length
                shape.append(names.setdefault(entry, Size.of(Dim(argument, position))))
        return tuple(shape)


def field_shape(text: str, statics: Statics) -> tuple[int, ...]:
    return tuple(size for word in _words(text) for size in _fixed_sizes(word, statics))


def argument_pattern(text: str, statics: Statics) -> Pattern:
    typed = re.fullmatch(r"\s*(\w+)\[(.*)\]\s*", text)
    dtype, text = typed.groups() if typed else (dtypes.FLOAT, text)
    if dtype not in (dtypes.FLOAT, dtypes.INT, dtypes.BOOL):
        raise SpecError(f"{dtype}[...] is not a dtype of an argument. Use float, int or bool.")
    entries: list[int | str] = []
    for word in _words(text):
        value = statics(word) if word.isidentifier() else ()
        if word == "..." or value is None:
            entries.append(word)
        elif isinstance(value, tuple) and value and all(map(_is_size_name, value)):
            entries += value
        else:
            entries += _fixed_sizes(word, statics)
    if entries.count("...") > 1:
        raise SpecError(f"the shape {text!r} has `...` twice. Keep one, and name the other axes.")
    return Pattern(tuple(entries), dtype)


def _is_size_name(entry: Any) -> bool:
    return isinstance(entry, str) and entry.isidentifier()


def _words(text: str) -> list[str]:
    if not isinstance(text, str):
        raise SpecError(f'a shape is a string such as "n_in n_out", not {text!r}.')
    return re.sub(r"\s*([-+*/%]+)\s*", r"\1", text).split()


def _fixed_sizes(word: str, statics: Statics) -> tuple[int, ...]:
    malformed = SpecError(
        f"{word!r} is not a size. Separate axes with spaces, and write each with static fields, "
        "whole numbers and + - * // %."
    )

    def value_of(node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
        if not isinstance(node, ast.Name):
            raise malformed
        if statics(node.id) is None:
            raise SpecError(
                f"the size {node.id!r} is unknown. Name a static field or a property here, "
                f"or add `{node.id}: int = static()`."
            )
        return statics(node.id)

    try:
        value = value_of(ast.parse(word, mode="eval").body)
    except (SyntaxError, TypeError, ZeroDivisionError):
        raise malformed from None
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(s, Integral) and not isinstance(s, bool) and int(s) >= 0 for s in sizes):
        raise SpecError(f"the size {word} is {value!r}. Give a whole number that is not negative.")
    return tuple(map(int, sizes))


def could_fit(shape: Dims, entries: Entries, names: dict[str, Any]) -> bool:
    """Whether a symbolic shape may fit. The called method checks the rest at run time."""
    at, own = group_position(entries), group_index(shape)
    if own is None:
        return fits(tuple(s if isinstance(s, int) else None for s in shape), entries, names)
    if at is None and len(shape) - 1 > len(entries):
        return False
    # Only the axes outside each `...` line up for certain.
    before = zip(shape[:own], entries[:at], strict=False)
    after = zip(shape[:own:-1], entries[:at:-1], strict=False)
    return not any(
        isinstance(size, int) and isinstance(entry, int) and size != entry
        for size, entry in (*before, *after)
    )
