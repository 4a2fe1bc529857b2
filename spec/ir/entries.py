"""Arguments as generated code declares them, such as `("...", 64)`, and their run-time check."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias


def show(shape: Iterable[Any]) -> str:
    return f"[{', '.join(str(getattr(size, 'in_a_shape', size)) for size in shape)}]"


# An int is a fixed size; a name is a run-time size; a name that starts with "..." is a run of axes.
Entries: TypeAlias = tuple[int | str, ...]


def is_group(entry: int | str) -> bool:
    return isinstance(entry, str) and entry.startswith("...")


def group_position(entries: Entries) -> int | None:
    for index, entry in enumerate(entries):
        if is_group(entry):
            return index
    return None


def _where(entries: Entries, names: dict[str, Any]) -> str:
    known = [
        f"{entry} = {show(size) if is_group(entry) else size}"
        for entry, size in names.items()
        if entry in entries
    ]
    return f", where {', '.join(known)}" if known else ""


def mismatch(argument: str, shape: Any, entries: Entries, names: dict[str, Any]) -> str:
    where = _where(entries, names)
    has_channels_first = len(shape) == len(entries) > 2 and (shape[1] == entries[-1]) is True
    return f"{argument} has shape {show(shape)}, but should have shape {show(entries)}{where}. " + (
        "Channels come last: move axis 1 there."
        if has_channels_first
        else "Reshape it, or change the layer's sizes."
    )


def fits(shape: tuple[Any, ...], entries: Entries, names: dict[str, Any]) -> bool:
    """Whether a real shape fits, given and adding to `names`. A size of None fits anything."""
    at = group_position(entries)
    extra = len(shape) - len(entries)
    if (extra != 0) if at is None else (extra < -1):
        return False
    for index, entry in enumerate(entries):
        if index == at:
            group = shape[index : index + extra + 1]
            first = names.setdefault(str(entry), group)
            if len(first) != len(group) or any(map(_differ, first, group)):
                return False
            continue
        size = shape[index if at is None or index < at else index + extra]
        if _differ(size, names.setdefault(entry, size) if isinstance(entry, str) else entry):
            return False
    return True


def _differ(left: Any, right: Any) -> bool:
    return left is not None and right is not None and left != right


def with_axes_of_1(shape: tuple[Any, ...], rank: int, optional: int | None) -> list[Any]:
    """A shape with too few axes lacks the `optional` one first, which counts from the end."""
    padded = list(shape)
    if optional is not None and -optional <= len(shape) < rank:
        padded.insert(len(shape) + optional + 1, 1)
    return [1] * (rank - len(padded)) + padded


def aligned(
    shape: tuple[Any, ...], entries: Entries, optional: int | None, names: dict[str, Any]
) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """A real shape with axes of 1 added, and what that broadcasts to; or None if it does not."""
    wanted: list[Any] = []
    for entry in entries:
        wanted += names[str(entry)] if is_group(entry) else [entry]
    if len(shape) > len(wanted):
        return None
    padded = with_axes_of_1(shape, len(wanted), optional)
    for axis, size in enumerate(padded):
        if isinstance(wanted[axis], str):
            wanted[axis] = names.setdefault(wanted[axis], size)
        if _differ(size, wanted[axis]) and size != 1:
            return None
    return tuple(padded), tuple(wanted)


def no_broadcast(
    argument: str, shape: Any, entries: Entries, optional: int | None, names: dict[str, Any]
) -> str:
    wanted = show(entries)
    if optional is not None:
        fewer = *entries[:optional], *entries[optional:][1:]
        wanted = f"{show(fewer)} or, with one more axis, to {wanted}"
    return (
        f"{argument} has shape {show(shape)}, but should broadcast to {wanted}"
        f"{_where(entries, names)}. Give it those last axes, with 1 for any that it shares."
    )


def is_sortable(keys: Iterable[object]) -> bool:
    """Whether these can be the keys of a dict of tensors, which JAX and TensorFlow sort."""
    return {*map(type, keys)} in (set(), {str}, {int})


def has_containers_of(value: Any, declared: Any) -> bool:
    """Tuples and lists stand for each other, and for a named tuple; any mapping for a dict."""
    if declared is None or value is None:
        return value is declared
    if isinstance(declared, dict):
        if not isinstance(value, Mapping) or len(value) != len(declared):
            return False
        return all(k in value and has_containers_of(value[k], x) for k, x in declared.items())
    if not isinstance(declared, (tuple, list)):  # a tensor, which may be written as a list
        if isinstance(value, (tuple, list)):
            return not any(hasattr(x, "shape") and len(x.shape) > 0 for x in value)
        return not isinstance(value, Mapping)
    if not isinstance(value, (tuple, list)) or len(value) != len(declared):
        return False
    are_named = hasattr(value, "_fields") and hasattr(declared, "_fields")
    if are_named and value._fields != declared._fields:  # type: ignore[union-attr]
        return False
    return all(has_containers_of(value[at], x) for at, x in enumerate(declared))


def other_containers(argument: str, value: object, declared: object) -> str:
    return (
        f"{argument} is {described(value)}, but should be {described(declared)}. "
        "Pass those containers, or declare others in @shaped."
    )


def described(value: Any) -> str:
    """Containers as Python writes them, with each array's dtype and shape in its place."""
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key!r}: {described(value[key])}' for key in value)}}}"
    if hasattr(value, "_fields"):
        members = (f"{key}={described(x)}" for key, x in zip(value._fields, value, strict=True))
        return f"{type(value).__name__}({', '.join(members)})"
    if isinstance(value, list):
        return f"[{', '.join(map(described, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(described, value))}{',' * (len(value) == 1)})"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        dtype = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
        shape = value.shape
        is_listed = isinstance(shape, tuple) or getattr(shape, "rank", None) is not None
        return dtype + (show(shape) if is_listed else str(shape))
    return "tensor" if value is ... else str(value)
