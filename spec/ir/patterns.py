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
    aligned,
    fits,
    group_position,
    is_group,
    mismatch,
    no_broadcast,
    show,
)
from isolayer.spec.ir.shapes import Dims, group_index
from isolayer.spec.ir.sizes import Axes, Dim, Size

# Gives the value of a static field or property, or None if the layer has none of that name.
Statics: TypeAlias = Callable[[str], Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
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
    broadcasts: bool = False
    optional_axis: int | None = None  # of one that broadcasts, from the end: what it lacks first
    stored: str | None = None  # the kind of int that callers usually have, such as "uint8"

    def __str__(self) -> str:
        return f"{self.stored or self.dtype}{show(self.entries)}"

    def exact(self) -> Pattern:
        """The usual shape of one that broadcasts, as a pattern that does not."""
        entries = list(self.entries)
        if self.optional_axis is not None:
            del entries[self.optional_axis]
        return Pattern(tuple(entries), self.dtype, stored=self.stored)

    def misfit(self, argument: str, shape: Dims, names: dict[str, Any]) -> str | None:
        """Why a symbolic shape certainly does not fit. The called method checks the rest."""
        earlier = dict(names)
        if not self.broadcasts:
            fit = could_fit(shape, self.entries, names)
            return None if fit else mismatch(argument, shape, self.entries, earlier)
        if group_index(shape) is not None or any(
            is_group(x) and x not in names for x in self.entries
        ):
            return None
        known = tuple(size if isinstance(size, int) else None for size in shape)
        if aligned(known, self.entries, self.optional_axis, names):
            return None
        return no_broadcast(argument, shape, self.entries, self.optional_axis, earlier)

    def broadcast_shape(self, argument: str, names: dict[str, Any]) -> Dims:
        """What an argument broadcasts to. A size that no other argument has is its own."""
        shape: list[Any] = []
        is_counted_back = True
        for index in range(-1, -len(self.entries) - 1, -1):
            entry = self.entries[index]
            is_counted_back &= not is_group(entry) and index != self.optional_axis
            if isinstance(entry, str) and entry not in names and not is_counted_back:
                raise SpecError(
                    f"{argument} broadcasts to {show(self.entries)}, but no other argument says "
                    f"what `{entry}` is. Use that in the shape of one that is always given."
                )
            own = Size.of(Dim(argument, index))
            shape.insert(0, entry if isinstance(entry, int) else names.setdefault(entry, own))
        return tuple(shape)

    def shape(self, argument: str, names: dict[str, Any]) -> Dims:
        """The symbolic shape of an argument. `names` keeps what each name first stood for."""
        if self.broadcasts:
            return (Axes(argument),)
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
    typed = re.fullmatch(r"\s*(broadcast\s+)?(\w+)\[(.*)\]\s*", text)
    broadcasts, dtype, text = typed.groups() if typed else (None, dtypes.FLOAT, text)
    dtype, stored = (dtypes.INT, dtype) if dtype in _INTEGERS else (dtype, None)
    if dtype.startswith(dtypes.COMPLEX):
        raise SpecError(f"an argument cannot be {dtype}[{text}]. {dtypes.KEEP_PARTS}")
    if dtype not in (dtypes.FLOAT, dtypes.INT, dtypes.BOOL):
        raise SpecError(
            f"{dtype}[...] is not a dtype of an argument. Use float, int or bool, or a kind of "
            "int such as uint8."
        )
    entries: list[int | str] = []
    optional: list[int] = []
    for word in _words(text):
        if broadcasts and word.endswith("?"):
            word = word[:-1]
            optional.append(len(entries))
        value = statics(word) if word.isidentifier() else ()
        if word == "..." or value is None:
            entries.append(word)
        elif isinstance(value, tuple) and value and all(map(_is_size_name, value)):
            entries += value
        else:
            entries += _fixed_sizes(word, statics)
    if entries.count("...") > 1:
        raise SpecError(f"the shape {text!r} has `...` twice. Keep one, and name the other axes.")
    if optional and (optional[1:] or "..." in entries[optional[0] :]):
        raise SpecError(f"the shape {text!r} may have `?` on only one axis, after any `...`.")
    optional_axis = optional[0] - len(entries) if optional else None
    return Pattern(tuple(entries), dtype, bool(broadcasts), optional_axis, stored)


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
