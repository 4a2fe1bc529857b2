"""Shape patterns as generated code holds them, such as `("...", 64)`, and their run-time check."""

from collections.abc import Iterable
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


def mismatch(argument: str, shape: Any, entries: Entries, names: dict[str, Any]) -> str:
    known = [
        f"{entry} = {show(size) if is_group(entry) else size}"
        for entry, size in names.items()
        if entry in entries
    ]
    where = f", where {', '.join(known)}" if known else ""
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
