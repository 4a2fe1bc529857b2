"""Tuples that keep their names."""

from collections.abc import Iterable
from typing import Any


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def tuple_like(model: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    return model._make(items) if is_named_tuple(model) else tuple(items)
