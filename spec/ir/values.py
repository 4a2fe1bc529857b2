"""Plain values that specs and live models both handle: arrays, literals and dotted paths."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.ir import dtypes

Array: TypeAlias = NDArray[Any]  # of any dtype
Pairs: TypeAlias = tuple[tuple[str, str], ...]  # a layer's `path_names` or `path_aliases`
MASK_SUFFIX = "_mask"  # of a mask that an edit has added


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def renamed(names: Pairs, member: str) -> str:
    """The path from a layer to an attribute, or to something inside one."""
    if not names:
        return member
    attribute, _, rest = member.partition(".")
    return join(dict(names).get(attribute, attribute), rest)


def member_named(names: Pairs, children: Iterable[str], part: str) -> str:
    """The member that the first part of a path stands for."""
    for attribute, name in names:
        entry = f"{attribute}.{part}"
        if name == part:
            return attribute
        if not name and any(f"{child}.".startswith(f"{entry}.") for child in children):
            return entry
    return part


def items_of(held: object) -> dict[str, Any]:
    """What a list or dict holds, by the part of a path that leads there."""
    if isinstance(held, Mapping):
        return {str(key): item for key, item in held.items()}
    return {str(at): x for at, x in enumerate(held)} if isinstance(held, list | tuple) else {}


def is_array(value: object) -> bool:
    """Whether this is NumPy's or any framework's array, without importing a framework."""
    is_scalar = isinstance(value, np.generic | type)
    return not is_scalar and hasattr(type(value), "shape") and hasattr(type(value), "__array__")


def as_numpy(value: Any) -> Array:
    """Reads an array, nested list or any framework's tensor; raises ValueError for the rest."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    array = np.asarray(value)
    if dtypes.kind_of(array.dtype) is None:
        advice = f". {dtypes.KEEP_PARTS[:-1]}" if array.dtype.kind == "c" else ""
        raise ValueError(f"NumPy reads it as dtype {array.dtype}{advice}")
    return array


def is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def factors_of(weight: str) -> tuple[str, str]:
    """The names, or the paths, of the two trainables of a weight's adapter."""
    return f"{weight}_a", f"{weight}_b"
